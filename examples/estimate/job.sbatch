#!/bin/bash
#SBATCH --nodes=1
#SBATCH --gres=gpu:a100_80gb:8
#SBATCH --mem=500G

torchrun --nproc-per-node 8 train.py
