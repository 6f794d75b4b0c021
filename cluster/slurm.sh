#!/bin/bash
# Starts Ray on the allocation and trains. Ten minutes before the time limit, the run saves and the
# job is requeued. ctrdist must be on PATH, on a disk that all nodes mount.
#   sbatch --time=24:00:00 cluster/slurm.sh JOB [key=value ...]
#SBATCH --job-name=ctrdist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

save_seconds=${CTRDIST_SAVE_SECONDS:-540} # less than the warning's lead
max_requeues=${CTRDIST_MAX_REQUEUES:-20}

fail() {
    echo "slurm.sh: $1" >&2
    exit 1
}

# --requeue covers preemption and lost nodes, but not the time limit. The warning is USR1, so that
# it can be told from the TERM of scancel.
trap 'fail "the time limit is too short to start Ray; raise --time"' USR1

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Without --propagate, a step gets the login node's limit of locked memory, which RDMA exceeds.
on() {
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
        --propagate=NONE --nodelist="$1" "${@:2}"
}

# A node may resolve its own name to 127.0.1.1. So ask another node, and then the head's interfaces.
head=$(
    {
        on "${nodes[-1]}" getent ahostsv4 "${nodes[0]}" || true
        on "${nodes[0]}" hostname -I || true
    } | tr -s ' \t' '\n' | awk '/^[0-9.]+$/ && !/^(127|169\.254)\./ && !found++'
)
[ -n "$head" ] || fail "${nodes[0]} has no IPv4 address that other nodes can reach"

start() {
    on "$1" ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
}

wait_for_nodes() {
    local count="import ray; ray.init('$head:6379'); print(sum(n['Alive'] for n in ray.nodes()))"
    local deadline=$((SECONDS + 300)) up
    until up=$(timeout 120 python -c "$count" 2> /dev/null | tail -n 1) && [ "$up" = "$1" ]; do
        ((SECONDS < deadline)) || fail "only ${up:-0} of ${#nodes[@]} nodes joined Ray"
        sleep 2
    done
}

# Without a dashboard, Ray Train fills the log with warnings. /tmp/ray may be another user's.
start "${nodes[0]}" --head --node-ip-address="$head" --port=6379 --dashboard-host=127.0.0.1 \
    --temp-dir="/tmp/ray-$SLURM_JOB_ID"
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
    start "$node" --address="$head:6379"
done
wait_for_nodes "${#nodes[@]}"

warned='' cancelled=''
trap 'warned=1' USR1
trap 'cancelled=1' TERM
ctrdist train "$@" resources.address="$head:6379" &
trainer=$!
running() { kill -0 "$trainer" 2> /dev/null; }

while running && [ -z "$warned$cancelled" ]; do sleep 0.2 || true; done
if running; then
    kill -TERM "$trainer" || true # it saves, and exits with 1
    deadline=$((SECONDS + save_seconds))
    while running && ((SECONDS < deadline)); do sleep 0.2 || true; done
fi
# A save that hangs must not cost the requeue: the run goes on from the checkpoint before it.
status=1
running || { wait "$trainer" && status=0 || status=$?; }

# With 0 the run is finished, and with 2 the job is wrong. Slurm ends Ray.
if [[ $warned && ! $cancelled && $status != [02] ]]; then
    ((${SLURM_RESTART_COUNT:-0} < max_requeues)) ||
        fail "requeued $max_requeues times already; submit the job again to go on"
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
