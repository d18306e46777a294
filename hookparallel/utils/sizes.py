"""Amounts: sizes in bytes as people type and read them, and dealing whole things by shares."""

from __future__ import annotations

import heapq
import numbers
import re
from collections.abc import Sequence

from ..errors import HookParallelError, quoted

ALIGNMENT = 512  # as CUDA's allocator aligns, so that a streamed tensor gets the same kernels as a resident one
MAX_BYTES = 1 << 60
_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19})\s*(?:([kmgt])(i?)b|b)")


def parse_size(value: object, what: str = "size") -> int:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= value <= MAX_BYTES:  # type: ignore[operator]
        return int(value)  # type: ignore[call-overload]
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        power = " kmgt".index(match[2] or " ")
        return min(MAX_BYTES, round(float(match[1]) * (1024 if match[3] else 1000) ** power))
    raise HookParallelError(
        f"{quoted(value)} is not a valid {what}. Give a number of bytes, or a size like '14GiB' or '2.5GB'."
    )


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def readable(nbytes: float) -> str:
    from rich.filesize import decimal

    return decimal(int(nbytes), precision=2)


def apportion(count: int, speeds: Sequence[float], least: Sequence[int] = (1,), most: Sequence[int] = ()) -> list[int]:
    """Deal ``count`` things so that the slowest finishes soonest. ``least`` and ``most`` bound the first few.

    The first takes what the caps leave over.
    """
    floors = [*least, *[0] * (len(speeds) - len(least))]
    caps = [*most, *[count] * (len(speeds) - len(most))]
    caps[0] = max(caps[0], count - sum(caps[1:]))
    spare = count - sum(floors)
    total = sum(speeds)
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
