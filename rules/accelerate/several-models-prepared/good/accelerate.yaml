distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 2
