"""The frontend for zdoctor's own trainer config, and the DeepSpeed config that it may name."""
