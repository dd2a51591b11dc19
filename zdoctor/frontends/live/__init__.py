"""Live trainers. Their objects become the interpreter's, so the other frontends read them."""
