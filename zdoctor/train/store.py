"""A run's folder: its metrics and checkpoints. docs/train.md gives the format."""

from __future__ import annotations

import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from zdoctor.model.errors import UsageError
from zdoctor.model.job import Job

FORMAT = 1
_MANIFEST = "zdoctor.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    world_size: int
    job: Job


class _Damaged(Exception):
    pass


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.logs = path / "logs"
        self._checkpoints = path / "checkpoints"

    @property
    def has_run(self) -> bool:
        return bool(self._saved()) or (self.metrics.is_file() and self.metrics.stat().st_size > 0)

    def checkpoint_path(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:08d}"

    def staging_path(self) -> Path:
        """Where the ranks write. A checkpoint gets its real name only once it is whole."""
        return self._checkpoints / "unfinished"

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging_path(), ignore_errors=True)
        self.staging_path().mkdir(parents=True)

    def commit(self, step: int, world_size: int, job: Job) -> None:
        staging, final = self.staging_path(), self.checkpoint_path(step)
        sizes = {
            str(file.relative_to(staging)): file.stat().st_size
            for file in sorted(staging.rglob("*"))
            if file.is_file()
        }
        manifest = {
            "format": FORMAT,
            "step": step,
            "world_size": world_size,
            "job": asdict(job),
            "files": sizes,
        }
        _write_atomically(staging / _MANIFEST, json.dumps(manifest, indent=1))
        # Only a damaged checkpoint, which the resume passed over, can already have this name.
        shutil.rmtree(final, ignore_errors=True)
        staging.rename(final)
        older = [path for path in self._saved() if path <= final]
        for path in older[: -job.checkpoint.keep]:
            shutil.rmtree(path)

    def newest_checkpoint(self) -> tuple[Checkpoint | None, list[str]]:
        """The newest whole checkpoint, and what is wrong with each newer one."""
        damaged: list[str] = []
        for path in reversed(self._saved()):
            try:
                return _open_checkpoint(path), damaged
            except _Damaged as damage:
                damaged.append(f"{path} is damaged: {damage}")
        return None, damaged

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run writes again, and any torn line."""
        if not self.metrics.exists():
            return
        kept = []
        for line in self.metrics.read_text(errors="replace").splitlines():
            try:
                if json.loads(line)["step"] <= step:
                    kept.append(line + "\n")
            except (ValueError, KeyError, TypeError):
                continue
        _write_atomically(self.metrics, "".join(kept))

    def _saved(self) -> list[Path]:
        return sorted(self._checkpoints.glob("step-" + "[0-9]" * 8))


def _open_checkpoint(path: Path) -> Checkpoint:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise UsageError(
                f"{path} has checkpoint format {manifest['format']}, and this zdoctor reads "
                f"up to {FORMAT}; upgrade zdoctor."
            )
        for name, expected in manifest["files"].items():
            if not (path / name).is_file():
                raise _Damaged(f"{name} is missing")
            if (size := (path / name).stat().st_size) != expected:
                raise _Damaged(f"{name} has {size} bytes, not {expected}")
        job = Job.from_dict(manifest["job"])
        return Checkpoint(path, manifest["step"], manifest["world_size"], job)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _Damaged(f"{_MANIFEST} cannot be read ({error})") from error


def _write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(path.name + ".tmp")
    with open(temporary, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
