#!/bin/bash
# Runs a command beside a real Ray cluster on this machine: a head and two workers of one CPU, each
# in a network namespace of its own (head, worker1, worker2) and with a /mnt of its own.
#   cluster/namespaces.sh bash
# The command gets RAY_AUTH_TOKEN, and the dashboard's URL in CTRDIST_DASHBOARD. There is no route
# to the outside. All lives in one PID namespace, so the kernel ends it when the command ends.
# It needs iproute2, `ray` on PATH, and root or user namespaces.
set -euo pipefail

if [ $$ != 1 ]; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(--map-root-user)
    exec unshare "${as_root[@]}" --net --pid --mount-proc --fork --kill-child "$0" "$@"
fi

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
head=10.77.0.10
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export CTRDIST_DASHBOARD=http://$head:8265 no_proxy='*' NO_PROXY='*'

mount -t tmpfs none /run
mkdir /run/home
echo '{}' > /run/home/ray_bootstrap_config.yaml # or Ray asks cloud metadata addresses where it is
ip link set lo up
ip link add name switch type bridge
ip address add 10.77.0.1/24 dev switch
ip link set dev switch up

start() {
    local name=$1 address=$2
    ip netns add "$name"
    ip link add name "$name" type veth peer name eth0 netns "$name"
    ip link set dev "$name" master switch up
    ip -n "$name" address add "$address/24" dev eth0
    ip -n "$name" link set dev eth0 up
    ip -n "$name" link set dev lo up
    HOME=/run/home ip netns exec "$name" sh -c 'mount -t tmpfs none /mnt && exec "$@"' sh \
        ray start --node-ip-address="$address" --num-gpus=0 --object-store-memory=300000000 \
        --temp-dir="/run/$name" "${@:3}" > "/run/$name.log" 2>&1 ||
        { cat "/run/$name.log" >&2; exit 1; }
}

start head $head --head --num-cpus=0 --dashboard-host=$head
start worker1 10.77.0.11 --num-cpus=1 --address=$head:6379
start worker2 10.77.0.12 --num-cpus=1 --address=$head:6379
"$@"
