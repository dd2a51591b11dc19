"""A log that repeats its errors is mostly skimmed, and what matters in it is still found."""

import pytest
from job_logs import CLOSED, OOM, blamed, rank_traceback, steps, traceback, watchdog

from zdoctor.log_analysis.keywords import Block
from zdoctor.log_analysis.scanner import Scanner

LETTERS = str.maketrans("0123456789", "ghijklmnop")


def caught(n):
    return traceback(f"OSError: cannot decode {str(n).translate(LETTERS)}.flac", top="load")


FLOODS = {
    "a progress bar": lambda n: [f" 4%|#| {n}/99999 [00:10<00:20, 5it/s, error_rate=0.2]"] * 6,
    "logged errors": lambda n: [f"ERROR cannot read {str(n).translate(LETTERS) * 4}"] * 7,
    "caught tracebacks": caught,
}


def flood(piece, first, last):
    return [line for n in range(first, last) for line in piece(n)]


def is_skimmed(report):
    return any("only skimmed" in each.reason for each in report.unchecked)


@pytest.mark.parametrize("piece", FLOODS.values(), ids=FLOODS)
def test_a_crash_in_the_middle_of_a_flood_is_found_at_its_line(triage_lines, piece):
    before, crash = flood(piece, 0, 9000), rank_traceback(5, OOM)
    report = triage_lines(before, crash, flood(piece, 9000, 14000))
    assert (blamed(report), is_skimmed(report)) == ([("cuda-out-of-memory", 5)], True)
    assert report.findings[0].at.line == len(before) + len(crash)


@pytest.mark.parametrize("piece", FLOODS.values(), ids=FLOODS)
def test_most_of_a_flood_is_not_read_and_is_no_failure(triage_lines, piece, monkeypatch):
    lines, read, scan_line = flood(piece, 0, 20000), [], Scanner.scan_line
    monkeypatch.setattr(Scanner, "scan_line", lambda *args: read.append(scan_line(*args)))
    assert triage_lines(lines, steps(0, 9)).findings == []
    assert len(read) < len(lines) / 3


def test_a_crash_with_the_error_of_the_flood_is_found(triage_lines):
    crash = traceback("OSError: cannot decode last.flac")
    report = triage_lines(flood(caught, 0, 9000), steps(0, 9), crash, flood(caught, 0, 3000))
    assert report.findings[0].error == crash[-1]


@pytest.mark.parametrize(
    ("report_of", "rule"),
    [(watchdog, "collective-timeout"), (lambda rank: rank_traceback(rank, CLOSED), "peer-lost")],
)
def test_the_silent_rank_among_thousands_is_named(triage_lines, report_of, rule):
    report = triage_lines(*(report_of(rank) for rank in range(4096) if rank != 2900))
    assert (blamed(report), is_skimmed(report)) == ([(rule, 2900)], True)


def test_every_rank_with_the_same_error_is_listed(triage_lines):
    report = triage_lines(*(rank_traceback(rank, OOM) for rank in range(4096)))
    assert (report.findings[0].ranks, is_skimmed(report)) == (tuple(range(4096)), True)


def test_occasional_skips_in_a_skimmed_log_are_no_finding(triage_lines):
    lines = (
        f"[INFO] [Rank 0] step={n}, skipped={n // 1000}, lr=[0.001], mom=[0.9]\n"
        f"step {n}: loss {2 + 1000 / (n + 200):.4f}"
        for n in range(60000)
    )
    report = triage_lines(list(lines))
    assert (report.findings, is_skimmed(report)) == ([], True)


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        (b"step 1: loss 4.0\n", set()),
        (b"x1KeyError: 7\n", {b"error"}),
        (b"7%|#|Segmentation faults\n", {b"segmentation fault"}),
        (b"fault of segmentation\n", set()),
    ],
)
def test_keywords_are_found_inside_words_and_across_them(text, keywords):
    assert set(Block(text).keywords) == keywords
