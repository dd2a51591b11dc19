finding: {file: train.py, line_has: "set_device"}
check: {gpus: 4}
source:
  package: torch
  file: torch/distributed/run.py
  has: "the ``device_ids`` needs to be"
not_run: it needs two nodes with GPUs
