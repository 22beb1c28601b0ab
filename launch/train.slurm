#!/usr/bin/env bash
# Trains on several nodes, with one rank for each GPU. From the root of a checkout that all nodes share:
#
#   bash launch/setup.sh    # once, on a node that can reach the package index
#   sbatch --nodes 4 --gpus-per-node 8 launch/train.slurm --model NAME --text FILE --batch 256 --checkpoint FOLDER
#
# Arguments go to train.py; settings are in setup.sh. A job that is restarted or requeued resumes from --checkpoint.
# PORT sets the rendezvous port. Triton's cache is on each node's disk, unless TRITON_CACHE_DIR is set.
# To restart on several nodes without this wrapper, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1.
#SBATCH --job-name mxshard
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# Slurm runs a copy of this file, so its own path says nothing about the checkout's.
source "${SLURM_SUBMIT_DIR:?submit this file with sbatch}/launch/setup.sh"

require hf
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# Triton's default cache is in the home folder, where the ranks of all nodes would write the same files at once.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${SLURM_TMPDIR:-/tmp}/mxshard-triton-$UID-$SLURM_JOB_ID}
# Each restart gets a fresh store, without the addresses of the dead ranks.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec srun --kill-on-bad-exit "$python" -m torch.distributed.run \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC:-gpu}" --max-restarts "${RESTARTS:-0}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:${PORT:-29400}" \
    -- "$root/launch/train.py" "$@"
