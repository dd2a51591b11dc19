"""Variants of the jobs that lose weights or optimizer state, or whose ranks stop apart."""

import pytest
from setups import AUTO, TORCHRUN, accelerate, lightning, program, trainer, zero
from support import ROOT, found

from zdoctor.rules.registry import RULES


def example(name, *edits):
    """Return a rule's broken example, with each (old, new) of `edits` applied."""
    folder = ROOT / RULES[name].evidence / "bad"
    files = {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}
    for old, new in edits:
        [file] = [each for each, text in files.items() if old in text]
        files[file] = files[file].replace(old, new)
    helpers = ("toy.py", "zero.py", "ranks.py")
    return files | {helper: (ROOT / "rules" / helper).read_text() for helper in helpers}


def reported(report, name):
    return [finding.severity for finding in report.findings if finding.rule == name]


LOAD = "engine.module.load_state_dict(pretrained)"
DELETE = 'shutil.rmtree(f"saved/step{step}"'
HARMLESS = {
    "weights-loaded-after-initialize": [
        ('"stage": 2', '"stage": 0'),
        (LOAD, f"{LOAD}; engine.optimizer.refresh_fp32_params()"),
        (LOAD, f"{LOAD}; engine.optimizer.load_state_dict(torch.load('optimizer.pt'))"),
        (LOAD, f"{LOAD}; engine.load_checkpoint('saved')"),
        (LOAD, "engine.module.load_state_dict(engine.module.state_dict())"),
        ("engine.backward(loss_of(engine))\nengine.step()", "loss_of(engine)"),
    ],
    "every-rank-deletes-checkpoint": [
        (DELETE, f"{DELETE}, ignore_errors=True"),
        (DELETE, 'shutil.rmtree(f"saved/{engine.global_rank}"'),
        (DELETE, f"import cluster\n    if cluster.is_main():\n        {DELETE}"),
        (f"{DELETE})", f"try:\n        {DELETE})\n    except OSError:\n        pass"),
    ],
    "optimizer-state-not-loaded": [
        ("    if os.path", "    optimizer.step()\n    if os.path"),
        ("    if os.path", "    dcp.state_dict._init_optim_state(optimizer)\n    if os.path"),
        ("torch.optim.AdamW", "torch.optim.SGD"),
    ],
    "resume-loads-into-wrapper": [
        ("model.module.state_dict()", "model.state_dict()"),
        ("result =", "state['model'] = {f'module.{k}': v for k, v in state['model'].items()}\nx ="),
        ('optimizer.load_state_dict(state["optimizer"])', ""),
    ],
    "decoding-ends-on-some-ranks": [
        ("1.0 + 3 * dist.get_rank()", "4.0"),
        (
            "FullyShardedDataParallel(Stack(), ",
            "torch.nn.parallel.DistributedDataParallel(Stack(), ",
        ),
    ],
    "stop-flag-on-some-ranks": [
        ("if trainer.is_global_zero:", "if trainer.current_epoch > 3:"),
        ("trainer.should_stop", "self.should_stop"),
    ],
    "scheduler-interval-misplaced": [
        ('"interval": "step"', '"interval": "epoch"'),
        ('"lr_scheduler": warmup', '"lr_scheduler": {"scheduler": warmup, "interval": "step"}'),
    ],
    "learning-rate-too-small-for-bf16": [
        ("lr=2e-5", "lr=3e-4"),
        ('"ddp"', '"deepspeed_stage_2"'),
        ("torch.optim.AdamW", "__import__('optimi').AdamW"),
    ],
    "deepspeed-divides-loss-again": [
        ("accumulate_grad_batches=4", "accumulate_grad_batches=1"),
        ("torch.optim.SGD", "torch.optim.AdamW"),
    ],
    "round-robin-mixes-up-parameters": [
        ('"stage": 2', '"stage": 3'),
        ("safe_get_full_fp32_param(each)", "each"),
    ],
    "universal-resume-mixes-groups": [
        ('"stage": 3', '"stage": 2'),
        ("AdamW(groups", "AdamW(net.parameters()"),
    ],
    "nvme-resume-drops-optimizer": [
        ('engine.load_checkpoint("saved")', ""),
        ('"saved")', '"saved", load_module_only=True)'),
    ],
}


@pytest.mark.parametrize(
    ("name", "edit"), [(name, edit) for name, edits in HARMLESS.items() for edit in edits]
)
def test_a_job_that_avoids_the_fault_in_another_way_is_not_reported(name, edit, check):
    assert reported(check(example(name), "train.py", gpus=2), name)
    assert reported(check(example(name, edit), "train.py", gpus=2), name) == []


def test_an_optimizer_that_is_passed_to_dcp_as_it_is_has_no_state_either(check):
    name = "optimizer-state-not-loaded"
    edit = 'state = {"optimizer": optimizer.state_dict()}', 'state = {"optimizer": optimizer}'
    assert reported(check(example(name, edit), "train.py", gpus=2), name) == ["error"]


