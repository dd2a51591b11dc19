"""Records writes to variables and containers, so that branches can be undone and merged."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from zdoctor.interpreter.python.objects import Class, External, Function, Instance, Member, Scope
from zdoctor.interpreter.python.taint import ByRank, UnknownNumber, is_number, taints_of
from zdoctor.model.values import Location
from zdoctor.parsers.tree import (
    MORE,
    Container,
    Entry,
    Node,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    clock,
)

T = TypeVar("T")
R = TypeVar("R")

_MAX_OPTIONS = 8
# Maps (id of the `Slots`, key) to that `Slots` and an entry, or to None in place of the entry if
# the key is unset.
Writes = dict[tuple[int, Hashable], tuple[Slots, Entry | None]]


class Heap:
    """Applies writes, and keeps one undo journal for each branch that is being interpreted."""

    def __init__(self) -> None:
        self._journals: list[tuple[int, Writes]] = []
        # The ranks that were stored on unknown objects, such as `config.distributed.rank`.
        self._rank_attributes = Slots()
        self.before_write: Callable[[Slots, Hashable], None] = lambda slots, key: None

    @property
    def depth(self) -> int:
        """The number of unknown conditions around the current statement."""
        return len(self._journals)

    def store(self, slots: Slots, key: Hashable, entry: Entry | None) -> None:
        """Set `slots[key]`, or delete the key if `entry` is None."""
        self.before_write(slots, key)
        if self._journals:
            started, journal = self._journals[-1]
            # An object created inside the branch is only reachable through it, so writes to that
            # object need no undoing.
            if slots.created_at < started:
                journal.setdefault((id(slots), key), (slots, slots.get(key)))
        put(slots, key, entry)

    def set_item(self, owner: Node, key: Node, entry: Entry | None, at: Location | None) -> None:
        """Interpret `owner[key] = value` or an attribute assignment. No entry means `del`."""
        if isinstance(owner, UnknownNode) and not owner.options and isinstance(key, Scalar):
            path = _path_of(owner, key.value)
            is_rank = entry is not None and isinstance(entry.node, ByRank)
            if is_rank or path in self._rank_attributes:
                self.store(self._rank_attributes, path, entry if is_rank else None)
        elif isinstance(owner, UnknownNode):
            self.try_each(
                filter(None, owner.options), lambda o: self.set_item(o, key, entry, at), at
            )
        elif isinstance(owner, Container):
            if isinstance(key, Scalar) and not isinstance(owner, Seq):
                self.store(owner.slots, key.value, entry)
            else:
                self.forget(owner, UnknownNode(at))

    def rank_attribute(self, owner: UnknownNode, name: str) -> Node | None:
        """Return the rank that was assigned to this attribute of an unknown object, if one was."""
        entry = self._rank_attributes.get(_path_of(owner, name)) if self._rank_attributes else None
        return entry.node if entry and isinstance(entry.node, ByRank) else None

    def forget(self, container: Container, why: UnknownNode) -> None:
        """Mark all of the container's contents as unknown, including which keys it has."""
        # Of a module's variables, a setting can be replaced, but an import or a function is not.
        kept = (External, Function, Class, Scope) if "__name__" in container.slots else ()
        for key in [*(k for k, e in container.entries() if not isinstance(e.node, kept)), MORE]:
            self.store(container.slots, key, Entry(why.at, UnknownNode(why.at, why.needs)))

    @contextlib.contextmanager
    def speculate(self) -> Iterator[Writes]:
        """Run a block speculatively: undo its writes on exit, and put them in the yielded dict."""
        journal: Writes = {}
        writes: Writes = {}
        self._journals.append((next(clock), journal))
        try:
            yield writes
        finally:
            self._journals.pop()
            for slot_id, (slots, before) in journal.items():
                writes[slot_id] = slots, slots.get(slot_id[1])
                put(slots, slot_id[1], before)

    def try_each(
        self, branches: Iterable[T], interpret: Callable[[T], R], at: Location | None
    ) -> list[R]:
        """Interpret each branch from the same state, merge the writes and return the results."""
        results, branch_writes = [], []
        for branch in branches:
            with self.speculate() as writes:
                results.append(interpret(branch))
            branch_writes.append(writes)
        self.merge(branch_writes, at)
        return results

    def merge(
        self,
        branch_writes: Sequence[Writes],
        at: Location | None,
        taints: frozenset[object] = Node.taints,
    ) -> None:
        """Apply the writes of several branches, of which exactly one really runs.

        A slot on which the branches disagree becomes unknown, and gains `taints`, the taints of the
        condition that selects the branch.
        """
        written = {
            slot_id: slots for writes in branch_writes for slot_id, (slots, _) in writes.items()
        }
        for slot_id, slots in written.items():
            entries = [
                w[slot_id][1] if slot_id in w else slots.get(slot_id[1]) for w in branch_writes
            ]
            first = next(filter(None, entries), None)
            nodes = [entry.node if entry else None for entry in entries]
            node = _wrapper_among(nodes, slots.get(slot_id[1])) or either(nodes, at)
            if isinstance(node, UnknownNode) and len(node.options) > 1:
                node.taints |= taints
            self.store(slots, slot_id[1], Entry(first.at, node) if first else None)


