use_deepspeed: true
deepspeed_config: ds_config.json
max_epoch: 100
keep_nbest_models: 5
