"""Resolving imports: the user's own packages, their config files, and other libraries."""

import pytest

import zdoctor


def test_settings_are_traced_through_packages_and_config_files(check):
    report = check(
        {
            "scripts/train.py": "import project.build\nproject.build.trainer().fit(None)",
            "src/project/__init__.py": "",
            "src/project/build.py": """
                import pathlib, lightning, yaml
                from . import names
                def trainer():
                    path = pathlib.Path(__file__).resolve().parents[2] / "settings.yml"
                    settings = yaml.safe_load(path.read_text())
                    return lightning.Trainer(strategy=names.STRATEGY, **settings["fitting"])
            """,
            "src/project/names.py": 'import project.build\nSTRATEGY = "fsdp"',
            "settings.yml": "fitting:\n  gradient_clip_val: 1.0",
        }
    )
    [finding] = report.findings
    assert [str(at) for at in (finding.at, *(each.at for each in finding.related))] == [
        "settings.yml:2:3",
        "src/project/build.py:7:30",
        "src/project/names.py:2:12",
    ]


def test_another_librarys_trainer_is_not_lightnings(check):
    code = 'from composer import Trainer\nTrainer(strategy="fsdp", gradient_clip_val=1)'
    with pytest.raises(zdoctor.UsageError, match="no trainer"):
        check({"train.py": code}, "train.py")
