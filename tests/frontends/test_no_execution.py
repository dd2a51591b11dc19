"""A check never runs the code or the commands in the files that it reads."""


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
