"""Results as text and JSON. A report sees only the model."""
