batch_type: sorted
batch_size: 2
max_epoch: 40
