batch_type: sorted
batch_size: 1
max_epoch: 40
