"""Noticing cheaply, before each call, what was done to a model since the last one."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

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


class Watch:
    """Compares the identity of everything that the modules hold, and the address of every tensor, in a few C loops.

    Edits in place need no notice here: the memory that was edited is the memory that is used or streamed.
    """

    def __init__(self, inventory: Inventory, hooks: bool) -> None:
        self._modules = list(dict.fromkeys(inventory.modules.values()))
        self._tables = (*_STRUCTURE, *(HOOK_TABLES if hooks else ()))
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
        self._owners: list[tuple[nn.Module | None, str | None]] = [(None, None)] * len(self._composites)
        self._views: list[Collection[Any]] = [held.values() for held in self._composites]
        for module in self._modules:
            fields = vars(module)
            watched = [(None, fields.values()), *((name, fields[name].values()) for name in self._tables)]
            watched += [(name, view) for name in fields.keys() - MODULE_FIELDS for view in _containers(fields[name], 1)]
            self._owners += [(module, name) for name, _ in watched]
            self._views += [view for _, view in watched]
        self._lengths = list(map(len, self._views))
        self._items = list(itertools.chain.from_iterable(self._views))

    def take(self) -> Changes | None:
        """What has changed, which is then the known state."""
        moved = addresses(self._carriers) != self._addresses
        same = list(map(len, self._views)) == self._lengths
        if same and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._items)):
            return Changes(weights=True) if moved else None
        changes, start = Changes(moved), 0
        for (module, name), view, length in zip(self._owners, self._views, self._lengths):
            before, start = self._items[start : start + length], start + length
            if len(view) == length and all(map(operator.is_, view, before)):
                continue
            if module is None or name in _STRUCTURE:
                changes.weights = True
            elif name:
                changes.fields[module].add(name)
            else:
                now = itertools.zip_longest(vars(module).items(), before)
                changes.fields[module].update(item[0] for item, old in now if item and item[1] is not old)
        self._remember()
        return changes

    @property
    def memory_moved(self) -> bool:
        return addresses(self._carriers) != self._addresses


def addresses(tensors: list[Tensor]) -> list[int]:
    with formats.unhooked():
        return list(map(Tensor.data_ptr, tensors))


def _containers(node: Any, depth: int) -> Iterator[Collection[Any]]:
    kind = trees.kind_of(type(node))
    if kind is trees.OPAQUE or kind is trees.TENSOR or depth >= ATTRIBUTE_DEPTH:
        return
    children = trees.children(node)
    if isinstance(node, dict):
        yield dict.values(node)
    elif kind is trees.LIST:
        yield node
    elif children and kind is not trees.TUPLE:
        yield trees.vars_of(node).values()
    for _, child in children:
        yield from _containers(child, depth + 1)
