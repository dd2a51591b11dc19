"""The guide's examples, taken from its pages: read by zdoctor, and run on the real frameworks."""

import json
import os
import re
import runpy

import pytest
from guide_pages import EXAMPLES, PAGES, added, edited, files_of, read_examples, table_row
from guide_runs import Guide
from support import ROOT, found

import zdoctor
from zdoctor.rules.registry import RULES

# Filled as this file is imported, so that it is the same whichever tests are chosen.
COVERED = set()


def example(*names):
    """Gives the test `name` for each of these examples."""
    COVERED.update(names)
    return pytest.mark.parametrize("name", names)


def covers(*names):
    """For a test that fetches these examples itself."""
    COVERED.update(names)
    return lambda test: test


@pytest.fixture(scope="module")
def guide(replay, tmp_path_factory):
    return Guide(replay, tmp_path_factory)


def same(numbers):
    return pytest.approx(numbers, abs=2e-5)


def kept_loss(run):
    """The second half's loss, as a share of the first half's."""
    half = len(run.losses) // 2
    return sum(run.losses[half:]) / sum(run.losses[:half])


def framework_of(name):
    return name.partition("-")[0]


def with_argument(files, argument):
    """One more for Lightning's Trainer, or for TrainingArguments."""
    opening = "TrainingArguments(" if "run.sh" in files else "L.Trainer("
    return edited(files, "train.py", opening, f"{opening}{argument}, ")


def with_config(files, *removed, **keys):
    config = {**json.loads(files["ds_config.json"]), **keys}
    return {
        **files,
        "ds_config.json": json.dumps({k: config[k] for k in config if k not in removed}),
    }


def at_stage(stage):
    return edited(files_of("lightning-zero2"), "train.py", "stage=2", f"stage={stage}")


def accumulating(files):
    return with_argument(files, "accumulate_grad_batches=2")


def named(name):
    """An example, or one of the variants that the pages describe in words."""
    if name in EXAMPLES:
        return files_of(name)
    if name == "lightning-sharded":
        sharded = 'FSDPStrategy(state_dict_type="sharded", '
        return edited(files_of("lightning-fsdp1"), "train.py", "FSDPStrategy(", sharded)
    assert name == "lightning-zero2-config"
    return edited(files_of("lightning-zero3"), "ds_config.json", '"stage": 3', '"stage": 2')


# The pages


def test_every_block_belongs_to_an_example_that_a_test_covers():
    assert EXAMPLES.keys() == COVERED


def test_a_block_that_names_no_example_is_refused(tmp_path):
    (page := tmp_path / "page.md").write_text("Text.\n\n```python\nprint()\n```\n")
    with pytest.raises(AssertionError, match="names no example"):
        read_examples([page])


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_rules_exist(page):
    text = page.read_text()
    for label, target, anchor in re.findall(r"\[([^\]]+)\]\(([^)#]*)#?([^)]*)\)", text):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), (target, anchor)
        if re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+", label):
            assert path == ROOT / RULES[label].evidence


TOOLS = {"merge.py", "merge.sh", "convert.sh", "infer.py"}


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not TOOLS & files_of(name).keys()])
def test_check_finds_just_what_the_page_says(name, guide):
    report, finds = guide.check(files_of(name)), EXAMPLES[name].finds
    assert [each.split()[1] for each in found(report)] == ([finds] if finds else [])
    assert (report.undecided, report.unchecked) == ([], [])


# Choosing


