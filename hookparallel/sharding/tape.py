"""Operations that run later, so that a card goes through its parts one after another and holds one part's temporaries.

Note [Deferred parts]
A card's first part runs at once, which gives the shapes. The other parts' operations are recorded, and run when their
results are needed. A recorded operation must read what it would have read at once. So a write to a deferred part makes
a new buffer, and a write to a plain tensor first runs whatever still reads it.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import HookParallelError

_serials = itertools.count()
_NOTHING: dict[Any, Any] = {}


class Deferred:
    """The result of ``function(*args)``, where arguments, and the members of lists among them, may be deferred too."""

    __slots__ = ("__weakref__", "args", "function", "is_costly", "serial", "value")

    def __init__(self, function: Callable[..., Any], *args: Any, is_costly: bool = False) -> None:
        self.function: Callable[..., Any] | None = function
        self.args, self.serial = args, next(_serials)
        self.is_costly = is_costly  # so it is never computed twice
        self.value: Any = None

    def inputs(self) -> list[Deferred]:
        nested = [each for arg in self.args for each in (arg if type(arg) is list else (arg,))]
        return [each for each in nested if type(each) is Deferred and each.function]

    def compute(self, known: Mapping[Deferred, Any] = _NOTHING) -> Any:
        assert self.function is not None
        return self.function(*[_resolved(arg, known) for arg in self.args])

    def keep(self, value: Any) -> None:
        self.value, self.function, self.args = value, None, ()


def _resolved(arg: Any, known: Mapping[Deferred, Any]) -> Any:
    if type(arg) is Deferred:
        return known[arg] if arg in known else now(arg)
    return [_resolved(each, known) for each in arg] if type(arg) is list else arg


def now(value: Any) -> Any:
    """The value itself, computed and kept if it was deferred."""
    if type(value) is not Deferred:
        return [now(each) for each in value] if type(value) is list else value
    if value.function:
        order = _needed_for([value])
        while order:  # each is dropped as it is done, which frees what only it had read
            node = order.pop()
            node.keep(node.compute())
    return value.value


def then(value: Any, function: Callable[..., Any], *args: Any) -> Any:
    """``function(value, *args)``, deferred if the value is."""
    if type(value) is Deferred:
        return Deferred(function, value, *args) if value.function else function(value.value, *args)
    return function(value, *args)


def _needed_for(wanted: Sequence[Deferred]) -> list[Deferred]:
    """Latest first."""
    found, waiting = set(wanted), list(wanted)
    while waiting:
        for node in waiting.pop().inputs():
            if node not in found:
                found.add(node)
                waiting.append(node)
    return sorted(found, key=operator.attrgetter("serial"), reverse=True)


def peek(values: Sequence[Any]) -> list[Any]:
    """Compute these without keeping what leads to them, which is computed again if it is needed later.

    Attention needs all parts' keys before any part can go on. To keep each part's queries and the rest until then
    would take the memory of the whole tensors.
    """
    wanted = [value for value in values if type(value) is Deferred and value.function]
    order = _needed_for(wanted)
    uses = Counter([*wanted, *(each for node in order for each in node.inputs())])
    known: dict[Deferred, Any] = {}
    while order:
        node = order.pop()
        inputs = node.inputs()
        if node.is_costly:
            node.keep(node.compute(known))
        else:
            known[node], node.is_costly = node.compute(known), True  # nothing is computed three times
        for each in inputs:
            uses[each] -= 1
            if not uses[each]:
                known.pop(each, None)
    return [_resolved(value, known) for value in values]


class Tape:
    """The deferred operations of one call, by part. One whose result nobody holds any more never runs."""

    def __init__(self) -> None:
        self.pending: dict[int, list[weakref.ref[Deferred]]] = defaultdict(list)

    def record(self, part: int, function: Callable[..., Any], *args: Any, is_costly: bool = False) -> Deferred:
        node = Deferred(function, *args, is_costly=is_costly)
        self.pending[part].append(weakref.ref(node))
        return node

    def run(self, part: int) -> None:
        for reference in self.pending.get(part, ()):
            if (node := reference()) and node.function:
                node.keep(node.compute())
        self.pending.pop(part, None)

    def discard(self) -> None:
        for reference in itertools.chain(*self.pending.values()):
            if (node := reference()) and node.function:
                node.function, node.args = _raise_lost, ()
        self.pending.clear()


def _raise_lost() -> None:
    raise HookParallelError(
        "This tensor was never computed, because the split call that made it failed or was interrupted. Clear the "
        "cache or attribute that kept it."
    )
