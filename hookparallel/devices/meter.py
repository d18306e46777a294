"""Measuring a card's memory: the peak of a call's activations, and whether an allocation would be refused."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..placement.machine import driver_room
from ..utils import trees
from ..utils.sizes import round_up
from . import backend

_meters: dict[torch.device, weakref.WeakSet[Meter]] = defaultdict(weakref.WeakSet)
_moves: Counter[torch.device] = Counter()  # moves of weights in progress, since making room for one is another
# torch's CUDA allocator serves requests up to the first size from pages of the second, and others from the third.
_SMALL = 1 << 20
_SMALL_PAGE = 2 << 20
_LARGE_PAGE = 20 << 20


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
        """Return the most bytes held at once, beyond those at the start and apart from weights that moved."""
        self._most = max(self._most, backend.peak_memory(self._device) - self._floor)
        return self._most

    def read_reserved(self, refused: int = 0) -> int:
        """Return ``read`` plus the allocator's gaps and a ``refused`` request. Ask before emptying torch's cache."""
        taken = backend.reserved(self._device) - self._reserved_floor
        self._most_reserved = max(self._most_reserved, taken + refused, self.read())
        return self._most_reserved

    def held(self) -> int:
        """Return the bytes of activations at this moment."""
        return backend.allocated(self._device) - self._floor


def _note_peaks(device: torch.device) -> list[Meter]:
    meters = list(_meters[device])
    for meter in meters:
        meter.read_reserved()
    return meters


@contextlib.contextmanager
def moving_weights(device: torch.device) -> Iterator[None]:
    """Keep what is allocated or freed in here out of the card's meters, since it is no activation."""
    if _moves[device] or not _meters[device]:
        yield
        return
    meters = _note_peaks(device)
    before = backend.allocated(device)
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
    """Counts live storages' bytes. Unlike an allocator it serves any device, even meta, and sees only what is added."""

    def __init__(self) -> None:
        self.held = self.peak = self.largest = 0
        self._counted: dict[int, weakref.ref[UntypedStorage]] = {}

    def add(self, made: Iterable[UntypedStorage], given: Iterable[UntypedStorage]) -> None:
        """Count what an operation ``made``. What it was ``given`` is not new, though a result may be a view of it."""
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


def spare_memory(card: torch.device) -> int:
    """Return the bytes that torch may still take from the driver."""
    untaken, total = backend.untaken_memory(card)
    return untaken - driver_room(total)


def page_size(card: torch.device) -> int:
    """Return the largest step in which torch's allocator takes memory from the driver, as far as that is known."""
    return _LARGE_PAGE if card.type == "cuda" else 1


def release_cache(card: torch.device) -> int:
    """Hand back what torch has cached. Returns the bytes that this card gained."""
    before = backend.reserved(card)
    backend.release_card_caches()
    return before - backend.reserved(card)


class Headroom:
    """Follows how much of one card is untaken during a call, with few queries.

    Waiting for the error is not enough. On Windows there is none: the card is paged out to RAM, and crawls.
    Elsewhere torch prints an alarm for each refusal.
    """

    def __init__(self, card: torch.device, margin: int) -> None:
        self.card = card
        self.margin = margin  # the bytes to keep untaken
        self._slack = -1  # so much more may be allocated before it is worth asking
        self._has_segments = card.type == "cuda" and torch.cuda.get_allocator_backend() == "native"

    def note(self, result: Any) -> None:
        """Count the result of an operation as allocated."""
        for tensor in [result] if type(result) is Tensor else trees.tensors(result):
            self._slack -= self._request(tensor.numel() * tensor.element_size())

    def lack(self, nbytes: int) -> int:
        """Return how much must be freed before so many bytes are allocated."""
        request = self._request(nbytes)
        if request <= self._slack:
            return 0
        self._slack = backend.untaken_memory(self.card)[0] - self.margin
        if request <= self._slack or request <= self.margin // 2 or self._is_cached(nbytes):
            request = 0
        return max(0, request - self._slack)

    def _request(self, nbytes: int) -> int:
        """Return the bytes that the allocator would ask of the driver for a tensor of this size."""
        page = 1 if not self._has_segments else _SMALL_PAGE if nbytes <= _SMALL else _LARGE_PAGE
        return round_up(nbytes, page)

    def _is_cached(self, nbytes: int) -> bool:
        """Whether torch's cache has a gap for it."""
        if not self._has_segments:  # CUDA's own pool joins its gaps, and of other allocators nothing is known
            return self.card.type == "cuda" and backend.cached(self.card) >= nbytes
        pool = self.card.index, torch.cuda.current_stream(self.card).cuda_stream, nbytes <= _SMALL
        return any(
            block["state"] == "inactive" and block["size"] >= nbytes
            for segment in torch.cuda.memory_snapshot()
            if (segment["device"], segment["stream"], segment["segment_type"] == "small") == pool
            for block in segment["blocks"]
        )
