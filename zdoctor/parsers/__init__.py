"""Parses files into trees that record lines and columns. Nothing in a file is ever executed."""