def _wrapper_among(nodes: list[Node | None], before: Entry | None) -> Node | None:
    """Return the wrapper after `if unknown: x = Wrapper(x)`, if it `replaces` what it wraps."""
    changed = [node for node in nodes if before and node is not before.node]
    only = changed[0] if len(changed) == 1 else None
    return only if before and isinstance(only, Instance) and only.replaces is before.node else None


def either(nodes: Sequence[Node | None], at: Location | None) -> Node:
    """Return a value that is one of `nodes`, where None means "not set".

    If the nodes are all the same, that node is returned. Otherwise the result is an `UnknownNode`
    that lists them as its options, unless there are too many.
    """
    options: list[Node | None] = []
    for node in nodes:
        for option in node.options if isinstance(node, UnknownNode) and node.options else [node]:
            if not any(_same(option, other) for other in options):
                options.append(option)
    if len(options) == 1 and options[0] is not None:
        return options[0]
    where = f"{at.path}:{at.line}" if at else ""
    needs = f"the result of the condition at {where}, which is known only at run time" if at else ""
    if len(options) > _MAX_OPTIONS:
        options = [None, UnknownNode(at, needs)] if None in options else []
    kind = UnknownNumber if all(map(is_number, nodes)) else UnknownNode
    result = kind(at, needs, tuple(options))
    result.taints = taints_of(*nodes)
    return result


def _path_of(owner: Node, name: object) -> Hashable:
    return (_path_of(owner.owner, owner.name) if isinstance(owner, Member) else owner, name)


def when_set(node: Node) -> Node:
    """Return the value that reading a variable gives. Where it is not set, the read would raise."""
    if not (isinstance(node, UnknownNode) and None in node.options):
        return node
    options = [option for option in node.options if option]
    if len(options) == 1:
        return options[0]
    result = UnknownNode(node.at, node.needs, tuple(options))
    result.taints = node.taints
    return result


def _same(one: Node | None, other: Node | None) -> bool:
    if isinstance(one, Scalar) and isinstance(other, Scalar):
        return type(one.value) is type(other.value) and one.value == other.value
    if isinstance(one, External) and isinstance(other, External):
        return one.name == other.name
    if isinstance(one, ByRank) and isinstance(other, ByRank):
        return one.scope == other.scope and all(map(_same, one.samples, other.samples))
    return one is other


def put(slots: Slots, key: Hashable, entry: Entry | None) -> None:
    if entry is None:
        slots.pop(key, None)
    else:
        slots[key] = entry
