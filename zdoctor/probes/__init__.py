"""Short runs of the reference trainer, and the checks on them."""
