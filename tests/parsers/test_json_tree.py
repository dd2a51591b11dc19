"""The JSON and Hjson parser, validated against `json` and `hjson`."""

import json

import hjson
from hypothesis import given
from hypothesis import strategies as st
from parsing import data, documents, outcome, quick

from zdoctor.parsers.json_tree import parse_json
from zdoctor.parsers.tree import Unparsable


@quick
@given(documents, st.sampled_from([None, 2, "\t"]))
def test_json_returns_the_same_data_and_the_location_of_each_key(document, indent):
    text = json.dumps(document, indent=indent, ensure_ascii=False)
    root = parse_json(text, "f", strict=True)
    assert data(root) == document
    for key, entry in root.entries():
        assert text.split("\n")[entry.at.line - 1][entry.at.column - 1 :].startswith(f'"{key}"')


@quick
@given(st.lists(st.sampled_from([*"{}[],:\"'#\n ", "a", "1", "1e999", "//", "/*", "'''", "null"])))
def test_hjson_is_rejected_exactly_when_deepspeeds_parser_rejects_it(pieces):
    text = "{" + "".join(pieces)
    ours = outcome(lambda: data(parse_json(text, "f", strict=False)), Unparsable)
    assert ours == outcome(lambda: hjson.loads(text), Exception)


def test_strict_json_accepts_nan_and_infinity_as_pythons_parser_does():
    root = parse_json('{"a": NaN, "b": -Infinity, "c": 1e999, "d": 2}', "f", strict=True)
    assert (root.node("d").value, root.get("d").at.column) == (2, 40)
