finding: {file: train.py, line_has: "all_reduce"}
source:
  package: torch
  file: torch/distributed/distributed_c10d.py
  has: "NCCL: [\"cuda\"]"
not_run: it needs GPUs
