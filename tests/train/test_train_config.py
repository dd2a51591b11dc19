"""Splitting the global batch into micro-batches and accumulation steps."""

import pytest

from zdoctor.model.train_config import DataSettings, TrainConfig


@pytest.mark.parametrize(("ranks", "split"), [(1, (4, 6)), (4, (3, 2)), (24, (1, 1))])
def test_the_global_batch_is_kept_on_any_rank_count(ranks, split):
    assert (
        TrainConfig(data=DataSettings(global_batch=24, micro_batch=4)).split_batch(ranks) == split
    )
