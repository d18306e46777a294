"""Pinned RAM, from which a card can copy while it computes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ..devices import backend
from ..errors import summary
from ..events import Events
from .flat import allocate

_LARGEST_SLAB = 2 << 30

_WELL_FILLED = 0.95


class PinnedPool:
    """Pinned RAM under a cap. Its allocator rounds up to powers of two, so pieces share slabs of such sizes."""

    def __init__(self, cap: int, events: Events) -> None:
        self.cap = cap
        self.failed = False
        self._events = events
        self._slabs: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._spare: Tensor | None = None

    def continue_from(self, other: PinnedPool) -> None:
        self._slabs = other._slabs

    @property
    def used(self) -> int:
        return sum(self._slabs.values())

    def take(self, sizes: Sequence[int], waste: float = float("inf")) -> tuple[Tensor | None, int]:
        """Pinned memory for the first of ``sizes``, or None; and the bytes that a new slab will leave unused."""
        unused = 0
        if self._spare is None or len(self._spare) < sizes[0]:
            self._spare = None
            options = [(size, _filled(size, sizes)) for size in _powers(sizes[0], min(sum(sizes), _LARGEST_SLAB))]
            options = [(size, full) for size, full in options if size <= self.cap - self.used and size - full <= waste]
            if not options or self.failed:
                return None, 0
            size, full = max(options, key=lambda option: (min(option[1] / option[0], _WELL_FILLED), -option[0]))
            try:
                self._spare, unused = allocate(size, backend.CPU, pinned=True), size - full
            except RuntimeError as error:
                self.failed = True
                self._events.emit("pinning_failed", reason=summary(error))
                return None, 0
            self._slabs[self._spare.untyped_storage()] = size
        taken, self._spare = self._spare[: sizes[0]], self._spare[sizes[0] :]
        return taken, unused

    def buffer(self, nbytes: int, waste: float = float("inf")) -> Tensor:
        """Pinned if that is possible, or else pageable."""
        taken, _ = self.take([nbytes], waste)
        self.finish()
        return allocate(nbytes, backend.CPU) if taken is None else taken

    def finish(self) -> None:
        self._spare = None


def _powers(least: int, most: int) -> list[int]:
    first = max(least - 1, 0).bit_length()
    return [1 << power for power in range(first, max(first, (most - 1).bit_length()) + 1)]


def _filled(slab: int, sizes: Sequence[int]) -> int:
    full = 0
    for size in sizes:
        if full + size > slab:
            break
        full += size
    return full
