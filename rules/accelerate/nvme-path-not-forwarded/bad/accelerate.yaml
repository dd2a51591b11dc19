distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: nvme
  offload_optimizer_nvme_path: swap
