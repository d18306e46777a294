"""Noticing cheaply, before each call, what was done to a model's tensors since the last one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..utils import trees
from ..utils.snapshot import Snapshot, Table, tables_in
from . import formats
from .formats import addresses
from .index import ATTRIBUTE_DEPTH, MODULE_FIELDS, TensorIndex

STRUCTURE = ("_modules", "_parameters", "_buffers")

# torch's own fields are most of a module's, and would be most of the cost.
_IGNORED = MODULE_FIELDS - {"_compiled_call_impl", *STRUCTURE}


@dataclass
class Changes:
    weights: bool = False  # a module, parameter or buffer was added, removed, replaced or given other memory
    fields: dict[nn.Module, set[str]] = field(default_factory=lambda: defaultdict(set))  # other attributes


class ChangeTracker:
    """Compares the identity of everything that the modules hold, and the address of every tensor.

    Edits in place need no notice here: the memory that was edited is the memory that is used or streamed.
    """

    def __init__(self, tensor_index: TensorIndex) -> None:
        self._modules = list(dict.fromkeys(tensor_index.modules.values()))
        weights = [
            weight
            for weight in tensor_index.weights
            if weight.slots[0].path in tensor_index.quantized or not weight.is_attribute
        ]
        self._composites = [
            vars(w.value) for w in weights if not formats.is_plain(w.value) and hasattr(w.value, "__dict__")
        ]
        self._inner_tensors = [
            inner_tensor for weight in weights for inner_tensor in formats.inner_tensors(weight.value)
        ]
        self._addresses = addresses(self._inner_tensors)
        self._snapshot = Snapshot(self._tables())

    def _tables(self) -> Iterator[Table]:
        """Each is labelled with its module and, unless it is that module's ``__dict__``, its attribute."""
        for held in self._composites:
            yield Table((None, None), held)
        for module in self._modules:
            fields = vars(module)
            filled = [name for name in STRUCTURE if fields[name]]
            yield Table((module, None), fields, _IGNORED.union(STRUCTURE).difference(filled))
            for name in STRUCTURE:
                yield Table((module, name), fields[name])
            for name in fields.keys() - MODULE_FIELDS:
                for live in _containers(fields[name]):
                    yield Table((module, name), live)

    def accept(self) -> None:
        """Take what the modules now hold as the known state. Memory that has moved is still reported."""
        if not self._snapshot.is_current():
            self._snapshot = Snapshot(self._tables())

    def changes(self) -> Changes | None:
        """What differs from the known state."""
        changes = Changes(weights=addresses(self._inner_tensors) != self._addresses)
        for (module, name), key in self._snapshot.changes():
            if module is None or (name or key) in STRUCTURE:
                changes.weights = True
            elif (name or key) not in _IGNORED:
                changes.fields[module].add(name or key)
        return changes if changes.weights or changes.fields else None


def _containers(node: Any, depth: int = 1) -> Iterator[Any]:
    kind = trees.kind_of(type(node))
    if kind is trees.OPAQUE or kind is trees.TENSOR or depth >= ATTRIBUTE_DEPTH or trees.holds_a_module(node):
        return
    yield from tables_in(node)
    for _, child in trees.children(node):
        yield from _containers(child, depth + 1)
