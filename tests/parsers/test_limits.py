"""A file that exceeds the limits on size or nesting is reported, and does not pass."""

import pytest

import zdoctor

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
def test_a_file_past_the_limits_is_reported_as_not_checked(check, name, text, reason):
    with pytest.raises(zdoctor.UsageError, match=f"{name}: .*{reason}"):
        check({name: text})
