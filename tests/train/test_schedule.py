"""The learning rate schedule."""

import pytest
from support import TINY_GPT

from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.train.schedule import learning_rate


def test_the_schedule_warms_up_and_ends_at_a_tenth():
    job = load_config(TINY_GPT)
    learning_rates = [learning_rate(job, step) for step in (1, 5, 100)]
    assert learning_rates == pytest.approx([4e-4, 2e-3, 2e-4])
    linear = load_config(TINY_GPT, ["optimizer.decay=linear"])
    learning_rates = [learning_rate(linear, step) for step in (5, 24, 100)]
    assert learning_rates == pytest.approx([2e-3, 1.64e-3, 2e-4])
