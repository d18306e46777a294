"""Everything that a model or a call's arguments hold: what a call may read besides its inputs, and may change.

A signature is what may send a call down another path, so that the check of an earlier call no longer speaks for it.
A timestep must not count. So a tensor's values never count, and a number's rough feature says only whether it is 0, 1
or another. Arguments go by that. ``Settings`` also go by an exact feature, in which whole numbers count by their value.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import numbers
import operator
import random
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ....model import foreign_hooks, formats
from ....model.changes import STRUCTURE
from ....model.formats import addresses
from ....model.index import MODULE_FIELDS
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments
from ....utils.fqn import ancestors
from ....utils.trees import GONE, Path, Snapshot, Table, tables_in
from ...modes import HookMode, active_modes
from ...registration import ours

_BY_VALUE = (str, bytes, enum.Enum, type, types.NoneType, types.ModuleType, torch.dtype, torch.device)
CODE = (types.FunctionType, types.MethodType, functools.partial)
_CODE_DEPTH = 3  # of what a function has captured, which may lead to the whole process
_LONGEST_LIST = 64  # of numbers or strings that a function has captured; a longer one is a record, not a setting
_PATIENCE, _QUIET_CALLS = 3, 4

Features = dict[Hashable, tuple[int, int]]  # by the name of a setting: the hashes of its rough and its exact feature

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_IGNORED = MODULE_FIELDS - {"training", "_compiled_call_impl", *STRUCTURE}

_VERSION = operator.attrgetter("_version")


def signature(arguments: Arguments, shapes: bool = True) -> tuple[Any, ...]:
    """Without ``shapes``, only the axes of length 1 count, since those are the ones that broadcast."""

    def describe(node: Any) -> Any:
        if isinstance(node, Tensor):
            return node.shape if shapes else tuple(size == 1 for size in node.shape), node.dtype
        return node if shapes and isinstance(node, torch.Size) else _feature(node)

    return tuple((path, describe(node)) for path, node in trees.walk(arguments))


def ambient_signature(computing: Iterable[torch.device]) -> Any:
    """The modes of the caller's thread."""
    kinds = sorted({device.type for device in computing})
    casts = tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds)
    return casts, tuple(type(mode) for mode in active_modes() if not isinstance(mode, HookMode))


class ModelFeatures:
    """Those of one state of a model. An attribute of a module is one setting, with all that it holds."""

    def __init__(self, leaves: Iterable[tuple[trees.Path, Any]]) -> None:
        self._code = []  # what these hold changes without any change to the model
        rough, exact = defaultdict(set), defaultdict(set)
        for path, node in leaves:
            if isinstance(node, CODE) or (callable(node) and trees.kind_of(type(node)) is trees.OBJECT):
                self._code.append((path, node))
            elif isinstance(node, (bool, str, enum.Enum)):
                rough[path[:2]].add((path, node))
            else:  # without list indexes, or a history that grows with every call would have every call checked
                rough[path[:2]].add((tuple(key for key in path if isinstance(key, str)), _feature(node)))
                exact[path[:2]].add((path, _feature(node, exact=True)))
        self.fixed: Features = {name: (hash(frozenset(rough[name])), hash(frozenset(exact[name]))) for name in rough}

    def changing(self, ignored: Collection[str]) -> Features:
        """Of what hooks and functions hold, and of the caller's context variables."""
        found: Features = {}
        for name, node in [*self._code, *enumerate(torch_compat.global_hooks())]:
            found[name] = hash(_captured(node, _CODE_DEPTH, False)), hash(_captured(node, _CODE_DEPTH, True))
        for variable, value in contextvars.copy_context().items():
            if value is not None and variable.name not in ignored:  # a string may be the id of a request
                rough = str if isinstance(value, str) else _captured(value, 1, False)
                found[variable] = hash(rough), hash(_captured(value, 1, True))
        return found


@dataclass(slots=True)
class _History:
    value: int
    counted: int  # the value that stands in the signature
    known: set[int] = field(default_factory=set)
    changed_at: int = 0
    streak: int = 0


