"""Noticing cheaply, before each call, what was done to a model's tensors since the last one."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..utils import trees
from ..utils.trees import Snapshot, Table, tables_in
from . import formats
from .formats import addresses
from .index import MODULE_FIELDS, TensorIndex, holds_state, weights_below

STRUCTURE = ("_modules", "_parameters", "_buffers")

# torch's own fields are most of a module's, and would be most of the cost.
_IGNORED = MODULE_FIELDS - {"_compiled_call_impl", *STRUCTURE}


@dataclass
class Changes:
    """What was done to a model since its state was last taken."""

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
        self._take()

    def _take(self) -> None:
        # An attribute that holds tensors, such as a VAE's cache, must be freed when the model lets go of it.
        self._state: dict[tuple[nn.Module, str], list[weakref.ref[Tensor]]] = {}
        self._snapshot = Snapshot(self._tables())

    def _tables(self) -> Iterator[Table]:
        """Yield the tables to compare, labelled with their module and, unless it is ``__dict__``, their attribute."""
        for held in self._composites:
            yield Table((None, None), held)
        for module in self._modules:
            fields = vars(module)
            filled = [name for name in STRUCTURE if fields[name]]
            state = set()
            for name in fields.keys() - MODULE_FIELDS:
                if tensors := _tensors_in(fields[name]):
                    state.add(name)
                    self._state[module, name] = list(map(weakref.ref, tensors))
                else:
                    yield from (Table((module, name), live) for live in _containers(fields[name]))
            yield Table((module, None), fields, _IGNORED.union(STRUCTURE, state).difference(filled), frozenset(state))
            for name in STRUCTURE:
                yield Table((module, name), fields[name])

    def _changed_state(self) -> Iterator[tuple[nn.Module, str]]:
        for (module, name), known in self._state.items():
            now = _tensors_in(vars(module).get(name))
            if len(now) != len(known) or any(tensor is not earlier() for tensor, earlier in zip(now, known)):
                yield module, name

    def accept(self) -> None:
        """Take what the modules now hold as the known state. Memory that has moved is still reported."""
        if not self._snapshot.is_current() or any(self._changed_state()):
            self._take()

    def changes(self) -> Changes | None:
        """Return what differs from the known state, or None if nothing does."""
        changes = Changes(weights=addresses(self._inner_tensors) != self._addresses)
        for (module, name), key in self._snapshot.changes():
            if module is None or (name or key) in STRUCTURE:
                changes.weights = True
            elif (name or key) not in _IGNORED and (module, key) not in self._state:
                changes.fields[module].add(name or key)
        for module, name in self._changed_state():
            changes.fields[module].add(name)
        return changes if changes.weights or changes.fields else None


def _tensors_in(value: Any) -> list[Tensor]:
    if type(value) in trees.SCALARS:
        return []
    return [tensor for _, weight in weights_below(value, ("",)) for tensor in formats.inner_tensors(weight)[:1]]


def _containers(value: Any) -> list[Any]:
    nodes = [node for path, node in trees.walk(value, ("",), holds_state) if holds_state(path, node)]
    return [table for node in nodes if trees.is_container(node) for table in tables_in(node)]
