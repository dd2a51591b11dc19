"""Files to trees that remember their lines and columns. Nothing in a file is ever run."""
