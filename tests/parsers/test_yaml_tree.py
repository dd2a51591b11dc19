"""The YAML parser, validated against PyYAML."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from parsing import data, documents, outcome, quick

from zdoctor.parsers.tree import NotAnalyzed, Unparsable
from zdoctor.parsers.yaml_tree import parse_yaml


@quick
@given(documents)
def test_yaml_returns_the_same_data(document):
    text = yaml.safe_dump(document)
    assert data(parse_yaml(text, "f", exponents=False)) == yaml.safe_load(text)


@quick
@given(
    st.lists(st.sampled_from([*"{}[],\n\t'", "a", ": ", "- ", "1", "&x ", "*x", "!!int ", "<<"]))
)
def test_any_yaml_is_parsed_or_rejected_with_a_location(pieces):
    text = "".join(pieces)
    try:
        parse_yaml(text, "f")
    except Unparsable as error:
        assert 1 <= error.at.line <= text.count("\n") + 2
        assert outcome(lambda: yaml.load(text, yaml.CSafeLoader), Exception) == "rejected"
    except NotAnalyzed:
        assert "*x" in text


@pytest.mark.parametrize(
    ("text", "cause"), [("a:\n\tb: 1", "near a tab"), ("a:\xa01\nb: 2", "near a no-break space")]
)
def test_a_character_that_looks_like_a_space_is_named(text, cause):
    with pytest.raises(Unparsable, match=cause):
        parse_yaml(text, "f")
