"""Accelerate: its config file, `accelerate launch`, and scripts that make an Accelerator."""
