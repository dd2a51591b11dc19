"""Which ranks reach a call, and what a training loop does, however the code is arranged."""

import pytest
from setups import AUTO, accelerate, lightning, plain, program, torch_loop, trainer, zero
from support import found, undecided

WRAP = "model = DDP(net); optimizer = AdamW(net.parameters())"
HANGS = {
    "get_rank": "if dist.get_rank() == 0: dist.barrier()",
    "the environment": "if int(os.environ['LOCAL_RANK']) in (-1, 0): dist.barrier()",
    "the others": "if os.getenv('RANK') != '0': dist.barrier()",
    "a flag": "is_main = not dist.get_rank()\nif is_main and step % 10 == 0: dist.barrier()",
    "a short circuit": "dist.get_rank() == 0 and dist.barrier()",
    "a helper": "def main(): return dist.get_rank() < 1\nif main(): (lambda: dist.barrier())()",
    "an early return": "def log():\n    if dist.get_rank() != 0: return\n    dist.barrier()\nlog()",
    "a decorator": """
        def first_only(function):
            @functools.wraps(function)
            def wrapper(*args):
                if dist.get_rank() == 0:
                    return function(*args)
            return wrapper
        @first_only
        def log(value): dist.all_reduce(value)
        log(loss)
    """,
    "an attribute": """
        class Logger:
            def __init__(self): self.rank = dist.get_rank()
            @property
            def is_main(self): return self.rank == 0
        if Logger().is_main: dist.all_reduce(loss)
    """,
}
WORKS = {
    "both sides": "if dist.get_rank() == 0: dist.gather(loss, [])\nelse: dist.gather(loss)",
    "in turn": "if dist.get_rank(): dist.barrier()\nif not dist.get_rank(): dist.barrier()",
    "in a context manager": """
        import contextlib
        @contextlib.contextmanager
        def others_wait():
            if dist.get_rank(): dist.barrier()
            yield
        with others_wait():
            if dist.get_rank() == 0: dist.barrier()
    """,
    "a subgroup": "if dist.get_rank() == 0: dist.all_reduce(loss, group=own_group())",
    "a way in for all": "if dist.get_rank() == 0 or needs_all(): dist.barrier()",
    "a check on rank 0": "if dist.get_rank() == 0 and broken(): raise ValueError\ndist.barrier()",
    "another kind of rank": "if argparse.Namespace(rank=0).rank == 0: dist.barrier()",
    "a tensor's gather": "if dist.get_rank() == 0: loss.gather(0, loss)",
    "an agreed stop": "dist.all_reduce(loss)\nif loss < 1: dist.barrier()",
}


@pytest.mark.parametrize("code", HANGS.values(), ids=HANGS)
def test_a_collective_that_only_some_ranks_reach(check, code):
    assert found(check(torch_loop(WRAP, then=code))) == ["error collective-on-some-ranks"]


@pytest.mark.parametrize("code", WORKS.values(), ids=WORKS)
def test_a_collective_that_all_ranks_reach(check, code):
    assert found(check(torch_loop(WRAP, then=code))) == []


def test_one_rank_waits_for_nobody(check):
    files = {**torch_loop(WRAP, then=HANGS["get_rank"]), "run.sh": "torchrun train.py"}
    assert found(check(files)) == []


def test_spawned_ranks_are_told_apart(check):
    code = """
        def work(rank, size):
            dist.init_process_group("gloo", rank=rank, world_size=size)
            if rank == 0: dist.barrier()
        torch.multiprocessing.spawn(work, args=(2,), nprocs=2)
    """
    files = {"train.py": program(code), "run.sh": "python train.py"}
    assert found(check(files)) == ["error collective-on-some-ranks"]


def hook(code):
    return lightning("strategy='ddp', devices=2", f"def on_train_epoch_end(self):\n    {code}")


