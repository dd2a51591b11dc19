"""Detection of layers that a DDP model never uses."""

import pytest
from setups import torch_loop
from support import found, undecided


@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        ("return self.used(x)", "fires"),
        ("return self.spare(x) if self.has_spare else self.used(x)", "fires"),
        ("return self.used(self.helper(x))", "valid"),
        ("return self.spare(x) if x.any() else self.used(x)", "valid"),
        ("return self.used(x) + 0 * sum(p.sum() for p in self.parameters())", "undecided"),
        ("return getattr(self, x.name)(x)", "undecided"),
        ("return elsewhere.run(self, x)", "undecided"),
    ],
)
def test_a_layer_is_unused_only_if_no_code_path_reaches_it(check, forward, verdict):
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
