"""Cuts tokenized data into samples of the context's length, and packs and pads them."""

from __future__ import annotations

import bisect
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch
from pyarrow import compute

from zdoctor.train.data.tokens import IGNORE_INDEX, pad


class TokenFile:
    """The file that `tokenizing.tokenize` wrote. Only the lengths are read into memory."""

    def __init__(self, path: Path) -> None:
        self.table = table = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all()
        self.lengths = table["length"].to_numpy()
        self.first_targets = table["first_target"].to_numpy()
        self.kinds = set(compute.unique(table["kind"]).to_pylist())

    def column(self, name: str, row: int, span: slice) -> Any:
        values = self.table[name][row].values[span]
        return torch.tensor(values.to_numpy(zero_copy_only=False))


class Samples:
    """A map-style dataset whose items are lists of samples: one, or as many as fit if packed.

    A longer sample loses its end, and one with nothing to predict is left out. Running text is
    split into windows that overlap by a token.
    """

    def __init__(self, file: TokenFile, length: int, is_packed: bool) -> None:
        self._file = file
        usable = (file.first_targets > 0) & (file.first_targets < length)
        rows = np.flatnonzero(usable)
        starts = np.zeros_like(rows)
        self.cut = int((usable & (file.lengths > length)).sum())
        self.left_out = len(usable) - len(rows)
        if "text" in file.kinds:
            counts = -(-(file.lengths[rows] - 1) // (length - 1))
            firsts = np.repeat(counts.cumsum() - counts, counts)
            rows, self.cut, self.left_out = np.repeat(rows, counts), 0, 0
            starts = (np.arange(len(rows)) - firsts) * (length - 1)
        self._rows, self._starts = rows, starts
        self.lengths = np.minimum(file.lengths[rows] - starts, length)
        self._packs = best_fit(self.lengths.tolist(), length) if is_packed else None

    def __len__(self) -> int:
        return len(self._rows if self._packs is None else self._packs)

    def __getitem__(self, index: int) -> list[dict[str, torch.Tensor]]:
        return [*map(self._sample, self._members(index))]

    def length_of(self, index: int) -> int:
        return int(self.lengths[self._members(index)].sum())

    def collate(self, items: list[list[dict[str, torch.Tensor]]]) -> dict[str, torch.Tensor]:
        return pad([sample for [sample] in items]) if self._packs is None else pack(items)

    def _members(self, index: int) -> list[int]:
        return [index] if self._packs is None else self._packs[index]

    def _sample(self, index: int) -> dict[str, torch.Tensor]:
        row, start = int(self._rows[index]), int(self._starts[index])
        span = slice(start, start + int(self.lengths[index]))
        tokens = self._file.column("tokens", row, span).long()
        is_target = self._file.column("is_target", row, span)
        # In a pack, the first token would be predicted from the sample before it.
        is_target[0] = False
        return {"input_ids": tokens, "labels": tokens.masked_fill(~is_target, IGNORE_INDEX)}


def pack(items: list[list[dict[str, torch.Tensor]]]) -> dict[str, torch.Tensor]:
    """Join each item's samples into one row.

    Transformers starts a new sequence wherever `position_ids` return to 0, if there is no mask.
    """
    rows = [{key: torch.cat([each[key] for each in item]) for key in item[0]} for item in items]
    batch = pad(rows)
    batch["position_ids"] = torch.zeros_like(batch.pop("attention_mask"))
    for padded, item in zip(batch["position_ids"], items, strict=True):
        positions = torch.cat([torch.arange(len(each["input_ids"])) for each in item])
        padded[: len(positions)] = positions
    return batch


def best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """Group indices into packs: from the longest on, each goes where it leaves the least room."""
    packs: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        place = bisect.bisect_left(rooms, lengths[index])
        if place == len(rooms):
            packs.append([])
            room, chosen = capacity, packs[-1]
        else:
            chosen = by_room[room := rooms[place]].pop()
            if not by_room[room]:
                del rooms[place]
        chosen.append(index)
        if not by_room[room := room - lengths[index]]:
            bisect.insort(rooms, room)
        by_room[room].append(chosen)
    return packs
