"""The frontend for TRL. Its trainers share the rest with the Transformers frontend."""
