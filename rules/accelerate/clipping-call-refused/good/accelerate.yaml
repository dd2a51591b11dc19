distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 2
  gradient_clipping: 0.5
