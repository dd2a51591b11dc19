"""A file that exceeds the limits on size or nesting is reported, and does not pass."""

import pytest

import zdoctor

BOMB = "trainer: &a0 [x]\n" + "".join(f"k{n}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
# No line nests deeper than 50 levels, but each holds the one before it.
TOWER = "k0: &a0 x\n" + "".join(
    f"k{n + 1}: &a{n + 1} {'{k: ' * 50}*a{n}{'}' * 50}\n" for n in range(25)
)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("bomb.yaml", BOMB, "once aliases are expanded"),
        ("loop.yaml", "trainer: &a [*a]", "inside its own anchor"),
        ("tower.yaml", TOWER + "trainer: *a25", "nests deeper"),
        ("deep.yaml", "trainer: " + "[" * 500, "nests deeper"),
        ("deep.json", '{"zero_optimization": ' + "[" * 100_000, "nests deeper"),
        ("big.json", '{"zero_optimization": {}}' + " " * 2_000_000, "larger than 2 MB"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_past_the_limits_is_reported_as_not_checked(check, name, text, reason):
    with pytest.raises(zdoctor.UsageError, match=f"{name}: .*{reason}"):
        check({name: text})


def test_a_deep_neighbour_does_not_count_towards_an_alias(check):
    deep = f"{'[' * 90}{']' * 90}"
    text = f"a: {deep}\nb: &b [x]\nc: {'[' * 90}*b{']' * 90}\ntrainer: {{devices: 2}}"
    assert check({"fit.yaml": text}).unchecked == []
