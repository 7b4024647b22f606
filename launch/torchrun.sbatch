#!/bin/bash
# One torchrun on each node. Activate your Python environment, then: sbatch launch/torchrun.sbatch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
RANKS_PER_NODE=8
TRAIN=(launch/train.py --model openai-community/gpt2 --config launch/zero3.json --output runs/gpt2)
# Nothing below needs changing.

set -eu
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((10000 + SLURM_JOB_ID % 5000))  # Jobs that share a node get different ones.

# Most clusters signal only a task's first process, and torchrun would die of SIGUSR1. So a shell hands it to the ranks.
on_each_node() {
    (trap '' USR1 && exec torchrun --node-rank "$SLURM_NODEID" "$@") &
    launcher=$!
    trap 'pkill -USR1 -P "$launcher"' USR1
    trap 'kill "$launcher"' INT TERM
    while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done  # Each signal ends a wait.
    wait "$launcher"
}

srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit \
    bash -c "$(declare -f on_each_node); on_each_node \"\$@\"" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$RANKS_PER_NODE" \
    --master-addr "$first_node" --master-port "$port" "${TRAIN[@]}"
