"""zdoctor's own trainer config: its keys, and the DeepSpeed config that it may name."""
