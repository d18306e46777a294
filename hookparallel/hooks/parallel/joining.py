"""Dealing a batch's rows to the ranks and joining their results, with what is cheap to verify at every call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...devices import backend
from ...errors import HookParallelError
from ...events import Events
from ...utils import trees
from ...utils.shares import apportion
from ...utils.trees import Path
from .verify import compare


class RowBalancer:
    """Deals rows by speed, and gives fewer to a device that is short of memory. ``shapes`` is a call's signature."""

    def __init__(self, devices: Sequence[torch.device], speeds: Sequence[float], events: Events) -> None:
        self._devices, self._speeds, self._events = devices, list(speeds), events
        self._caps: dict[Hashable, list[int]] = {}  # the most rows that each device can take
        self._measured: tuple[Hashable, list[int], list[int]] | None = None

    def counts(self, batch: int, shapes: Hashable) -> list[int]:
        return apportion(batch, self._speeds, most=self._caps.get(shapes, ())) if batch else [0]

    def lighten(self, shapes: Hashable, counts: list[int], rank: int) -> None:
        """This rank ran out of memory."""
        self._caps.setdefault(shapes, [sum(counts)] * len(counts))[rank] = counts[rank] * 2 // 3
        rows = str(self.counts(sum(counts), shapes))
        self._events.emit("shares_changed", rows=rows, reason=f"{self._devices[rank]} ran out of memory")

    def measure(self, shapes: Hashable, counts: list[int]) -> None:
        """The call that begins now is one to ``adapt`` to."""
        self._measured = shapes, counts, [backend.peak_memory(device, restart=True) for device in self._devices]

    def discard_measurement(self) -> None:
        self._measured = None

    def adapt(self, read_busy_seconds: Callable[[], Mapping[str, float]]) -> None:
        """Follow the speed and the memory for each row that the measured call showed, if there was one."""
        if self._measured is None:
            return
        busy_seconds = read_busy_seconds()
        (shapes, counts, floors), self._measured = self._measured, None
        seconds = {rank: busy_seconds.get(str(device), 0) for rank, device in enumerate(self._devices) if counts[rank]}
        if len(seconds) < 2 or min(seconds.values()) <= 0:
            return
        rates = {rank: counts[rank] / busy for rank, busy in seconds.items()}
        scale = sum(self._speeds[rank] for rank in rates) / sum(rates.values())
        caps = self._caps.setdefault(shapes, [sum(counts)] * len(counts))
        for rank, rate in rates.items():
            self._speeds[rank] = (self._speeds[rank] + 3 * rate * scale) / 4
            taken = backend.peak_memory(self._devices[rank]) - floors[rank]
            if taken > 0:
                fitting = int(0.9 * backend.memory(self._devices[rank])[0] * counts[rank] / taken)
                caps[rank] = min(caps[rank], max(counts[rank], fitting))
        dealt = self.counts(sum(counts), shapes)
        if dealt != counts:
            self._events.emit("shares_changed", rows=str(dealt), reason="of measured speed and free memory")


class Unjoinable(HookParallelError):
    """The shares' results do not make one result."""


@dataclass
class ResultLayout:
    """What the check saw of a result."""

    rows: dict[Path, tuple[int, float]] = field(default_factory=dict)  # the axis, and its length for one sample
    # A sum over the batch cannot be told from a constant while it is zero or empty.
    zeros: set[Path] = field(default_factory=set)


def layout_of(whole: Any, parts: Sequence[Any], batch: int) -> ResultLayout:
    """Rows lie along the axis on which a share's result differs in length from the unsplit one."""
    layout = ResultLayout()
    for path, node in trees.walk(whole):
        if any(path[:end] in layout.rows for end in range(len(path))):
            continue
        shapes = [_shape(trees.get_at(part, path)) for part in parts]
        axes = [axis for axis, size in enumerate(_shape(node)) if any(s[axis : axis + 1] != (size,) for s in shapes)]
        if axes:
            layout.rows[path] = axes[0], _shape(node)[axes[0]] / batch
        elif _is_zero(node):
            layout.zeros.add(path)
    return layout


