"""Mistakes in the code that a config names are reported before the first step."""

import pytest
from training import usage_error
from user_model_runs import user_config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": {"factory": "owm:Regressor"}}, "there is no module owm"),
        ({"model": {"factory": "own:Regresor"}}, "own has no Regresor"),
        ({"model": {"factory": "gone.py:Net"}}, "there is no file gone.py"),
        ({"model": {"arguments": {"depth": 3}}}, "unexpected keyword argument 'depth'"),
        ({"model": {"factory": "own:points"}}, "TensorDataset, not a torch.nn.Module"),
        ({"model": {"factory": "own:bare_meta_parameter"}}, "has no reset_parameters"),
        ({"model": {"loss": "own:answers"}}, "a tensor of shape [2], not a scalar tensor"),
        ({"model": {"blocks": ["Layers"]}}, "did you mean Layer?"),
        ({"data": {"arguments": {"count": 0}}}, "own:points has no samples"),
        ({"data": {"factory": "own:Regressor"}}, "Regressor, not a dataset"),
        ({"validation": {"factory": "own:points", "arguments": {"count": 0}}}, "has no samples"),
        ({"callbacks": ["own:Regressor"]}, "not a zdoctor.Callback"),
    ],
)
def test_a_mistake_is_reported_before_the_first_step(on_ranks, tmp_path, keys, message):
    outcome = on_ranks(tmp_path, "ddp", 1, range(1, 3), user_config(**keys))
    assert message in usage_error(outcome)
    assert not outcome.of_kind("step")
