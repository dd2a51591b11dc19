"""The reference trainer. `devices`, `driver` and `store` run outside the ranks, without torch."""