def test_adam_with_clipping_is_only_told_of_the_second_division(check):
    arguments = "strategy='deepspeed', devices=2, accumulate_grad_batches=4, gradient_clip_val=1"
    assert reported(check(lightning(arguments)), "deepspeed-divides-loss-again") == ["note"]


def test_weights_are_overwritten_under_accelerate_too(check):
    files = accelerate("DEEPSPEED", {"deepspeed_config": {"zero_stage": 2}})
    load = "accelerator.unwrap_model(model).load_state_dict(torch.load('base.pt'))"
    files["train.py"] = files["train.py"].replace("for inputs", f"{load}\nfor inputs")
    assert found(check(files)) == ["error weights-loaded-after-initialize"]


@pytest.mark.parametrize(
    ("decay", "version", "count"), [(0.1, "0.20.3", 1), (0, "0.20.3", 0), (0.1, "0.20.4", 0)]
)
def test_the_trainer_has_two_parameter_groups_if_it_decays(decay, version, count, check):
    config = AUTO | zero(3) | {"checkpoint": {"load_universal": True}}
    report = check(trainer(config, f"weight_decay={decay}"), target=f"deepspeed=={version}")
    assert len(reported(report, "universal-resume-mixes-groups")) == count


@pytest.mark.parametrize("checkpoint", ["True", "'out/checkpoint-100'"])
@pytest.mark.parametrize(
    ("ranks", "expected"), [(2, []), (4, ["error resume-on-other-world-size"])]
)
def test_the_trainer_resumes_zero_only_on_the_same_ranks(checkpoint, ranks, expected, check):
    files = trainer(AUTO)
    files["train.py"] = files["train.py"].replace(".train()", f".train({checkpoint})")
    for step, count in ((20, 8), (100, ranks)):
        folder = f"out/checkpoint-{step}/global_step{step}"
        files |= {f"{folder}/zero_pp_rank_{n}_mp_rank_00_optim_states.pt": "" for n in range(count)}
    assert found(check(files)) == expected


def test_a_transformers_callback_must_stop_every_rank(check):
    code = """
        from transformers import TrainerCallback
        class Stop(TrainerCallback):
            def on_log(self, args, state, control, **more):
                if state.is_world_process_zero:
                    control.should_training_stop = True
        model = AutoModelForCausalLM.from_pretrained("gpt2")
        Trainer(model=model, args=TrainingArguments("out"), callbacks=[Stop()]).train()
    """
    report = check({"train.py": program(code), "run.sh": TORCHRUN})
    assert found(report) == ["error stop-flag-on-some-ranks"]


@pytest.mark.parametrize(("length", "count"), [("800", 1), ("800 * accelerator.num_processes", 0)])
def test_a_prepared_schedule_as_long_as_the_loop_ends_early(length, count, check):
    code = f"""
        from transformers import get_linear_schedule_with_warmup
        accelerator, net = Accelerator(), nn.Linear(8, 8)
        optimizer = AdamW(net.parameters())
        schedule = get_linear_schedule_with_warmup(optimizer, 0, {length})
        model, optimizer, schedule = accelerator.prepare(net, optimizer, schedule)
        for _ in range(800):
            accelerator.backward(model(torch.rand(4, 8)).sum())
            optimizer.step()
            schedule.step()
    """
    report = check({"train.py": program(code), "run.sh": TORCHRUN})
    assert found(report) == ["warning schedule-runs-per-process"] * count


@pytest.mark.parametrize(("given", "count"), [("config", 1), ("OmegaConf.to_container(config)", 0)])
def test_an_omegaconf_hyperparameter_blocks_a_conditional_resume(given, count, check):
    body = """
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters()
    """
    run = f"fit(Mine({given}), ckpt_path='last.ckpt' if os.path.exists('last.ckpt') else None)"
    files = lightning("devices=2", body, run) | {"model.yaml": "width: 8"}
    start = "from omegaconf import OmegaConf\nconfig = OmegaConf.load('model.yaml')\n"
    report = check(files | {"train.py": start + files["train.py"]})
    assert found(report) == ["warning hyperparameter-blocks-loading"] * count


@pytest.mark.parametrize(
    ("seed", "count"),
    [("", 0), ("torch.manual_seed(0)", 1), ("torch.manual_seed(dist.get_rank())", 0)],
)
def test_a_weighted_sampler_repeats_across_ranks_under_a_shared_seed(seed, count, check):
    code = f"""
        dist.init_process_group("nccl"); {seed}
        model = DDP(nn.Linear(8, 8))
        sampler = torch.utils.data.WeightedRandomSampler([1.0] * 64, 64)
        for inputs in DataLoader(torch.ones(64, 8), sampler=sampler):
            model(inputs).sum().backward()
    """
    report = check({"train.py": program(code), "run.sh": TORCHRUN})
    assert len(reported(report, "data-not-sharded")) == count
