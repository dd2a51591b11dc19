finding: {file: train.py, line_has: "save_hyperparameters"}
bad: {raises: "cannot pickle 'torch._C._distributed_c10d.ProcessGroup'"}
good: {prints: "stage: 2"}
