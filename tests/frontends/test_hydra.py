"""Hydra configs: composition, compared with Hydra's own, and the findings in the result."""

import hydra
import pytest
from omegaconf import OmegaConf
from support import found, script, write

import zdoctor
from zdoctor.frontends.hydra.compose import Composer
from zdoctor.frontends.hydra.interpolate import resolved
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Scalar, plain

CONFIGS = {
    "conf/main.yaml": """
        defaults:
          - _self_
          - trainer: plain
          - logger: null
          - optional local: missing
          - extra@tools.second: one
          - experiment: null
        clip: 1.0
        name: run-${trainer.devices}
        trainer: {max_steps: 5}
    """,
    "conf/trainer/plain.yaml": """
        _target_: lightning.Trainer
        devices: 2
        gradient_clip_val: ${clip}
        log_every_n_steps: ${.devices}
    """,
    "conf/trainer/fsdp.yaml": "defaults: [plain]\nstrategy: fsdp",
    "conf/logger/csv.yaml": "# @package trainer.logger\nname: ${name}",
    "conf/extra/one.yaml": "rate: 1e-4\nsame: ${tools.second.rate}",
    "conf/experiment/big.yaml": """\
        # @package _global_
        defaults:
          - override /trainer: fsdp
        trainer: {devices: 8}
    """,
}
MAIN = script("""
    import hydra
    @hydra.main(config_path="conf", config_name="main")
    def main(config):
        hydra.utils.instantiate(config.trainer).fit(Net())
    main()
""")


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "trainer=fsdp",
        "logger=csv",
        "experiment=big",
        "experiment=big trainer=plain clip=0",
        "+trainer.precision=16 trainer.devices=[0,1] name=a",
        "+extra=one",
    ],
)
def test_a_config_is_composed_as_hydra_composes_it(overrides, tmp_path):
    write(tmp_path, CONFIGS)
    root = str(tmp_path / "conf")
    with hydra.initialize_config_dir(root, version_base=None):
        expected = OmegaConf.to_container(hydra.compose("main", overrides.split()), resolve=True)
    words = [Scalar(word, Location("run.sh")) for word in overrides.split()]
    composed = Composer(root, Workspace(None, None, {}), is_complete=True).compose(
        "main", words, Location("a")
    )
    assert plain(resolved(composed)) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", []),
        ("experiment=big", ["error fsdp-norm-clipping"]),
        ("trainer=fsdp clip=0", []),
        ("trainer=fsdp clip=$CLIP", []),
        ("trainer=fspd", ["warning missing-file"]),
        ("trainer.device=4", ["error override-of-unknown-key"]),
    ],
)
def test_the_composed_config_reaches_the_rules(check, overrides, expected):
    files = {**CONFIGS, "train.py": MAIN, "run.sh": f"python train.py {overrides}"}
    assert found(check(files, "run.sh")) == expected


def test_a_finding_points_at_the_setting_and_at_what_it_interpolates(check):
    [finding] = check(
        {**CONFIGS, "train.py": MAIN, "run.sh": "python train.py trainer=fsdp"}, "run.sh"
    ).findings
    paths = [finding.at.path, *(each.at.path for each in finding.related)]
    assert paths == ["conf/trainer/plain.yaml", "conf/main.yaml", "conf/trainer/fsdp.yaml"]


def test_a_partial_config_may_leave_values_to_the_other_files(check):
    report = check(CONFIGS, "conf/trainer/fsdp.yaml")
    assert (found(report), set(report.files.values())) == ([], {"hydra"})


@pytest.mark.parametrize("body", ["a: ${b}\nb: ${a}", "a: ${a.b}", "a: x${a}${a}"])
def test_a_circular_interpolation_is_unknown(check, body):
    config = (
        f"{body}\ntrainer: "
        f"{{_target_: lightning.Trainer, strategy: '${{a}}', gradient_clip_val: 1}}"
    )
    report = check({"config.yaml": config})
    assert (found(report), "fsdp-norm-clipping" in dict(report.undecided)) == ([], True)


def test_defaults_lists_that_include_each_other_are_named(check):
    trainer = "trainer:\n  _target_: lightning.Trainer"
    files = {"a.yaml": f"defaults: [b, _self_]\n{trainer}", "b.yaml": "defaults: [a]"}
    with pytest.raises(zdoctor.UsageError, match=r"a\.yaml -> b\.yaml -> a\.yaml"):
        check(files, "a.yaml")
