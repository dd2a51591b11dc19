"""Collectives and checkpoint calls that only some ranks reach, however the code is arranged."""

import pytest
from setups import AUTO, accelerate, lightning, program, torch_loop, trainer, zero
from support import found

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
    "any rank may enter": "if dist.get_rank() == 0 or needs_all(): dist.barrier()",
    "a check on rank 0": "if dist.get_rank() == 0 and broken(): raise ValueError\ndist.barrier()",
    "another kind of rank": "if argparse.Namespace(rank=0).rank == 0: dist.barrier()",
    "a tensor's gather": "if dist.get_rank() == 0: loss.gather(0, loss)",
    "an all-reduced condition": "dist.all_reduce(loss)\nif loss < 1: dist.barrier()",
}


@pytest.mark.parametrize("code", HANGS.values(), ids=HANGS)
def test_a_collective_on_some_ranks_is_reported(check, code):
    assert found(check(torch_loop(WRAP, then=code))) == ["error collective-on-some-ranks"]


@pytest.mark.parametrize("code", WORKS.values(), ids=WORKS)
def test_a_collective_on_all_ranks_is_not_reported(check, code):
    assert found(check(torch_loop(WRAP, then=code))) == []


def test_a_single_rank_job_is_not_reported(check):
    files = {**torch_loop(WRAP, then=HANGS["get_rank"]), "run.sh": "torchrun train.py"}
    assert found(check(files)) == []


def test_the_rank_argument_of_a_spawned_function_is_tracked(check):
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


SAVE_ON_RANK_0 = "if trainer.is_world_process_zero(): trainer.save_model()"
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
        (trainer(GATHERS, then=SAVE_ON_RANK_0), "error save-on-some-ranks"),
        (trainer(AUTO, then=SAVE_ON_RANK_0), None),
        (trainer(None, then=SAVE_ON_RANK_0), None),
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
def test_framework_methods_that_need_every_rank(check, files, expected):
    assert found(check(files)) == ([expected] if expected else [])
