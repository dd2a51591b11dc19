"""Writes docs/setup-reference.md from the docstrings and comments in zdoctor/model.

A test fails when the page is stale, and this script fails if an attribute of Setup has no comment.
"""

import ast
import inspect
from pathlib import Path

from zdoctor import plugin
from zdoctor.model import actions, launch, settings, setup, spec, values

ROOT = Path(__file__).parent.parent
SECTION = "--- "

HEAD = """\
<!-- Written by scripts/write_setup_reference.py from zdoctor/model/. -->
# Setup reference

A rule is a function that takes a `Setup`: one training job, whichever files it came from.
[The library page](library.md#rules-from-another-package) shows how to ship a rule as a plugin.

Most attributes have the type `Value[T]`, which is one of these:

| class | meaning |
|---|---|
| `Known` | The value is `.value`. `.at` is the line that sets it, or None for a default. |
| `Absent` | It is not set and has no default, or it does not apply to this framework. |
| `Auto` | It is `"auto"`, and nothing was found that fills it in. |
| `Unknown` | It cannot be determined from the files. `.needs` names the missing information. |

Test a value with the functions below rather than with `isinstance`, so that an unknown value
makes the rule undecided instead of silent.
"""


class Source:
    """A module's syntax tree, with the comment above each line."""

    def __init__(self, module):
        text = inspect.getsource(module)
        self.lines, self.tree = text.splitlines(), ast.parse(text)

    def comments(self, node):
        above = []
        for line in reversed(self.lines[: node.lineno - 1]):
            if not line.lstrip().startswith("#"):
                break
            above.insert(0, line.strip().removeprefix("# "))
        return above

    def classes(self):
        return [node for node in self.tree.body if isinstance(node, ast.ClassDef)]

    def literal(self, name):
        """Yield each string of a `Literal` alias, with its comment."""
        assignments = (node for node in self.tree.body if isinstance(node, ast.Assign))
        [alias] = (node for node in assignments if node.targets[0].id == name)
        for item in alias.value.slice.elts:
            yield item.value, " ".join(self.comments(item))


def code(node):
    return f"`{ast.unparse(node)}`".replace("'", '"')


def table(headings, rows):
    def line(cells):
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)]) + "\n"


def summary(docstring):
    return " ".join(docstring.partition("\n\n")[0].split())


def functions():
    names = (name for name in plugin.__all__ if inspect.isfunction(getattr(plugin, name)))
    rows = []
    for name in names:
        function = getattr(plugin, name)
        if function.__name__ == name:
            [node] = ast.parse(inspect.getsource(function)).body
            for argument in ast.walk(node.args):
                argument.annotation = None
            rows.append([f"`{name}({ast.unparse(node.args)})`", summary(inspect.getdoc(function))])
    return ["## Functions in `zdoctor.plugin`\n", table(["function", "meaning"], rows)]


def setup_attributes():
    source, sections = Source(setup), {}
    [cls] = (node for node in source.classes() if node.name == "Setup")
    [init] = (node for node in cls.body if getattr(node, "name", "") == "__init__")
    for node in init.body:
        comments = source.comments(node)
        if comments and comments[0].startswith(SECTION):
            rows = sections[comments.pop(0).removeprefix(SECTION)] = []
        if not comments:
            raise SystemExit(f"Setup.{node.target.attr} needs a comment above it.")
        rows.append([f"`{node.target.attr}`", code(node.annotation), " ".join(comments)])
    parts = ["## Attributes of `Setup`\n"]
    for title, rows in sections.items():
        parts += [f"### {title}\n", table(["attribute", "type", "meaning"], rows)]
    return parts


def literals():
    traits = ([f"`{name}`", text] for name, text in Source(setup).literal("Trait"))
    kinds = ([f"`{name}`", text] for name, text in Source(actions).literal("Kind"))
    engines, frameworks = (
        ", ".join(f"`{value}`" for value, _ in Source(setup).literal(name))
        for name in ("Engine", "Framework")
    )
    return [
        "## Frameworks and engines\n",
        f"A `Framework` is one of {frameworks}.\n",
        f"An `Engine` is one of {engines}. `fsdp` is FSDP1.\n",
        "## Traits\n",
        "`setup.trait(name)` returns a `Value` that is absent unless the code shows this:\n",
        table(["trait", "meaning"], traits),
        "## Kinds of action\n",
        "`setup.did(kind, *names)` returns the `Action`s of a kind, in order.\n",
        table(["kind", "meaning"], kinds),
    ]


def records():
    parts = ["## Classes\n"]
    for source in map(Source, (values, settings, actions, launch, setup, spec)):
        for cls in source.classes():
            if cls.name != "Setup" and (rows := [*members(source, cls)]):
                parts += [f"### {cls.name}\n", f"{summary(ast.get_docstring(cls))}\n"]
                parts.append(table(["name", "type", "meaning"], rows))
    return parts


def members(source, cls):
    for node in cls.body:
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            yield [f"`{node.target.id}`", code(node.annotation), " ".join(source.comments(node))]
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            arguments = ", ".join(argument.arg for argument in node.args.args[1:])
            name = node.name if node.decorator_list else f"{node.name}({arguments})"
            yield [f"`{name}`", code(node.returns), summary(ast.get_docstring(node))]


def render():
    page = "\n".join([HEAD, *functions(), *setup_attributes(), *literals(), *records()])
    return {ROOT / "docs" / "setup-reference.md": page}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
