torchrun --nproc_per_node 2 python train.py
