#!/bin/bash
# Decays one fork: sbatch examples/decay.sbatch examples/sharded.py forks/NAME
# Ask for as many GPUs as the trunk had, so that the batch is the same.
#SBATCH --job-name=decay
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
set -euo pipefail

script=$1
fork=$2
# If the nodes cannot reach MLflow the point waits here, for `sl-tracker sync` on a login node.
export SL_TRACKER_SPOOL=${SL_TRACKER_SPOOL:-$PWD/spool}
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

srun bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_NNODES" \
    --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --master-addr="${nodes%%$'\n'*}" \
    --master-port="${MASTER_PORT:-29500}" \
    "$script" --fork "$fork"
