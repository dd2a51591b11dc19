distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_auto_wrap_policy: SIZE_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: false
  fsdp_sync_module_states: false
  fsdp_sharding_strategy: SHARD_GRAD_OP
