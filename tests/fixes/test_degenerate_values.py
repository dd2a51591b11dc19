"""No fix or help text proposes a value that a job cannot train with, whatever the files hold."""

import json
import re

import pytest
import yaml
from config_strategies import SEEDED
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from setups import MICRO
from support import found, write

import zdoctor

DEGENERATE = st.sampled_from([0, 0.0, -1, -3e-4, "0", "-2", "auto", None, "???", True, ".inf"])
CONFIG = {
    MICRO: 4,
    "train_batch_size": 64,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "optimizer.params.lr": 1e-4,
    "scheduler.params.warmup_max_lr": 3e-4,
    "scheduler.params.warmup_num_steps": 10,
    "scheduler.params.total_num_steps": 100,
}
LIGHTNING = """
    import lightning as L, torch, yaml
    settings = yaml.safe_load(open("job.yaml"))
    class Net(L.LightningModule):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=settings["lr"])
    strategy = L.pytorch.strategies.DeepSpeedStrategy(config="ds.json", stage=settings["stage"])
    L.Trainer(strategy=strategy, devices=2, **settings["trainer"]).fit(Net())
"""
TRAINER = """
    from transformers import HfArgumentParser, Trainer, TrainingArguments
    [arguments] = HfArgumentParser(TrainingArguments).parse_yaml_file("job.yaml")
    Trainer(model, arguments).train()
"""
# Each job's script, its numbers in job.yaml, and its other keys there.
JOBS = {
    "config": (None, {}, {}),
    "lightning": (
        LIGHTNING,
        {"lr": 0.01, "stage": 2, "trainer.max_steps": 500, "trainer.accumulate_grad_batches": 3},
        {"trainer.gradient_clip_val": 2.0},
    ),
    "transformers": (
        TRAINER,
        {"learning_rate": 0.01, "per_device_train_batch_size": 2, "max_grad_norm": 0.3},
        {"output_dir": "out", "deepspeed": "ds.json", "lr_scheduler_type": "cosine"},
    ),
    "espnet": (
        None,
        {"accum_grad": 4, "grad_clip": 5, "optim_conf.lr": 0.01, "max_epoch": 2},
        {"use_deepspeed": True, "deepspeed_config": "ds.json", "optim": "adam", "encoder": "rnn"},
    ),
}
POSITIVE = r"lr|learning_rate|batch_size\w*|accumulat\w+|num_steps"
PROPOSAL = re.compile(rf"\b[\w.]*(?:{POSITIVE}) to (-?[\d.]+(?:e-?\d+)?|inf|nan|true|null|\"\?+)")


def nested(flat):
    result = {}
    for dotted, value in flat.items():
        *sections, key = dotted.split(".")
        section = result
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return result


def changed(values):
    """Return a strategy that leaves out some of the keys, and makes up to two degenerate."""
    if not values:
        return st.just({})
    keys = st.sampled_from(sorted(values))
    return st.builds(
        lambda gone, new: {k: v for k, v in values.items() if k not in gone} | new,
        st.sets(keys, max_size=4),
        st.dictionaries(keys, DEGENERATE, max_size=2),
    )


def cannot_train(report):
    """Return the effective rates and batch sizes that are 0 or below."""
    names = ("learning_rate", "micro_batch", "accumulation", "global_batch")
    values = ((n, getattr(job.values[n], "value", 1)) for job in report.effective for n in names)
    return {(name, value) for name, value in values if not value > 0}


@pytest.mark.parametrize("job", JOBS)
@settings(SEEDED, max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_proposed_value_stops_training(job, data, tmp_path_factory, monkeypatch):
    script, numbers, fixed = JOBS[job]
    config = data.draw(changed(CONFIG)) | {"zero_optimization.stage": 2}
    if data.draw(st.booleans()):
        config["optimizer.type"] = "AdamW"
    else:
        config.pop("optimizer.params.lr", None)
    config["scheduler.type"] = data.draw(st.sampled_from(["WarmupLR", "WarmupDecayLR"]))
    recipe = yaml.dump(nested(data.draw(changed(numbers)) | fixed)).replace("'.inf'", ".inf")
    files = {"ds.json": nested(config), "job.yaml": fixed and recipe, "train.py": script}
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("job"))
    write(folder, {name: text for name, text in files.items() if text})
    version = data.draw(st.sampled_from(["deepspeed==0.16.9", "deepspeed==0.20.3"]))
    options = {"gpus": 2, "target": version, "effective": True}

    before = zdoctor.check(".", **options)
    for finding in before.findings:
        advice = f"{finding.fix} {finding.autofix and finding.autofix.description}"
        for value in PROPOSAL.findall(advice):
            assert 0 < json.loads(value.rstrip(".")) < 1e6, advice
    after = zdoctor.check(".", fix=True, unsafe_fixes=True, **options)
    assert cannot_train(after) <= cannot_train(before), after.to_text()


@pytest.mark.parametrize("version", ["0.16.9", "0.20.3"])
@pytest.mark.parametrize("peak", [{}, {"warmup_max_lr": 3e-4}])
def test_a_learning_rate_of_0_is_a_placeholder_for_the_schedulers(peak, version, check):
    config = {
        MICRO: 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0}},
        "scheduler": {"type": "WarmupLR", "params": peak},
    }
    assert found(check({"ds.json": config}, target=f"deepspeed=={version}")) == []
