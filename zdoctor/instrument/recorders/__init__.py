"""Observes what a running job does to its weights, its batches and its checkpoint state."""
