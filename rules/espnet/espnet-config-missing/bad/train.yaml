use_deepspeed: true
