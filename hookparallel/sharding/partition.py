"""Which part owns which indices of an axis, and where a view lies in each part. No tensor is touched here."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

Ranges = tuple[tuple[int, int], ...]

_CACHED = 8192  # geometries
_LONGEST_AXIS = 1 << 23  # each index is worked out, so a view with a longer axis, such as a flat one, is gathered


class Partition:
    """The indices of one axis that each part owns. Equal ones are one object, so make them with ``partition_of``."""

    def __init__(self, ranges: tuple[Ranges, ...]) -> None:
        self.ranges = ranges
        self.counts = [sum(stop - start for start, stop in own) for own in ranges]
        self.length = sum(self.counts)
        self.parts = [part for part, count in enumerate(self.counts) if count]

    def indexed(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each index, the part that owns it and its position there."""
        owners, positions = np.empty((2, self.length), np.int64)
        for part in self.parts:
            indices = _indices(self.ranges[part])
            owners[indices] = part
            positions[indices] = np.arange(len(indices))
        return owners, positions


_partitions: weakref.WeakValueDictionary[tuple[Ranges, ...], Partition] = weakref.WeakValueDictionary()


def partition_of(ranges: tuple[Ranges, ...]) -> Partition:
    return _partitions.get(ranges) or _partitions.setdefault(ranges, Partition(ranges))


def in_turn(counts: Sequence[int]) -> Partition:
    """Return the partition in which each part gets so many consecutive indices."""
    spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return partition_of(tuple(((start, stop),) if stop > start else () for start, stop in spans))


def by_owners(owners: np.ndarray, parts: int) -> Partition:
    edges = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(owners)]
    ranges: list[list[tuple[int, int]]] = [[] for _ in range(parts)]
    for start, stop in itertools.pairwise(edges):
        ranges[owners[start]].append((start, stop))
    return partition_of(tuple(map(tuple, ranges)))


def _indices(ranges: Ranges) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in ranges])


def joined(partitions: Sequence[Partition]) -> Partition:
    """Return the partition of the concatenation of such axes."""
    return by_owners(np.concatenate([each.indexed()[0] for each in partitions]), len(partitions[0].ranges))


def _period(partition: Partition) -> Partition:
    """Return the shortest partition of which this one is a repetition, as after flattening batch and tokens."""
    owners = partition.indexed()[0]
    for laps in range(max(map(len, partition.ranges)), 1, -1):
        if not partition.length % laps and ((rows := owners.reshape(laps, -1)) == rows[0]).all():
            return by_owners(rows[0], len(partition.ranges))
    return partition


class Run(NamedTuple):
    """Consecutive indices that one part owns."""

    part: int
    position: int  # of the first, in the part
    start: int  # of the first, among those that were asked for
    length: int


@functools.lru_cache(_CACHED)
def runs_of(partition: Partition, wanted: Ranges) -> list[Run]:
    owners, positions = (each[_indices(wanted)] for each in partition.indexed())
    breaks = np.flatnonzero((np.diff(owners) != 0) | (np.diff(positions) != 1)) + 1
    edges = itertools.pairwise([0, *breaks.tolist(), len(owners)])
    return [Run(int(owners[start]), int(positions[start]), start, stop - start) for start, stop in edges]


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0


class Cut(NamedTuple):
    """The axis along which a tensor is split, and which part owns which of its indices."""

    axis: int  # counted from the end, as broadcasting does
    partition: Partition


class ShardLayout:
    """A sharded tensor's own geometry, and that of its piece in each part's buffer.

    The memory is some laps over ``period``, with ``unit`` bytes for each index. A view that is not one strided piece
    of each buffer has no ``cut``, and can only be gathered.
    """

    __slots__ = ("cut", "geometry", "period", "pieces", "unit")

    def __init__(
        self, period: Partition, unit: int, geometry: Geometry, cut: Cut | None, pieces: dict[int, Geometry]
    ) -> None:
        self.period = period
        self.unit = unit
        self.geometry = geometry
        self.cut = cut
        self.pieces = pieces


@functools.lru_cache(_CACHED)
def dense_layout(dtype: torch.dtype, size: tuple[int, ...], stride: tuple[int, ...], cut: Cut) -> ShardLayout:
    """Return the layout of a new tensor whose axes lie in the same order as in its part with this size and stride."""
    order = sorted(range(len(size)), key=lambda dim: (-stride[dim], size[dim] == 1, dim))

    def with_length(length: int) -> Geometry:
        sizes = list(size)
        strides = list(stride)
        step = 1
        sizes[cut.axis] = length
        for dim in reversed(order):
            strides[dim] = step
            step = step * max(sizes[dim], 1)
        return Geometry(dtype, tuple(sizes), tuple(strides))

    whole = with_length(cut.partition.length)
    pieces = {part: with_length(cut.partition.counts[part]) for part in cut.partition.parts}
    return ShardLayout(_period(cut.partition), whole.stride[cut.axis] * dtype.itemsize, whole, cut, pieces)


@functools.lru_cache(_CACHED)
def view_layout(period: Partition, unit: int, geometry: Geometry) -> ShardLayout:
    """Return the layout of any view. The address of every index is worked out, so it is proved, not guessed."""
    return ShardLayout(period, unit, geometry, *(_locate(period, unit, geometry) or (None, {})))


def _locate(period: Partition, unit: int, geometry: Geometry) -> tuple[Cut, dict[int, Geometry]] | None:
    """Return a view's cut and its piece in each part's buffer, or None if those are not single strided pieces."""
    dtype, size, stride, offset = geometry
    if unit % dtype.itemsize or not size or 0 in size:
        return None
    unit //= dtype.itemsize
    lap = unit * period.length
    moving = [dim for dim in range(len(size)) if size[dim] > 1 and stride[dim] % lap]
    axis = max(moving, key=stride.__getitem__, default=0)
    if not 1 < size[axis] <= _LONGEST_AXIS:
        return None
    extent = sum((size[dim] - 1) * stride[dim] for dim in moving if dim != axis)
    all_owners, positions = period.indexed()

    def find(addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index = addresses % lap // unit
        owners = all_owners[index]
        return owners, (addresses // lap * np.array(period.counts)[owners] + positions[index]) * unit + addresses % unit

    starts = offset + np.arange(size[axis]) * stride[axis]
    owners, first = find(starts)
    last_owners, last = find(starts + extent)
    if (owners != last_owners).any() or (last - first != extent).any():
        return None
    pieces = {}
    for part in np.unique(owners).tolist():
        own = first[owners == part]
        if len(steps := np.unique(np.diff(own))) > 1:
            return None
        sizes = list(size)
        strides = [step if step % lap else step // period.length * period.counts[part] for step in stride]
        sizes[axis] = len(own)
        strides[axis] = int(steps[0]) if len(steps) else strides[axis]
        pieces[part] = Geometry(dtype, tuple(sizes), tuple(strides), int(own[0]))
    return Cut(axis - len(size), by_owners(owners, len(period.ranges))), pieces
