"""Hugging Face's Trainer: its arguments in Python, as flags, and in the YAML of other tools."""
