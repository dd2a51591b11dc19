"""The reference trainer. `session` and `serving` run outside the ranks, and `rank` within them."""
