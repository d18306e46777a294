"""Everything that a model or a call's arguments hold: what a call may read besides its inputs, and may change."""

from __future__ import annotations

import functools
import operator
import random
import sys
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....model import foreign_hooks, formats
from ....model.changes import STRUCTURE
from ....model.formats import addresses
from ....model.index import MODULE_FIELDS
from ....utils import trees
from ....utils.fqn import ancestors
from ....utils.trees import GONE, Path, Snapshot, Table, tables_in
from ...registration import ours
from .signature import ModelFeatures

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_IGNORED = MODULE_FIELDS - {"training", "_compiled_call_impl", *STRUCTURE}

_VERSION = operator.attrgetter("_version")


class State:
    """A snapshot of some roots and of all that they hold. A path starts with the name of its root."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self.tensors: dict[Path, Any] = {}
        self.generators: dict[Path, Any] = {}
        self.thread_locals: dict[Path, threading.local] = {}
        self._leaves: list[tuple[Path, Any]] = []
        self._seen: set[int] = set()
        self._snapshot = Snapshot(self._tables())
        found = [
            (path, inner_tensor)
            for path, value in self.tensors.items()
            for inner_tensor in formats.inner_tensors(value)
        ]
        self._inner_tensors = [(path, tensor) for path, tensor in found if tensor.layout is torch.strided]
        self._tensors = [tensor for _, tensor in self._inner_tensors]
        self._memory = list(map(formats.bare, self._tensors))
        self._addresses = addresses(self._tensors)
        self._versions: list[int | None] = []
        self.mark()

    def _tables(self) -> Iterator[Table]:
        for name, root in self._roots.items():
            yield from self._below((name,), root)

    def _below(self, path: Path, node: Any) -> Iterator[Table]:
        self._leaves.append((path, node))
        if formats.is_weight(node):
            self.tensors[path] = node
            if isinstance(node, Tensor):  # bitsandbytes moves its scales from the weight to the layer in a call
                yield Table(path, vars(node))
        elif is_generator(node):
            self.generators[path] = node
        elif isinstance(node, threading.local):
            self.thread_locals[path] = node
        elif id(node) not in self._seen and not trees.is_service(node):
            trees.check_depth(len(path))
            for live in tables_in(node):
                self._seen.add(id(node))
                yield Table(path, live)
            for key, child in trees.children(node):
                yield from self._below((*path, key), child)

    def holds(self, container: Any) -> bool:
        return id(container) in self._seen

    def _read_versions(self) -> list[int | None]:
        with formats.unhooked():
            try:
                return list(map(_VERSION, self._tensors))
            except RuntimeError:  # an inference tensor has none
                return list(map(formats.version, self._tensors))

    def mark(self) -> None:
        """Count edits in place from now on."""
        self._versions = self._read_versions()

    def is_current(self) -> bool:
        """Whether the same objects are held, over the same memory. Their values may have been edited."""
        return self._snapshot.is_current() and addresses(self._tensors) == self._addresses

    def assigned(self) -> set[Path]:
        """Where something was added, replaced or removed."""
        return {path if key is None else (*path, key) for path, key in self._snapshot.changes()}

    def edited(self) -> set[Path]:
        """The tensors that were edited in place since ``mark``, as far as their versions show, or given new memory."""
        now, before = (self._read_versions(), addresses(self._tensors)), (self._versions, self._addresses)
        if now == before:
            return set()
        return {path for (path, _), new, old in zip(self._inner_tensors, zip(*now), zip(*before)) if new != old}

    def at(self, path: Path) -> Any:
        """What is there now, or ``GONE``."""
        node = self._roots.get(path[0], GONE)
        for key in path[1:]:
            node = dict(trees.children(node)).get(key, GONE)
        return node

    def restore(self) -> None:
        """Put back what was assigned. Edited values stay as they are."""
        self._snapshot.restore()
        for tensor, memory, now, before in zip(
            self._tensors, self._memory, *map(formats.geometries, (self._tensors, self._memory))
        ):
            if now != before:
                formats.point_at([tensor], [memory])


class ModelState(State):
    """The roots are the modules' ``__dict__``, by their paths. ``streamed`` says which buffers are weights."""

    def __init__(self, model: nn.Module, streamed: Collection[Path]) -> None:
        self.modules = dict(model.named_modules())
        self.streamed = streamed
        super().__init__({name: vars(module) for name, module in self.modules.items()})
        self._classes = list(map(type, self.modules.values()))
        self._leaves.append((("", "__class__"), type(model)))

    def is_current(self) -> bool:
        return list(map(type, self.modules.values())) == self._classes and super().is_current()

    def _ignored(self, name: str) -> frozenset[str]:
        return _IGNORED.union(foreign_hooks.derived_weights(self.modules[name]))

    def _tables(self) -> Iterator[Table]:
        for name, module in self.modules.items():
            fields, ignored = vars(module), self._ignored(name)
            yield Table((name,), fields, ignored)
            for key in HOOK_FLAGS:
                yield Table((name, key), fields[key])
            for key, value in fields.items():
                if key not in ignored or key in HOOK_TABLES:
                    yield from self._below_field(name, key, value)

    def _below_field(self, name: str, key: str, value: Any) -> Iterator[Table]:
        if key not in HOOK_TABLES:
            yield from self._below((name, key), value)
            return
        yield Table((name, key), value)
        # Hooks are shared with the replicas, so what they hold is theirs. Their keys differ from call to call.
        foreign = [hook for hook in value.values() if not ours(hook)]
        self._leaves += [((name, key, str(position)), hook) for position, hook in enumerate(foreign)]

    def assigned(self) -> set[Path]:
        """Hooks aside, which a model may add to itself, and derived weights."""
        return {
            path
            for path in super().assigned()
            if path[1] not in _IGNORED and path[1] not in foreign_hooks.derived_weights(self.modules[path[0]])
        }

    def is_weight(self, path: Path) -> bool:
        """As opposed to the buffers and attributes that a call may update, which are small enough to back up."""
        return path[1] == "_parameters" or path in self.streamed or path[:-1] in self.streamed

    @functools.cached_property
    def weight_storages(self) -> dict[torch.UntypedStorage, Path]:
        weights = ((path, value) for path, value in self.tensors.items() if self.is_weight(path))
        return {storage: path for path, value in weights for storage in formats.storages_of([value])}

    @functools.cached_property
    def features(self) -> ModelFeatures:
        return ModelFeatures(self._leaves)


