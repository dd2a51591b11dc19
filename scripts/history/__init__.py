"""Reads what each release of a framework accepts from its source. See ../write_history.py."""