FIRST = "if trainer.is_world_process_zero(): trainer.save_model()"
GATHERS = {**AUTO, **zero(3, stage3_gather_16bit_weights_on_model_save=True)}
MAIN = "if accelerator.is_main_process: accelerator."


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            hook("if self.global_rank == 0: self.log('a', 1, sync_dist=True)"),
            "error collective-on-some-ranks",
        ),
        (hook("if self.global_rank == 0: self.log('a', 1, rank_zero_only=True)"), None),
        (
            hook("if self.trainer.is_global_zero: self.trainer.strategy.barrier()"),
            "error collective-on-some-ranks",
        ),
        (
            hook("if self.trainer.is_global_zero: self.trainer.save_checkpoint('a')"),
            "error save-on-some-ranks",
        ),
        (trainer(GATHERS, then=FIRST), "error save-on-some-ranks"),
        (trainer(AUTO, then=FIRST), None),
        (trainer(None, then=FIRST), None),
        (
            trainer(GATHERS, then="trainer.model.save_pretrained('a')"),
            "error state-dict-holds-shards",
        ),
        (
            accelerate("MULTI_GPU", then=MAIN + "wait_for_everyone()"),
            "error collective-on-some-ranks",
        ),
        (accelerate("MULTI_GPU", then=MAIN + "save_state()"), None),
        (accelerate("DEEPSPEED", then=MAIN + "save_state()"), "error save-on-some-ranks"),
        (accelerate("MULTI_GPU", then="model.in_features"), None),
        (
            torch_loop(
                "model = FSDP(net); optimizer = AdamW(model.parameters())",
                then="if dist.get_rank() == 0: model.state_dict()",
            ),
            "error save-on-some-ranks",
        ),
        (
            torch_loop(WRAP, then="if dist.get_rank() == 0: torch.save(model.state_dict(), 'a')"),
            None,
        ),
        (
            torch_loop(
                "model = fully_shard(net); optimizer = AdamW(net.parameters())",
                then="torch.save(model.state_dict(), f'a{dist.get_rank()}')",
            ),
            None,
        ),
    ],
)
def test_each_framework_has_its_own_collectives(check, files, expected):
    assert found(check(files)) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("wrapping", "fires"),
    [
        ("optimizer = AdamW(net.parameters()); model = FSDP(net)", True),
        (
            "taken = [p for p in net.parameters()]; model = FSDP(net); optimizer = AdamW(taken)",
            True,
        ),
        ("optimizer = AdamW([{'params': net.parameters()}]); model = fully_shard(net)", True),
        ("net = build().cuda(); optimizer = AdamW(net.parameters()); model = FSDP(net)", True),
        (
            "AdamW(net.parameters()); model = FSDP(net); optimizer = AdamW(model.parameters())",
            False,
        ),
        ("optimizer = AdamW(nn.Linear(1, 1).parameters()); model = FSDP(net)", False),
    ],
)
def test_an_optimizer_is_tied_to_the_parameters_that_it_was_given(check, wrapping, fires):
    assert found(check(torch_loop(wrapping))) == ["error optimizer-before-sharding"] * fires


@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        ("return self.used(x)", "fires"),
        ("return self.spare(x) if self.has_spare else self.used(x)", "fires"),
        ("return self.used(self.helper(x))", "sound"),
        ("return self.spare(x) if x.any() else self.used(x)", "sound"),
        ("return self.used(x) + 0 * sum(p.sum() for p in self.parameters())", "undecided"),
        ("return getattr(self, x.name)(x)", "undecided"),
        ("return elsewhere.run(self, x)", "undecided"),
    ],
)
def test_a_layer_is_unused_only_if_no_way_reaches_it(check, forward, verdict):
    wrapping = f"""
        class Mine(nn.Module):
            has_spare = False
            def __init__(self):
                super().__init__()
                self.used, self.spare = nn.Linear(8, 8), nn.Linear(8, 8)
            def helper(self, x): return self.spare(x)
            def forward(self, x): {forward}
        model = DDP(Mine()); optimizer = AdamW(model.parameters())
    """
    report = check(torch_loop(wrapping))
    assert found(report) == ["error ddp-unused-layer"] * (verdict == "fires")
    assert ("ddp-unused-layer" in undecided(report)) == (verdict == "undecided")


@pytest.mark.parametrize(
    ("items", "argument", "fires"),
    [
        ("yield from self.files", "['a', 'b']", True),
        ("yield from self.files", "['a', 'b'][self.global_rank :: 2]", False),
        ("yield from self.files[dist.get_rank() :: 2]", "['a', 'b']", False),
        ("yield torch.rand(8)", "None", False),
    ],
)
def test_an_iterable_dataset_must_split_itself(check, items, argument, fires):
    body = f"""
        class Rows(IterableDataset):
            def __init__(self, files): self.files = files
            def __iter__(self): {items}
        def train_dataloader(self): return DataLoader(self.Rows({argument}))
    """
    report = check(lightning("strategy='ddp', devices=2", body))
    assert found(report) == ["error data-not-sharded"] * fires


@pytest.mark.parametrize(
    ("step", "fires"),
    [
        ("if (index + 1) % 4 == 0: engine.step()", True),
        ("is_last = index % 4 == 3\n    if is_last: engine.step()", True),
        ("seen += 1\n    if seen % 4: continue\n    engine.step()", True),
        ("engine.step()\n    if index % 4 == 0: print(index)", False),
    ],
)
def test_a_step_is_gated_in_any_form(check, step, fires):
    loop = (
        f"seen = 0\nfor index, x in enumerate(rows()):\n    engine.backward(engine(x))\n    {step}"
    )
    files = plain({"gradient_accumulation_steps": 4}, "AdamW(net.parameters())", loop)
    assert found(check(files)) == ["error step-gated-by-accumulation"] * fires


def test_a_module_list_does_not_keep_the_generator_that_filled_it(check):
    body = "def __init__(self): super().__init__(); self.a = nn.ModuleList(nn.ReLU() for _ in 'ab')"
    report = check(lightning("strategy='ddp_spawn'", body), select="spawn-unpicklable")
    assert found(report) == []
