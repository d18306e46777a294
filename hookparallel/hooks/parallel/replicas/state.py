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

    def _below(self, path: Path, node: Any) -> Iterator[Table]:
        if formats.is_weight(node):
            self.tensors[path] = node
            if isinstance(node, Tensor):  # bitsandbytes moves its scales from the weight to the layer in a call
                yield Table(path, vars(node))
        elif isinstance(node, threading.local):
            self.thread_locals.append(node)
        elif not (id(node) in self._seen or trees.is_service(node) or is_generator(node)):
            trees.check_depth(len(path))
            for live in tables_in(node):
                self._seen.add(id(node))
                yield Table(path, live)
            for key, child in trees.children(node):
                yield from self._below((*path, key), child)

    def is_current(self) -> bool:
        """Whether the same objects are held, over the same memory. Their values may have been edited."""
        if list(map(type, self.modules.values())) != self._classes or not self._snapshot.is_current():
            return False
        return formats.addresses(self._inner_tensors) == self._addresses

    def restore(self) -> None:
        """Put back what was assigned. Edited values stay as they are."""
        self._snapshot.restore()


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
