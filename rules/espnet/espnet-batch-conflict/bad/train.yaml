use_deepspeed: true
deepspeed_config: ds_config.json
batch_type: sorted
batch_size: 32
