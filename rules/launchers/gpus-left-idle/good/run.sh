#!/bin/bash
#SBATCH --gpus-per-node=8
torchrun --nproc_per_node 8 train.py
