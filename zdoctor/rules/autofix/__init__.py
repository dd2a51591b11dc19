"""Builds the autofixes that are too long to write inside their rule."""
