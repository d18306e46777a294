"""Operations that run later, so that a card goes through its parts one after another and holds one part's temporaries.

Note [Deferred parts]
A card's first part runs at once, which gives the shapes. The other parts' operations are recorded, and run when their
results are needed. A recorded operation must read what it would have read at once. So a write to a deferred part makes
a new buffer, and a write to a plain tensor first runs whatever still reads it.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
import operator
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..errors import HookParallelError
from .paging import Page, Pager

_serials = itertools.count()
_NOTHING: dict[Any, Any] = {}


class Role(enum.Enum):
    """What ``peek`` must know about an operation."""

    CHEAP = enum.auto()
    SUM = enum.auto()  # as of a residual, which later operations are likely to go on from
    COSTLY = enum.auto()
    ONCE = enum.auto()  # it cannot be repeated


class Thunk:
    """The result of ``function(*args)``, where arguments, and the members of lists among them, may be deferred too."""

    __slots__ = ("__weakref__", "args", "function", "pager", "role", "serial", "value")

    def __init__(self, function: Callable[..., Any], *args: Any, role: Role = Role.CHEAP) -> None:
        self.function: Callable[..., Any] | None = function
        self.args = args
        self.serial = next(_serials)
        self.role = role
        self.value: Any = None
        self.pager: Pager | None = None  # if its value may rest in RAM

    def inputs(self) -> list[Thunk]:
        nested = [each for arg in self.args for each in (arg if type(arg) is list else (arg,))]
        return list(filter(_is_pending, nested))

    def compute(self, known: Mapping[Thunk, Any] = _NOTHING) -> Any:
        assert self.function is not None
        return self.function(*[_resolved(arg, known) for arg in self.args])

    def keep(self, value: Any) -> None:
        self.value = self.pager.page(value) if self.pager else value
        self.function = None
        self.args = ()


def _resolved(arg: Any, known: Mapping[Thunk, Any]) -> Any:
    if type(arg) is Thunk:
        return known[arg] if arg in known else now(arg)
    return [_resolved(each, known) for each in arg] if type(arg) is list else arg


def now(value: Any) -> Any:
    """Return the value itself, computing and keeping it if it was deferred."""
    if type(value) is not Thunk:
        return [now(each) for each in value] if type(value) is list else value
    if value.function:
        order = _needed_for([value])
        while order:  # each is dropped as it is done, which frees what only it had read
            node = order.pop()
            node.keep(node.compute())
    kept = value.value
    return kept.pager.tensor_of(kept) if type(kept) is Page else kept


def then(value: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Return ``function(value, *args)``, deferred if the value is."""
    if type(value) is Thunk:
        is_ready = not (value.function or type(value.value) is Page)
        return function(value.value, *args) if is_ready else Thunk(function, value, *args)
    return function(value, *args)


def _is_pending(value: Any) -> bool:
    return type(value) is Thunk and value.function is not None


def _needed_for(values: Sequence[Any]) -> list[Thunk]:
    """Return the thunks that must still run for these values, latest first."""
    waiting = list(filter(_is_pending, values))
    found = set(waiting)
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
    return _evaluate(values, ())


def pass_attentions(values: Sequence[Any]) -> None:
    """Run the attentions that these depend on, which frees their keys and values once all parts have passed."""
    order = _needed_for(values)
    kept = _worth_keeping(order[::-1], _uses(values, order))
    _evaluate(list(kept), kept)


def _uses(values: Sequence[Any], order: list[Thunk]) -> Counter[Thunk]:
    return Counter([*filter(_is_pending, values), *(each for node in order for each in node.inputs())])


def _evaluate(values: Sequence[Any], kept: Collection[Thunk]) -> list[Any]:
    order = _needed_for(values)
    known: dict[Thunk, Any] = {}
    uses = _uses(values, order)
    while order:
        node = order.pop()
        inputs = node.inputs()
        if node in kept or node.role is Role.ONCE:
            node.keep(node.compute(known))
        else:
            known[node] = node.compute(known)
            node.role = Role.ONCE if node.role is Role.COSTLY else node.role  # in case it is needed after all
        for each in inputs:
            uses[each] -= 1
            if not uses[each]:
                known.pop(each, None)
    return [_resolved(value, known) for value in values]


