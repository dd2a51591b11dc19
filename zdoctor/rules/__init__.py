"""The rules, which are functions from a Setup to findings, and the code that runs them."""
