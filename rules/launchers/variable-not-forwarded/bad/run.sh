export HF_HOME=cache
deepspeed --hostfile hosts train.py
