"""Nested tuples, lists, dicts, dataclasses and other objects: finding and replacing their tensors, and snapshots.

torch's pytree neither enters objects that are not registered nor writes in place, and both are needed here.
"""

from __future__ import annotations

import argparse
import copy
import copyreg
import enum
import functools
import itertools
import operator
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.attention.flex_attention import BlockMask

from ..errors import HookParallelError

MAX_DEPTH = 64
_PLAIN = frozenset({Tensor})
SCALARS = frozenset({int, float, bool, str, type(None)})

Path = tuple[Any, ...]

Swaps = list[tuple[Any, Any, Any]]  # (container, original, stand-in)


GONE = object()


class NodeKind(enum.Enum):
    """How a node's children are reached, if it has any."""

    OPAQUE, TENSOR, TUPLE, LIST, DICT, OBJECT = range(6)


OPAQUE, TENSOR, TUPLE, LIST, DICT, OBJECT = NodeKind
_MACHINERY = (sys.stdlib_module_names - {"types", "abc"}) | {"torch", "hookparallel"}
_SERVICES = {"_io", "_thread", "threading", "queue", "_queue", "socket", "concurrent.futures.thread"}

# A diffusers pipeline, and ComfyUI's patchers, text encoders, VAEs and ControlNets, move their own tensors.
_MANAGES_MODELS = ("enable_model_cpu_offload", "patch_model", "encode_from_tokens", "decode_tiled_", "get_control")
_KINDS = ((Tensor, TENSOR), (tuple, TUPLE), ((list, deque, UserList), LIST), ((dict, UserDict), DICT))


def _classify(cls: type) -> NodeKind:
    if cls.__module__ == "torch" and not issubclass(cls, Tensor):
        return OPAQUE
    for bases, kind in _KINDS:
        if issubclass(cls, bases):
            return kind
    if issubclass(cls, (types.SimpleNamespace, argparse.Namespace, Distribution, BlockMask)):
        return OBJECT
    if any(hasattr(cls, name) for name in _MANAGES_MODELS):
        return OPAQUE
    # Code and libraries' machinery lead to the whole process, not to a call's data.
    is_machinery = cls.__module__.partition(".")[0] in _MACHINERY or issubclass(
        cls, (nn.Module, type, enum.Enum, types.ModuleType)
    )
    return OBJECT if (cls.__dictoffset__ or _slots(cls)) and not is_machinery else OPAQUE


kind_of: Callable[[type], NodeKind] = functools.lru_cache(maxsize=4096)(_classify)


