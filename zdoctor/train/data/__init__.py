"""Creates the data loaders. Each yields the same global batches on any number of ranks."""

from __future__ import annotations

import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zdoctor.instrument.world import World
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.data.datasets import open_dataset
from zdoctor.train.data.files import JsonLinesFile, TextFile
from zdoctor.train.data.loader import BatchLoader, SampleSource, StreamLoader, WeightFn
from zdoctor.train.data.tokens import Tokenizer, count_targets, pad
from zdoctor.train.data.windows import RandomWindowLoader
from zdoctor.train.text_files import data_names, is_json_lines, is_tokenized_ahead, text_path
from zdoctor.train.user_code import UserCode

if TYPE_CHECKING:
    from zdoctor.train.data.samples import TokenFile


class LoaderFactory:
    """Creates one rank's training and validation loaders from the config, and its tokenizer.

    Rank 0 keeps tokenized data in the folder `shared`. Without one, each rank tokenizes for itself.
    """

    def __init__(
        self, config: TrainConfig, code: UserCode, world: World, shared: Path | None = None
    ) -> None:
        self._config, self._code, self._world, self._shared = config, code, world, shared
        self.tokenizer = Tokenizer(config)

    def training(self) -> BatchLoader:
        """Return the loader for `data.factory`, `data.path` or the bundled sample text."""
        config, data = self._config, self._config.data
        is_text = not (data.factory or is_tokenized_ahead(config, "data"))
        is_endless_gpt = config.model.is_built_in and data.shuffle and not data.epochs
        if is_text and is_endless_gpt and not is_json_lines(text_path(config), config):
            return RandomWindowLoader(config, self._world.rank, self._world.size)
        source = self.source("data", data.shuffle)
        return self._loader(source, bool(data.factory), epochs=data.epochs, is_training=True)

    def validation(self) -> StreamLoader:
        """Return a loader that makes one unshuffled pass over the validation data."""
        settings = self._config.validation
        source = self.source("validation", shuffle=False)
        return self._loader(source, bool(settings.factory), epochs=1, limit=settings.samples)

    def source(self, section: str, shuffle: bool) -> SampleSource:
        """Return the samples of "data" or "validation"."""
        config, settings = self._config, getattr(self._config, section)
        if settings.factory:
            build = partial(
                self._code.make, f"{section}.factory", settings.factory, settings.arguments
            )
            collate = self._code.get("data.collate", config.data.collate)
            seed = [config.seed, self._world.rank] if config.data.per_rank else [config.seed]
            collate = collate or (None if config.model.factory else pad)
            name = f"{section}.factory {settings.factory}"
            return open_dataset(name, build, collate, seed, shuffle)
        path = Path(data_names(config)[section])
        if not is_tokenized_ahead(config, section):
            source_class = JsonLinesFile if is_json_lines(path, config) else TextFile
            return source_class(path, config, self.tokenizer, shuffle)
        length, is_packed = self.tokenizer.sample_length, config.data.packing and section == "data"
        samples = import_module(f"{__name__}.samples").Samples(
            self.tokens(section), length, is_packed
        )
        has_own_loss = config.model.pretrained and not config.model.loss
        finish = import_module("zdoctor.train.models.causal_loss").with_targets

        def join(items: list[Any]) -> Any:
            return finish(samples.collate(items)) if has_own_loss else samples.collate(items)

        source = open_dataset(str(path), lambda: samples, join, [config.seed], shuffle)
        source.order = [path.name, shuffle and config.seed, is_packed and length]
        return source

    def tokens(self, section: str) -> TokenFile:
        """Tokenize a section's data, unless that is done already. All ranks must call this."""
        open_file = import_module(f"{__name__}.samples").TokenFile
        with tempfile.TemporaryDirectory(prefix="zdoctor-") as own:
            path: Path | UsageError | None = None
            try:
                if self._world.rank == 0 or not self._shared:
                    tokenize = import_module(f"{__name__}.tokenizing").tokenize
                    path = tokenize(
                        self._config, section, self.tokenizer, self._shared or Path(own)
                    )
            except UsageError as error:
                path = error
            if self._shared:
                path = self._world.collect(path)[0]
            if isinstance(path, UsageError):
                raise path
            file: TokenFile = open_file(path)
        return file

    def _loader(
        self,
        source: SampleSource,
        is_dataset: bool,
        epochs: int,
        limit: int = 0,
        is_training: bool = False,
    ) -> StreamLoader:
        config = self._config
        weight_fn: WeightFn | None = self._code.get("model.weight", config.model.weight)
        if weight_fn is None and not (is_dataset and config.model.factory):
            weight_fn = count_targets
        per_rank = is_dataset and config.data.per_rank
        return StreamLoader(
            source, config, self._world, weight_fn, per_rank, epochs, limit, is_training
        )
