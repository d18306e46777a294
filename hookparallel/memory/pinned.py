"""Pinned RAM, from which a card can copy while it computes."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Sequence

import torch
import wrapt
from torch import Tensor

from ..devices import backend
from ..errors import summary
from ..events import Events
from ..utils import torch_compat
from .buffer import allocate, share

_LARGEST_SLAB = 2 << 30
_MOST_IN_A_SLAB = 64  # flat buffers, so that choosing one takes no longer in a model of thousands
_WELL_FILLED = 0.95
_FOR_ALL_CARDS = 1  # cudaHostRegisterPortable


class PinnedPool:
    """All the RAM that placed models have pinned in this process. A slab leaves it when nothing uses it any more."""

    def __init__(self) -> None:
        self._slabs: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
        self._used: Counter[object] = Counter()  # by owner, and under None in all
        self._taken = 0  # from the system, since torch's cache was last emptied

    @wrapt.synchronized
    def slabs(self, owner: object) -> list[torch.UntypedStorage]:
        return [slab for slab, holder in self._slabs.items() if holder is owner]

    def used(self, owner: object = None) -> int:
        return self._used[owner]

    @wrapt.synchronized
    def pin(self, nbytes: int, cap: int, owner: object) -> Tensor | None:
        """Return a new pinned slab, or None if the process would then have more than ``cap`` bytes pinned."""
        if self.used() + nbytes > cap:
            return None
        self.release_freed()
        slab = _registered(nbytes) if _can_register() else allocate(nbytes, backend.CPU, pinned=True)
        self._taken += nbytes
        self._slabs[slab.untyped_storage()] = owner
        self._count(owner, nbytes)
        weakref.finalize(slab.untyped_storage(), self._count, owner, -nbytes).atexit = False
        return slab

    def _count(self, owner: object, nbytes: int) -> None:
        self._used.update({owner: nbytes, None: nbytes})
        if not self._used[owner]:
            del self._used[owner]

    @wrapt.synchronized
    def release_freed(self) -> None:
        """Unpin the freed slabs, which torch keeps pinned where they would count against no cap and no budget."""
        if self._taken > (used := self.used()):
            backend.release_pinned_cache()
            self._taken = used


def _can_register() -> bool:
    """Whether CUDA can pin any stretch of RAM. torch's own allocator rounds each request up to a power of two."""
    return torch.accelerator.current_accelerator() == torch.device("cuda")


def _registered(nbytes: int) -> Tensor:
    """Return a slab of exactly this size, which CUDA keeps pinned until it is freed."""
    runtime = torch.cuda.cudart()
    card = torch_compat.card_with_a_context()
    memory = allocate(nbytes, backend.CPU)
    with torch.cuda.device(card):
        if code := int(runtime.cudaHostRegister(memory.data_ptr(), nbytes, _FOR_ALL_CARDS)):
            with contextlib.suppress(RuntimeError):  # CUDA reports the failure again at the next launch
                torch.ones(1, device="cuda")
            torch.cuda.check_error(code)

    def unregister() -> None:
        with torch.cuda.device(card):
            runtime.cudaHostUnregister(memory.data_ptr())

    slab = share(memory)  # the memory itself must outlive this, until it is unregistered
    weakref.finalize(slab.untyped_storage(), unregister).atexit = False
    return slab


class PinnedAllocator:
    """One model's way into the pool. Where only powers of two can be pinned, flat buffers share slabs of such sizes."""

    def __init__(self, pool: PinnedPool, events: Events) -> None:
        self.cap = 0
        self.failed = False
        self.reserved = 0  # of the cap, for the small slabs that copies between cards pass through
        self._pool = pool
        self._events = events
        self._key = object()  # not the allocator itself, which the pool would keep alive
        self._spare: Tensor | None = None

    @property
    def used(self) -> int:
        return self._pool.used(self._key)

    def beyond_cap(self) -> set[torch.UntypedStorage]:
        """Return the slabs that this model must give up for the pool to be within the cap."""
        excess = self._pool.used() - self.cap
        found = set()
        for slab in self._pool.slabs(self._key):
            if excess > 0:
                found.add(slab)
                excess -= slab.nbytes()
        return found

    def why_not_more(self) -> str:
        if self.failed:
            return "pinning failed"
        others = self._pool.used() - self.used
        return f"the cap is {self.cap} bytes" + (f", and other placed models have pinned {others}" if others else "")

    def take(self, sizes: Sequence[int], waste: float, from_reserve: bool = False) -> tuple[Tensor | None, int]:
        """Return pinned memory for the first of ``sizes``, or None; and the bytes that a new slab leaves unused."""
        unused = 0
        if self._spare is None or len(self._spare) < sizes[0]:
            self._spare = None
            self._spare, unused = self._new_slab(sizes, waste, self.cap - self.reserved * (not from_reserve))
        if self._spare is None:
            return None, 0
        taken = self._spare[: sizes[0]]
        self._spare = self._spare[sizes[0] :]
        return taken, unused

    def _new_slab(self, sizes: Sequence[int], waste: float, cap: int) -> tuple[Tensor | None, int]:
        room = cap - self._pool.used()
        sizes = list(itertools.islice(sizes, _MOST_IN_A_SLAB))
        lengths = [sizes[0]] if _can_register() else _powers(sizes[0], _filled(_LARGEST_SLAB, sizes))
        options = [(size, _filled(size, sizes)) for size in lengths if size <= room and not self.failed]
        options = [(size, full) for size, full in options if size - full <= waste]
        if not options:
            return None, 0
        size, full = max(options, key=lambda option: (min(option[1] / option[0], _WELL_FILLED), -option[0]))
        try:
            return self._pool.pin(size, self.cap, self._key), size - full
        except RuntimeError as error:
            self.failed = True
            self._events.emit("pinning_failed", reason=summary(error))
            return None, 0

    def buffer(self, nbytes: int, waste: float) -> tuple[Tensor, int]:
        """Return one buffer as ``take`` does, but in pageable RAM if it cannot be pinned."""
        taken, unused = self.take([nbytes], waste)
        self.finish()
        return allocate(nbytes, backend.CPU) if taken is None else taken, unused

    def slab(self, nbytes: int) -> Tensor | None:
        """Return a pinned slab from the reserve, or None. The size must be a power of two."""
        self.finish()
        taken, _ = self.take([nbytes], 0, from_reserve=True)
        self.finish()
        return taken

    def finish(self) -> None:
        self._spare = None
        self._pool.release_freed()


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
