"""Edits of JSON and YAML text, validated against the parsers that the frameworks use."""

import copy
import json
import re

import hjson
import pytest
import yaml
from config_strategies import CONFIGS, SEEDED, VALUES
from hypothesis import given
from hypothesis import strategies as st

from zdoctor.fixes.edits import apply_edits
from zdoctor.fixes.source import CannotFix
from zdoctor.frontends.read import lookup
from zdoctor.model import autofix
from zdoctor.model.values import Location
from zdoctor.parsers.dialects import parse_as

STYLES = {
    "one line": ("c.json", lambda data: json.dumps(data)),
    "tabs": ("c.json", lambda data: json.dumps(data, indent="\t", ensure_ascii=False)),
    "commented": ("c.json", lambda data: commented(json.dumps(data, indent=4), "//")),
    "trailing commas": (
        "c.json",
        lambda data: re.sub(r"\n(?=\s*[]}])", ",\n", json.dumps(data, indent=2)),
    ),
    "hjson": ("c.hjson", lambda data: hjson.dumps(data)),
    "block": ("c.yaml", lambda data: commented(yaml.dump(data, allow_unicode=True), "#")),
    "mixed": ("c.yaml", lambda data: yaml.dump(data, default_flow_style=None, indent=4)),
    "flow": ("c.yaml", lambda data: yaml.dump(data, default_flow_style=True, width=30)),
}


def commented(text, marker):
    lines = enumerate(text.splitlines())
    return "".join(f"{line}  {marker} note{n}\n" if n % 3 else f"{line}\n" for n, line in lines)


def load(path, data):
    text = data.decode("utf-8-sig")
    return (
        yaml.safe_load(text)
        if path.endswith(".yaml")
        else json.loads(json.dumps(hjson.loads(text)))
    )


def at(path, text, dotted):
    tree = parse_as(text.replace("\r\n", "\n"), path, "yaml" if "yaml" in path else "hjson")
    return lookup(tree, dotted).at


def dotted_keys(data, above=()):
    for key, value in data.items():
        yield (*above, key)
        if isinstance(value, dict):
            yield from dotted_keys(value, (*above, key))


def section_of(data, keys):
    for key in keys[:-1]:
        data = data.setdefault(key, {})
    return data


@pytest.mark.parametrize("style", STYLES)
@SEEDED
@given(config=CONFIGS, value=VALUES, crlf=st.booleans(), choose=st.data())
def test_an_edit_changes_its_own_data_and_nothing_else(style, config, value, crlf, choose):
    path, dump = STYLES[style]
    text = dump(config).rstrip("\n") + choose.draw(st.sampled_from(["", "\n"]))
    text = choose.draw(st.sampled_from(["", "\ufeff"])) + text.replace(
        "\n", "\r\n" if crlf else "\n"
    )
    expected = copy.deepcopy(load(path, text.encode()))
    keys = choose.draw(st.sampled_from(list(dotted_keys(expected))))
    dotted, section, location = (
        ".".join(keys),
        section_of(expected, keys),
        at(path, text, ".".join(keys)),
    )
    new = choose.draw(st.sampled_from([("new",), ("fresh", "inner", "new"), (*keys[:-1], "new")]))
    action = choose.draw(st.sampled_from(["assign", "put", "beside", "remove", "move"]))
    if action == "assign":
        edit, section[keys[-1]] = autofix.assign(location, dotted, value), value
    elif action == "put":
        edit = autofix.put(Location(path), ".".join(new), value)
        section_of(expected, new)["new"] = value
    elif action == "beside":
        edit, section["new"] = autofix.put_beside(location, keys[-1], "new", value), value
    elif action == "remove":
        edit, _ = autofix.remove(location, dotted), section.pop(keys[-1])
    else:
        edit = autofix.move(location, dotted, ".".join(new))
        section_of(expected, new)["new"] = section.pop(keys[-1])

    try:
        result = apply_edits(path, text.encode(), [edit])
    except CannotFix as reason:
        # Comments can be lost only when a value that contains them is replaced.
        assert (action, str(reason)) == ("assign", "the fix would delete a comment")
        return
    after = result.decode()
    assert load(path, result) == expected
    assert sorted(re.findall(r"note\d+", after)) == sorted(re.findall(r"note\d+", text))
    assert (after[0] == "\ufeff", after[-1] == "\n") == (text[0] == "\ufeff", text[-1] == "\n")
    assert after.count("\r\n") == after.count("\n") * ("\r" in text)
    if style in ("one line", "tabs"):
        json.loads(after.lstrip("\ufeff"))