class Settings:
    """Tells the settings that a user changes between calls from counters.

    A new exact value has the next call checked, unless a call made the change itself, or the setting has already had
    ``_PATIENCE`` new values with at most ``_QUIET_CALLS`` calls between each and the next.
    """

    def __init__(self) -> None:
        self.ignored_variables: Collection[str] = ()
        self._history: dict[Hashable, _History] = {}
        self._set_by_a_call: set[Hashable] = set()
        self._calls = 0
        self._fixed: tuple[Features, int] = {}, 0  # the last ones, and their signature

    def signature(self, features: ModelFeatures) -> Hashable:
        self._calls += 1
        if features.fixed is not self._fixed[0]:
            self._fixed = features.fixed, self._digest(features.fixed)
            self._set_by_a_call.clear()
        return self._fixed[1], self._digest(features.changing(self.ignored_variables))

    def after_call(self, features: ModelFeatures, assigned: Iterable[trees.Path]) -> None:
        self._set_by_a_call.update(path[:2] for path in assigned)
        for name, (_, exact) in features.changing(self.ignored_variables).items():
            if name in self._history:
                self._history[name].value = exact

    def _digest(self, features: Features) -> int:
        return hash(frozenset((name, rough, self._counted(name, exact)) for name, (rough, exact) in features.items()))

    def _counted(self, name: Hashable, value: int) -> int:
        history = self._history.get(name) or self._history.setdefault(name, _History(value, value))
        if value != history.value and name not in self._set_by_a_call:
            history.known.add(history.counted)
            if value not in history.known:
                history.streak = history.streak + 1 if self._calls - history.changed_at <= _QUIET_CALLS else 1
                history.changed_at = self._calls
            if value in history.known or history.streak <= _PATIENCE:
                history.counted = value
        history.value = value
        return history.counted


def _feature(node: Any, depth: int = _CODE_DEPTH, exact: bool = False) -> Any:
    if isinstance(node, _BY_VALUE):
        return node
    if isinstance(node, numbers.Number):
        return repr(node) if exact and isinstance(node, numbers.Integral) else (bool(node == 0), bool(node == 1))
    if isinstance(node, Tensor):
        return Tensor
    if isinstance(node, nn.Module):
        return type(node), id(node), node.training
    if isinstance(node, (set, frozenset)):
        return frozenset(_feature(member, depth, exact) for member in node)
    if type(node).__module__ == "numpy" and hasattr(node, "item"):
        return node.shape or _feature(node.item(), depth, exact)
    if isinstance(node, CODE):  # not its identity, since callers make equal closures anew for every call
        held = [_captured(value, depth - 1, exact) for value in held_by(node)] if depth else []
        return getattr(node, "__code__", None), *held
    if callable(node) and trees.kind_of(type(node)) is trees.OPAQUE:  # such as torch.relu
        return type(node), str(getattr(node, "__name__", ""))
    return type(node)


def held_by(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, function.keywords]
    if isinstance(function, types.MethodType):
        return [function.__func__, function.__self__]
    return [
        *(function.__defaults__ or ()),
        function.__kwdefaults__,
        *map(trees.contents_of, function.__closure__ or ()),
    ]


def _captured(node: Any, depth: int, exact: bool) -> Any:
    """Tensors are left out, and so are lists from the rough feature, since hooks collect what they see there."""
    kind = trees.kind_of(type(node))
    if depth and kind in (trees.DICT, trees.OBJECT):
        entries = [(key, child) for key, child in trees.children(node) if not isinstance(child, Tensor)]
        settings = [(key, child) for key, child in entries if exact or isinstance(key, str)]
        return type(node), frozenset((key, _captured(child, depth - 1, exact)) for key, child in settings)
    if exact and kind in (trees.LIST, trees.TUPLE) and len(node) <= _LONGEST_LIST:
        return tuple(repr(item) for item in node if isinstance(item, (int, str)))
    return _feature(node, depth, exact)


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
