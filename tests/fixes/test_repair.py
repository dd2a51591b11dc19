"""Correcting the syntax and encoding of a file that cannot be parsed."""

import json

import pytest
from config_strategies import CONFIGS, SEEDED
from hypothesis import given

from zdoctor.fixes.edits import apply_edits
from zdoctor.fixes.source import CannotFix
from zdoctor.model import autofix
from zdoctor.model.values import Location


def repair(path, text, drops_comments=False):
    edit = autofix.repair(Location(path), drops_comments)
    return apply_edits(path, text if isinstance(text, bytes) else text.encode(), [edit]).decode()


@SEEDED
@given(config=CONFIGS)
def test_a_python_dictionary_becomes_the_json_that_it_means(config):
    assert json.loads(repair("c.json", repr(config)[:-1] + ",}")) == config


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("c.json", '\ufeff{"a": [1,],\r\n "b": ",]",\r\n}', '{"a": [1],\r\n "b": ",]"\r\n}'),
        ("c.json", '{a: 1 // one\n "b": 2}', '{"a": 1, // one\n "b": 2}'),
        ("c.json", '{"a": "é"}'.encode("utf-16"), '{"a": "é"}'),
        ("c.yaml", "s:\n\ta: 1\n\tb:\n\t\tc: 'x\ty'\n", "s:\n  a: 1\n  b:\n    c: 'x\ty'\n"),
        ("c.yaml", "s:\n\ta: 1\n    b: 2\n", "s:\n    a: 1\n    b: 2\n"),
        ("c.yaml", "s:\n\xa0\xa0a:\xa01\n", "s:\n  a: 1\n"),
    ],
)
def test_unambiguous_syntax_errors_are_corrected(path, before, after):
    assert repair(path, before) == after


def test_comments_are_removed_on_request():
    text = '{\n  // why\n  "url": "http://x" /* a */ # b\n}\n'
    assert repair("c.json", text, drops_comments=True) == '{\n  "url": "http://x"\n}\n'


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("c.json", '{"a": 1 000,}'),
        ("c.json", '{"a": {"b": 1,}'),
        ("c.json", '{"a": auto,}'),
        ("c.yaml", "s:\n  a:\n\tb: 1\n"),
    ],
)
def test_an_ambiguous_syntax_error_is_not_repaired(path, text):
    with pytest.raises(CannotFix):
        repair(path, text)
