use_tf32: true
use_amp: true
max_epoch: 40
