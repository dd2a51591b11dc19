"""The libraries that build a command line from a signature, such as Fire and tyro."""
