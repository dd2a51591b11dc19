"""Which of a setup's settings a probe carries over, and which it leaves out."""

import pytest
from probing import notes
from support import write

from zdoctor.api.probe import _read_settings
from zdoctor.probes.plan import make_plan
from zdoctor.probes.trainer_spec import build_spec


def test_a_deepspeed_config_is_probed_without_touching_its_folders(probe, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "fast")}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 64,
        "gradient_clipping": 0.1,
        "optimizer": {"type": "SGD", "params": {"lr": 1e-6}},
        "csv_monitor": {"enabled": True, "output_path": str(tmp_path / "csv")},
        "zero_optimization": {"stage": 2, "round_robin_gradients": True, "offload_optimizer": nvme},
    }
    write(tmp_path, {"ds.json": config})
    settings, _ = _read_settings(str(tmp_path / "ds.json"), None)
    job = settings.config
    assert (job.optimizer.name, job.optimizer.clip_norm, job.offload.optimizer) == (
        "sgd",
        0.1,
        True,
    )
    assert job.deepspeed == {"zero_optimization": {"round_robin_gradients": True}}
    _, report = probe("ds.json")
    assert [(each["strategy"], each["status"]) for each in report["runs"]] == [("zero2", "pass")]
    assert all(
        part in notes(report) for part in ("cut from 64 steps", "NVMe offload", "csv_monitor")
    )
    assert report["checks"][-1]["detail"].startswith("the job needs AsyncIO, which only a probe on")
    assert not (tmp_path / "fast").exists() and not (tmp_path / "csv").exists()


@pytest.mark.requires("transformers<5")
def test_an_argument_of_an_older_release_is_listed_as_left_out(tmp_path):
    job = """
        from transformers import Trainer, TrainingArguments
        arguments = TrainingArguments("out", group_by_length=True, save_safetensors=True)
        Trainer(model, arguments).train()
    """
    write(tmp_path, {"train.py": job})
    settings, _ = _read_settings(str(tmp_path / "train.py"), None)
    left_out = []
    build_spec(settings.setup, settings.config, True, left_out)
    assert left_out == ["the Trainer's group_by_length, output_dir"]


@pytest.mark.parametrize(
    ("config", "strategies", "words"),
    [
        (
            "trainer: {strategy: ddp, precision: bf16-mixed}",
            ["ddp"],
            "settings: strategy, precision.",
        ),
        ("trainer: {strategy: ddp, precision: bf16-mixed}", ["fsdp1"], "settings: precision."),
        (
            "precision: bf16-true\ndata: {class_path: own.Data}",
            ["ddp"],
            "with none of this setup's",
        ),
    ],
)
def test_the_notes_say_whose_settings_ran(config, strategies, words, tmp_path):
    write(tmp_path, {"job.yaml": config})
    settings, _ = _read_settings(str(tmp_path / "job.yaml"), None)
    assert words in make_plan(settings, strategies, [settings.config.precision], 2).notes[0]
    assert (settings.strategy is None) == ("trainer" not in config)
