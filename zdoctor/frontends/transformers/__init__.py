"""The Transformers frontend: training arguments in Python, as flags, and in YAML recipes."""
