"""The order in which the optimizer is created and FSDP wraps the model."""

import pytest
from setups import torch_loop
from support import found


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
def test_an_optimizer_is_reported_only_if_fsdp_replaces_its_parameters(check, wrapping, fires):
    assert found(check(torch_loop(wrapping))) == ["error optimizer-before-sharding"] * fires
