#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=2
srun python train.py
