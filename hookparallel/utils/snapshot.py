"""What some containers hold at one moment, to tell later what changed and to put it back."""

from __future__ import annotations

import itertools
import operator
from collections import UserDict, UserList
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from . import trees

GONE = object()


class Table(NamedTuple):
    label: Any
    live: Any
    ignored: frozenset[str] = frozenset()  # keys of a dict that are put back, but whose values are not compared
    left_out: frozenset[str] = frozenset()  # some of those, whose values are not even kept


def tables_in(node: Any) -> list[Any]:
    """The containers that hold the node's own entries, if it can change."""
    kind = trees.kind_of(type(node))
    if isinstance(node, (UserDict, UserList)):
        return [node.data]
    if kind is trees.OBJECT:
        return [node] if trees.has_slots(node) else [vars(node)]
    return [node] if kind is trees.DICT or kind is trees.LIST or trees.is_flat_container(node) else []


class Snapshot:
    """Entries are compared by identity. Those of dicts, which are most, take a few C loops."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._saved = [(table, _read(table.live)) for table in tables]
        for table, before in self._saved:
            if table.left_out:
                before.update(dict.fromkeys(table.left_out))
        self._others = [(table.live, before) for table, before in self._saved if not isinstance(table.live, dict)]
        self._dicts = [table.live for table, _ in self._saved if isinstance(table.live, dict)]
        self._lengths = list(map(len, self._dicts))
        self._ordered = [
            live for (_, live, ignored, _), _ in self._saved if isinstance(live, dict) and len(live) > 1 and not ignored
        ]
        self._order = list(itertools.chain.from_iterable(self._ordered))
        self._holders, self._keys, self._values = [], [], []
        for (_, live, ignored, _), before in self._saved:
            if isinstance(live, dict):
                keys = [key for key in before if key not in ignored]
                self._holders += [live] * len(keys)
                self._keys += keys
                self._values += [before[key] for key in keys]

    def is_current(self) -> bool:
        return (
            list(map(len, self._dicts)) == self._lengths
            and all(map(operator.is_, map(dict.get, self._holders, self._keys, itertools.repeat(GONE)), self._values))
            and all(map(operator.is_, itertools.chain.from_iterable(self._ordered), self._order))
            and not any(_changed_keys(live, before) for live, before in self._others)
        )

    def changes(self) -> Iterator[tuple[Any, Any]]:
        """The label and the key of each entry that was added, replaced, moved or removed. A set has only None."""
        if self.is_current():
            return
        for table, before in self._saved:
            for key in _changed_keys(table.live, before):
                yield table.label, key

    def replaced(self) -> list[Any]:
        """The earlier values of the entries that have changed."""
        tables = [(table.live, before) for table, before in self._saved if isinstance(before, dict)]
        return [before[key] for live, before in tables for key in _changed_keys(live, before) if key in before]

    def restore(self) -> None:
        for table, before in self._saved:
            if _changed_keys(table.live, before):
                _write(table.live, before)


def _read(live: Any) -> Any:
    if isinstance(live, dict):
        return dict(live.items())
    return live.copy() if trees.is_flat_container(live) else dict(trees.children(live))


def _changed_keys(live: Any, before: Any) -> list[Any]:
    if trees.is_flat_container(live):
        return [] if trees.flat_value(live) == trees.flat_value(before) else [None]
    now = live if isinstance(live, dict) else dict(trees.children(live))
    changed = [key for key in {**before, **now} if dict.get(now, key, GONE) is not before.get(key, GONE)]
    return changed or [key for key, earlier in zip(now, before) if key is not earlier and key != earlier]


def _write(live: Any, before: Any) -> None:
    if isinstance(live, set):
        live.clear()
        live.update(before)
    elif trees.is_flat_container(live):
        live[...] = before
    elif trees.kind_of(type(live)) is trees.LIST:
        live.clear()
        live.extend(before.values())
    else:
        remove: Any = operator.delitem if isinstance(live, dict) else object.__delattr__
        for key, _ in trees.children(live):
            if key not in before:
                remove(live, key)
        for key, value in before.items():
            trees.put(live, key, value)
        if isinstance(live, dict) and list(live) != list(before):
            for key in before:
                live[key] = live.pop(key)
