"""The probe's plan for a trainer config that has the user's own model and data."""

from support import ROOT

from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.probes.plan import make_plan

SPIRALS = ROOT / "examples" / "own-model"


def test_the_plan_lists_the_parts_of_the_config_that_it_leaves_out():
    plan = make_plan(load_config(str(SPIRALS / "spirals.yaml")), ["zero2"], ["fp32"], 2)
    assert plan.runs[0].model.is_built_in and not plan.runs[0].callbacks
    assert any("model and data, its validation, its callbacks" in note for note in plan.notes)
