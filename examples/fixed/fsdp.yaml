trainer:
  devices: 8
  strategy: fsdp
  precision: bf16-mixed
  gradient_clip_val: 1.0
  gradient_clip_algorithm: value
