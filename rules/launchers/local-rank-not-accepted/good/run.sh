deepspeed --num_gpus 2 --no_local_rank train.py
