#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
head=$(scontrol show hostnames | head -n 1)
srun bash -c "torchrun --nnodes 2 --nproc_per_node 2 --master_addr $head \
  --node_rank \$SLURM_NODEID train.py"
