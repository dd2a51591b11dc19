"""Verify docs/guide/espnet.md by running ESPnet's DeepSpeedTrainer and reading its source."""

import runpy

import pytest
from guide_pages import files_of, replace_once
from guide_runs import covers, example, loss_ratio
from support import ROOT, found

MODEL_STATES = "mp_rank_00_model_states.pt"


def run_espnet(guide, files, missing=None, **options):
    """Run the DeepSpeedTrainer. `missing` is the file that it is expected not to find, if any."""
    files = {**files, "start.py": "import guide_espnet\nguide_espnet.main()"}
    run = guide.attempt(files, "start.py", **options)
    assert run.missing == missing
    return run


@example("espnet-zero2")
def test_the_deepspeed_trainer_uses_the_json_settings(name, guide):
    run = run_espnet(guide, files_of(name))
    assert (run.failure, loss_ratio(run) < 0.9) == (None, True)
    assert (run.learning_rates[-1], run.clipping, run.dtype) == (0.01, 0.625, "bfloat16")
    assert run.steps == len(run.losses) / 2
    assert run.gradient_ratio == pytest.approx(1 / 8, rel=0.02)
    for path in ("valid.loss.ave.pth", *(f"checkpoint_{n}/{n}/{MODEL_STATES}" for n in (1, 2))):
        assert (run.folder / "exp" / path).is_file()


def with_options(files, text):
    return {**files, "train.yaml": files["train.yaml"] + text}


def test_yaml_options_and_the_default_trainers_checkpoint_are_ignored(guide):
    options = "optim: sgd\noptim_conf: {lr: 0.5}\naccum_grad: 5\ngrad_clip: 0.001\nresume: true\n"
    files = with_options(files_of("espnet-zero2"), options)
    run = run_espnet(guide, {**files, "exp/checkpoint.pth": "from the default trainer"})
    assert (run.failure, run.losses) == (None, run_espnet(guide, files_of("espnet-zero2")).losses)
    assert set(found(guide.check(files))) == {"warning espnet-option-ignored"}


def test_resuming_needs_the_same_world_size(guide):
    first = run_espnet(guide, files := files_of("espnet-zero2"))
    files = replace_once(files, "train.yaml", "max_epoch: 2", "max_epoch: 3\nresume: true")
    run = run_espnet(guide, files, after=first)
    assert (run.failure, len(run.losses)) == (None, len(first.losses) / 2)
    assert run.losses[0] < first.losses[-1]
    assert "DP world size" in run_espnet(guide, files, after=first, ranks=1).failure


@example("espnet-dtype")
def test_inputs_are_cast_even_if_the_precision_block_is_disabled(name, guide):
    assert "must have the same dtype" in run_espnet(guide, files_of(name)).failure


@example("espnet-zero3")
def test_averaging_fails_at_stage_3_but_one_checkpoint_can_be_merged(name, guide):
    assert len(run_espnet(guide, files_of(name), missing=MODEL_STATES).losses) == 20

    one = replace_once(files_of(name), "train.yaml", "keep_nbest_models: 2", "keep_nbest_models: 1")
    run = run_espnet(guide, one)
    link = run.folder / "exp" / "valid.loss.ave.pth"
    assert (run.failure, link.is_symlink(), link.exists()) == (None, True, False)
    merge = {"merge.sh": "python exp/checkpoint_2/zero_to_fp32.py exp/checkpoint_2 merged"}
    assert (guide.run(merge, "merge.sh", 1, run).folder / "merged/pytorch_model.bin").is_file()


# `espnet-ddp` needs the default trainer, which the tests do not run. It is covered only by
# `zdoctor check` and by these searches of the source.
@covers("espnet-ddp")
@pytest.mark.parametrize(
    ("file", "text", "is_present"),
    [
        ("train/trainer.py", "loss = (loss * weight.type(loss.dtype)).sum()", True),
        ("asr/espnet_model.py", "force_gatherable((loss, stats, batch_size)", True),
        ("tasks/abs_task.py", "batches = [batch[rank::world_size] for batch in batches]", True),
        ("tasks/abs_task.py", 'state_dict = state_dict["module"]', True),
        ("tasks/abs_task.py", "fairscale.optim.oss.OSS(", True),
        ("tasks/abs_task.py", "fsdp", False),
        ("schedulers/warmup_lr.py", "min(step_num**-0.5,", True),
        ("bin/lightning_train.py", 'elif strategy == "fsdp":', True),
        ("train/lightning_espnet_model.py", "configure_gradient_clipping", False),
    ],
)
def test_claims_taken_from_the_espnet_source_still_hold(file, text, is_present):
    distribution = runpy.run_path(str(ROOT / "scripts" / "dump_facts.py"))["distribution"]
    source = distribution("espnet").locate_file(f"espnet2/{file}").read_text()
    assert (text in source) == is_present
