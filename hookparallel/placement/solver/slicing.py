"""Choosing the units that stream.

An equal slice of every block streams, and the rest of each stays. Each copy then hides behind the block before it,
the link is never idle for long, and the buffers are as small as they can be.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Callable, Sequence

from ..model_spec import Unit

Groups = Sequence[Sequence[Unit]]  # the units of each hook point, in running order

_Shape = tuple[tuple[int, int], ...]  # (packed, real) bytes of a hooked module's units, in the order of choice


class Slicer:
    """Finds the smallest slices of some hooked modules that free a given number of bytes."""

    def __init__(self, groups: Groups, buffers: int) -> None:
        # Projections stream first, since fusing them takes as much again wherever they rest.
        self._groups = [
            sorted(group, key=lambda unit: (not unit.members, -unit.packed_bytes)) for group in groups if group
        ]
        self._shapes = [tuple((unit.packed_bytes, unit.streamed_bytes) for unit in group) for group in self._groups]
        self._counts = Counter(self._shapes)
        self._buffers = buffers
        totals = sorted({sum(packed for packed, _ in shape) for shape in self._counts})
        largest = totals[-1] if totals else 0
        ladder = {math.ceil(largest / 1.5**step) for step in range(24)}
        self._caps = sorted(ladder.union(totals[:: -math.ceil(len(totals) / 16) or 1]))

    def _measure(self, cap: int) -> tuple[int, int]:
        """The bytes that stream when no slice exceeds ``cap``, and the bytes of the buffers."""
        streamed = largest = 0
        for shape, count in self._counts.items():
            picked = _pick(shape, cap)
            streamed += count * sum(shape[index][1] for index in picked)
            largest = max(largest, sum(shape[index][0] for index in picked))
        return streamed, self._buffers * largest

    def most_freed(self) -> int:
        return max(0, *(streamed - ring for streamed, ring in map(self._measure, self._caps)))

    def free(self, nbytes: int, at_least: int = 0) -> list[list[Unit]] | None:
        """Slices that free ``nbytes`` beyond their buffers and hold ``at_least`` bytes; None if there are none."""

        def surplus(cap: int) -> int:
            streamed, ring = self._measure(cap)
            return streamed - max(nbytes + ring, at_least)

        # Larger slices need larger buffers, so the largest cap is not always enough where a smaller one is.
        low = 0
        for high in self._caps:
            if surplus(high) >= 0 and self._measure(high)[0]:
                break
            low = high
        else:
            return None
        cap = low + bisect.bisect_left(range(low, high), True, key=lambda cap: surplus(cap) >= 0)
        picks = {shape: _pick(shape, cap) for shape in self._counts}
        slices = [[group[index] for index in picks[shape]] for group, shape in zip(self._groups, self._shapes)]
        return trim(slices, surplus(cap))


def _pick(shape: _Shape, cap: int) -> list[int]:
    picked = []
    for index, (packed, _) in enumerate(shape):
        if packed <= cap:
            cap -= packed
            picked.append(index)
    return picked


def _real(unit: Unit) -> int:
    return unit.streamed_bytes


def trim(slices: Groups, surplus: int) -> list[list[Unit]]:
    """Keep up to ``surplus`` bytes resident after all: the first slice, which nothing hides, then some of each."""
    if not slices:
        return []
    kept, (first,) = take(slices[:1], surplus, _real)
    return [first, *take(slices[1:], surplus - sum(map(_real, kept)), _real)[1]]


def take(
    slices: Groups, quota: int, size: Callable[[Unit], int], *, whole: bool = False
) -> tuple[list[Unit], list[list[Unit]]]:
    """Take up to ``quota`` bytes, spread evenly. With ``whole``, prefer whole slices, which stay one copy each."""
    left = [list(units) for units in slices]
    totals = [sum(map(size, units)) for units in left]
    total = sum(totals)
    taken: list[Unit] = []
    spent = passed = 0

    def take_from(units: list[Unit], limit: int) -> None:
        nonlocal spent
        staying = []
        for unit in units:
            if spent + size(unit) <= limit:
                spent += size(unit)
                taken.append(unit)
            else:
                staying.append(unit)
        units[:] = staying

    for units, nbytes in zip(left, totals):
        passed += nbytes
        due = quota * passed // max(total, 1)
        if not whole or spent + nbytes <= due:
            take_from(units, due)
    for units in left:
        take_from(units, quota)
    return taken, left
