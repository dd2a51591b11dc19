deepspeed --hostfile hosts train.py
