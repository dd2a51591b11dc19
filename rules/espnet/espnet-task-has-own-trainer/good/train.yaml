use_deepspeed: false
deepspeed_config: ds_config.json
