#!/usr/bin/env bash
# Trains on several nodes, with one rank for each GPU. Submit it from the root of a checkout that all nodes share:
#
#   sbatch --nodes 4 --gpus-per-node 8 launch/train.slurm --model NAME --text FILE --checkpoint FOLDER
#
# Arguments go to train.py; settings are in setup.sh. A job that is restarted or requeued resumes from --checkpoint.
#SBATCH --job-name mxshard
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail
# Slurm runs a copy of this file, so its own path says nothing about the checkout's.
source "${SLURM_SUBMIT_DIR:?submit this file with sbatch}/launch/setup.sh"

set_up hf
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# Each restart gets a fresh store, without the addresses of the dead ranks.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec srun --kill-on-bad-exit "$python" -m torch.distributed.run \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC:-gpu}" --max-restarts "${RESTARTS:-0}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:${PORT:-29400}" \
    -- "$root/launch/train.py" "$@"
