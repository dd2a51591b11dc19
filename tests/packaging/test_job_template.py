"""probes/preflight.sh, which users copy into their jobs."""

import os
import subprocess
import sys

from support import ROOT

BROKEN, FIXED = ROOT / "examples" / "broken", ROOT / "examples" / "fixed"


def test_the_job_template_stops_before_the_job_when_the_check_fails(tmp_path):
    environment = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}

    def job(setup):
        command = [
            "bash",
            ROOT / "probes" / "preflight.sh",
            setup,
            "--cpu",
            "2",
            "--strategy",
            "ddp",
        ]
        command += ["--log-dir", tmp_path]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    broken, fixed = job(BROKEN), job(FIXED)
    assert (broken.returncode, "PASS" in broken.stdout) == (1, False)
    assert (fixed.returncode, "PASS" in fixed.stdout) == (0, True)
