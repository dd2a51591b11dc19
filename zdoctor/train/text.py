"""Finds the text that a job trains on."""

from pathlib import Path

from zdoctor.model.errors import UsageError
from zdoctor.model.job import Job

_SAMPLE = Path(__file__).with_name("sample.txt")


def text_path(job: Job) -> Path:
    path = Path(job.data.path) if job.data.path else _SAMPLE
    if not path.is_file():
        raise UsageError(f"data.path is {path}, and there is no such file.")
    if (size := path.stat().st_size) <= job.model.context:
        raise UsageError(
            f"{path} has {size} bytes, and model.context needs at least {job.model.context + 1}."
        )
    return path
