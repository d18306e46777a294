"""A snapshot of everything that a model holds, which says when its replicas are out of date."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....model import foreign_hooks, formats
from ....model.changes import STRUCTURE
from ....model.index import MODULE_FIELDS
from ....utils import trees
from ....utils.trees import Path, Snapshot, Table, tables_in

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_IGNORED = MODULE_FIELDS - {"training", "_compiled_call_impl", *STRUCTURE}


class ModelState:
    """A path starts with that of a module, and goes on into its ``__dict__``."""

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
            fields, ignored = vars(module), _IGNORED.union(foreign_hooks.derived_weights(module))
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


def is_generator(node: Any) -> bool:
    if isinstance(node, (torch.Generator, random.Random)):
        return not isinstance(node, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(node, (numpy.Generator, numpy.RandomState))


def plain_tensors(value: Any) -> list[Tensor]:
    return [
        formats.bare(inner_tensor)
        for inner_tensor in formats.inner_tensors(value)
        if inner_tensor.layout is torch.strided
    ]
