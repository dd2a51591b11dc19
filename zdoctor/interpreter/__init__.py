"""Abstract interpreters for Python and shell.

They work out what a script would do without running any of it. Knowledge of the ML frameworks
belongs in `zdoctor.frontends`, which builds on these packages.
"""
