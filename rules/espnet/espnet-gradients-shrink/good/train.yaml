use_deepspeed: true
deepspeed_config: ds_config.json
