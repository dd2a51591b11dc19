"""Command lines that a library derives from a function's or a dataclass's signature."""

import pytest
from setups import program
from support import found

START = """
    def start(strategy, clip):
        L.Trainer(strategy=strategy, gradient_clip_val=clip, devices=2).fit(Net())
"""
FUNCTION = """
    def main(strategy: str = "ddp", max_norm: float = 0.0, use_norm: bool = True):
        start(strategy, max_norm if use_norm else None)
"""
DATACLASS = """
    import dataclasses
    @dataclasses.dataclass
    class Clipping:
        max_norm: float = 0.0
    @dataclasses.dataclass
    class Options:
        clipping: Clipping = dataclasses.field(default_factory=Clipping)
        strategy: str = "ddp"
    def main(options: Options):
        start(options.strategy, options.clipping.max_norm)
"""
FIRE = FUNCTION + "\n    import fire; fire.Fire(main)"
JSONARGPARSE = FUNCTION + "\n    from jsonargparse import CLI; CLI(main)"
TYRO = DATACLASS + "\n    import tyro; main(tyro.cli(Options))"
DRACCUS = (
    DATACLASS.replace("def main", "import draccus\n    @draccus.wrap()\n    def main")
    + "\n    main()"
)
KEYWORDS = """
    def main(**given):
        options = {"strategy": "ddp", **given}
        start(options["strategy"], options.get("max_norm"))
    import fire; fire.Fire(main)
"""
FAULT = ["error fsdp-norm-clipping"]


def job(code, flags):
    return {
        "train.py": program(START, code),
        "run.sh": f"python train.py {flags}",
        "options.yaml": "strategy: fsdp\n"
        + ("clipping:\n  " if "Clipping" in code else "")
        + "max_norm: 1",
    }


@pytest.mark.parametrize(
    ("code", "flags", "expected"),
    [
        (FIRE, "", []),
        (FIRE, "--strategy fsdp --max-norm=1", FAULT),
        (FIRE, "fsdp 1.0", FAULT),
        (FIRE, "fsdp 1.0 --nouse_norm", []),
        (FIRE, "fsdp 1.0 --use_norm False", []),
        # Fire reads only Python's literals, so this is a string, which is true.
        (FIRE, "fsdp 1.0 --use_norm false", FAULT),
        (FIRE.replace("Fire(main)", "Fire()"), "main --strategy fsdp --max_norm 1", FAULT),
        (FIRE, "--max_nrom 1", ["error unknown-key"]),
        (KEYWORDS, "--strategy fsdp --max_norm 1 --other 2", FAULT),
        (KEYWORDS, "--strategy fsdp", []),
        (JSONARGPARSE, "--strategy fsdp --max_norm 1", FAULT),
        (JSONARGPARSE, "--strategy fsdp --max_norm 1 --use_norm false", []),
        (JSONARGPARSE, "--config options.yaml", FAULT),
        (JSONARGPARSE, "--config options.yaml --strategy ddp", []),
        (
            JSONARGPARSE.replace("CLI(main)", "CLI({'fit': main})"),
            "fit --config options.yaml",
            FAULT,
        ),
        (JSONARGPARSE, "--max_nrom 1", ["error unknown-key"]),
        (TYRO, "--strategy fsdp --clipping.max-norm 1", FAULT),
        (TYRO, "--strategy fsdp", []),
        (DRACCUS, "--strategy fsdp --clipping.max_norm 1", FAULT),
        (DRACCUS, "--config_path options.yaml", FAULT),
        (DRACCUS, "--config_path options.yaml --clipping.max_norm 0", []),
    ],
)
def test_flags_reach_the_job(check, code, flags, expected):
    assert found(check(job(code, flags), "run.sh")) == expected


def test_an_unknown_word_leaves_the_rule_undecided(check):
    report = check(job(FIRE, "--max_norm 1 $(cat more)"), "run.sh")
    assert found(report) == []
    assert "fsdp-norm-clipping" in {each.rule for each in report.undecided}


def test_lightning_1_builds_its_trainer_from_argparse(check):
    code = """
        parser = L.Trainer.add_argparse_args(argparse.ArgumentParser())
        L.Trainer.from_argparse_args(parser.parse_args(), max_epochs=1).fit(Net())
    """
    files = {"train.py": program(code), "run.sh": "python train.py --gpus 2 --strategy ddpp"}
    report = check(files, "run.sh", target=["lightning==1.9.5"], select=["unknown-strategy"])
    assert [finding.at.path for finding in report.findings] == ["run.sh"]
