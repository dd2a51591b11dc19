"""The command line. Each command's module has `add_arguments`, `run` and `EXAMPLES`."""
