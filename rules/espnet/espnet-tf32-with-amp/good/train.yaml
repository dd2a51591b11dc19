use_tf32: true
max_epoch: 40
