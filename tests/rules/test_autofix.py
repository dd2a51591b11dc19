"""Each rule's autofix removes its finding, is idempotent, and runs on the real framework."""

import os
import shutil

import pytest
import stacks
import yaml
from support import ROOT, found, write

from zdoctor.api.checker import CheckOptions, check_files
from zdoctor.api.fix import fix
from zdoctor.rules.registry import RULES

ZERO2 = {"zero_optimization": {"stage": 2}}
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}
PLAIN = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, **ADAM, **ZERO2}
AUTO = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", **ZERO2}
DEEPSPEED = "strategy: {class_path: DeepSpeedStrategy, init_args: {config: ds_config.json}}"
TORCHRUN = "torchrun --nproc_per_node 2 train.py\n"


def plain(**config):
    code = "from zero import train\ntrain('ds_config.json')\n"
    return {"train.py": code, "ds_config.json": {**PLAIN, **config}}


def lightning(*lines, config=None, devices=2):
    code = """
        from lightning.pytorch.cli import LightningCLI
        from toy import Toy

        LightningCLI(Toy, args=["fit", "--config", "fit.yaml"], save_config_callback=None)
    """
    quiet = ("logger: false", "enable_checkpointing: false", "enable_progress_bar: false")
    lines = (f"devices: {devices}", "max_epochs: 1", "limit_train_batches: 6", *quiet, *lines)
    files = {"train.py": code, "fit.yaml": "trainer:\n  " + "\n  ".join(lines)}
    return files if config is None else {**files, "ds_config.json": {**ZERO2, **config}}


def example(name, side="bad"):
    folder = ROOT / RULES[name].evidence / side
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def evidence_yaml(name):
    return yaml.safe_load((ROOT / RULES[name].evidence / "evidence.yaml").read_text())


def trainer(*lines, config=None):
    files, lines = example("number-read-as-text"), ("output_dir: out", "max_steps: 2", *lines)
    if config is not None:
        files["ds_config.json"], lines = config, (*lines, "deepspeed: ds_config.json")
    return {**files, "recipe.yaml": "\n".join(lines) + "\n"}


def fsdp(*lines, model="model = nn.Linear(8, 8)"):
    files = example("accelerate-fields-beside-json")
    code = files["train.py"].replace("model = nn.Linear(8, 8)", model).replace("report(model)", "")
    # Syncing the ranks' weights needs a GPU.
    lines = ("sync_module_states: false", "cpu_ram_efficient_loading: false", *lines)
    config = "distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n"
    config += "".join(f"  fsdp_{line}\n" for line in lines)
    return {"run.sh": files["run.sh"], "train.py": code, "accelerate.yaml": config}


def from_script(name, strategy, *lines, **files):
    """Return the rule's example, with the Trainer's arguments taken from a YAML file."""
    code = example(name)["train.py"]
    assert strategy in code
    code = "import yaml\n" + code.replace(strategy, '**yaml.safe_load(open("trainer.yaml"))')
    return {"train.py": code, "trainer.yaml": "\n".join(lines) + "\n", **files}


