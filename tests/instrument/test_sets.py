"""Which conversions of a set a rehearsal may reorder."""

import ast

import pytest

from zdoctor.instrument.shorten.sets import sorted_at_once


@pytest.mark.parametrize(
    ("code", "is_sorted"),
    [
        ("labels = sorted(list(names))", True),
        ("labels = numpy.sort(list(names))", True),
        ("labels = list(names)\nprint()\n\nlabels.sort(key=len)", True),
        ("self.labels = list(names); self.labels = sorted(self.labels)", True),
        ("unsorted = list(names)  # sort", False),
        ("labels = list(names)\nrows.sort()", False),
        ("labels = list(names)\nids = dict(enumerate(labels))\nlabels.sort()", False),
    ],
)
def test_a_list_is_exempt_only_if_its_first_use_sorts_it(code, is_sorted):
    assert ("list(names)" in map(ast.unparse, sorted_at_once(ast.parse(code)))) == is_sorted
