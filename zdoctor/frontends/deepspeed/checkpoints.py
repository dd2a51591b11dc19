"""Finds the DeepSpeed checkpoint that a job resumes from, if it is on this machine."""

from __future__ import annotations

import glob
import os

from zdoctor.frontends.program import Program
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, known_or
from zdoctor.parsers.files import folders_above
from zdoctor.parsers.tree import Entry, Scalar, text_of


def find_checkpoint(name: str, program: Program) -> str | None:
    folders = [program.start.working_dir, *folders_above(program.entry)]
    return next(filter(os.path.exists, (os.path.join(folder, name) for folder in folders)), None)


def count_ranks(folder: str, given: Entry, setup: Setup) -> None:
    """Record how many ranks wrote the optimizer shards in `folder`, if it has one set of them."""
    shards = glob.glob(os.path.join(glob.escape(folder), "*", "*_mp_rank_00_optim_states.pt"))
    if len({os.path.dirname(shard) for shard in shards}) == 1:
        setup.traits["resumes-from-ranks"] = Known(len(shards), given.at, given.node.at)


def read_trainer_resume(given: Entry, program: Program, setup: Setup) -> None:
    """Count the ranks of a Transformers checkpoint. True means the latest in `output_dir`."""
    name = text_of(given.node) or known_or(setup.saving.folder, None)
    folder = find_checkpoint(name, program) if name else None
    if folder and isinstance(given.node, Scalar) and given.node.value is True:
        found = glob.glob(os.path.join(glob.escape(folder), "checkpoint-*"))
        steps = {int(step): path for path in found if (step := path.rpartition("-")[2]).isdecimal()}
        folder = steps[max(steps)] if steps else None
    if folder:
        count_ranks(folder, given, setup)
