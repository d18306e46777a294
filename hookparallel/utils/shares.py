"""Dealing whole things, such as rows, heads and tokens, by shares."""

from __future__ import annotations

import heapq
from collections.abc import Sequence


def apportion(count: int, speeds: Sequence[float], least: Sequence[int] = (1,), most: Sequence[int] = ()) -> list[int]:
    """Deal so that the slowest finishes soonest. ``least`` and ``most`` bound the first few.

    The first takes what the caps leave over.
    """
    floors = [*least, *[0] * (len(speeds) - len(least))]
    caps = [*most, *[count] * (len(speeds) - len(most))]
    caps[0] = max(caps[0], count - sum(caps[1:]))
    spare, total = count - sum(floors), sum(speeds)
    dealt = [max(floor, min(cap, int(spare * speed / total))) for speed, floor, cap in zip(speeds, floors, caps)]

    def turn(rank: int) -> tuple[float, int, int]:
        return (dealt[rank] + 1) / speeds[rank], dealt[rank], rank

    queue = [turn(rank) for rank in range(len(speeds)) if dealt[rank] < caps[rank]]
    heapq.heapify(queue)
    for _ in range(count - sum(dealt)):
        *_, rank = heapq.heappop(queue)
        dealt[rank] += 1
        if dealt[rank] < caps[rank]:
            heapq.heappush(queue, turn(rank))
    return dealt


def ranges(counts: Sequence[int]) -> list[slice]:
    starts = [sum(counts[:index]) for index in range(len(counts))]
    return [slice(start, start + count) for start, count in zip(starts, counts)]
