"""Each framework rejects a broken config, and loads the same config once it is fixed."""

import json

from support import found, write

RECIPE = "output_dir: out\nlearning_rate: 0.1\n"
LAUNCH = "distributed_type: DEEPSPEED\nnum_processes: 2\n"
CHECKPOINT = "trainer:\n  max_epochs: 1\n  callbacks:\n  - class_path: ModelCheckpoint\n"
# For each framework: a config before and after the fixes.
BEFORE_AND_AFTER = {
    "deepspeed.json": (
        '{"train_batch_size": "4", "stage": 2, "bf16": true, "communication_data_type": "bfloat16",'
        ' "zero_optimization": {"reduce_bucket_size": "5e8", "offload_optimizer": "cpu"}}',
        '{"train_batch_size": 4, "bf16": {"enabled": true}, "communication_data_type": "bf16",'
        ' "zero_optimization": {"reduce_bucket_size": 500000000, "offload_optimizer": '
        '{"device": "cpu"}, "stage": 2}}',
    ),
    "recipe.yaml": (
        f"{RECIPE}evaluation_strategy: 'no'\nwarmup_ratio: 0.1\ngroup_by_length: true\n"
        "split_batches: true\nweight_decy: 0.1\nsave_safetensors: true\n",
        f"{RECIPE}eval_strategy: 'no'\nwarmup_steps: 0.1\ntrain_sampling_strategy: group_by_length"
        "\nweight_decay: 0.1\naccelerator_config:\n  split_batches: true\n",
    ),
    "accelerate.yaml": (
        "distributed_type: deepspeed\nnum_process: 2\nmixed_precision: no\nzero_stage: 3\n",
        f'{LAUNCH}mixed_precision: "no"\ndeepspeed_config:\n  zero_stage: 3\n',
    ),
    "lightning.yaml": (
        f"{CHECKPOINT}    save_last: true  # mine\n  precision: bf16_mixed\n  auto_lr_find: false\n"
        "  replace_sampler_ddp: false\ntrainer.max_step: 3\n",
        f"{CHECKPOINT}    init_args:\n      save_last: true  # mine\n  precision: bf16-mixed\n"
        "  use_distributed_sampler: false\ntrainer.max_steps: 3\n",
    ),
}
LOADERS = """
    import accelerate.commands.config.config_args as accelerate
    from deepspeed.runtime.config import DeepSpeedConfig
    from lightning.pytorch.cli import LightningCLI
    from toy import Toy
    from transformers import HfArgumentParser, TrainingArguments

    def lightning(path):
        return LightningCLI(Toy, args=["--config", path], run=False).trainer.max_steps

    def transformers(path):
        return HfArgumentParser(TrainingArguments).parse_yaml_file(path)[0].warmup_steps

    for path, load in {
        "deepspeed.json": lambda path: int(DeepSpeedConfig(path).zero_optimization_stage),
        "recipe.yaml": transformers,
        "accelerate.yaml": lambda path: accelerate.load_config_from_file(path).deepspeed_config,
        "lightning.yaml": lightning,
    }.items():
        try:
            load("old-" + path)
        except (Exception, SystemExit):
            print("loaded:", load(path))
"""


def test_each_framework_rejects_the_old_file_and_loads_the_fixed_one(apply_fixes, replay, tmp_path):
    assert found(apply_fixes({name: old for name, (old, _) in BEFORE_AND_AFTER.items()})) == []
    for name, (old, new) in BEFORE_AND_AFTER.items():
        assert (tmp_path / name).read_text() == new
        write(tmp_path, {f"old-{name}": old})
    write(tmp_path, {"train.py": LOADERS})
    failure, output = replay(tmp_path, ranks=1)
    values = [line[8:] for line in output.splitlines() if line.startswith("loaded: ")]
    assert (failure, values) == (None, ["2", "0.1", "{'zero_stage': 3}", "3"])


def test_an_argument_at_its_default_takes_the_configs_value(apply_fixes, tmp_path):
    config = {"train_batch_size": "auto", "gradient_clipping": 0.5, "zero_optimization": {}}
    recipe = RECIPE + "deepspeed: ds.json\n"
    assert found(apply_fixes({"ds.json": config, "sft.yaml": recipe})) == []
    assert (tmp_path / "sft.yaml").read_text() == recipe + "max_grad_norm: 0.5\n"
    assert json.loads((tmp_path / "ds.json").read_text())["gradient_clipping"] == "auto"
