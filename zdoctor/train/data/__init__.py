"""Opens a job's data. Every kind gives the same global batches on any number of ranks."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from zdoctor.instrument.world import World
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.data.datasets import open_dataset
from zdoctor.train.data.files import JsonLines, Text
from zdoctor.train.data.loader import BatchLoader, Source, Stream, Weigh
from zdoctor.train.data.tokens import Tokenizer, count_targets, pad
from zdoctor.train.data.windows import Batches
from zdoctor.train.text import is_json_lines, text_path
from zdoctor.train.user_code import UserCode

__all__ = ["Batches", "Data"]


class Data:
    def __init__(self, job: TrainConfig, code: UserCode, world: World) -> None:
        self._job, self._code, self._world = job, code, world
        self.tokenizer = Tokenizer(job)

    def training(self) -> BatchLoader:
        job, data = self._job, self._job.data
        if data.factory:
            source = self._dataset("data", data.factory, data.arguments, data.shuffle)
            return self._stream(source, is_dataset=True, epochs=data.epochs)
        path = text_path(job)
        is_endless = data.shuffle and not data.epochs
        if job.model.is_built_in and is_endless and not is_json_lines(path, job):
            return Batches(job, self._world.rank, self._world.size)
        return self._stream(self._file(path, data.shuffle), is_dataset=False, epochs=data.epochs)

    def validation(self) -> Stream:
        """One pass, in order."""
        settings = self._job.validation
        if settings.path:
            source = self._file(Path(settings.path), shuffles=False)
        else:
            source = self._dataset("validation", settings.factory, settings.arguments, False)
        return self._stream(source, not settings.path, epochs=1, limit=settings.samples)

    def _file(self, path: Path, shuffles: bool) -> Source:
        kind = JsonLines if is_json_lines(path, self._job) else Text
        return kind(path, self._job, self.tokenizer, shuffles)

    def _dataset(
        self, section: str, path: str | None, arguments: dict[str, object], shuffles: bool
    ) -> Source:
        job = self._job
        make = partial(self._code.make, f"{section}.factory", path, arguments)
        collate = self._code.get("data.collate", job.data.collate)
        seed = [job.seed, self._world.rank] if job.data.per_rank else [job.seed]
        name = f"{section}.factory {path}"
        return open_dataset(
            name, make, collate or (None if job.model.factory else pad), seed, shuffles
        )

    def _stream(self, source: Source, is_dataset: bool, epochs: int, limit: int = 0) -> Stream:
        job = self._job
        weigh: Weigh | None = self._code.get("model.weight", job.model.weight)
        if weigh is None and not (is_dataset and job.model.factory):
            weigh = count_targets
        per_rank = is_dataset and job.data.per_rank
        return Stream(source, job, self._world, weigh, per_rank, epochs, limit)
