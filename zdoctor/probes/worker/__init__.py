"""What a probe asks of the ranks, beyond training."""
