#!/bin/bash
set -e
#SBATCH --gpus-per-node=2
torchrun --nproc_per_node 2 train.py
