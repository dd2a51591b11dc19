"""Input that would take unbounded time or memory to read."""

import json

import pytest
from setups import MICRO, zero
from support import found

BROKEN_CONFIG = json.dumps(
    {MICRO: 4, **zero(2, offload_param={"device": "cpu"}), "optimizer": {"type": "Adam"}}, indent=1
)
FINDING = "warning parameter-offload-needs-stage-3"
HYDRA = "trainer: {_target_: lightning.Trainer}\n"
LAUNCH = "\ntorchrun train.py $A"
OVER_LIMIT = {
    "aliases": (
        "a.yaml",
        "distributed_type: NO\na0: &a0 [1]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
    ),
    "interpolations": (
        "a.yaml",
        HYDRA + "a0: [1]\n" + "".join(f"a{n + 1}: {[f'${{a{n}}}'] * 9}\n" for n in range(12)),
    ),
    "defaults that include themselves": ("a.yaml", HYDRA + "defaults: [a, a]"),
    "a doubling variable": ("run.sh", "A=ab\n" + "A=$A$A\n" * 60 + LAUNCH),
    "a doubling array": ("run.sh", "A=(a)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 200 + LAUNCH),
    "functions that fan out": (
        "run.sh",
        "".join(f"f{n}() {{ {f'f{n + 1}; ' * 9} }}\n" for n in range(12)) + "f0" + LAUNCH,
    ),
    "nested conditions": ("run.sh", "if a; then " * 300 + ":" + "; fi" * 300 + LAUNCH),
}


@pytest.mark.parametrize(("name", "text"), OVER_LIMIT.values(), ids=OVER_LIMIT)
def test_a_file_over_a_limit_is_listed_and_the_others_are_checked(check, name, text):
    report = check({name: text, "ds.json": BROKEN_CONFIG})
    assert found(report) == [FINDING]
    assert name in [each.path for each in report.unchecked]


@pytest.mark.parametrize(
    "text", ["f() { f; f; }; f", ". run.sh; bash run.sh", "A='eval $A'; eval $A"]
)
def test_a_script_that_calls_itself_is_interpreted_once(check, text):
    files = {"run.sh": f"{text}\ndeepspeed --include a:0 --num_gpus 1 train.py"}
    assert found(check(files)) == ["error include-with-count"]
