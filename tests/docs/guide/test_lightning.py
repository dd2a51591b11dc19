"""Run the examples in docs/guide/lightning.md, and verify the page's claims."""

import pytest
from guide_pages import (
    apply_example,
    example_or_variant,
    files_of,
    lightning_at_stage,
    replace_once,
    with_accumulation,
    with_argument,
    with_config,
)
from guide_runs import close_to, covers, example, loss_ratio
from support import found


@example("lightning-ddp", "lightning-ready", "lightning-zero2", "lightning-zero3")
def test_ddp_and_deepspeed_have_the_same_loss_curve(name, guide):
    run = guide.run(name)
    assert loss_ratio(run) < 0.2
    assert run.losses == close_to(guide.run("lightning-ddp").losses)


@example("lightning-fsdp1", "lightning-fsdp2")
def test_fsdp_clips_like_ddp(name, guide):
    unclipped = replace_once(files_of("lightning-ddp"), "train.py", "gradient_clip_val=0.5,", "")
    assert guide.run(name).losses == close_to(guide.run("lightning-ddp").losses)
    assert guide.run(name).losses != close_to(guide.run(unclipped).losses)


@covers("lightning-pickling")
@pytest.mark.parametrize("removed", ["", 'callbacks.ModelCheckpoint("saved", save_top_k=-1)'])
def test_a_module_in_the_hyperparameters_fails_after_one_epoch(removed, guide):
    files = files_of("lightning-pickling")
    run = guide.attempt(replace_once(files, "train.py", removed, "") if removed else files)
    assert ("cannot pickle" in run.failure, len(run.losses)) == (True, 10)


@example("lightning-clipping")
def test_fsdp_rejects_norm_clipping_and_accepts_value_clipping(name, guide):
    run = guide.attempt(name)
    assert ("is currently not supported" in run.failure, run.losses) == (True, [])
    by_value = with_argument(files_of(name), 'gradient_clip_algorithm="value"')
    assert loss_ratio(guide.run(by_value)) < 0.2


def test_the_deepspeed_config_overrides_every_setting_except_the_batch_size(guide):
    run = guide.run(
        with_config(
            example_or_variant("lightning-zero2-config"),
            optimizer={"type": "SGD", "params": {"lr": 0.3}},
            gradient_clipping=2.0,
            bf16={"enabled": True},
            train_micro_batch_size_per_gpu=3,
        )
    )
    assert (run.optimizer, run.learning_rates[-1], run.clipping) == ("SGD", 0.3, 2.0)
    assert (run.dtype, run.batch_size) == ("bfloat16", 8)


def test_accumulation_in_the_deepspeed_config_is_rejected(guide):
    files = with_config(files_of("lightning-zero3"), gradient_accumulation_steps=1)
    assert "Do not set `gradient_accumulation_steps`" in guide.attempt(files).failure


@pytest.mark.parametrize(
    "files", [lightning_at_stage(1), files_of("lightning-zero3")], ids=["1", "3"]
)
def test_with_accumulation_all_zero_stages_have_the_same_loss_curve(files, guide):
    run = guide.run(with_accumulation(files))
    assert run.losses == close_to(guide.run(with_accumulation(lightning_at_stage(2))).losses)


def test_with_accumulation_deepspeed_needs_a_smaller_clipping_norm(guide):
    ddp, zero = (
        with_accumulation(files_of("lightning-ready")),
        with_accumulation(lightning_at_stage(2)),
    )
    halved = replace_once(zero, "train.py", "gradient_clip_val=0.5", "gradient_clip_val=0.25")
    assert guide.run(zero).losses != close_to(guide.run(ddp).losses)
    assert guide.run(halved).losses == close_to(guide.run(ddp).losses)


@covers("lightning-bf16")
@pytest.mark.parametrize(
    ("name", "stored", "computed"),
    [
        ("lightning-ready", "float32", "float32"),
        ("lightning-fsdp1", "float32", "bfloat16"),
        ("lightning-fsdp2", "float32", "float32"),
        ("lightning-zero2", "bfloat16", "bfloat16"),
    ],
)
def test_parameter_dtypes_under_bf16_mixed(name, stored, computed, guide):
    run = guide.run(files := apply_example(files_of(name), "lightning-bf16"))
    assert (run.dtype, run.forward_dtype, found(guide.check(files))) == (stored, computed, [])
    assert loss_ratio(run) < 0.2
