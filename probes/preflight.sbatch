#!/usr/bin/env bash
# Probes every GPU of an allocation, and starts the job only if the probe passes.
#   sbatch preflight.sbatch config.yaml /shared/checkpoints python train.py --config config.yaml
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
set -euo pipefail

setup=${1:?usage: sbatch preflight.sbatch SETUP CHECKPOINT_FOLDER COMMAND...}
checkpoints=${2:?give the folder that the job saves to}
shift 2

zdoctor check "$setup" --gpus "$SLURM_NTASKS" --nodes "$SLURM_NNODES"
# One task for each GPU. Only rank 0 writes the report.
srun zdoctor probe "$setup" --timeout 600 --checkpoint-dir "$checkpoints" \
    --log-dir "probe-logs-$SLURM_JOB_ID" --also "html=probe-$SLURM_JOB_ID.html"
srun "$@"
