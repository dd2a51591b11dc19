finding: {file: train.py, line_has: "load_in_4bit"}
not_run: >-
  it needs bitsandbytes. With bitsandbytes 0.51 on two CPU ranks, FSDP1 raised for integer storage, for 8 bits and for a
  storage dtype other than the model's. FSDP2 raised for 8 bits, and left 4-bit weights in integer storage unsharded.
source: {package: torch, file: torch/distributed/fsdp/_flat_param.py, has: "Cannot flatten integer dtype tensors"}