def _slots(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def is_container(node: Any) -> bool:
    """Whether entries can be written into it."""
    return kind_of(type(node)) in (LIST, DICT, OBJECT)


def is_flat_container(node: Any) -> bool:
    """Whether it is a set or a numpy array, which can be edited and has no children."""
    return isinstance(node, (set, getattr(sys.modules.get("numpy"), "ndarray", set)))


def flat_value(node: Any) -> Any:
    return node if isinstance(node, set) else (node.shape, node.tobytes())


def children(node: Any) -> list[tuple[Any, Any]]:
    kind = kind_of(type(node))
    if kind is DICT:
        return list(node.items())
    if kind is TUPLE or kind is LIST:
        return list(enumerate(node))
    if kind is not OBJECT:
        return []
    fields = [*getattr(node, "__dict__", {}).items()]
    fields += [(name, getattr(node, name)) for name in _slots(type(node)) if hasattr(node, name)]
    return fields


def is_service(node: Any) -> bool:
    """Whether it owns a file, a lock or a thread. Such an object is no part of a model's state, and is never copied."""
    if kind_of(type(node)) is not OBJECT:
        return False
    return hasattr(type(node), "__del__") or any(type(child).__module__ in _SERVICES for _, child in children(node))


def holds_a_module(node: Any) -> bool:
    return kind_of(type(node)) is OBJECT and any(isinstance(child, nn.Module) for _, child in children(node))


def get(node: Any, key: Any) -> Any:
    """Return a child, or None if it is gone."""
    if kind_of(type(node)) is OBJECT:
        return getattr(node, key, None)
    try:
        return node[key] if kind_of(type(node)) is not DICT else node.get(key)
    except (IndexError, TypeError):
        return None


def put(node: Any, key: Any, value: Any) -> None:
    if kind_of(type(node)) is OBJECT:
        object.__setattr__(node, key, value)  # frozen dataclasses too
    else:
        node[key] = value


def get_at(node: Any, path: Path) -> Any:
    for key in path:
        node = None if node is None else get(node, key)
    return node


def put_at(node: Any, path: Path, value: Any, swaps: Swaps | None = None) -> Any:
    """Replace a descendant in place. Tuples on the way are remade, so the result is the node to use."""
    child = get(node, path[0])
    if len(path) > 1 and (value := put_at(child, path[1:], value, swaps)) is child:
        return node
    if isinstance(node, tuple):
        return remade(node, {path[0]: value})
    if swaps is not None:
        swaps.append((node, child, value))
    put(node, path[0], value)
    return node


def unswap(swaps: Swaps) -> None:
    """Put back what was swapped out, wherever in its container the stand-in is now."""
    while swaps:
        node, original, stand_in = swaps[-1]
        for key, child in children(node):
            if child is stand_in:
                put(node, key, original)
        swaps.pop()


def tuple_like(node: Any, items: list[Any]) -> Any:
    if type(node) is tuple:
        return tuple(items)
    return node._make(items) if hasattr(node, "_make") else type(node)(items)


def remade(node: Any, values: dict[Any, Any]) -> Any:
    """Return a shallow copy with some children replaced."""
    if kind_of(type(node)) is TUPLE:
        return tuple_like(node, [values.get(index, item) for index, item in enumerate(node)])
    if kind_of(type(node)) is OBJECT and type(node).__new__ is object.__new__:
        duplicate = object.__new__(type(node))  # copy.copy trips over a __getattr__ that answers any name
        values = {**dict(children(node)), **values}
    else:
        duplicate = copy.copy(node)
    for key, value in values.items():
        put(duplicate, key, value)
    return duplicate


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise HookParallelError(f"A value is nested more than {MAX_DEPTH} levels deep. Pass a flatter structure.")


def walk(
    node: Any, path: Path = (), enters: Callable[[Path, Any], bool] | None = None, seen: set[int] | None = None
) -> Iterator[tuple[Path, Any]]:
    """Yield every node with its path, parents first.

    A node's children are left out if ``enters`` says no, or if it is a mutable container that was met before.
    """
    yield path, node
    kind = kind_of(type(node))
    seen = set() if seen is None else seen
    if kind is OPAQUE or kind is TENSOR or id(node) in seen or (enters and not enters(path, node)):
        return
    check_depth(len(path))
    if kind is not TUPLE:
        seen.add(id(node))
    for key, child in children(node):
        yield from walk(child, (*path, key), enters, seen)


def tensors(node: Any) -> list[Tensor]:
    """Return the tensors that ``walk`` finds. Hooks call this for every block, so it builds no paths."""
    if isinstance(node, Tensor):
        return [node]
    if type(node) is tuple and _PLAIN.issuperset(map(type, node)):
        return list(node)
    return _collect([node], [], set(), 0)


def _collect(nodes: Iterable[Any], found: list[Tensor], seen: set[int], depth: int) -> list[Tensor]:
    for node in nodes:
        kind = TENSOR if type(node) is Tensor else kind_of(type(node))
        if kind is TENSOR:
            found.append(node)
        elif kind is not OPAQUE and id(node) not in seen:
            check_depth(depth)
            if kind is not TUPLE:
                seen.add(id(node))
            _collect(node if kind is TUPLE else [child for _, child in children(node)], found, seen, depth + 1)
    return found


def rebuild(node: Any, replace: Callable[[Path, Any], Any], *, fresh: bool = False) -> Any:
    """Replace nodes, leaving the original structure as it is.

    ``replace`` sees each node, and returns the same one to have it entered. Only containers that change are copied,
    or with ``fresh`` all of them, so that the result can be written into.
    """
    return _rebuild(node, (), replace, fresh, {})


def _rebuild(node: Any, path: Path, replace: Callable[[Path, Any], Any], fresh: bool, done: dict[int, Any]) -> Any:
    # Not a closure: one that calls itself is a cycle, and would keep activations alive until the next collection.
    replacement = replace(path, node)
    kind = kind_of(type(node))
    if replacement is not node or kind is OPAQUE or kind is TENSOR:
        return replacement
    if id(node) not in done:
        check_depth(len(path))
        done[id(node)] = node
        fields = children(node)
        changed = {
            key: new for key, old in fields if (new := _rebuild(old, (*path, key), replace, fresh, done)) is not old
        }
        if changed or (fresh and kind is not TUPLE):
            done[id(node)] = remade(node, changed)
    return done[id(node)]


def contents_of(cell: types.CellType) -> Any:
    """Return the value of a closure's variable, or None if it is not assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def vars_of(node: Any) -> dict[str, Any]:
    return getattr(node, "__dict__", {})


def map_tensors(node: Any, function: Callable[[Tensor], Any], *, fresh: bool = False) -> Any:
    return rebuild(node, lambda _, found: function(found) if isinstance(found, Tensor) else found, fresh=fresh)


def deep_copy(node: Any, copy_tensor: Callable[[Tensor], Tensor]) -> tuple[Any, dict[int, Tensor]]:
    """Copy every container and tensor. Also returns each tensor's copy, by the id of the original."""
    made: dict[int, Tensor] = {}

    def replace(path: Path, found: Any) -> Any:
        if not isinstance(found, Tensor):
            return found.copy() if is_flat_container(found) else found
        if id(found) not in made:
            made[id(found)] = copy_tensor(found)
        return made[id(found)]

    return rebuild(node, replace, fresh=True), made


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def is_below(path: Path, cuts: Iterable[Path]) -> bool:
    """Whether it is one of the cuts, or inside one."""
    return any(path[: len(cut)] == cut for cut in cuts)


class Table(NamedTuple):
    """A container for a ``Snapshot`` to record, with the label under which its changes are reported."""

    label: Any
    live: Any
    ignored: frozenset[str] = frozenset()  # keys of a dict that are put back, but whose values are not compared
    left_out: frozenset[str] = frozenset()  # some of those, whose values are not even kept


def tables_in(node: Any) -> list[Any]:
    """Return the containers that hold the node's own entries, if it can change."""
    kind = kind_of(type(node))
    if isinstance(node, (UserDict, UserList)):
        return [node.data]
    if kind is OBJECT:
        return [node] if _slots(type(node)) else [vars(node)]
    return [node] if kind is DICT or kind is LIST or is_flat_container(node) else []


class Snapshot:
    """What some containers hold at one moment, to tell later what changed and to put it back.

    Entries are compared by identity. Those of dicts, which are most, take a few C loops.
    """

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
        self._holders = []
        self._keys = []
        self._values = []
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
        """Yield the label and key of each entry that was added, replaced, moved or removed. A set's key is None."""
        if self.is_current():
            return
        for table, before in self._saved:
            for key in _changed_keys(table.live, before):
                yield table.label, key

    def replaced(self) -> list[Any]:
        """Return the earlier values of the entries that have changed."""
        tables = [(table.live, before) for table, before in self._saved if isinstance(before, dict)]
        return [before[key] for live, before in tables for key in _changed_keys(live, before) if key in before]

    def restore(self) -> None:
        for table, before in self._saved:
            if _changed_keys(table.live, before):
                _write(table.live, before)


def _read(live: Any) -> Any:
    if isinstance(live, dict):
        return dict(live.items())
    return live.copy() if is_flat_container(live) else dict(children(live))


def _changed_keys(live: Any, before: Any) -> list[Any]:
    if is_flat_container(live):
        return [] if flat_value(live) == flat_value(before) else [None]
    now = live if isinstance(live, dict) else dict(children(live))
    changed = [key for key in {**before, **now} if dict.get(now, key, GONE) is not before.get(key, GONE)]
    return changed or [key for key, earlier in zip(now, before) if key is not earlier and key != earlier]


def _write(live: Any, before: Any) -> None:
    if isinstance(live, set):
        live.clear()
        live.update(before)
    elif is_flat_container(live):
        live[...] = before
    elif kind_of(type(live)) is LIST:
        live.clear()
        live.extend(before.values())
    else:
        remove: Any = operator.delitem if isinstance(live, dict) else object.__delattr__
        for key, _ in children(live):
            if key not in before:
                remove(live, key)
        for key, value in before.items():
            put(live, key, value)
        if isinstance(live, dict) and list(live) != list(before):
            for key in before:
                live[key] = live.pop(key)
