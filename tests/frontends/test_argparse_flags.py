"""Flags in a shell script reach the training script through argparse."""

import pytest
from support import found, script

CLIP = ["error fsdp-norm-clipping"]


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        ("python train.py", CLIP),
        ("torchrun --nproc-per-node 2 train.py --strat=ddp", []),
        ("python train.py --clip 0", []),
        ("python train.py --by-value", []),
        ("python train.py --by-value $MORE", []),
        ('FLAGS="--clip 2 --strategy fsdp"\npython train.py $FLAGS', CLIP),
    ],
)
def test_flags_are_passed_to_argparse(check, shell, expected):
    code = """
        parser = argparse.ArgumentParser()
        parser.add_argument("--strategy", default="fsdp")
        parser.add_argument("--clip", type=float, default=1.0)
        parser.add_argument("--by-value", action="store_true")
        args = parser.parse_args()
        L.Trainer(strategy=args.strategy, gradient_clip_val=args.clip,
                  gradient_clip_algorithm="value" if args.by_value else "norm").fit(Net())
    """
    assert found(check({"run.sh": shell, "train.py": script(code)})) == expected