def _shape(node: Any) -> tuple[int, ...]:
    if isinstance(node, Tensor):
        return node.shape
    return (len(node),) if isinstance(node, (list, tuple)) else ()


def _is_zero(node: Any) -> bool:
    if isinstance(node, Tensor):
        return not node.cpu().bool().any()
    return isinstance(node, (int, float, list, tuple)) and not node


@dataclass
class Joiner:
    """Concatenates what has rows, and requires everything else to be equal in all shares."""

    counts: Sequence[int]  # the rows of each share
    layout: ResultLayout | None  # without one, rows are where the shares' sizes say
    allowed: float  # between the shares' values of what has no rows

    def join(self, parts: Sequence[Any], path: Path = ()) -> Any:
        first, name = parts[0], trees.dotted(("the result", *path))
        trees.check_depth(len(path))
        if any(type(part) is not type(first) for part in parts):
            raise Unjoinable(f"{name} has a different type in each share of the batch.")
        axis = self._axis(parts, path, name)
        if axis is not None:
            return torch.cat(list(parts), axis) if isinstance(first, Tensor) else type(first)(itertools.chain(*parts))
        if self.layout and path in self.layout.zeros and not _is_zero(first):
            raise Unjoinable(f"{name} was zero or empty in the check, and may be a sum over the batch.")
        children = trees.children(first)
        if not children and not all(self._is_same(first, part) for part in parts[1:]):
            remedy = "" if self.layout else " Remove per_row to have splits checked."
            raise Unjoinable(f"{name} has no rows, and differs between the shares.{remedy}")
        if any([key for key, _ in trees.children(part)] != [key for key, _ in children] for part in parts):
            raise Unjoinable(f"{name} has a different structure in each share of the batch.")
        joined = {key: self.join([trees.get(part, key) for part in parts], (*path, key)) for key, _ in children}
        changed = {key: joined[key] for key, child in children if joined[key] is not child}
        return trees.remade(first, changed) if changed else first

    def _axis(self, parts: Sequence[Any], path: Path, name: str) -> int | None:
        shapes = list(map(_shape, parts))
        if self.layout is None:
            return self._axis_by_size(parts, shapes)
        if path not in self.layout.rows:
            return None
        axis, each = self.layout.rows[path]
        for shape, count in zip(shapes, self.counts):
            if shape != (*shapes[0][:axis], round(count * each, 6), *shapes[0][axis + 1 :]):
                raise Unjoinable(f"The size of {name} depends on the values in the batch.")
        return axis

    def _axis_by_size(self, parts: Sequence[Any], shapes: list[tuple[int, ...]]) -> int | None:
        if len(set(map(len, shapes))) > 1 or not (isinstance(parts[0], Tensor) or self._may_be_samples(parts[0])):
            return None
        return next((axis for axis, sizes in enumerate(zip(*shapes)) if list(sizes) == list(self.counts)), None)

    def _may_be_samples(self, first: Any) -> bool:
        """As opposed to a tuple of outputs that merely has as many members as each share has rows."""
        if len(set(self.counts)) > 1:
            return True
        return isinstance(first, list) and all(t.shape[:1] != (self.counts[0],) for t in trees.tensors(first))

    def _is_same(self, first: Any, other: Any) -> bool:
        """Whether the first share's value may stand for the batch."""
        if isinstance(first, (Tensor, float)):
            return compare.difference(first, other, self.allowed) is None
        is_empty = trees.kind_of(type(first)) is trees.OBJECT and not trees.vars_of(first)
        if first is other or callable(first) or is_empty or isinstance(first, torch.device):
            return True
        try:
            return (first == other) is True
        except Exception:
            return False
