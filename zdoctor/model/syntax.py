"""Names in Python syntax trees, which both the check and the code inside a rank look for."""

import ast


def last_name(node: ast.AST) -> str:
    """Return `c` for `c` and for `a.b.c`, and "" for any other expression."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def callee_name(node: ast.AST) -> str:
    """Return the last name of a call's function, or of the expression itself if it is no call."""
    return last_name(node.func if isinstance(node, ast.Call) else node)
