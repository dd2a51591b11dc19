use_deepspeed: true
deepspeed_config: ds_config.json
keep_nbest_models: 5
