"""Plain data that the other layers share. No I/O."""
