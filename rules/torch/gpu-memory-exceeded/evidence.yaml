finding: {file: run.sh, line_has: "--gres"}
check: {gpus: 8}
source:
  package: torch
  file: torch/cuda/__init__.py
  has: "OutOfMemoryError = torch._C.OutOfMemoryError"
not_run: it needs GPUs
