"""Noticing cheaply, before each call, what was done to a model since the last one."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import trees
from . import formats
from .inventory import ATTRIBUTE_DEPTH, MODULE_FIELDS, Inventory

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_STRUCTURE = ("_modules", "_parameters", "_buffers")


@dataclass
class Changes:
    weights: bool = False  # a module, parameter or buffer was added, removed, replaced or given other memory
    fields: dict[nn.Module, set[str]] = field(default_factory=lambda: defaultdict(set))  # other attributes, and hooks


class _Table(NamedTuple):
    """A module's ``__dict__`` (without a name), one of its tables, or a container in one of its attributes."""

    module: nn.Module | None
    name: str | None
    live: Any
    before: Any

    def changed_keys(self) -> set[Any]:
        now = self.live if isinstance(self.live, dict) else dict(enumerate(self.live))
        return {key for key, value in dict.items(now) if self.before.get(key, self) is not value} | (
            self.before.keys() - dict.keys(now)
        )


class Watch:
    """Compares the identity of everything that the modules hold, and the address of every tensor, in a few C loops.

    Edits in place need no notice here: the memory that was edited is the memory that is used or streamed.
    """

    def __init__(self, inventory: Inventory, replicated: bool) -> None:
        self._modules = list(dict.fromkeys(inventory.modules.values()))
        self._names = (*_STRUCTURE, *(HOOK_TABLES if replicated else ()))
        # torch's own fields are most of a module's, and would be most of the cost.
        self._ignored = MODULE_FIELDS - {"training", "_compiled_call_impl"} if replicated else MODULE_FIELDS
        weights = [
            weight
            for weight in inventory.weights
            if weight.slots[0].path in inventory.quantized or not weight.is_attribute
        ]
        self._composites = [
            vars(w.value) for w in weights if not formats.is_plain(w.value) and hasattr(w.value, "__dict__")
        ]
        self._carriers = [carrier for weight in weights for carrier in formats.carriers(weight.value)]
        self._addresses = addresses(self._carriers)
        self._remember()

    def _remember(self) -> None:
        found: list[tuple[nn.Module | None, str | None, Any]] = [(None, None, held) for held in self._composites]
        for module in self._modules:
            fields = vars(module)
            found += [(module, None, fields), *((module, name, fields[name]) for name in self._names)]
            found += [
                (module, name, live) for name in fields.keys() - MODULE_FIELDS for live in _containers(fields[name])
            ]
        self._tables = [
            _Table(module, name, live, dict(dict.items(live) if isinstance(live, dict) else enumerate(live)))
            for module, name, live in found
        ]
        self._live = [live for *_, live in found]
        self._lengths = list(map(len, self._live))
        self._lists = [live for live in self._live if not isinstance(live, dict)]
        entries = [
            (live, key)
            for module, name, live in found
            if isinstance(live, dict)
            for key, value in dict.items(live)
            if name or module is None or key not in self._ignored or (key in _STRUCTURE and value)
        ]
        self._dicts, self._keys = [live for live, _ in entries], [key for _, key in entries]
        self._items = list(self._read())

    def _read(self) -> Iterator[Any]:
        return itertools.chain(map(dict.get, self._dicts, self._keys), *self._lists)

    def _is_unchanged(self) -> bool:
        return list(map(len, self._live)) == self._lengths and all(map(operator.is_, self._read(), self._items))

    def accept(self) -> None:
        """Take what the modules now hold as the known state. Memory that has moved is still reported."""
        if not self._is_unchanged():
            self._remember()

    def take(self) -> Changes | None:
        """What has changed, which is then the known state."""
        moved = addresses(self._carriers) != self._addresses
        if self._is_unchanged():
            return Changes(weights=True) if moved else None
        changes = Changes(moved)
        for table in self._tables:
            if not (table.live or table.before) or not (keys := table.changed_keys()):
                continue
            if table.module is None or table.name in _STRUCTURE or (not table.name and not keys.isdisjoint(_STRUCTURE)):
                changes.weights = True
            else:
                changes.fields[table.module].update([table.name] if table.name else keys)
        self._remember()
        return changes


def addresses(tensors: list[Tensor]) -> list[int]:
    with formats.unhooked():
        return list(map(Tensor.data_ptr, tensors))


def _containers(node: Any, depth: int = 1) -> Iterator[Collection[Any]]:
    kind = trees.kind_of(type(node))
    if kind is trees.OPAQUE or kind is trees.TENSOR or depth >= ATTRIBUTE_DEPTH:
        return
    children = trees.children(node)
    if isinstance(node, dict) or kind is trees.LIST:
        yield node
    elif children and kind is not trees.TUPLE:
        yield trees.vars_of(node)
    for _, child in children:
        yield from _containers(child, depth + 1)
