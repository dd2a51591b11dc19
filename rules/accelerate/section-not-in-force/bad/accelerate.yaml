distributed_type: MULTI_GPU
num_processes: 2
deepspeed_config:
  zero_stage: 2
