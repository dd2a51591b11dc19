"""The Accelerate frontend: its config file, `accelerate launch`, and the `Accelerator` class."""
