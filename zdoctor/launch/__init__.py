"""Starts, watches and stops ranks. Nothing here imports torch."""
