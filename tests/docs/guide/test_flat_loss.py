"""Run the examples in docs/guide/flat-loss.md, and verify the page's claims."""

import pytest
from guide_pages import files_of, replace_once
from guide_runs import example, loss_ratio


@example("flat-scheduler")
def test_a_scheduler_in_the_config_flattens_the_loss(name, guide):
    run = guide.run(name)
    assert (loss_ratio(run) > 0.9, max(run.learning_rates)) == (True, pytest.approx(3e-5))
    assert (
        loss_ratio(guide.run(replace_once(files_of(name), "ds_config.json", "3e-5", "0.01"))) < 0.5
    )


@example("flat-scale")
def test_a_high_loss_scale_skips_most_steps(name, guide):
    run = guide.run(name)
    assert (loss_ratio(run) > 0.9, run.skipped > len(run.losses) / 2) == (True, True)
    assert (
        loss_ratio(guide.run(replace_once(files_of(name), "train.py", "power=32", "power=16")))
        < 0.5
    )


@example("flat-rounding")
def test_pure_bf16_leaves_most_parameters_unchanged(name, guide):
    run = guide.run(name)
    mixed = guide.run(replace_once(files_of(name), "train.py", "bf16-true", "bf16-mixed"))
    assert run.changed < run.parameters / 10
    assert mixed.changed > 0.99 * mixed.parameters
