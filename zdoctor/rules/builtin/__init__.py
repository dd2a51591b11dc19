"""The built-in rules, one module per topic. A new module here is found without being listed."""
