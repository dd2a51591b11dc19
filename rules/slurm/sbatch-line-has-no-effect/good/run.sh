#!/bin/bash
#SBATCH --gpus-per-node=2
set -e
torchrun --nproc_per_node 2 train.py
