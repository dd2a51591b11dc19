"""Generated documents and helpers for comparing our parsers with the frameworks' parsers."""

from hypothesis import settings
from hypothesis import strategies as st

from zdoctor.parsers.tree import Map, Seq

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
        return "rejected"
