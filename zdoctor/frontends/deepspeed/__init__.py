"""The DeepSpeed frontend: JSON configs, and scripts that call `deepspeed.initialize` directly."""
