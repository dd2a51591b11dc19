"""DeepSpeed: its config, and scripts that call `deepspeed.initialize` themselves."""
