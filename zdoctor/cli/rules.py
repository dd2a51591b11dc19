"""List the rules."""

import argparse

from zdoctor.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_report_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.reports.as_json import document
    from zdoctor.rules.registry import all_rules

    rules = all_rules()
    if arguments.format == "json":
        keys = ("name", "severity", "summary", "evidence", "releases")
        text = document(rules=[{key: getattr(r, key) for key in keys} for r in rules.values()])
    else:
        width = max(map(len, rules))
        text = "".join(f"{r.name:{width}}  {r.severity:7}  {r.summary}\n" for r in rules.values())
    common.write_report(text, arguments.output)
    return common.OK
