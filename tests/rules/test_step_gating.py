"""Detection of a DeepSpeed engine's step() that runs only every few batches."""

import pytest
from setups import plain
from support import found


@pytest.mark.parametrize(
    ("step", "fires"),
    [
        ("if (index + 1) % 4 == 0: engine.step()", True),
        ("is_last = index % 4 == 3\n    if is_last: engine.step()", True),
        ("seen += 1\n    if seen % 4: continue\n    engine.step()", True),
        ("engine.step()\n    if index % 4 == 0: print(index)", False),
    ],
)
def test_a_gated_step_is_reported_in_each_form(check, step, fires):
    loop = (
        f"seen = 0\nfor index, x in enumerate(rows()):\n    engine.backward(engine(x))\n    {step}"
    )
    files = plain({"gradient_accumulation_steps": 4}, "AdamW(net.parameters())", loop)
    assert found(check(files)) == ["error step-gated-by-accumulation"] * fires
