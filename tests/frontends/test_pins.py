"""A project's pins are read from every format, and a broken one gives one finding."""

import pytest
from support import found

from zdoctor.frontends import versions
from zdoctor.model.setup import Setup
from zdoctor.parsers.files import Files
from zdoctor.rules.base import Violation, rule

JOB = {
    "run.sh": "torchrun --nproc_per_node 2 train.py --output_dir o --warmup_ratio 0.1\n",
    "train.py": """\
        import transformers
        parser = transformers.HfArgumentParser(transformers.TrainingArguments)
        (args,) = parser.parse_args_into_dataclasses()
        transformers.Trainer(model=None, args=args, tokenizer=None).train()
        """,
}
LOCK = 'version = 1\n\n[[package]]\nname = "transformers"\nversion = "4.40.2"\n'
POETRY = "[tool.poetry.dependencies]\npython = '^3.10'\ntransformers = {}"
# Each case: the file with the pin, its text, the line of the pin, and the release that it selects.
PINS = [
    ("requirements.txt", "torch\nTransformers[torch] == 4.40.2  # old", 2, "4.40.2"),
    ("requirements.txt", "transformers>=4.32,<4.38", 1, "4.37.2"),
    ("requirements.txt", "transformers~=4.40.0", 1, "4.40.2"),
    ("requirements.txt", "transformers==4.40.*,!=4.40.2", 1, "4.40.1"),
    ("requirements.txt", "transformers==4.40.2 \\\n  --hash=sha256:00", 1, "4.40.2"),
    ("requirements.txt", "transformers==4.38.0.dev0", 1, "4.38.0"),
    ("requirements.txt", "transformers=4.40.2=pypi_0", 1, "4.40.2"),
    ("requirements.txt", "transformers<4.20", 1, "4.19.4"),
    ("requirements.txt", "git+https://example.org/a/transformers.git@v4.40.2", 1, "4.40.2"),
    (
        "requirements.txt",
        "transformers==4.30; sys_platform == 'darwin'\ntransformers==4.40.2; os_name == 'posix'",
        2,
        "4.40.2",
    ),
    ("requirements-train.txt", "transformers==4.40.2", 1, "4.40.2"),
    ("requirements/base.txt", "transformers==4.40.2", 1, "4.40.2"),
    ("setup.py", "needs = [\n'transformers==4.40.2']\nsetup(install_requires=needs)", 2, "4.40.2"),
    ("setup.cfg", "[options]\ninstall_requires =\n  torch\n  transformers<4.41", 4, "4.40.2"),
    ("pyproject.toml", "[project]\ndependencies = [\n 'transformers<4.41',\n]", 3, "4.40.2"),
    ("pyproject.toml", "[project.optional-dependencies]\na = ['transformers<4.41']", 2, "4.40.2"),
    ("pyproject.toml", "[dependency-groups]\ntrain = ['transformers<4.41']", 2, "4.40.2"),
    ("pyproject.toml", POETRY.format("'^4.36'"), 3, "4.57.6"),
    ("pyproject.toml", POETRY.format("'~4.40'"), 3, "4.40.2"),
    ("pyproject.toml", POETRY.format("{version = '4.40.1', extras = []}"), 3, "4.40.1"),
    ("pyproject.toml", POETRY.format("'~4.30 || >=4.39 <4.41'"), 3, "4.40.2"),
    ("Pipfile", "[packages]\ntransformers = '==4.40.2'", 2, "4.40.2"),
    ("Pipfile.lock", '{"default": {\n"transformers": {"version": "==4.40.2"}}}', 2, "4.40.2"),
    ("uv.lock", LOCK, 5, "4.40.2"),
    ("poetry.lock", LOCK, 5, "4.40.2"),
    ("environment.yml", "dependencies:\n- conda-forge::transformers=4.40", 2, "4.40.2"),
    ("conda.yaml", "dependencies:\n- pip\n- pip:\n  - transformers==4.40.2", 4, "4.40.2"),
    ("Dockerfile", "FROM a\nRUN pip install torch \\\n  'transformers==4.40.2'", 3, "4.40.2"),
]


@pytest.fixture
def nothing_installed(monkeypatch):
    monkeypatch.setattr(versions, "installed", dict)


@pytest.mark.parametrize(("name", "text", "line", "release"), PINS)
def test_each_format_of_pin(check, monkeypatch, name, text, line, release):
    [finding] = check({**JOB, name: text}).findings
    assert (finding.rule, finding.severity) == ("installed-version-breaks-pin", "error")
    assert (finding.at.path, finding.at.line) == (name, line)
    assert [each.at.path for each in finding.related] == ["run.sh", "train.py"]
    assert f"--target transformers=={release}" in finding.fix

    monkeypatch.setattr(versions, "installed", dict)
    report = check({**JOB, name: text})
    assert (found(report), report.releases["transformers"]) == ([], (release, "requirements"))


