"""Hypothesis strategies that generate small configs."""

from hypothesis import settings
from hypothesis import strategies as st

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
KEYS = st.sampled_from(["a", "bb", "stage", "lr", "x_y", "é"])
SCALARS = st.sampled_from([0, 7, -1.5, 1e-08, True, None, "auto", "no", "a # b", "1e3", "é, ]", ""])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
CONFIGS = st.dictionaries(KEYS, VALUES, min_size=2, max_size=4)