def _worth_keeping(order: list[Thunk], uses: Counter[Thunk]) -> set[Thunk]:
    """Choose what to keep so that no attention runs again: the first sum that their results went into, or those."""
    costly = [node for node in order if node.role is Role.COSTLY]
    live: set[Thunk] = set()  # what descends from them, and is yet to be read
    for node in order if costly else ():
        inputs = node.inputs()
        if node.role is Role.COSTLY or not live.isdisjoint(inputs):
            live.add(node)
        uses.subtract(inputs)
        live.difference_update(each for each in inputs if not uses[each])
        if node.role is Role.SUM and node.serial > costly[-1].serial and live == {node}:
            return {node}
    return set(costly)


class Tape:
    """The deferred operations of one call, by part. One whose result nobody holds any more never runs."""

    def __init__(self, pager: Pager | None = None) -> None:
        self.pager = pager
        self.pending: dict[int, deque[Callable[[], Thunk | None] | None]] = defaultdict(deque)  # None ends a stage

    def record(self, part: int, function: Callable[..., Any], *args: Any, role: Role = Role.CHEAP) -> Thunk:
        node = Thunk(function, *args, role=role)
        node.pager = self.pager
        self.pending[part].append(weakref.ref(node))
        return node

    def keep(self, value: Any) -> Thunk:
        """Wrap a value that has been computed, so that it may rest in RAM."""
        node = Thunk(_raise_lost)
        node.pager = self.pager
        node.keep(value)
        return node

    def schedule(self, part: int, function: Callable[..., Any], *args: Any) -> None:
        """Record something that has no result, and is to run all the same."""
        node = Thunk(function, *args)
        self.pending[part].append(lambda: node)

    def end_stage(self, part: int) -> None:
        self.pending[part].append(None)

    def run(self, part: int) -> None:
        """Run a part's deferred operations, up to the end of a stage if one has ended."""
        queue = self.pending[part]
        while queue and (reference := queue[0]):
            if (node := reference()) and node.function:
                node.keep(node.compute())
            queue.popleft()
        if queue:
            queue.popleft()
        if not queue:
            del self.pending[part]

    def position(self) -> int:
        """Return the present position. Whatever is recorded from now on has a higher serial."""
        return next(_serials)

    def _nodes(self, part: int, through: float) -> Iterator[Thunk]:
        """Yield a part's thunks that are yet to run, up to a position and within the stage."""
        for reference in itertools.takewhile(bool, list(self.pending.get(part, ()))):
            node = reference()  # type: ignore[misc]
            if node and node.serial > through:
                return
            if node and node.function:
                yield node

    def run_through(self, part: int, position: int) -> None:
        for node in self._nodes(part, position):
            node.keep(node.compute())

    def prefetching(self, part: int, through: float = math.inf) -> AbstractContextManager[None]:
        """Return a context in which the pages that this part will read come back."""
        return self.prefetching_for(arg for node in self._nodes(part, through) for arg in node.args)

    def prefetching_for(self, values: Iterable[Any]) -> AbstractContextManager[None]:
        if not (self.pager and self.pager.moved):
            return contextlib.nullcontext()
        waiting = list(values)
        pages = []
        while waiting:
            arg = waiting.pop(0)
            if type(arg) is list:
                waiting += arg
            elif type(arg) is Thunk and type(arg.value) is Page:
                pages.append(arg.value)
            elif type(arg) is Thunk and arg.pager is None:  # a view
                waiting += arg.args
        return self.pager.prefetching(pages)

    def discard(self) -> None:
        for reference in filter(None, itertools.chain(*self.pending.values())):
            if (node := reference()) and node.function:
                node.function = _raise_lost
                node.args = ()
        self.pending.clear()


def _raise_lost() -> None:
    raise HookParallelError(
        "This tensor was never computed, because the split call that made it failed or was interrupted. Clear the "
        "cache or attribute that kept it."
    )
