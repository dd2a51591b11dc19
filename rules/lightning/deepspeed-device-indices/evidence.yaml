finding: {file: train.py, line_has: "devices"}
source:
  package: lightning
  file: lightning/fabric/strategies/deepspeed.py
  has: "don't match the local rank values of processes"
not_run: it needs GPUs
