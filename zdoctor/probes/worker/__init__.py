"""The tasks that run inside a probe's ranks."""
