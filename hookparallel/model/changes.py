"""Noticing cheaply, before each call, what was done to a model since the last one."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import trees
from ..utils.trees import Path, Snapshot, Table, tables_in
from . import foreign_hooks, formats
from .clone import HOOK_FLAGS, HOOK_TABLES, is_generator
from .formats import addresses
from .index import MODULE_FIELDS, TensorIndex, holds_state, weights_below

STRUCTURE = ("_modules", "_parameters", "_buffers")

# torch's own fields are most of a module's, and would be most of the cost.
_IGNORED = MODULE_FIELDS - {"_compiled_call_impl", *STRUCTURE}
_NOT_CLONED = _IGNORED - {"training"}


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


class ModelState:
    """A snapshot of everything that a model holds, which says when its replicas are out of date.

    A path in it starts with that of a module, and goes on into its ``__dict__``.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.tensors: dict[Path, Any] = {}
        self.thread_locals: list[threading.local] = []
        self._seen: set[int] = set()
        self._snapshot = Snapshot(self._tables())
        self._classes = list(map(type, self.modules.values()))
        inner = [tensor for value in self.tensors.values() for tensor in formats.inner_tensors(value)]
        self._inner_tensors = [tensor for tensor in inner if tensor.layout is torch.strided]
        self._addresses = formats.addresses(self._inner_tensors)

    def _tables(self) -> Iterator[Table]:
        for name, module in self.modules.items():
            fields = vars(module)
            ignored = _NOT_CLONED.union(foreign_hooks.derived_weights(module))
            yield Table((name,), fields, ignored)
            for key in (*HOOK_TABLES, *HOOK_FLAGS):  # hooks are shared with the replicas, and so is what they hold
                yield Table((name, key), fields[key])
            for key, value in fields.items():
                if key not in ignored:
                    yield from self._below((name, key), value)

    def _below(self, start: Path, value: Any) -> Iterator[Table]:
        for path, node in trees.walk(value, start, _is_copied, self._seen):
            if formats.is_weight(node):
                self.tensors[path] = node
                if isinstance(node, Tensor):  # bitsandbytes moves its scales from the weight to the layer in a call
                    yield Table(path, vars(node))
            elif isinstance(node, threading.local):
                self.thread_locals.append(node)
            elif id(node) not in self._seen and _is_copied(path, node):
                yield from (Table(path, live) for live in tables_in(node))

    def is_current(self) -> bool:
        """Whether the same objects are held, over the same memory. Their values may have been edited."""
        if list(map(type, self.modules.values())) != self._classes or not self._snapshot.is_current():
            return False
        return formats.addresses(self._inner_tensors) == self._addresses

    def restore(self) -> None:
        """Put back what was assigned. Edited values stay as they are."""
        self._snapshot.restore()


def _is_copied(path: Path, node: Any) -> bool:
    """Whether a replica has its own copy of what an object holds."""
    return not (
        formats.is_weight(node) or isinstance(node, threading.local) or trees.is_service(node) or is_generator(node)
    )


def _tensors_in(value: Any) -> list[Tensor]:
    if type(value) in trees.SCALARS:
        return []
    return [tensor for _, weight in weights_below(value, ("",)) for tensor in formats.inner_tensors(weight)[:1]]


def _containers(value: Any) -> list[Any]:
    nodes = [node for path, node in trees.walk(value, ("",), holds_state) if holds_state(path, node)]
    return [table for node in nodes if trees.is_container(node) for table in tables_in(node)]
