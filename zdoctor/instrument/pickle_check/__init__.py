"""Tries a live trainer's checkpoint part by part, without copying a tensor or writing a file."""
