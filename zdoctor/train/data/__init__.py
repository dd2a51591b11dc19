"""Creates the data loaders. Each yields the same global batches on any number of ranks."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from zdoctor.instrument.world import World
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.data.datasets import open_dataset
from zdoctor.train.data.files import JsonLinesFile, TextFile
from zdoctor.train.data.loader import BatchLoader, SampleSource, StreamLoader, WeightFn
from zdoctor.train.data.tokens import Tokenizer, count_targets, pad
from zdoctor.train.data.windows import RandomWindowLoader
from zdoctor.train.text_files import is_json_lines, text_path
from zdoctor.train.user_code import UserCode

__all__ = ["Batches", "Data"]


class LoaderFactory:
    """Creates one rank's training and validation loaders from the config, and its tokenizer."""

    def __init__(self, config: TrainConfig, code: UserCode, world: World) -> None:
        self._config, self._code, self._world = config, code, world
        self.tokenizer = Tokenizer(config)

    def training(self) -> BatchLoader:
        """Return the loader for `data.factory`, `data.path` or the bundled sample text."""
        config, data = self._config, self._config.data
        if data.factory:
            source = self._dataset_source("data", data.factory, data.arguments, data.shuffle)
            return self._loader(source, is_dataset=True, epochs=data.epochs)
        path = text_path(config)
        is_endless_shuffle = data.shuffle and not data.epochs
        if config.model.is_built_in and is_endless_shuffle and not is_json_lines(path, config):
            return RandomWindowLoader(config, self._world.rank, self._world.size)
        return self._loader(
            self._file_source(path, data.shuffle), is_dataset=False, epochs=data.epochs
        )

    def validation(self) -> StreamLoader:
        """Return a loader that makes one unshuffled pass over the validation data."""
        settings = self._config.validation
        if settings.path:
            source = self._file_source(Path(settings.path), shuffle=False)
        else:
            source = self._dataset_source("validation", settings.factory, settings.arguments, False)
        return self._loader(source, not settings.path, epochs=1, limit=settings.samples)

    def _file_source(self, path: Path, shuffle: bool) -> SampleSource:
        source_class = JsonLinesFile if is_json_lines(path, self._config) else TextFile
        return source_class(path, self._config, self.tokenizer, shuffle)

    def _dataset_source(
        self, section: str, path: str | None, arguments: dict[str, object], shuffle: bool
    ) -> SampleSource:
        config = self._config
        build = partial(self._code.make, f"{section}.factory", path, arguments)
        collate = self._code.get("data.collate", config.data.collate)
        seed = [config.seed, self._world.rank] if config.data.per_rank else [config.seed]
        name = f"{section}.factory {path}"
        return open_dataset(
            name, build, collate or (None if config.model.factory else pad), seed, shuffle
        )

    def _loader(
        self, source: SampleSource, is_dataset: bool, epochs: int, limit: int = 0
    ) -> StreamLoader:
        config = self._config
        weight_fn: WeightFn | None = self._code.get("model.weight", config.model.weight)
        if weight_fn is None and not (is_dataset and config.model.factory):
            weight_fn = count_targets
        per_rank = is_dataset and config.data.per_rank
        return StreamLoader(source, config, self._world, weight_fn, per_rank, epochs, limit)
