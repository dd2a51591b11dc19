"""The rules see a DeepSpeed config as the job would find it and parse it."""

import pytest
from support import found, script, undecided

ZERO = {"zero_optimization": {"stage": 2}}
STEPS = "gradient_accumulation_steps"


def lightning(config):
    code = f"L.Trainer(strategy=DeepSpeedStrategy(config={config!r})).fit(Net())"
    return {"train.py": script(code)}


@pytest.mark.parametrize(
    ("text", "alone", "under_lightning"),
    [
        ('{"zero_optimization": {"stage": 2},}', [], ["error unparsable-file"]),
        ('// note\n{"zero_optimization": {"stage": 2}}', [], ["error unparsable-file"]),
        ('\ufeff{"zero_optimization": {"stage": 2}}', [], ["error unparsable-file"]),
        (
            '{"zero_optimization": {"stage": 2}',
            ["error unparsable-file"],
            ["error unparsable-file"],
        ),
        (
            '{"zero_optimization": {"stage": 2, "stage": 2}}',
            ["error duplicate-key"],
            ["warning duplicate-key"],
        ),
        (f'{{"zero_optimization": {{}}, "{STEPS}": 2}}', [], ["error accumulation-in-config"]),
    ],
)
def test_a_file_is_parsed_as_its_framework_parses_it(check, text, alone, under_lightning):
    assert found(check({"ds.json": text})) == alone
    assert found(check(lightning("ds.json"))) == under_lightning


@pytest.mark.parametrize(
    "code",
    [
        "strategy = DeepSpeedStrategy(config=Path(__file__).parent / 'conf' / 'ds.json')",
        "strategy = DeepSpeedStrategy(config=os.path.dirname(__file__) + '/conf/ds.json')",
        "with open('conf/ds.json') as f: strategy = DeepSpeedStrategy(config=json.load(f))",
        "os.environ['PL_DEEPSPEED_CONFIG_PATH'] = 'conf/ds.json'\nstrategy = 'deepspeed'",
        "os.environ.setdefault('PL_DEEPSPEED_CONFIG_PATH', 'conf/ds.json')\nstrategy = 'deepspeed'",
    ],
)
def test_each_way_to_pass_a_config_is_found(check, code):
    main = script(f"{code}\nL.Trainer(strategy=strategy).fit(Net())")
    report = check({"job/train.py": main, "job/conf/ds.json": {STEPS: 2}}, "job/train.py")
    assert [(f.rule, f.at.path) for f in report.findings] == [
        ("accumulation-in-config", "job/conf/ds.json")
    ]


def test_the_config_variable_is_read_from_the_environment_of_the_check(check, monkeypatch):
    monkeypatch.setenv("PL_DEEPSPEED_CONFIG_PATH", "ds.json")
    main = script("L.Trainer(strategy='deepspeed_stage_3').fit(Net())")
    assert found(check({"train.py": main, "ds.json": ZERO})) == ["error strategy-arguments-ignored"]
    assert found(check(lightning(ZERO))) == []


def test_a_config_that_the_script_edits_or_writes_is_not_checked_as_it_is_on_disk(check):
    fit = "\nL.Trainer(strategy=DeepSpeedStrategy(config=config)).fit(Net())"
    edits = f"config = json.load(open('ds.json'))\ndel config['{STEPS}']"
    assert found(check({"train.py": script(edits + fit), "ds.json": {**ZERO, STEPS: 2}})) == []
    writes = check({"train.py": script("config = 'ds.json'\nopen(config, 'w')" + fit)})
    assert (found(writes), "accumulation-in-config" in undecided(writes)) == ([], True)
