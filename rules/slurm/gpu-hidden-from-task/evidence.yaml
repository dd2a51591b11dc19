finding: {file: train.py, line_has: "set_device"}
not_run: it needs a SLURM cluster with GPUs
