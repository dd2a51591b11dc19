"""The `zdoctor env` command."""

import json

from support import run


def test_env_prints_json_without_importing_torch():
    done = run(
        "env", "--format", "json", "--fail-on", "never", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["versions"]["deepspeed"]) == (0, "0.20.3")
    assert {"driver", "memory", "disk", "open files"} <= {f["topic"] for f in report["facts"]}
    assert "| torch" not in done.stderr
