"""Starts the worker, and asks it for the traces of jobs."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from typing import Any

from zdoctor.environment.devices import missing_packages_message
from zdoctor.estimation.trace import Build, ModelFacts, Run, Trace
from zdoctor.memory.dtypes import Dtypes, dtypes_of
from zdoctor.memory.job import Job, Model
from zdoctor.model.errors import UsageError

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    # Kernels from the Hub are remote code, and need a GPU.
    "USE_HUB_KERNELS": "0",
}


class Tracer:
    """A worker process that remembers its answers. As a context manager, it kills it on exit."""

    def __init__(self) -> None:
        self._answers: dict[Model | Run, Any] = {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        self._worker: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Tracer:
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.communicate()
        self._log.close()

    def facts(self, job: Job) -> ModelFacts:
        needed = ["torch", *["transformers"] * (not job.model.is_factory)]
        if job.model not in self._answers and (
            missing := missing_packages_message(
                "the estimate", needed + ["peft"] * bool(job.adapter)
            )
        ):
            raise UsageError(missing)
        facts: ModelFacts = self._ask(job.model)
        return facts

    def dtypes(self, job: Job) -> Dtypes:
        return dtypes_of(job, self.facts(job).saved_bytes)

    def training(self, job: Job) -> Trace:
        """Trace the forward and backward pass of one micro-batch."""
        run = self._run(job, job.micro_batch)._replace(
            trains=True, checkpointing=job.checkpointing, keeps_outputs=job.keeps_outputs
        )
        trace: Trace = self._ask(run)
        return trace

    def evaluation(self, job: Job) -> Trace | None:
        """Trace the forward pass of one batch without gradients, if the job evaluates."""
        batch = job.micro_batch if job.evaluation_batch is None else job.evaluation_batch
        trace: Trace | None = self._ask(self._run(job, batch)) if batch else None
        return trace

    def _run(self, job: Job, batch: int) -> Run:
        dtypes = self.dtypes(job)
        sizes = dtypes.computed
        if job.adapter and job.strategy == "fsdp1" and dtypes.autocasts:
            # PEFT casts an adapter's input to the dtype of its shard, and autocast casts it back.
            sizes = sizes._replace(trainable=dtypes.stored.trainable)
        keeps_inputs = bool(job.adapter) and job.stage == 3 and job.loads == "sharded"
        return Run(
            Build(job.model, sizes, job.adapter, job.quantization, job.attention, keeps_inputs),
            batch * job.sequences_per_sample,
            job.sequence_length,
            job.target_length,
            dtypes.autocasts,
            job.fuses_loss,
            upcasts_outputs=dtypes.autocasts and job.uses_accelerate,
        )

    def _ask(self, request: Model | Run) -> Any:
        if request not in self._answers:
            self._answers[request] = self._exchange(request)
        if isinstance(answer := self._answers[request], UsageError):
            raise answer
        return answer

    def _exchange(self, request: Model | Run) -> Any:
        # With -m, Python would import a torch.py or a random.py of the working directory.
        start = "import sys; del sys.path[0]; import zdoctor.estimation.worker.__main__"
        worker = self._worker = self._worker or subprocess.Popen(
            [sys.executable, "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **_ENVIRONMENT},
        )
        assert worker.stdin and worker.stdout
        with contextlib.suppress(EOFError, BrokenPipeError):
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        code = worker.wait()
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"the process that builds the model exited with code {code}: {last}")
