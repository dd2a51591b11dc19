"""Plain data classes that the other packages share. Nothing here reads or writes a file.

The modules with many NamedTuples leave out `from __future__ import annotations`. With it, `typing`
compiles each field's annotation on import, which adds to the start-up time of every check.
"""
