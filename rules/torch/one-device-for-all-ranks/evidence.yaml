finding: {file: train.py, line_has: "set_device"}
source:
  package: torch
  file: torch/nn/parallel/distributed.py
  has: "that each process exclusively works on a"
not_run: it needs GPUs
