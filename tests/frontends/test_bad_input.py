"""Other spellings of the same setup, broken ones, and ones made to exhaust the reader."""

import contextlib
import json
import os
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from setups import AUTO, MICRO, plain, trainer, zero
from support import ROOT, found, write

import zdoctor
from zdoctor.rules.registry import RULES

FAULTY = json.dumps(
    {MICRO: 4, **zero(2, offload_param={"device": "cpu"}), "optimizer": {"type": "Adam"}}, indent=1
)
FAULT = "warning parameter-offload-needs-stage-3"
JSON_FORMS = {
    "CRLF": (FAULTY.replace("\n", "\r\n"), None),
    "tabs": (FAULTY.replace(" ", "\t"), None),
    "a comment": (FAULTY.replace("{\n", "{ // note\n", 1), "a comment"),
    "a trailing comma": (FAULTY.replace('"cpu"', '"cpu",'), "a trailing comma"),
    "a byte-order mark": ("\ufeff" + FAULTY, "a byte-order mark"),
}
ESPNET = "use_deepspeed: true\nmax_epoch: 1\ndeepspeed_config: ds.json"
STRICT_READERS = {
    "Transformers": trainer(AUTO),
    "ESPnet": {"train.yaml": ESPNET},
    "Accelerate": {
        "a.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}"
    },
}


@pytest.mark.parametrize(("text", "cause"), JSON_FORMS.values(), ids=JSON_FORMS)
def test_deepspeed_takes_every_form(check, text, cause):
    assert found(check(plain({}) | {"ds.json": text.encode()})) == [FAULT]


@pytest.mark.parametrize("reader", STRICT_READERS.values(), ids=STRICT_READERS)
@pytest.mark.parametrize(("text", "cause"), JSON_FORMS.values(), ids=JSON_FORMS)
def test_a_strict_reader_takes_a_form_or_has_its_cause_named(check, reader, text, cause):
    report = check(reader | {"ds.json": text.encode()})
    if cause:
        [finding] = report.findings
        assert (finding.rule, cause in finding.message) == ("unparsable-file", True)
    else:
        assert FAULT in found(report)


ACCELERATE = (
    "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n  fsdp_reshard_after_forward: "
    "FULL_SHARD\n"
)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ACCELERATE,
        ACCELERATE.replace("\n", " # note\r\n"),
        ACCELERATE.replace("2", "'2'").replace("FSDP", '"FSDP"'),
        ACCELERATE.replace("fsdp_version: 2", "<<: &base {fsdp_version: 2}"),
    ],
)
def test_a_form_that_yaml_takes_gives_the_same_finding(check, text):
    assert found(check({"a.yaml": text.encode()})) == ["error fsdp1-value-under-fsdp2"]


def test_windows_line_ends_break_a_shell_script(check):
    files = trainer(AUTO) | {"run.sh": b"#!/bin/bash\r\ntorchrun train.py\r\n"}
    assert "Windows line ends" in check(files).findings[0].message


HYDRA = "trainer: {_target_: lightning.Trainer}\n"
LAUNCH = "\ntorchrun train.py $A"
EXHAUSTING = {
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


@pytest.mark.parametrize(("name", "text"), EXHAUSTING.values(), ids=EXHAUSTING)
def test_a_file_past_a_limit_is_named_and_stops_no_other(check, name, text):
    report = check({name: text, "ds.json": FAULTY})
    assert found(report) == [FAULT]
    assert name in [each.path for each in report.unchecked]


@pytest.mark.parametrize(
    "text", ["f() { f; f; }; f", ". run.sh; bash run.sh", "A='eval $A'; eval $A"]
)
def test_a_script_that_calls_itself_is_followed_once(check, text):
    files = {"run.sh": f"{text}\ndeepspeed --include a:0 --num_gpus 1 train.py"}
    assert found(check(files)) == ["error include-with-count"]


def test_nothing_in_a_checked_file_is_run(check, tmp_path):
    check(
        {
            "run.sh": "A=$(touch ran)\neval 'touch ran'\ntorchrun train.py `touch ran`",
            "train.py": "import os, lightning\nos.system('touch ran')\nlightning.Trainer()",
            "config.yaml": "trainer: {_target_: lightning.Trainer, a: "
            "{_target_: os.system, command: touch "
            "ran}}",
        }
    )
    assert not (tmp_path / "ran").exists()


EXAMPLES = [ROOT / rule.evidence / "bad" for rule in RULES.values()]
SCRAPS = [
    "",
    "null",
    "[]",
    "{}",
    "-1",
    "0",
    "1e999",
    '"auto"',
    "${a}",
    "$(",
    "'",
    "\\",
    "\n",
    "*",
    "x.y",
    "\0",
    "é",
]


@settings(
    derandomize=True, max_examples=400, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.sampled_from(EXAMPLES), st.randoms(use_true_random=False))
def test_no_damage_to_a_setup_crashes_the_check(tmp_path_factory, example, random):
    folder = tmp_path_factory.mktemp("damaged")
    files = {
        p.name: p.read_text()
        for p in [*(ROOT / "rules").glob("*.py"), *example.iterdir()]
        if p.is_file()
    }
    name = random.choice(sorted(p.name for p in example.iterdir() if p.is_file()))
    parts = re.split(r"([\w.]+)", files[name])
    parts[random.randrange(len(parts))] = random.choice([*SCRAPS, *parts])
    write(folder, {**files, name: "".join(parts).encode()})
    own = [folder / path.name for path in example.iterdir() if path.is_file()]
    with contextlib.suppress(zdoctor.UsageError):
        report = zdoctor.check(*own, gpus=2, effective=True)
        assert report.to_text() and json.loads(report.to_json())["schema"] == 1
        assert all(os.path.exists(finding.at.path) for finding in report.findings)
