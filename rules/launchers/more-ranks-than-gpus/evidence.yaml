finding: {file: run.sh, line_has: "nproc"}
source:
  package: torch
  file: torch/distributed/run.py
  has: "return int(nproc_per_node)"
not_run: it needs GPUs