@pytest.mark.parametrize(
    ("engine", "files"),
    [
        ("DDP", files_of("lightning-ready")),
        ("ZeRO-1", accumulating(at_stage(1))),
        ("ZeRO-2", accumulating(at_stage(2))),
        ("ZeRO-3", accumulating(files_of("lightning-zero3"))),
        ("FSDP1", files_of("lightning-fsdp1")),
        ("FSDP2", files_of("lightning-fsdp2")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rank_holds_what_the_table_says(engine, files, guide):
    *parts, formula, total = table_row("choosing.md", engine)
    run, whole = guide.run(files), guide.run("lightning-ready").weights
    weights, gradients, moments = ({"whole": whole, "1/N": whole // 2}[part] for part in parts)
    assert (run.weights, run.moments) == (weights, moments)
    # Between micro-batches, DeepSpeed leaves in `.grad` only what it does not shard.
    assert run.gradients == (0 if "ZeRO" in engine and gradients < whole else gradients)

    sizes = (2, 2, 12) if "ZeRO" in engine else (4, 4, 8)
    size = sum(each / 8 if part == "1/N" else each for each, part in zip(sizes, parts, strict=True))
    terms = formula.split(" + ")
    assert size == sum(int(t.removesuffix("/N")) / (8 if "/N" in t else 1) for t in terms)
    assert total == f"{7 * size:g} GB"


def test_stage_0_takes_an_extra_step_in_half_precision(guide):
    run = guide.run(with_argument(at_stage(0), 'precision="bf16-mixed"'))
    assert run.adam_steps == len(run.losses) + 1


# Lightning and Transformers


@example("lightning-ddp", "lightning-ready", "lightning-zero2", "lightning-zero3")
def test_lightning_under_ddp_and_deepspeed_has_one_curve(name, guide):
    run = guide.run(name)
    assert kept_loss(run) < 0.2
    assert run.losses == same(guide.run("lightning-ddp").losses)


@example("lightning-fsdp1", "lightning-fsdp2")
def test_lightning_under_fsdp_clips_as_ddp_does(name, guide):
    unclipped = edited(files_of("lightning-ddp"), "train.py", "gradient_clip_val=0.5,", "")
    assert guide.run(name).losses == same(guide.run("lightning-ddp").losses)
    assert guide.run(name).losses != same(guide.run(unclipped).losses)


@covers("lightning-pickling")
@pytest.mark.parametrize("removed", ["", 'callbacks.ModelCheckpoint("saved", save_top_k=-1)'])
def test_a_saved_module_fails_after_an_epoch(removed, guide):
    files = files_of("lightning-pickling")
    run = guide.attempt(edited(files, "train.py", removed, "") if removed else files)
    assert ("cannot pickle" in run.failure, len(run.losses)) == (True, 10)


@example("lightning-clipping")
def test_fsdp_refuses_the_norm_and_takes_a_value(name, guide):
    run = guide.attempt(name)
    assert ("is currently not supported" in run.failure, run.losses) == (True, [])
    by_value = with_argument(files_of(name), 'gradient_clip_algorithm="value"')
    assert kept_loss(guide.run(by_value)) < 0.2


def test_under_lightning_the_config_owns_all_that_it_names_but_the_batch(guide):
    run = guide.run(
        with_config(
            named("lightning-zero2-config"),
            optimizer={"type": "SGD", "params": {"lr": 0.3}},
            gradient_clipping=2.0,
            bf16={"enabled": True},
            train_micro_batch_size_per_gpu=3,
        )
    )
    assert (run.optimizer, run.rates[-1], run.clipping) == ("SGD", 0.3, 2.0)
    assert (run.dtype, run.batch) == ("bfloat16", 8)


def test_lightning_refuses_accumulation_in_the_config(guide):
    files = with_config(files_of("lightning-zero3"), gradient_accumulation_steps=1)
    assert "Do not set `gradient_accumulation_steps`" in guide.attempt(files).failure


@pytest.mark.parametrize("files", [at_stage(1), files_of("lightning-zero3")], ids=["1", "3"])
def test_with_accumulation_the_stages_have_one_curve(files, guide):
    run = guide.run(accumulating(files))
    assert run.losses == same(guide.run(accumulating(at_stage(2))).losses)


def test_with_accumulation_deepspeed_needs_a_smaller_clipping_norm(guide):
    ddp, zero = accumulating(files_of("lightning-ready")), accumulating(at_stage(2))
    halved = edited(zero, "train.py", "gradient_clip_val=0.5", "gradient_clip_val=0.25")
    assert guide.run(zero).losses != same(guide.run(ddp).losses)
    assert guide.run(halved).losses == same(guide.run(ddp).losses)


@covers("lightning-bf16")
@pytest.mark.parametrize(
    ("name", "kept", "computed"),
    [
        ("lightning-ready", "float32", "float32"),
        ("lightning-fsdp1", "float32", "bfloat16"),
        ("lightning-fsdp2", "float32", "float32"),
        ("lightning-zero2", "bfloat16", "bfloat16"),
    ],
)
def test_the_weights_under_bf16_mixed(name, kept, computed, guide):
    run = guide.run(files := added(files_of(name), "lightning-bf16"))
    assert (run.dtype, run.forward_dtype, found(guide.check(files))) == (kept, computed, [])
    assert kept_loss(run) < 0.2


@example("transformers-ddp", "transformers-zero2", "transformers-zero3", "transformers-fsdp2")
def test_transformers_has_one_curve_and_saves_the_model(name, guide):
    run = guide.run(name)
    assert run.losses[-1] < 0.95 * run.losses[0]
    assert run.losses == same(guide.run("transformers-ddp").losses)
    assert (run.batch, run.rates[0]) == (4, 0.01)
    opening = "import transformers\nmodel = transformers.GPT2LMHeadModel.from_pretrained('final')"
    assert guide.run({"infer.py": opening}, "infer.py", 1, run).outputs == same(run.outputs)


@example("transformers-clipping")
def test_without_its_key_max_grad_norm_is_lost(name, guide):
    run, sound = guide.run(name), guide.run("transformers-zero2")
    assert (run.clipping, sound.clipping) == (1.0, 0.5)
    assert run.losses != same(sound.losses)


@covers("transformers-bf16")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("transformers-ddp", "F32"), ("transformers-fsdp2", "F32"), ("transformers-zero2", "BF16")],
)
def test_transformers_saves_bf16_only_under_deepspeed(name, dtype, guide):
    run = guide.run(with_argument(added(files_of(name), "transformers-bf16"), "use_cpu=True"))
    saved = (run.folder / "final" / "model.safetensors").read_bytes()
    assert set(re.findall(rb'"dtype":"(\w+)"', saved)) == {dtype.encode()}
    assert run.losses[-1] < 0.95 * run.losses[0]


def test_without_their_keys_accumulation_and_precision_come_from_the_arguments(guide):
    files = with_argument(files_of("transformers-bf16"), "use_cpu=True")
    bare = with_config(files, "gradient_accumulation_steps", "bf16", "fp16")
    run = guide.run(bare)
    assert (run.dtype, run.adam_steps) == ("bfloat16", 6)
    assert run.losses == pytest.approx(guide.run(files).losses, abs=5e-3)


def test_a_config_optimizer_without_a_rate_takes_its_default(guide):
    optimizer = {"type": "AdamW", "params": {"torch_adam": True}}
    files = with_config(files_of("transformers-zero2"), optimizer=optimizer)
    run = guide.run(edited(files, "train.py", "save_steps=3,", ""))
    assert run.rates[0] == 1e-3
    # Short of `save_steps`, there is still a checkpoint at the end.
    assert os.listdir(run.folder / "saved") == ["checkpoint-6"]


@pytest.mark.parametrize(
    ("removed", "keys", "message"),
    [
        ((), {"gradient_clipping": 1.0}, "mismatch TrainingArguments"),
        (("train_micro_batch_size_per_gpu",), {}, "Either train_batch_size or"),
    ],
)
def test_transformers_refuses_a_disagreement_or_no_batch(removed, keys, message, guide):
    files = with_config(files_of("transformers-zero2"), *removed, **keys)
    assert message in guide.attempt(files).failure


@pytest.mark.parametrize("name", ["transformers-zero2", "transformers-fsdp2"])
def test_create_optimizer_is_obeyed(name, guide):
    own = """class Own(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.3)
        return self.optimizer
trainer = Own("""
    run = guide.run(edited(files_of(name), "train.py", "trainer = Trainer(", own))
    assert (run.optimizer, run.rates[0]) == ("SGD", 0.3)
    assert run.losses[-1] < run.losses[0]


# A flat loss


@example("flat-scheduler")
def test_the_configs_scheduler_flattens_the_loss(name, guide):
    run = guide.run(name)
    assert (kept_loss(run) > 0.9, max(run.rates)) == (True, pytest.approx(3e-5))
    assert kept_loss(guide.run(edited(files_of(name), "ds_config.json", "3e-5", "0.01"))) < 0.5


@example("flat-scale")
def test_a_high_loss_scale_skips_most_steps(name, guide):
    run = guide.run(name)
    assert (kept_loss(run) > 0.9, run.skipped > len(run.losses) / 2) == (True, True)
    assert kept_loss(guide.run(edited(files_of(name), "train.py", "power=32", "power=16"))) < 0.5


@example("flat-rounding")
def test_pure_bf16_leaves_most_weights_as_they_were(name, guide):
    run = guide.run(name)
    mixed = guide.run(edited(files_of(name), "train.py", "bf16-true", "bf16-mixed"))
    assert run.moved < run.weights / 10
    assert mixed.moved > 0.99 * mixed.weights


# Checkpoints


def resumed_on_one_rank(files):
    """With twice the batch, as the page says."""
    if "run.sh" in files:
        files = edited(files, "run.sh", "--nproc-per-node 2", "--nproc-per-node 1")
        return added(edited(files, "train.py", "size=4", "size=8"), "transformers-resume")
    files = edited(
        edited(files, "train.py", "devices=2", "devices=1"), "train.py", "size=8", "size=16"
    )
    files["train.py"] = files["train.py"].replace("data_parallel_size=2", "data_parallel_size=1")
    return added(files, "lightning-resume")


def second_half(run):
    return run.losses[len(run.losses) // 2 :]


@pytest.mark.parametrize(
    ("name", "row", "has"),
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
def test_what_is_saved_and_whether_it_resumes_on_another_number_of_ranks(name, row, has, guide):
    first = guide.run(named(name))
    step = "checkpoint-3" if "transformers" in name else "epoch=0-step=10.ckpt"
    saved = first.folder / "saved" / step
    assert (saved / has).exists() if has else saved.is_file()

    resumed = guide.attempt(resumed_on_one_rank(named(name)), ranks=1, after=first)
    if row == "ZeRO":
        assert "DP world size" in resumed.failure
    else:
        assert (resumed.failure, resumed.losses) == (None, same(second_half(first)))


def test_check_sees_a_resume_that_deepspeed_will_refuse(guide):
    first = guide.run("lightning-zero2")
    resumed = guide.attempt(resumed_on_one_rank(files_of("lightning-zero2")), ranks=1, after=first)
    assert found(zdoctor.check(resumed.folder / "train.py")) == ["error resume-on-other-world-size"]


def through_universal(guide, files, framework):
    first = guide.run(files)
    converted = guide.run(f"{framework}-universal", "convert.sh", 1, first)
    resumed = guide.run(added(resumed_on_one_rank(files), "load-universal"), None, 1, converted)
    assert found(zdoctor.check(resumed.folder / "train.py")) == []
    return first, resumed


@covers("lightning-universal", "transformers-universal", "load-universal")
@pytest.mark.parametrize(
    "name", ["lightning-zero2-config", "lightning-zero3", "transformers-zero2"]
)
def test_a_universal_checkpoint_resumes_on_another_number_of_ranks(name, guide):
    first, resumed = through_universal(guide, named(name), framework_of(name))
    assert resumed.losses == same(second_half(first))


def test_at_stage_3_a_universal_checkpoint_confuses_parameter_groups(guide):
    files = with_argument(files_of("transformers-zero3"), "weight_decay=0.1")
    first, resumed = through_universal(guide, files, "transformers")
    assert (first.decays, first.adam_steps) == ([0.1, 0.0], 6)
    assert (resumed.decays, resumed.adam_steps) == ([0.1, 0.1], 9)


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
def test_the_merged_weights_give_the_trained_models_outputs(name, merge, guide):
    trained = guide.run(named(name))
    [script] = files_of(merge)
    merged = guide.run(merge, script, 1, trained)
    loaded = guide.run(f"{framework_of(name)}-infer", "infer.py", 1, merged)
    assert loaded.outputs == same(trained.outputs)
    assert found(zdoctor.check(loaded.folder)) == []


def test_the_trainers_merging_command_fails_on_fsdp2(guide):
    run = guide.attempt("lightning-merge-fsdp", "merge.sh", 1, guide.run("lightning-fsdp2"))
    assert "KeyError: 'model'" in run.failure


@pytest.mark.parametrize("name", ["lightning-ready", "lightning-fsdp1"])
def test_a_checkpoint_that_is_a_file_needs_no_merging(name, guide):
    files = edited(files_of("lightning-infer"), "infer.py", "merged", "saved/epoch=1-step=20")
    assert guide.run(files, "infer.py", 1, guide.run(name)).outputs == same(guide.run(name).outputs)


# ESPnet

MODEL_STATES = "mp_rank_00_model_states.pt"


def espnet(guide, files, missing=None, **options):
    files = {**files, "start.py": "import guide_espnet\nguide_espnet.main()"}
    run = guide.attempt(files, "start.py", **options)
    assert run.missing == missing
    return run


@example("espnet-zero2")
def test_espnets_deepspeed_trainer_follows_the_json(name, guide):
    run = espnet(guide, files_of(name))
    assert (run.failure, kept_loss(run) < 0.9) == (None, True)
    assert (run.rates[-1], run.clipping, run.dtype) == (0.01, 0.625, "bfloat16")
    assert run.steps == len(run.losses) / 2
    assert run.gradient_share == pytest.approx(1 / 8, rel=0.02)
    for path in ("valid.loss.ave.pth", *(f"checkpoint_{n}/{n}/{MODEL_STATES}" for n in (1, 2))):
        assert (run.folder / "exp" / path).is_file()


def with_options(files, text):
    return {**files, "train.yaml": files["train.yaml"] + text}


def test_espnet_ignores_the_yamls_options_and_the_normal_trainers_checkpoint(guide):
    options = "optim: sgd\noptim_conf: {lr: 0.5}\naccum_grad: 5\ngrad_clip: 0.001\nresume: true\n"
    files = with_options(files_of("espnet-zero2"), options)
    run = espnet(guide, {**files, "exp/checkpoint.pth": "of the normal trainer"})
    assert (run.failure, run.losses) == (None, espnet(guide, files_of("espnet-zero2")).losses)
    assert set(found(guide.check(files))) == {"warning espnet-option-ignored"}


def test_espnet_resumes_only_on_the_same_number_of_ranks(guide):
    first = espnet(guide, files := files_of("espnet-zero2"))
    files = edited(files, "train.yaml", "max_epoch: 2", "max_epoch: 3\nresume: true")
    run = espnet(guide, files, after=first)
    assert (run.failure, len(run.losses)) == (None, len(first.losses) / 2)
    assert run.losses[0] < first.losses[-1]
    assert "DP world size" in espnet(guide, files, after=first, ranks=1).failure


@example("espnet-dtype")
def test_espnet_casts_its_inputs_for_a_disabled_block(name, guide):
    assert "must have the same dtype" in espnet(guide, files_of(name)).failure


@example("espnet-zero3")
def test_espnet_cannot_average_at_stage_3_but_one_model_merges(name, guide):
    assert len(espnet(guide, files_of(name), missing=MODEL_STATES).losses) == 20

    one = edited(files_of(name), "train.yaml", "keep_nbest_models: 2", "keep_nbest_models: 1")
    run = espnet(guide, one)
    link = run.folder / "exp" / "valid.loss.ave.pth"
    assert (run.failure, link.is_symlink(), link.exists()) == (None, True, False)
    merge = {"merge.sh": "python exp/checkpoint_2/zero_to_fp32.py exp/checkpoint_2 merged"}
    assert (guide.run(merge, "merge.sh", 1, run).folder / "merged/pytorch_model.bin").is_file()


# `espnet-ddp` needs the normal trainer, so `zdoctor check` and this are all that it gets.
@covers("espnet-ddp")
@pytest.mark.parametrize(
    ("file", "text", "is_there"),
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
def test_what_is_only_read_in_espnets_source_is_still_so(file, text, is_there):
    distribution = runpy.run_path(str(ROOT / "scripts" / "dump_facts.py"))["distribution"]
    source = distribution("espnet").locate_file(f"espnet2/{file}").read_text()
    assert (text in source) == is_there
