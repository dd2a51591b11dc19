finding: {file: train.py, line_has: "float16"}
source:
  package: torch
  file: torch/amp/grad_scaler.py
  has: "Attempting to unscale FP16 gradients"
not_run: the loss scaler is used only on GPUs
