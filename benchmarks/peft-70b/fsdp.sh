accelerate launch --num_processes 8 --mixed_precision bf16 --use_fsdp \
    --fsdp_sharding_strategy FULL_SHARD --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP \
    --fsdp_state_dict_type SHARDED_STATE_DICT --fsdp_cpu_ram_efficient_loading true \
    train.py --output_dir out --bf16 --gradient_checkpointing "$@"
