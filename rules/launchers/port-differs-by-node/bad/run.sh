#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
head=$(scontrol show hostnames | head -n 1)
export head
srun bash -c 'torchrun --nnodes 2 --nproc_per_node 2 --node_rank $SLURM_NODEID \
  --master_addr $head --master_port $((20000 + RANDOM % 9999)) train.py'
