#!/bin/bash
# Starts Ray on the allocation and trains. ctrdist must be on PATH, on a disk that all nodes mount.
#   sbatch cluster/slurm.sh JOB [key=value ...]
#SBATCH --job-name=ctrdist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:TERM@300
set -euo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')

start() {
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
}

start "${nodes[0]}" --head --node-ip-address="$head" --port=6379 --include-dashboard=false
for node in "${nodes[@]:1}"; do
    start "$node" --address="$head:6379"
done

for _ in $(seq 60); do
    up=$(python -c "import ray; ray.init('$head:6379'); print(len(ray.nodes()))" 2>/dev/null) || up=0
    if [ "$up" = "${#nodes[@]}" ]; then
        # With exec, Slurm's warning of the time limit reaches ctrdist, which saves. Slurm ends Ray.
        exec ctrdist train "$@" resources.address="$head:6379"
    fi
    sleep 5
done
echo "only $up of ${#nodes[@]} nodes joined Ray" >&2
exit 1
