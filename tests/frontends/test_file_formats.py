"""Variants of JSON, YAML and shell syntax, read as the program that consumes each file would."""

import json

import pytest
from setups import AUTO, MICRO, plain, trainer, zero
from support import found

BROKEN_CONFIG = json.dumps(
    {MICRO: 4, **zero(2, offload_param={"device": "cpu"}), "optimizer": {"type": "Adam"}}, indent=1
)
FINDING = "warning parameter-offload-needs-stage-3"
JSON_FORMS = {
    "CRLF": (BROKEN_CONFIG.replace("\n", "\r\n"), None),
    "tabs": (BROKEN_CONFIG.replace(" ", "\t"), None),
    "a comment": (BROKEN_CONFIG.replace("{\n", "{ // note\n", 1), "a comment"),
    "a trailing comma": (BROKEN_CONFIG.replace('"cpu"', '"cpu",'), "a trailing comma"),
    "a byte-order mark": ("\ufeff" + BROKEN_CONFIG, "a byte-order mark"),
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
def test_deepspeed_accepts_every_json_variant(check, text, cause):
    assert found(check(plain({}) | {"ds.json": text.encode()})) == [FINDING]


@pytest.mark.parametrize("reader", STRICT_READERS.values(), ids=STRICT_READERS)
@pytest.mark.parametrize(("text", "cause"), JSON_FORMS.values(), ids=JSON_FORMS)
def test_a_strict_reader_accepts_a_variant_or_the_finding_names_it(check, reader, text, cause):
    report = check(reader | {"ds.json": text.encode()})
    if cause:
        [finding] = report.findings
        assert (finding.rule, cause in finding.message) == ("unparsable-file", True)
    else:
        assert FINDING in found(report)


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
def test_equivalent_yaml_produces_the_same_finding(check, text):
    assert found(check({"a.yaml": text.encode()})) == ["error fsdp1-value-under-fsdp2"]


def test_windows_line_endings_break_a_shell_script(check):
    files = trainer(AUTO) | {"run.sh": b"#!/bin/bash\r\ntorchrun train.py\r\n"}
    assert "Windows line endings" in check(files).findings[0].message
