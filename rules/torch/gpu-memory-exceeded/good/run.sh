#!/bin/bash
#SBATCH --nodes=1
#SBATCH --gres=gpu:a100_40gb:8

torchrun --nproc-per-node 8 train.py
