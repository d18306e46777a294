"""Dealing whole things, such as rows, heads and tokens, by shares."""

from __future__ import annotations

import heapq
from collections.abc import Sequence


def deal(count: int, speeds: Sequence[float], least: Sequence[int] = (1,), most: Sequence[int] = ()) -> list[int]:
    """Deal so that the slowest finishes soonest. ``least`` and ``most`` bound the first few.

    The first takes what the caps leave over.
    """
    floors = [*least, *[0] * (len(speeds) - len(least))]
    caps = [*most, *[count] * (len(speeds) - len(most))]
    caps[0] = max(caps[0], count - sum(caps[1:]))
    spare, total = count - sum(floors), sum(speeds)
    dealt = [max(floor, min(cap, int(spare * speed / total))) for speed, floor, cap in zip(speeds, floors, caps)]

    def turn(lane: int) -> tuple[float, int, int]:
        return (dealt[lane] + 1) / speeds[lane], dealt[lane], lane

    queue = [turn(lane) for lane in range(len(speeds)) if dealt[lane] < caps[lane]]
    heapq.heapify(queue)
    for _ in range(count - sum(dealt)):
        *_, lane = heapq.heappop(queue)
        dealt[lane] += 1
        if dealt[lane] < caps[lane]:
            heapq.heappush(queue, turn(lane))
    return dealt


def ranges(counts: Sequence[int]) -> list[slice]:
    starts = [sum(counts[:index]) for index in range(len(counts))]
    return [slice(start, start + count) for start, count in zip(starts, counts)]
