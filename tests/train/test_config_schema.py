"""The JSON schema of the trainer's config agrees with the trainer's own validation."""

import json

import pytest
import yaml
from jsonschema import Draft202012Validator
from support import ROOT

from zdoctor import UsageError
from zdoctor.frontends.trainer_config.config import load_config

SCHEMAS = {path.name: json.loads(path.read_text()) for path in ROOT.glob("reports/*.schema.json")}
CONFIG = Draft202012Validator(SCHEMAS["trainer-config.schema.json"])
SHIPPED = [
    path
    for folder in ("examples", "probes")
    for path in sorted((ROOT / folder).rglob("*.yaml"))
    if "zdoctor" in yaml.safe_load(path.read_text())
]


@pytest.mark.parametrize("name", sorted(SCHEMAS))
def test_each_schema_is_valid(name):
    Draft202012Validator.check_schema(SCHEMAS[name])


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_the_shipped_configs_match_the_schema(path):
    CONFIG.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("keys", "fits"),
    [
        ({"steps": 5, "optimizer": {"lr": 0, "beta1": 0.5}, "data": None}, True),
        ({"model": {"factory": "nets/ëins.py:Net.small", "blocks": ["Block"]}}, True),
        ({"callbacks": {"a.b:C": None, "d:e": {"every": 2}}}, True),
        ({"callbacks": ["a.b:C"]}, True),
        ({"strategy": "zero1", "deepspeed": {"zero_optimization": {"stage": 1}}}, True),
        ({"zdoctor": 2, "model": {"lora": {"rank": 4}}, "optimizer": {"warmup_steps": 0.1}}, True),
        ({"zdoctor": 3}, False),
        ({"optimizer": {"warmup_steps": 1.5}}, False),
        ({"model": {"lora": {"rank": 0}}}, False),
        ({"step": 5}, False),
        ({"steps": 0}, False),
        ({"steps": 1.5}, False),
        ({"steps": None}, False),
        ({"compile": 1}, False),
        ({"strategy": "zero4"}, False),
        ({"optimizer": {"beta1": 1}}, False),
        ({"optimizer": "adamw"}, False),
        ({"model": {"factory": "nets.Net"}}, False),
        ({"callbacks": ["a:b", "a:b"]}, False),
    ],
    ids=str,
)
def test_the_schema_accepts_what_the_trainer_accepts(keys, fits, tmp_path):
    config = {"zdoctor": 1, **keys}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert CONFIG.is_valid(config) == fits
    if fits:
        load_config(str(path))
    else:
        with pytest.raises(UsageError):
            load_config(str(path))
