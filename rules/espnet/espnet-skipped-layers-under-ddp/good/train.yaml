encoder_conf:
  layer_drop_rate: 0.1
unused_parameters: true
max_epoch: 40
