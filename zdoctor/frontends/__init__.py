"""Frontends turn parsed files into the `Setup` that the framework reading them would run.

There is one module or package per framework, and `registry.py` lists them. `discover.find_setups`
is the entry point.
"""
