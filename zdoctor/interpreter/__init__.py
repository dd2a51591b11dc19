"""Abstract interpreters for Python and shell. They run no code and name no ML framework."""
