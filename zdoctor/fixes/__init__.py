"""Makes the edits that rules ask for, in the text of JSON and YAML files."""
