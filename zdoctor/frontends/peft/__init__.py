"""The frontend for PEFT adapters."""
