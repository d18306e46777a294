"""The two routes between cards, the driver's own and ours through pinned RAM: testing them, and timing them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..placement.machine import CHUNK_SECONDS
from ..utils.sizes import aligned
from . import backend
from .backend import StreamEvent

Pin = Callable[[int], Tensor | None]  # so many bytes of pinned RAM, if the cap allows

_SLOTS = 4
# The least and the most bytes of a ring.
_SMALLEST = 2 << 10
_LARGEST = 64 << 20


class StagingRing:
    """The pinned slots that copies out of one card pass through. The host waits for none of them.

    Note [The staging ring's events]

        source's stream:  wait(slot is free)  download  record
        target's stream:                                wait    upload  record(slot is free)
    """

    def __init__(self, slab: Tensor) -> None:
        self.nbytes = len(slab)
        self._slots = slab.chunk(_SLOTS)
        self._free = [StreamEvent(None)] * _SLOTS
        self._next = 0
        self._lock = threading.RLock()

    @staticmethod
    def of_at_most(nbytes: int, pin: Pin) -> StagingRing | None:
        size = 1 << min(max(nbytes, _SMALLEST), _LARGEST).bit_length() - 1  # torch pins powers of two
        slabs = (pin(size >> halved) for halved in range(5) if size >> halved >= _SMALLEST)
        return next((StagingRing(slab) for slab in slabs if slab is not None), None)

    def copy(self, source: Tensor, target: Tensor, speed: float) -> None:
        """Copy flat bytes in chunks, on both cards' current streams. ``speed`` is the link's, in bytes a second."""
        most = int(min(len(self._slots[0]), max(speed * CHUNK_SECONDS, 1)))
        size = aligned(-(-len(source) // -(-len(source) // most)))
        sending = backend.current_stream(source.device)
        receiving = backend.current_stream(target.device)
        with self._lock:
            try:
                for start in range(0, len(source), size):
                    self._copy_chunk(source[start : start + size], target[start : start + size], sending, receiving)
            except BaseException:
                for card in (source.device, target.device):  # a copy may be in flight that no event records
                    backend.synchronize(card)
                raise

    def _copy_chunk(
        self, source: Tensor, target: Tensor, sending: torch.Stream | None, receiving: torch.Stream | None
    ) -> None:
        index = self._next
        self._next = (self._next + 1) % _SLOTS
        slot = self._slots[index][: len(source)]
        self._free[index].make_wait(sending)
        slot.copy_(source, non_blocking=True)
        StreamEvent(sending).make_wait(receiving)
        target.copy_(slot, non_blocking=True)
        self._free[index] = StreamEvent(receiving)


@dataclass
class CardLink:
    """What is known of a pair of cards. Speeds are in bytes a second, and None until they are measured."""

    fault: str | None  # why direct copies cannot be used
    direct: float | None = None
    staged: float | None = None

    @property
    def is_staged(self) -> bool:
        return self.fault is not None or (self.staged or 0) > (self.direct or math.inf)

    @property
    def speed(self) -> float | None:
        return self.staged if self.is_staged else self.direct


CardLinks = dict[frozenset[torch.device], CardLink]


def arrives(source: torch.device, target: torch.device, nbytes: int) -> bool:
    """Whether random bytes that are copied directly from one card to the other arrive intact."""
    generator = torch.Generator()
    generator.seed()  # fresh data, since memory that an earlier probe filled would pass for a working link
    size = _fitting(nbytes, source, target)
    sent = torch.randint(1, 256, (size,), dtype=torch.uint8, generator=generator, device=backend.CPU)
    return torch.equal(sent.to(source).to(target).cpu(), sent)


def time_routes(link: CardLink, first: torch.device, second: torch.device, ring: StagingRing) -> None:
    """Measure the link's direct and staged speeds.

    A driver without P2P stages by itself, so such a link passes its test, and only the clock tells.
    """
    size = _fitting(ring.nbytes, first, second)
    source, target = (torch.empty(size, dtype=torch.uint8, device=card) for card in (first, second))

    def speed(copy: Callable[[], object]) -> float:
        seconds = []
        for _ in range(2):
            backend.synchronize(first)
            backend.synchronize(second)
            start = backend.now(second, timed=True)
            copy()
            seconds.append(backend.now(second, timed=True).seconds_since(start))
        return size / max(min(seconds), 1e-9)

    if link.fault is None:
        link.direct = speed(lambda: target.copy_(source))
    link.staged = speed(lambda: ring.copy(source, target, math.inf))


def _fitting(nbytes: int, *cards: torch.device) -> int:
    return max(64, min(nbytes, *(backend.memory(card)[0] // 16 for card in cards)))