class BlockState(ModelState):
    """Of one block in the middle of a call, and without its weights, which may come and go meanwhile."""

    def __init__(self, block: nn.Module, path: str, streamed: Collection[Path]) -> None:
        below = [(str(owner), *rest) for owner, *rest in streamed if path in ancestors(str(owner))]
        self._holders = {(owner[len(path) + 1 :], rest[0]) for owner, *rest in below}
        super().__init__(block, ())

    def _ignored(self, name: str) -> frozenset[str]:
        return super()._ignored(name) | {"_parameters", *(key for owner, key in self._holders if owner == name)}

    @functools.cached_property
    def weight_storages(self) -> dict[torch.UntypedStorage, Path]:
        weights = self.modules[""].named_parameters()
        return {storage: (name,) for name, weight in weights for storage in formats.storages_of([weight])}


def is_generator(node: Any) -> bool:
    if isinstance(node, (torch.Generator, random.Random)):
        return not isinstance(node, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(node, (numpy.Generator, numpy.RandomState))


def display(path: Path) -> str:
    """A path in a model's state as its user would write it."""
    return trees.dotted(tuple(key for key in path if key not in STRUCTURE)).lstrip(".")


def plain_tensors(value: Any) -> list[Tensor]:
    return [
        formats.bare(inner_tensor)
        for inner_tensor in formats.inner_tensors(value)
        if inner_tensor.layout is torch.strided
    ]
