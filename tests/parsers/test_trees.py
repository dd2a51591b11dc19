"""The JSON and YAML readers, against the parsers that the frameworks use."""

import json

import hjson
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import zdoctor
from zdoctor.parsers.json_tree import parse_json
from zdoctor.parsers.tree import Map, Refused, Seq, Unparsable
from zdoctor.parsers.yaml_tree import parse_yaml

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
keys = st.text("abc_ é", min_size=1, max_size=5)
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8)
values = st.recursive(scalars, lambda s: st.lists(s) | st.dictionaries(keys, s), max_leaves=10)
documents = st.dictionaries(keys, values, max_size=4)


def data(node):
    if isinstance(node, Map):
        return {key: data(entry.node) for key, entry in node.entries()}
    return [data(item) for item in node.items] if isinstance(node, Seq) else node.value


def outcome(parse, errors):
    try:
        return parse()
    except errors:
        return "refused"


@quick
@given(documents, st.sampled_from([None, 2, "\t"]))
def test_json_gives_the_same_data_and_the_place_of_each_key(document, indent):
    text = json.dumps(document, indent=indent, ensure_ascii=False)
    root = parse_json(text, "f", strict=True)
    assert data(root) == document
    for key, entry in root.entries():
        assert text.split("\n")[entry.at.line - 1][entry.at.column - 1 :].startswith(f'"{key}"')


@quick
@given(documents)
def test_yaml_gives_the_same_data(document):
    text = yaml.safe_dump(document)
    assert data(parse_yaml(text, "f", exponents=False)) == yaml.safe_load(text)


@quick
@given(st.lists(st.sampled_from([*"{}[],:\"'#\n ", "a", "1", "1e999", "//", "/*", "'''", "null"])))
def test_hjson_is_refused_just_where_deepspeeds_parser_refuses_it(pieces):
    text = "{" + "".join(pieces)
    ours = outcome(lambda: data(parse_json(text, "f", strict=False)), Unparsable)
    assert ours == outcome(lambda: hjson.loads(text), Exception)


@quick
@given(
    st.lists(st.sampled_from([*"{}[],\n\t'", "a", ": ", "- ", "1", "&x ", "*x", "!!int ", "<<"]))
)
def test_any_yaml_is_read_or_named_as_the_cause(pieces):
    text = "".join(pieces)
    try:
        parse_yaml(text, "f")
    except Unparsable as error:
        assert 1 <= error.at.line <= text.count("\n") + 2
        assert outcome(lambda: yaml.load(text, yaml.CSafeLoader), Exception) == "refused"
    except Refused:
        assert "*x" in text


def test_strict_json_takes_what_pythons_parser_takes():
    root = parse_json('{"a": NaN, "b": -Infinity, "c": 1e999, "d": 2}', "f", strict=True)
    assert (root.node("d").value, root.get("d").at.column) == (2, 40)


@pytest.mark.parametrize(
    ("text", "cause"), [("a:\n\tb: 1", "near a tab"), ("a:\xa01\nb: 2", "near a no-break space")]
)
def test_a_character_that_looks_like_a_space_is_named(text, cause):
    with pytest.raises(Unparsable, match=cause):
        parse_yaml(text, "f")


BOMB = "trainer: &a0 [x]\n" + "".join(f"k{n}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("bomb.yaml", BOMB, "once aliases are expanded"),
        ("loop.yaml", "trainer: &a [*a]", "inside its own anchor"),
        ("deep.yaml", "trainer: " + "[" * 500, "nests deeper"),
        ("deep.json", '{"zero_optimization": ' + "[" * 100_000, "nests deeper"),
        ("big.json", '{"zero_optimization": {}}' + " " * 2_000_000, "larger than 2 MB"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_past_the_limits_is_refused_not_passed(check, name, text, reason):
    with pytest.raises(zdoctor.UsageError, match=f"{name}: .*{reason}"):
        check({name: text})
