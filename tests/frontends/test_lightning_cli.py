"""LightningCLI configs: without their script, with it, and launched from a shell script."""

import pytest
from support import found, script, undecided

CLIP = ["error fsdp-norm-clipping"]
FSDP = "trainer:\n  strategy: fsdp\n  gradient_clip_val: 1.0\n"
CLI = script("if __name__ == '__main__':\n    LightningCLI(Net)")
OFFLOAD = "trainer: {strategy: deepspeed_stage_2_offload}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (FSDP, CLIP),
        ("\ufeff" + FSDP.replace("\n", "\r\n"), CLIP),
        (FSDP.replace("1.0", "1e-1"), CLIP),
        (FSDP.replace("1.0", "'1.0'"), CLIP),
        ("trainer.strategy: fsdp\ntrainer.gradient_clip_val: 1", CLIP),
        ("fit:\n  trainer: {strategy: fsdp_cpu_offload, gradient_clip_val: 1}", CLIP),
        ("trainer: {strategy: {class_path: FSDPStrategy}, gradient_clip_val: 1}", CLIP),
        (
            "trainer:\n  <<: &base {strategy: fsdp, gradient_clip_val: 0}\n  gradient_clip_val: 1",
            CLIP,
        ),
        (FSDP + "  gradient_clip_algorithm: value", []),
        (FSDP + "  gradient_clip_val: null", ["warning duplicate-key"]),
        (FSDP.replace("1.0", "${optimizer.clip}"), []),
        (FSDP.replace("  gradient", "\tgradient"), ["error unparsable-file"]),
        (FSDP + "---\n" + FSDP, ["error unparsable-file"]),
        (FSDP.encode("utf-16"), ["error unparsable-file"]),
        (FSDP.encode() + b"# caf\xe9", ["error unparsable-file"]),
        ("trainer: {devices: 2, max_epoch: 3}", ["error unknown-key"]),
        ("seed_everything: 1\noptimizer1: {class_path: SGD}", []),
        ("seed_everything: 1\nmodel: {schedule: {class_path: StepLR, interval: step}}", []),
        ("trainer: {devices: 2, flush_logs_every_n_steps: 9}", ["error removed-key"]),
        ("trainer: {devices: 2, colour: red}", ["warning unknown-key"]),
        ("seed_everything: 1\ntrainr: {devices: 2}", ["error unknown-key"]),
        ("trainer: {strategy: {class_path: DeepSpeedStrategy, stage: 3}}", ["error unknown-key"]),
        (OFFLOAD + "optimizer: {class_path: torch.optim.AdamW}", ["error offload-torch-optimizer"]),
        (OFFLOAD + "optimizer: {class_path: deepspeed.ops.adam.DeepSpeedCPUAdam}", []),
        (OFFLOAD + "model: {class_path: net.Net}", ["error offload-torch-optimizer"]),
        (
            "model: {class_path: net.Net}\noptimizer: {class_path: SGD, init_args: {lr: 1}}",
            ["warning config-optimizer-overrides-module"],
        ),
        (
            """
            trainer:
              strategy:
                class_path: pytorch_lightning.strategies.DeepSpeedStrategy
                init_args:
                  config: {zero_optimization: {stage: 2}, gradient_accumulation_steps: 2}
            """,
            ["error accumulation-in-config"],
        ),
    ],
)
def test_a_config_without_its_script(check, text, expected):
    assert found(check({"fit.yaml": text, "net.py": script("")}, "fit.yaml")) == expected


def test_the_module_comes_from_the_script_when_the_config_does_not_name_it(check):
    files = {"fit.yaml": OFFLOAD, "main.py": CLI}
    assert "offload-torch-optimizer" in undecided(check(files, "fit.yaml"))
    assert found(check(files)) == found(check(files, "fit.yaml", "main.py"))
    assert found(check(files)) == ["error offload-torch-optimizer"]


def test_each_config_is_paired_with_the_script_in_its_nearest_parent_folder(check):
    files = {
        "plain/main.py": CLI,
        "plain/confs/fit.yaml": OFFLOAD,
        "ready/main.py": CLI.replace("return AdamW", "return DeepSpeedCPUAdam"),
        "ready/confs/fit.yaml": OFFLOAD,
    }
    report = check(files)
    assert ([f.at.path for f in report.findings], report.undecided) == (["plain/main.py"], [])


def test_a_module_that_the_cli_builds_is_saved_as_its_config(check):
    code = """
        class Mine(Net):
            def __init__(self, body: nn.Module):
                super().__init__()
                self.save_hyperparameters()
                self.body = body
        LightningCLI(Mine)
    """
    config = "trainer: {strategy: deepspeed}\nmodel: {body: {class_path: torch.nn.Linear}}"
    assert found(check({"main.py": script(code), "fit.yaml": config})) == []


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        ("python main.py fit --config fit.yaml", CLIP),
        ('C=fit\nsrun python3 -u -m main fit \\\n  --config="${C}.yaml" "$@"', CLIP),
        ('cd jobs\n$PYTHON ../main.py fit -c "${CONFIG:-../fit.yaml}"', CLIP),
        ("python main.py fit -c fit.yaml -c value.yaml", []),
        ("python main.py fit -c fit.yaml --trainer.strategy ddp", []),
        ("python main.py fit -c fit.yaml --trainer.gradient_clip_val=$CLIP", []),
        ("python main.py fit -c fit.yaml $MORE", []),
        (
            "S=fsdp\nif [ -n $X ]; then S=ddp; fi\n"
            "python main.py fit -c fit.yaml --trainer.strategy $S",
            [],
        ),
        ("python main.py test -c fit.yaml", []),
        ("python main.py fit -c fit.yaml -c gone.yaml", ["warning missing-file"]),
        (
            "python main.py fit --trainer.strategy.class_path=DeepSpeedStrategy "
            "--trainer.strategy.offload_optimizer true",
            ["error offload-torch-optimizer"],
        ),
    ],
)
def test_flags_and_config_files_from_a_shell_script(check, shell, expected):
    files = {
        "run.sh": shell,
        "main.py": CLI,
        "fit.yaml": FSDP,
        "value.yaml": "trainer: {gradient_clip_algorithm: value}",
        "jobs/keep": "",
    }
    assert found(check(files, "run.sh")) == expected
