#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=1
srun python train.py