def change(path, text, make, dotted, *more):
    return apply_edits(path, text.encode(), [make(at(path, text, dotted), dotted, *more)]).decode()


@pytest.mark.parametrize(
    ("path", "before", "edit", "after"),
    [
        ("c.yaml", "a: 'x'  # why\nb: 1\n", (autofix.assign, "a", "y"), "a: 'y'  # why\nb: 1\n"),
        ("c.yaml", "a: &n 1\n", (autofix.assign, "a", 1e-4), "a: &n 0.0001\n"),
        ("c.yaml", "a: 1 # why\nb: 1\n", (autofix.remove, "a"), "# why\nb: 1\n"),
        ("c.yaml", "s:\n  a: 1\nb: 1", (autofix.remove, "s.a"), "s: {}\nb: 1"),
        ("c.yaml", "a: 1\r\nb: 2\nc: 3\r\n", (autofix.remove, "b"), "a: 1\r\nc: 3\r\n"),
        (
            "c.yaml",
            "s:\n    k: 1\n# on a\na:  # section\n    b: 0x10  # hex\n",
            (autofix.move, "a", "s.a"),
            "s:\n    k: 1\n    a:  # section\n        b: 0x10  # hex\n# on a\n",
        ),
        (
            "c.json",
            '{\n  "z": {\n    "a": 1 // one\n  },\n  "n": 5e8 // big\n}',
            (autofix.move, "n", "z.n"),
            '{\n  "z": {\n    "a": 1, // one\n    "n": 5e8  // big\n  }\n}',
        ),
        ("c.json", "a: False,\nb: 1\n", (autofix.assign, "a", False), "a: false,\nb: 1\n"),
        ("c.json", '{"a": 1, "b": 2, "a": 1}', (autofix.unite, "a"), '{"a": 1, "b": 2}'),
        (
            "c.yaml",
            "s:\n  a: 1\n  d: {x: 1}\nt: 0\ns:\n  a: 2\n  d: {y: 2}\n",
            (autofix.unite, "s"),
            "t: 0\ns:\n  a: 2\n  d: {y: 2, x: 1}\n",
        ),
        (
            "c.yaml",
            "base: &b {k: 1}\ns:\n  <<: *b\n  a: 1\n",
            (autofix.put_beside, "s.a", "k", 2),
            "base: &b {k: 1}\ns:\n  <<: *b\n  a: 1\n  k: 2\n",
        ),
    ],
)
def test_the_layout_is_kept(path, before, edit, after):
    assert change(path, before, *edit) == after


def test_nan_is_not_read_as_an_unquoted_hjson_string():
    edit = autofix.remove(Location("c.json", 1, 12), "b")
    assert apply_edits("c.json", b'{"a": NaN, "b": 1}', [edit]) == b'{"a": NaN}'


@pytest.mark.parametrize(
    ("text", "edit"),
    [
        ("a: &n 1\nb: *n\n", (autofix.assign, "a", 2)),
        ("a: &n 1\nb: *n\n", (autofix.remove, "a")),
        ("s: &s {a: 1}\nt: *s\n", (autofix.move, "s.a", "s.b")),
        ("s: &s {a: 1}\nt: {<<: *s}\n", (autofix.assign, "t.a", 2)),
        ("s: &s {a: 1}\nt: {<<: *s, a: 2}\n", (autofix.remove, "t.a")),
        ("s: &s {a: 1}\nt: *s\nk: 1\n", (autofix.move, "k", "t.k")),
        ("s: &s {z: {a: 1}}\nt: {<<: *s, k: 1}\n", (autofix.move, "t.k", "t.z.k")),
    ],
)
def test_a_value_shared_through_a_yaml_anchor_is_not_edited(text, edit):
    with pytest.raises(CannotFix, match="anchor"):
        change("c.yaml", text, *edit)
