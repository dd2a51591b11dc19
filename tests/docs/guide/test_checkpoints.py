"""Run the examples in docs/guide/checkpoints.md, and verify the page's claims."""

import pytest
from guide_pages import apply_example, example_or_variant, files_of, replace_once, with_argument
from guide_runs import close_to, covers
from support import found

import zdoctor


def framework_of(name):
    return name.partition("-")[0]


def resumed_on_one_rank(files):
    """Return `files` changed to resume on one rank, with the per-rank batch size doubled."""
    if "run.sh" in files:
        files = replace_once(files, "run.sh", "--nproc-per-node 2", "--nproc-per-node 1")
        return apply_example(
            replace_once(files, "train.py", "size=4", "size=8"), "transformers-resume"
        )
    files = replace_once(
        replace_once(files, "train.py", "devices=2", "devices=1"), "train.py", "size=8", "size=16"
    )
    files["train.py"] = files["train.py"].replace("data_parallel_size=2", "data_parallel_size=1")
    return apply_example(files, "lightning-resume")


def second_half(run):
    return run.losses[len(run.losses) // 2 :]


@pytest.mark.parametrize(
    ("name", "row", "contains"),
    [
        ("lightning-ready", "DDP", None),
        ("lightning-fsdp1", "FSDP1", None),
        ("lightning-sharded", "FSDP1", "__1_0.distcp"),
        ("lightning-fsdp2", "FSDP2", "__1_0.distcp"),
        ("lightning-zero2", "ZeRO", "checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("transformers-ddp", "DDP", "model.safetensors"),
        ("transformers-fsdp2", "FSDP2", "model.safetensors"),
        ("transformers-sharded", "FSDP2", "pytorch_model_fsdp_0/__1_0.distcp"),
        ("transformers-zero2", "ZeRO", "global_step3"),
        ("transformers-zero3", "ZeRO", "model.safetensors"),
    ],
)
@covers("lightning-resume", "transformers-resume", "transformers-sharded")
def test_checkpoint_layout_and_resuming_on_a_different_world_size(name, row, contains, guide):
    first = guide.run(example_or_variant(name))
    step = "checkpoint-3" if "transformers" in name else "epoch=0-step=10.ckpt"
    saved = first.folder / "saved" / step
    assert (saved / contains).exists() if contains else saved.is_file()

    resumed = guide.attempt(resumed_on_one_rank(example_or_variant(name)), ranks=1, after=first)
    if row == "ZeRO":
        assert "DP world size" in resumed.failure
    else:
        assert (resumed.failure, resumed.losses) == (None, close_to(second_half(first)))


def test_check_reports_a_resume_that_deepspeed_rejects(guide):
    first = guide.run("lightning-zero2")
    resumed = guide.attempt(resumed_on_one_rank(files_of("lightning-zero2")), ranks=1, after=first)
    assert found(zdoctor.check(resumed.folder / "train.py")) == ["error resume-on-other-world-size"]


def resume_from_universal(guide, files, framework, findings=()):
    first = guide.run(files)
    converted = guide.run(f"{framework}-universal", "convert.sh", 1, first)
    resumed = guide.run(
        apply_example(resumed_on_one_rank(files), "load-universal"), None, 1, converted
    )
    assert found(zdoctor.check(resumed.folder / "train.py")) == list(findings)
    return first, resumed


@covers("lightning-universal", "transformers-universal", "load-universal")
@pytest.mark.parametrize(
    "name", ["lightning-zero2-config", "lightning-zero3", "transformers-zero2"]
)
def test_a_universal_checkpoint_resumes_on_a_different_world_size(name, guide):
    first, resumed = resume_from_universal(guide, example_or_variant(name), framework_of(name))
    assert resumed.losses == close_to(second_half(first))


def test_a_universal_checkpoint_mixes_up_parameter_groups_at_stage_3(guide):
    files = with_argument(files_of("transformers-zero3"), "weight_decay=0.1")
    warned = ["warning universal-resume-mixes-groups"]
    first, resumed = resume_from_universal(guide, files, "transformers", warned)
    assert (first.weight_decays, first.adam_steps) == ([0.1, 0.0], 6)
    assert (resumed.weight_decays, resumed.adam_steps) == ([0.1, 0.1], 9)


MERGES = [
    ("lightning-zero2", "lightning-merge-zero"),
    ("lightning-zero3", "lightning-merge-zero"),
    ("lightning-sharded", "lightning-merge-fsdp"),
    ("lightning-fsdp2", "lightning-merge-fsdp2"),
    ("transformers-zero2", "transformers-merge-zero"),
    ("transformers-zero3", "transformers-merge-zero"),
    ("transformers-sharded", "transformers-merge-fsdp"),
]


@covers(*(merge for _, merge in MERGES), "lightning-infer", "transformers-infer")
@pytest.mark.parametrize(("name", "merge"), MERGES)
def test_merged_weights_reproduce_the_outputs_of_the_trained_model(name, merge, guide):
    trained = guide.run(example_or_variant(name))
    [script] = files_of(merge)
    merged = guide.run(merge, script, 1, trained)
    loaded = guide.run(f"{framework_of(name)}-infer", "infer.py", 1, merged)
    assert loaded.outputs == close_to(trained.outputs)
    assert found(zdoctor.check(loaded.folder)) == []


def test_the_lightning_pytorch_merge_command_fails_on_fsdp2(guide):
    run = guide.attempt("lightning-merge-fsdp", "merge.sh", 1, guide.run("lightning-fsdp2"))
    assert "KeyError: 'model'" in run.failure


@pytest.mark.parametrize("name", ["lightning-ready", "lightning-fsdp1"])
def test_a_single_file_checkpoint_loads_without_merging(name, guide):
    files = replace_once(files_of("lightning-infer"), "infer.py", "merged", "saved/epoch=1-step=20")
    assert guide.run(files, "infer.py", 1, guide.run(name)).outputs == close_to(
        guide.run(name).outputs
    )