def test_an_included_file_has_the_pin(check):
    files = {"requirements.txt": "-r deps/a.txt", "deps/a.txt": "-r a.txt\ntransformers==4.40.2"}
    [finding] = check({**JOB, **files}).findings
    assert (finding.at.path, finding.at.line) == ("deps/a.txt", 2)


def test_a_fault_that_the_pinned_version_has_too_stays_a_finding(check):
    report = check({**JOB, "requirements.txt": "transformers==5.1.0"})
    assert found(report) == ["error installed-version-breaks-pin", "error removed-key"]
    assert report.findings[1].message.startswith("tokenizer")


def test_the_finding_is_as_severe_as_the_worst_fault(check):
    config = {"zero_optimization": {}, "aio": {"thread_count": 2}}
    report = check({"ds.json": config, "requirements.txt": "deepspeed==0.15.1"})
    assert found(report) == ["warning installed-version-breaks-pin"]


def test_a_pin_to_a_commit_is_broken_by_a_release(check):
    pin = "transformers @ git+https://example.org/a/transformers.git@1c39974a4c4036fd641"
    [finding] = check({**JOB, "requirements.txt": pin}).findings
    assert finding.message.startswith("transformers is pinned to commit 1c39974, but")


def test_an_installed_version_that_is_too_old_breaks_the_pin(check, monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda: {"trl": "trl-0.15.2.dist-info"})
    files = {"train.py": "import trl\ntrl.SFTConfig(max_length=8)\ntrl.SFTTrainer(m)"}
    assert "error unknown-key" in found(check(files))
    report = check({**files, "requirements.txt": "trl>=0.20"})
    assert "error unknown-key" not in found(report)
    assert "error installed-version-breaks-pin" in found(report)


@pytest.mark.parametrize(
    ("pin", "options"),
    [
        ("transformers>=4.30", {}),
        ("transformers==4.40.2", {"target": "transformers==5.27.1"}),
        ("transformers==4.40.2", {"ignore": "installed-version-breaks-pin"}),
        ("transformers==4.40.2  # zdoctor: ignore[installed-version-breaks-pin]", {}),
        ("# transformers==4.40.2\nsentence-transformers==2.2\ntransformers==${OLD}", {}),
    ],
)
def test_the_faults_stay_findings_of_their_own(check, pin, options):
    assert found(check({**JOB, "requirements.txt": pin}, **options)) == ["error removed-key"] * 2


def test_a_broken_pin_without_faults_is_not_reported(check):
    assert (
        check({"ds.json": {"zero_optimization": {}}, "requirements.txt": "deepspeed<0.13"}).findings
        == []
    )


@pytest.mark.parametrize(
    "name",
    ["pyproject.toml", "setup.py", "setup.cfg", "Pipfile.lock", "environment.yml", "uv.lock"],
)
@pytest.mark.parametrize("text", [b"dependencies: [transformers = (", b"[]", b"\xff\x00"])
def test_a_damaged_file_has_no_pins(check, name, text):
    assert found(check({**JOB, name: text})).count("error removed-key") == 2


def test_the_report_names_a_file_whose_pins_could_not_be_read(check):
    [skipped] = check({**JOB, "pyproject.toml": "[project"}).unchecked
    assert skipped.path == "pyproject.toml"
    assert skipped.reason.startswith("its pins could not be read: Expected")


@pytest.mark.usefixtures("nothing_installed")
def test_each_job_gets_the_nearest_pin(check):
    files = {f"{folder}/{name}": text for folder in "ab" for name, text in JOB.items()}
    pins = {"requirements.txt": "transformers==5.27.1", "a/requirements.txt": "transformers<5"}
    report = check({**files, **pins})
    assert [(f.severity, f.at.path) for f in report.findings] == [
        ("error", "b/run.sh"),
        ("error", "b/train.py"),
    ]


@pytest.mark.usefixtures("nothing_installed")
def test_a_lock_narrows_a_range_and_an_open_range_says_nothing(check):
    files = {**JOB, "requirements.txt": "transformers>=4.30"}
    assert found(check(files)) == ["warning removed-key"] * 2
    assert check({**files, "uv.lock": LOCK}).releases["transformers"].version == "4.40.2"


@pytest.mark.parametrize(("target", "fires"), [("0.5", True), ("0.15", False)])
def test_a_rule_can_name_a_package_that_no_frontend_uses(target, fires):
    @rule("error", "plugin", until="some-kernel 0.15")
    def dated(setup):
        yield Violation("Broken.", "upgrade.", [])

    targets = versions.parse_targets([f"some_kernel=={target}"], dated.packages)
    setup = Setup()
    setup.releases = versions.Versions(targets, Files()).of_job(None)
    assert bool(list(dated.apply(setup))) == fires
