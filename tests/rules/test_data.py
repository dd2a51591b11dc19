"""Whether an iterable dataset is sharded across the ranks."""

import pytest
from setups import lightning, program
from support import found

WRAP = "model = DDP(net); optimizer = AdamW(net.parameters())"


@pytest.mark.parametrize(
    ("items", "argument", "fires"),
    [
        ("yield from self.files", "['a', 'b']", True),
        ("yield from self.files", "['a', 'b'][self.global_rank :: 2]", False),
        ("yield from self.files[dist.get_rank() :: 2]", "['a', 'b']", False),
        ("yield torch.rand(8)", "None", False),
    ],
)
def test_an_iterable_dataset_must_shard_itself(check, items, argument, fires):
    body = f"""
        class Rows(IterableDataset):
            def __init__(self, files): self.files = files
            def __iter__(self): {items}
        def train_dataloader(self): return DataLoader(self.Rows({argument}))
    """
    report = check(lightning("strategy='ddp', devices=2", body))
    assert found(report) == ["error data-not-sharded"] * fires


@pytest.mark.parametrize(
    "wrapper", ["Mixed(parts)", "Mixed([Mixed(parts)])", "torch.utils.data.ChainDataset(parts)"]
)
@pytest.mark.parametrize(("start", "is_same"), [("dist.get_rank()", False), ("0", True)])
def test_a_combined_dataset_is_sharded_if_its_parts_are(check, wrapper, start, is_same):
    code = f"""
        class Rows(torch.utils.data.IterableDataset):
            def __init__(self, start): self.start = start
            def __iter__(self): return iter(torch.ones(64, 8)[self.start :: 2])
        class Mixed(torch.utils.data.IterableDataset):
            def __init__(self, parts): self.parts = parts
            def __iter__(self): return itertools.chain(*self.parts)
        dist.init_process_group("nccl")
        parts = [Rows({start}) for _ in range(2)]
        net = nn.Linear(8, 8); {WRAP}
        for batch in DataLoader({wrapper}):
            optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
    """
    report = check({"train.py": program(code)}, gpus=2)
    assert ("data-not-sharded" in [each.rule for each in report.findings]) == is_same
