"""Plain data classes that the other packages share. Nothing here reads or writes a file."""
