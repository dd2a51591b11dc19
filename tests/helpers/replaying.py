"""Run examples on the real frameworks, on CPU ranks that start from one fork server."""

import contextlib
import shutil

import pytest
from support import ROOT

from zdoctor.launch.supervisor import Supervisor

PRELOAD = [
    "replay",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.reflow.reflow_cpu_adam",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "peft",
    "datasets",
    "hydra",
]
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}


@contextlib.contextmanager
def replayer(tmp_path_factory):
    """Start a fork server with the frameworks imported, and yield a function to run examples."""
    logs = tmp_path_factory.mktemp("logs")
    with (
        pytest.MonkeyPatch.context() as patch,
        Supervisor(logs, environment=ENVIRONMENT, preload=PRELOAD, silence_s=180) as supervisor,
    ):
        patch.syspath_prepend(ROOT / "rules")

        def run(folder, script=None, ranks=2, starts_own_ranks=False, logs_to=None, **options):
            """Run a copy of `folder`, and return the failure (or None) and rank 0's output.

            If `logs_to` is given, each rank's log is copied into that folder.
            """
            work = tmp_path_factory.mktemp("replay")
            shutil.copytree(folder, work, dirs_exist_ok=True)
            script = script or ("run.sh" if (work / "run.sh").exists() else "train.py")
            store = None if starts_own_ranks else str(work / "store")
            arguments = {"folder": str(work), "argv": [script], "rendezvous": store, **options}
            outcome = supervisor.run(work.name, "replay:run", arguments, ranks if store else 1)
            for rank, log in enumerate(outcome.logs if logs_to else ()):
                shutil.copy(log, logs_to / f"rank{rank}.log")
            return outcome.failure and outcome.failure.detail, outcome.logs[0].read_text()

        yield run
