#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node 8 \
    --rdzv_backend c10d --rdzv_endpoint "$head:29500" \
    train.py --output_dir out --deepspeed ds_config.json --bf16 \
    --per_device_train_batch_size 4 --learning_rate 2e-5 --max_grad_norm 0.5
