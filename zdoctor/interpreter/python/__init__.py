"""Follows a Python program through its syntax tree, to learn what it would pass to a framework.

Nothing is imported or executed. What cannot be known becomes Opaque, both sides of an unknown
condition are followed, and the work is bounded.
"""
