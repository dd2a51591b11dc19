"""Argument parsing, a module for each command."""
