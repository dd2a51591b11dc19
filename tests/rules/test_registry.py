"""Built-in rules are discovered from the files in `zdoctor.rules.builtin`."""

import sys

import pytest
from support import write

from zdoctor.rules import builtin
from zdoctor.rules.registry import RULES, _builtin_rules


def rule_module(function_name):
    return f"""
        from zdoctor.rules.base import rule

        @rule("warning", "deepspeed")
        def {function_name}(setup):
            "A rule that finds nothing."
            yield from ()
    """


@pytest.fixture
def discover(tmp_path, monkeypatch):
    """Return a function that adds files to the `builtin` package and discovers the rules again."""
    monkeypatch.setattr(builtin, "__path__", [*builtin.__path__, str(tmp_path)])
    modules, attributes = set(sys.modules), set(vars(builtin))

    def run(files):
        write(tmp_path, files)
        return _builtin_rules()

    yield run
    for name in sys.modules.keys() - modules:
        if name.startswith(f"{builtin.__name__}."):
            del sys.modules[name]
    for name in vars(builtin).keys() - attributes:
        delattr(builtin, name)


@pytest.mark.parametrize(
    "files",
    [
        {"extra.py": rule_module("new_rule")},
        {"extra/__init__.py": "", "extra/topic.py": rule_module("new_rule")},
    ],
    ids=["module", "subpackage"],
)
def test_a_new_file_is_discovered_without_being_listed(discover, files):
    rules = discover(files)
    assert rules.keys() == {*RULES, "new-rule"}
    assert rules["new-rule"].evidence == "rules/deepspeed/new-rule"


def test_a_duplicate_rule_name_is_rejected(discover):
    with pytest.raises(RuntimeError, match="defines a second rule named unknown-key"):
        discover({"extra.py": rule_module("unknown_key")})


def test_importing_a_rule_into_another_module_is_not_a_duplicate(discover):
    assert discover({"extra.py": "from zdoctor.rules.builtin.keys import unknown_key"}) == RULES
