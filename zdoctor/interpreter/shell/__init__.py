"""Follows a shell script without running it, and lists its commands with their words expanded."""
