"""Torch itself: modules, loaders, ranks and the training loop, under any framework or none."""
