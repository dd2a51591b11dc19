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

gpus=$((SLURM_NNODES * ${SLURM_GPUS_ON_NODE:-8}))
zdoctor check "$setup" --gpus "$gpus" --nodes "$SLURM_NNODES"
# The probe uses every GPU of the allocation, and fails if it cannot see one. Only rank 0 writes the
# report, so a task that gives up early must not end the step.
SLURM_KILL_BAD_EXIT=0 srun zdoctor probe "$setup" --timeout 600 --checkpoint-dir "$checkpoints" \
    --gpus "$gpus" --log-dir "probe-logs-$SLURM_JOB_ID" --also "html=probe-$SLURM_JOB_ID.html"
srun "$@"