SLURM = "#!/bin/bash\n#SBATCH --nodes={}\n#SBATCH --ntasks-per-node={}\nsrun python train.py\n"
WARMUP = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 2}}
SHORT = {**WARMUP, "params": {**WARMUP["params"], "total_num_steps": 3}}
FILLED = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2}}
ZERO3 = {"zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}}
BEST = ("load_best_model_at_end: true", "eval_strategy: steps", "eval_steps: 2", "save_steps: 2")
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
BLOCKS = "model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))"
# Cases for the rules whose example cannot be autofixed, because the problem is in Python or has
# no single fix. Each holds the files, whether the fix is safe, and text from the fixed files.
CASES = {
    "invalid-value": (plain(train_micro_batch_size_per_gpu="4"), True, 'per_gpu": 4,'),
    "auto-not-filled": (
        lightning(DEEPSPEED, "gradient_clip_val: 0.5", config={"gradient_clipping": "auto"}),
        True,
        '"stage": 2\n }\n}',
    ),
    "accumulation-in-config": (
        lightning(DEEPSPEED, config={"gradient_accumulation_steps": 2}),
        False,
        "accumulate_grad_batches: 2",
    ),
    "batch-size-missing": (
        trainer(config={"gradient_clipping": "auto", **ZERO2}),
        True,
        'per_gpu": "auto"',
    ),
    "loss-scale-skips-steps": (
        plain(fp16={"enabled": True, "initial_scale_power": 32}),
        False,
        '"initial_scale_power": 16',
    ),
    "fsdp-norm-clipping": (
        lightning("strategy: fsdp", "gradient_clip_val: 1.0"),
        False,
        "gradient_clip_algorithm: value",
    ),
    "deepspeed-value-clipping": (
        lightning("strategy: deepspeed", "gradient_clip_val: 1", "gradient_clip_algorithm: value"),
        False,
        "gradient_clip_algorithm: norm",
    ),
    "config-clipping-overrides-trainer": (
        lightning(DEEPSPEED, "gradient_clip_val: 0.5", config={"gradient_clipping": 2}),
        False,
        '"stage": 2\n }\n}',
    ),
    "offload-torch-optimizer": (
        lightning(DEEPSPEED, config=OFFLOAD),
        True,
        'cpu_optimizer": false',
    ),
    "scheduler-parameter-missing": (
        trainer("warmup_steps: 2", config={**AUTO, "scheduler": FILLED}),
        True,
        '"total_num_steps": "auto"',
    ),
    "schedule-ends-early": (
        lightning(DEEPSPEED, "max_steps: 6", config={"scheduler": SHORT}),
        False,
        '"total_num_steps": 6',
    ),
    "ddp-alternating-optimizers": (
        from_script("ddp-alternating-optimizers", 'strategy="ddp"', "strategy: ddp"),
        True,
        "strategy: ddp_find_unused_parameters_true",
    ),
    "fsdp-wraps-nothing": (
        fsdp("transformer_layer_cls_to_wrap: Linear", model=BLOCKS),
        False,
        "fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP",
    ),
    "fsdp-mixes-frozen-parameters": (
        fsdp(
            "use_orig_params: false",
            "auto_wrap_policy: NO_WRAP",
            model=f"{BLOCKS}\nmodel[0].requires_grad_(False)",
        ),
        False,
        "fsdp_use_orig_params: true",
    ),
    "fsdp1-value-under-fsdp2": (
        fsdp("version: 2", "reshard_after_forward: FULL_SHARD"),
        True,
        "fsdp_reshard_after_forward: true",
    ),
    "unknown-strategy": (
        lightning("strategy: deepspeed_stage2"),
        True,
        "strategy: deepspeed_stage_2",
    ),
    "zero3-evaluation-key-missing": (
        {
            "train.py": """
                from lightning.pytorch.strategies import DeepSpeedStrategy
                from toy import Toy, fit

                class Net(Toy):
                    test_step, test_dataloader = Toy.training_step, Toy.train_dataloader

                model = Net()
                fit(model, strategy=DeepSpeedStrategy(config="ds_config.json")).test(model)
            """,
            "ds_config.json": ZERO3,
        },
        True,
        '"zero_allow_untested_optimizer": true',
    ),
    "config-disagrees-with-arguments": (
        trainer("max_grad_norm: 0.3", config={**AUTO, "gradient_clipping": 0.5}),
        False,
        '"gradient_clipping": "auto"',
    ),
    "auto-batch-size-under-zero3": (
        trainer("auto_find_batch_size: true", config={**AUTO, **ZERO3}),
        False,
        "auto_find_batch_size: false",
    ),
    "save-only-model-refused": (
        trainer("save_only_model: true", *BEST, config=AUTO),
        False,
        "save_only_model: false",
    ),
    "best-model-needs-matching-saves": (
        trainer("save_strategy: epoch", *BEST),
        False,
        "save_strategy: steps",
    ),
    "double-activation-checkpointing": (
        trainer(
            "gradient_checkpointing: true",
            "fsdp: true",
            "fsdp_config: {activation_checkpointing: true}",
        ),
        False,
        "gradient_checkpointing: false",
    ),
    "launcher-disagrees-with-devices": (
        {
            **lightning("strategy: ddp", "num_nodes: 2"),
            "run.sh": TORCHRUN,
        },
        False,
        "num_nodes: 1",
    ),
    "slurm-disagrees-with-devices": (
        {**lightning("strategy: ddp", "num_nodes: 2"), "run.sh": SLURM.format(1, 2)},
        False,
        "num_nodes: 1",
    ),
    "fsdp-loading-needs-sync": (
        {**fsdp(), "accelerate.yaml": fsdp()["accelerate.yaml"].partition("  fsdp_cpu_ram")[0]},
        False,
        "fsdp_cpu_ram_efficient_loading: false",
    ),
}
RULES_WITH_FIXES = [name for name, rule in RULES.items() if rule.fixes]


def options_of(name):
    options = {"gpus": 2, **({} if name in CASES else evidence_yaml(name).get("check", {}))}
    target = options.get("target", [])
    return options["gpus"], options.get("nodes"), [target] if isinstance(target, str) else target


def write_job(folder, files):
    for helper in ("toy.py", "zero.py", "hub.py", "ranks.py"):
        shutil.copy(ROOT / "rules" / helper, folder)
    write(folder, files)


def fix_all(options=(2, None, []), unsafe=True):
    paths = [name for name in ("run.sh", "train.py") if os.path.exists(name)][:1] or ["."]
    return fix(paths, CheckOptions(*options), write=True, unsafe=unsafe)


def texts(folder):
    return {path.name: path.read_text() for path in sorted(folder.iterdir()) if path.is_file()}


@pytest.mark.parametrize("name", RULES_WITH_FIXES)
def test_a_fix_removes_its_finding_and_a_second_run_changes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files, is_safe, line = CASES.get(name) or (example(name), None, "")
    write_job(tmp_path, files)
    before = texts(tmp_path)
    safe_only = fix_all(options_of(name), unsafe=False)
    unchanged = texts(tmp_path) == before
    result = fix_all(options_of(name))
    after = texts(tmp_path)

    [finding] = [*safe_only.fixed, *result.fixed]
    applicability = "safe" if finding.autofix.is_safe else "unsafe"
    assert (finding.rule, found(result), result.not_fixed) == (name, [], [])
    assert RULES[name].fixes in (applicability, "safe or unsafe")
    assert is_safe in (None, finding.autofix.is_safe)
    assert unchanged != finding.autofix.is_safe
    assert line in "".join(after.values())
    assert (fix_all(options_of(name)).fixed, texts(tmp_path)) == ([], after)


def test_one_device_on_each_of_two_nodes_needs_num_nodes(replay, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_job(tmp_path, {**lightning("strategy: ddp", devices=1), "run.sh": SLURM.format(2, 1)})
    failure, _ = replay(tmp_path)
    assert "Set `num_nodes=2`" in failure
    assert [each.autofix.description for each in fix_all().fixed] == ["set num_nodes to 2"]


def test_a_rule_that_offers_a_fix_declares_it(monkeypatch):
    monkeypatch.chdir(ROOT)
    report = check_files([f"{rule.evidence}/bad" for rule in RULES.values()], CheckOptions(gpus=2))
    offered = {finding.rule for finding in report.findings if finding.autofix}
    assert len(offered) > 20
    assert offered <= set(RULES_WITH_FIXES)


def as_data(files):
    return {n: yaml.safe_load(t) if n.endswith((".json", ".yaml")) else t for n, t in files.items()}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in CASES else stacks.marks_of(evidence_yaml(name)))
        for name in RULES_WITH_FIXES
        if name in CASES or "bad" in evidence_yaml(name)
    ],
)
def test_the_real_framework_runs_the_fixed_job(name, replay, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = CASES[name][0] if name in CASES else example(name)
    write_job(tmp_path, files)
    assert fix_all(options_of(name)).fixed
    fixed = {each: (tmp_path / each).read_text() for each in files}
    # test_evidence.py already runs the rule's corrected example.
    if as_data(fixed) != as_data(example(name, "good")):
        failure, output = replay(
            tmp_path, **{} if name in CASES else evidence_yaml(name).get("replay", {})
        )
        assert (failure, "finished" in output) == (None, True), output
