"""A run's folder, with its metrics and checkpoints. docs/checkpoints.md has the format."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig

FORMAT = 4
# The folder in a checkpoint with a Hugging Face model's config and tokenizer.
PRETRAINED = "pretrained"
# The folder with PEFT's config of an adapter.
ADAPTER = "adapter"
_MANIFEST = "zdoctor.json"
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint on disk, as its manifest describes it."""

    path: Path
    step: int
    world_size: int
    config: TrainConfig


class _DamagedCheckpoint(Exception):
    """A checkpoint's manifest is unreadable, or its files do not match the manifest."""


class RunDir:
    """The output folder of one run. Commits, finds and prunes its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.logs = path / "logs"
        self.tensorboard = path / "tensorboard"
        self.data = path / "data"
        self._checkpoints = path / "checkpoints"
        # The checkpoints whose checksums this process has computed.
        self._verified: set[Path] = set()

    @property
    def has_checkpoints(self) -> bool:
        return bool(self._checkpoint_paths())

    @property
    def is_checkpoint(self) -> bool:
        return (self.path / _MANIFEST).exists() and not self.has_checkpoints

    def checkpoint_path(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:08d}"

    def checkpoint(self, step: int) -> Checkpoint:
        return open_checkpoint(self.checkpoint_path(step))

    def staging_path(self) -> Path:
        """Return the folder that the ranks save into. `commit` renames it once it is complete."""
        return self._checkpoints / "unfinished"

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging_path(), ignore_errors=True)
        self.staging_path().mkdir(parents=True)

    def abandon_staging(self) -> str | None:
        """Delete the files of a failed save. Return the OS error if there was no space for them.

        The engines report a full disk or quota as a failed assertion or a lost peer, so this
        appends to the largest file to find the real cause.
        """
        staging = self.staging_path()
        try:
            files = [file for file in staging.rglob("*") if file.is_file()]
            largest = max(files, key=lambda file: file.stat().st_size, default=staging / "trial")
            with open(largest, "ab") as file:
                file.write(bytes(_CHUNK_BYTES))
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                return error.strerror
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return None

    def commit(self, step: int, world_size: int, config: TrainConfig) -> None:
        """Write the manifest, rename the staging folder, and delete the oldest checkpoints."""
        staging, final = self.staging_path(), self.checkpoint_path(step)
        sizes = {
            str(file.relative_to(staging)): file.stat().st_size
            for file in sorted(staging.rglob("*"))
            if file.is_file()
        }
        with ThreadPoolExecutor() as threads:
            checksums = [*threads.map(_checksum, (staging / name for name in sizes))]
            [*threads.map(_fsync, staging.rglob("*"))]
        manifest = {
            "format": FORMAT,
            "step": step,
            "world_size": world_size,
            "job": asdict(config),
            "files": sizes,
            "crc32": dict(zip(sizes, checksums, strict=True)),
        }
        _write_atomically(staging / _MANIFEST, json.dumps(manifest, indent=1))
        # Only a damaged checkpoint, which the resume skipped, can already have this name.
        shutil.rmtree(final, ignore_errors=True)
        _fsync(staging)
        staging.rename(final)
        # The new checkpoint must be on disk before an older one is deleted.
        _fsync(self._checkpoints)
        self._verified.add(final)
        self._prune(final, config.checkpoint.keep)

    def _prune(self, newest: Path, keep: int) -> None:
        """Delete what is older than the last `keep` checkpoints that are complete."""
        paths = [path for path in reversed(self._checkpoint_paths()) if path <= newest]
        for path in paths if len(paths) > keep else ():
            if not keep:
                shutil.rmtree(path)
                continue
            with contextlib.suppress(_DamagedCheckpoint):
                _open_checkpoint(path, verify=path not in self._verified)
                self._verified.add(path)
                keep -= 1

    def newest_checkpoint(self, verify: bool = True) -> tuple[Checkpoint | None, list[str]]:
        """Return the newest complete checkpoint, and a message for each newer, damaged one.

        Checksums are compared only if `verify` is set. File sizes always are.
        """
        damaged: list[str] = []
        for path in reversed(self._checkpoint_paths()):
            try:
                return _open_checkpoint(path, verify), damaged
            except _DamagedCheckpoint as damage:
                damaged.append(f"{path} is damaged: {damage}")
        return None, damaged

    def rewind_metrics(self, step: int) -> None:
        """Drop partly written lines, and those after `step`, which a resumed run writes again."""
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

    def _checkpoint_paths(self) -> list[Path]:
        return sorted(self._checkpoints.glob("step-" + "[0-9]" * 8))


def find_checkpoint(path: Path, log: Callable[[str], None], verify: bool = True) -> Checkpoint:
    """Return the checkpoint at `path`, or the newest complete one if `path` is a run's folder."""
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder.")
    if RunDir(path).is_checkpoint:
        try:
            return _open_checkpoint(path, verify)
        except _DamagedCheckpoint as damage:
            raise UsageError(f"{path} is damaged: {damage}.") from None
    checkpoint, damaged = RunDir(path).newest_checkpoint(verify)
    if checkpoint is None:
        detail = f" ({damaged[0]})" if damaged else ""
        raise UsageError(f"{path} has no complete checkpoint{detail}.")
    for each in damaged:
        log(f"Skipping a checkpoint: {each}.")
    return checkpoint


def open_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint that was already verified, without computing its checksums again."""
    return _open_checkpoint(path, verify=False)


def _open_checkpoint(path: Path, verify: bool) -> Checkpoint:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise UsageError(
                f"{path} has checkpoint format {manifest['format']}, but this version of "
                f"zdoctor reads only up to {FORMAT}; upgrade zdoctor."
            )
        for name, expected in manifest["files"].items():
            if not (path / name).is_file():
                raise _DamagedCheckpoint(f"{name} is missing")
            if (size := (path / name).stat().st_size) != expected:
                raise _DamagedCheckpoint(f"{name} has {size} bytes, not {expected}")
        # Format 1 has no checksums.
        checksums = manifest.get("crc32", {}) if verify else {}
        with ThreadPoolExecutor() as threads:
            found = threads.map(_checksum, (path / name for name in checksums))
            for (name, expected), checksum in zip(checksums.items(), found, strict=True):
                if checksum != expected:
                    raise _DamagedCheckpoint(f"{name} has changed since it was saved")
        config = TrainConfig.from_dict(manifest["job"])
        return Checkpoint(path, manifest["step"], manifest["world_size"], config)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _DamagedCheckpoint(f"{_MANIFEST} cannot be read ({error})") from error


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some cluster file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(path.name + ".tmp")
    with open(temporary, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
