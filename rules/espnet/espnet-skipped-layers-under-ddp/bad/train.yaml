encoder_conf:
  layer_drop_rate: 0.1
max_epoch: 40
