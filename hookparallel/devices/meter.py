"""Measuring the peak of a call's activations: by the allocator's statistics, or from the tensors that it makes."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import UntypedStorage

from . import backend

_meters: dict[torch.device, weakref.WeakSet[Meter]] = defaultdict(weakref.WeakSet)
_moves: Counter[torch.device] = Counter()  # those in progress, since making room for one is another


class Meter:
    """Measures one card for as long as it lives. torch has one peak for each card, so all meters share its resets."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._most = self._most_reserved = 0
        _note_peaks(device)
        self._floor = backend.peak_memory(device, restart=True)
        self._reserved_floor = backend.reserved(device)
        _meters[device].add(self)

    def read(self) -> int:
        """The most bytes that were held at once, beyond those at the start and apart from weights that moved."""
        self._most = max(self._most, backend.peak_memory(self._device) - self._floor)
        return self._most

    def read_reserved(self, refused: int = 0) -> int:
        """The same with the allocator's gaps, and with a request that finds no room. Ask before emptying its cache."""
        taken = backend.reserved(self._device) - self._reserved_floor
        self._most_reserved = max(self._most_reserved, taken + refused, self.read())
        return self._most_reserved

    def held(self) -> int:
        """The bytes of activations at this moment."""
        return backend.allocated(self._device) - self._floor


def _note_peaks(device: torch.device) -> list[Meter]:
    meters = list(_meters[device])
    for meter in meters:
        meter.read_reserved()
    return meters


@contextlib.contextmanager
def moving_weights(device: torch.device) -> Iterator[None]:
    """What is allocated or freed in here is no activation."""
    if _moves[device] or not _meters[device]:
        yield
        return
    meters, before = _note_peaks(device), backend.allocated(device)
    try:
        _moves[device] = 1
        yield
    finally:
        _moves[device] = 0
        change = backend.peak_memory(device, restart=True) - before
        for meter in meters:
            meter._floor += change
            meter._reserved_floor += change


class Ledger:
    """Unlike an allocator's statistics, it serves any device, meta included, and sees only what it is told of."""

    def __init__(self) -> None:
        self.held = self.peak = self.largest = 0
        self._counted: dict[int, weakref.ref[UntypedStorage]] = {}

    def add(self, made: Iterable[UntypedStorage], given: Iterable[UntypedStorage]) -> None:
        """After an operation. What it was ``given`` is not new, though a result may be a view of it."""
        old = set(map(id, given))
        for storage in made:
            if id(storage) not in old and id(storage) not in self._counted:
                self._count(storage, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.held)

    def _count(self, storage: UntypedStorage, key: int, nbytes: int) -> None:
        def release(_: object) -> None:
            self.held -= nbytes
            del self._counted[key]

        self.held += nbytes
        self.largest = max(self.largest, nbytes)
        self._counted[key] = weakref.ref(storage, release)
