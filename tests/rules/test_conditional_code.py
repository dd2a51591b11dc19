"""Findings in code that runs only under a condition."""

from setups import AUTO, program, trainer, zero
from support import found, undecided

ZERO3 = {**AUTO, **zero(3, stage3_gather_16bit_weights_on_model_save=True)}
SAVE = "torch.save(trainer.model.state_dict(), 'a')"


def test_code_under_a_condition_on_the_engine_is_undecided(check):
    report = check(trainer(ZERO3, then=f"if not uses_zero3(): {SAVE}"))
    assert (found(report), undecided(report)) == ([], {"state-dict-holds-shards"})
    assert found(check(trainer(ZERO3, then=f"if is_done(): {SAVE}"))) == [
        "error state-dict-holds-shards"
    ]


def test_a_distributed_branch_behind_a_flag_is_checked(check):
    code = """
        parser = argparse.ArgumentParser(); parser.add_argument("--many", action="store_true")
        if parser.parse_args().many:
            dist.init_process_group("nccl")
            if dist.get_rank() == 0: dist.barrier()
    """
    assert found(check({"train.py": program(code)})) == ["error collective-on-some-ranks"]
