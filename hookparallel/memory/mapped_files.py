"""Finding the file that a tensor is mapped from, whoever mapped it."""

from __future__ import annotations

import bisect
import itertools
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import psutil
from torch import Tensor


@dataclass(frozen=True)
class MappedFile:
    path: str
    is_writable: bool  # the mapping; an edit of a private one never reaches the file
    state: tuple[int, int, int]

    def is_changed(self) -> bool:
        """A mapping outlives the removal or replacement of its file, but shows whatever is written into it."""
        now = _state(self.path)
        return now is not None and now[0] == self.state[0] and now != self.state


def _state(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def mapped_among(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, MappedFile]]:
    """None on macOS, which does not list a process's mappings."""
    # Memory that torch allocated can be resized, so most models cost no look at the mappings.
    foreign = [t for t in tensors if t.is_cpu and t.nbytes and not t.untyped_storage().resizable()]
    if not foreign or not hasattr(psutil.Process, "memory_maps"):
        return
    ranges = list(_ranges())
    starts = [start for start, *_ in ranges]
    files: dict[tuple[str, bool], MappedFile | None] = {}
    for tensor in foreign:
        start, end, path, is_writable = ranges[bisect.bisect(starts, tensor.data_ptr()) - 1]
        if not start <= tensor.data_ptr() < end:
            continue
        if (path, is_writable) not in files:
            state = _state(path) if os.path.isfile(path) else None
            files[path, is_writable] = state and MappedFile(path, is_writable, state)
        if file := files[path, is_writable]:
            yield tensor, file


def _ranges() -> Iterator[tuple[int, int, str, bool]]:
    """In the order of their addresses."""
    listed = {int(found.addr.partition("-")[0], 16): found for found in psutil.Process().memory_maps(grouped=False)}
    for start, following in itertools.pairwise([*sorted(listed), sys.maxsize]):
        found = listed[start]
        if "-" in found.addr:
            end = int(found.addr.partition("-")[2], 16)
        else:  # Windows gives a size, of which psutil keeps 32 bits
            state = _state(found.path)
            most = min(following - start, (state[1] if state else 0) + mmap.ALLOCATIONGRANULARITY)
            end = start + found.rss + max(0, most - found.rss) // 2**32 * 2**32
        yield start, end, found.path, "w" in found.perms
