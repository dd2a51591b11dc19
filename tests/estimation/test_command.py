"""`zdoctor estimate` on the command line, in each format, and in the fixture."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import jsonschema
import pytest
from estimating import trainer_job
from report_readers import Page, commands, from_markdown
from support import ROOT, run, write

from zdoctor.cli.main import main
from zdoctor.model.estimate import Omission
from zdoctor.reports import formats
from zdoctor.reports.color import ansi

ATTACK = "</pre><script>x()</script> [a](b) | ``` \n::error::planted ]]> \x1b[2J\r\0 {0}"


def test_the_example_is_too_big_and_its_json_follows_the_schema():
    result = run("estimate", "examples/estimate", "--format", "json", cwd=ROOT)
    assert (result.returncode, result.stderr) == (1, "")
    document, schema = map(
        json.loads, (result.stdout, (ROOT / "reports/estimate.schema.json").read_text())
    )
    jsonschema.validate(document, schema)
    assert document.keys() == schema["properties"].keys()
    assert (document["verdict"], document["parameters"]) == ("too-big", 8_030_261_248)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu Z9000", "the GPU 'Z9000' is not known"),
        ("--gpu T4 --gpu-memory 16", "--gpu"),
        ("--model ./nowhere", "./nowhere does not exist"),
        ("--micro-batch 100000", "tokens, which is the limit"),
        ("--quantization 4bit", "add an adapter"),
        ("--offload optimizer", "needs zero1, zero2 or zero3"),
        ("--strategy fsdp2 --gpus 8 --shard-gpus 3", "must divide"),
        ("--lora-rank 8 --lora-targets nothing", "name its layers with --lora-targets"),
        ("missing.sh", "missing.sh"),
    ],
)
def test_bad_input_exits_with_2_and_the_cause(flags, message, models, capsys):
    words = f"estimate --model {models}/1b --sequence-length 1024 {flags}".split()
    try:
        code = main(words)
    except SystemExit as stop:
        code = stop.code
    out, error = capsys.readouterr()
    assert (code, out) == (2, "")
    assert message in error


def test_a_script_with_two_different_jobs_is_refused(models, tmp_path, capsys):
    files = trainer_job(models / "1b")
    write(tmp_path, files | {"job.sh": files["job.sh"] + files["job.sh"].replace("8", "2")})
    assert main(["estimate", str(tmp_path / "job.sh")]) == 2
    assert "2 jobs with different settings" in capsys.readouterr().err


def test_the_bar_is_drawn_to_scale_against_the_card(estimate):
    report = estimate(gpu="A100-40GB")
    [(cells, mark)] = re.findall(r"^\[(.*)\]\n(.*)", report.to_text(), re.MULTILINE)
    assert len(cells) == 80 == mark.index("^") - 1
    for letter, part in zip("PGOAX", report.gpu.parts, strict=True):
        assert cells.count(letter) == pytest.approx(report.gpu.parts[part] / 2**29, abs=1)
    page = Page(report.render("html"))
    widths = {a["class"]: a["style"] for tag, a in page.tags if tag == "span" and "style" in a}
    share = report.gpu.parts["optimizer"] / report.gpu.capacity_bytes
    assert widths["optimizer"] == f"width:{share:.3%}"
    coloured = formats.render_estimate(report, "text", ansi)
    assert re.sub("\x1b\\[[0-9;]*m", "", coloured) == report.to_text() != coloured


@pytest.mark.parametrize(
    ("gpu", "levels"), [("T4", ["error"]), ("V100", ["warning"]), ("H100", [])]
)
def test_the_formats_for_ci_carry_the_verdict(gpu, levels, estimate):
    report = estimate(gpu=gpu)
    [log] = json.loads(report.render("sarif"))["runs"]
    assert [each["level"] for each in log["results"]] == levels
    assert [e[0] for e in commands(report.render("github")) if e[0] != "notice"] == levels
    failures = ElementTree.fromstring(report.render("junit")).findall(".//failure")
    assert len(failures) == levels.count("error")


def test_the_user_s_text_stays_text(estimate):
    report = dataclasses.replace(
        estimate(gpu="T4"),
        model=ATTACK,
        reasons=[ATTACK],
        assumptions=[ATTACK],
        not_modelled=[Omission(ATTACK, "either")],
    )
    for page in (Page(report.render("html")), from_markdown(report.render("markdown"))):
        assert not {"script", "a"} & page.names
        assert "<script>x()</script>" in page.text
    assert "planted" not in [message for *_, message in commands(report.render("github"))]
    assert ElementTree.fromstring(report.render("junit")).find(".//failure") is not None
    assert not {"\x1b", "\0", "\r"} & {*report.to_text()}


def test_the_fixture_fails_a_test_with_the_report(models, pytester):
    pytester.makepyfile(f"""
        def test_fits(zdoctor):
            zdoctor.estimate(model="{models}/1b", sequence_length=1024, gpu="T4").assert_ok()
    """)
    result = pytester.runpytest_subprocess("-p", "no:huggingface_hub")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*TOO BIG*"])
