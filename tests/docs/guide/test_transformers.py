"""Run the examples in docs/guide/transformers.md, and verify the page's claims."""

import os
import re

import pytest
from guide_pages import (
    apply_example,
    files_of,
    replace_once,
    with_argument,
    with_config,
)
from guide_runs import close_to, covers, example


@example("transformers-ddp", "transformers-zero2", "transformers-zero3", "transformers-fsdp2")
def test_every_engine_has_the_same_loss_curve_and_saves_the_model(name, guide):
    run = guide.run(name)
    assert run.losses[-1] < 0.95 * run.losses[0]
    assert run.losses == close_to(guide.run("transformers-ddp").losses)
    assert (run.batch_size, run.learning_rates[0]) == (4, 0.01)
    loading = "import transformers\nmodel = transformers.GPT2LMHeadModel.from_pretrained('final')"
    assert guide.run({"infer.py": loading}, "infer.py", 1, run).outputs == close_to(run.outputs)


@example("transformers-clipping")
def test_max_grad_norm_is_ignored_without_gradient_clipping_in_the_config(name, guide):
    run, correct = guide.run(name), guide.run("transformers-zero2")
    assert (run.clipping, correct.clipping) == (1.0, 0.5)
    assert run.losses != close_to(correct.losses)


@covers("transformers-bf16")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("transformers-ddp", "F32"), ("transformers-fsdp2", "F32"), ("transformers-zero2", "BF16")],
)
def test_weights_are_saved_in_bf16_only_under_deepspeed(name, dtype, guide):
    run = guide.run(
        with_argument(apply_example(files_of(name), "transformers-bf16"), "use_cpu=True")
    )
    saved = (run.folder / "final" / "model.safetensors").read_bytes()
    assert set(re.findall(rb'"dtype":"(\w+)"', saved)) == {dtype.encode()}
    assert run.losses[-1] < 0.95 * run.losses[0]


def test_missing_accumulation_and_precision_keys_fall_back_to_the_arguments(guide):
    files = with_argument(files_of("transformers-bf16"), "use_cpu=True")
    bare = with_config(files, "gradient_accumulation_steps", "bf16", "fp16")
    run = guide.run(bare)
    assert (run.dtype, run.adam_steps) == ("bfloat16", 6)
    assert run.losses == pytest.approx(guide.run(files).losses, abs=5e-3)


def test_a_config_optimizer_without_lr_uses_its_default_learning_rate(guide):
    optimizer = {"type": "AdamW", "params": {"torch_adam": True}}
    files = with_config(files_of("transformers-zero2"), optimizer=optimizer)
    run = guide.run(replace_once(files, "train.py", "save_steps=3,", ""))
    assert run.learning_rates[0] == 1e-3
    # A run that is shorter than `save_steps` still saves a checkpoint at the end.
    assert os.listdir(run.folder / "saved") == ["checkpoint-6"]


@pytest.mark.parametrize(
    ("removed", "keys", "message"),
    [
        ((), {"gradient_clipping": 1.0}, "mismatch TrainingArguments"),
        (("train_micro_batch_size_per_gpu",), {}, "Either train_batch_size or"),
    ],
)
def test_a_mismatch_or_a_missing_batch_size_is_rejected(removed, keys, message, guide):
    files = with_config(files_of("transformers-zero2"), *removed, **keys)
    assert message in guide.attempt(files).failure


@pytest.mark.parametrize("name", ["transformers-zero2", "transformers-fsdp2"])
def test_the_optimizer_from_create_optimizer_is_used(name, guide):
    custom = """class CustomTrainer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.3)
        return self.optimizer
trainer = CustomTrainer("""
    run = guide.run(replace_once(files_of(name), "train.py", "trainer = Trainer(", custom))
    assert (run.optimizer, run.learning_rates[0]) == ("SGD", 0.3)
    assert run.losses[-1] < run.losses[0]
