"""Long-lived slabs of a card's memory, cut into extents for weights."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils import torch_compat
from .buffer import Piece, allocate, share


class Extent(NamedTuple):
    """A stretch of a slab."""

    nbytes: int
    slab: _Slab
    start: int

    def overlaps(self, piece: Piece) -> bool:
        first, end = self.slab.taken.get(piece.flat.untyped_storage(), (0, 0))
        return first < self.start + self.nbytes and self.start < end


class _Slab:
    """One allocation on a card, and the stretches of it that are taken."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.memory = allocate(nbytes, device)
        # A stretch is taken for as long as any tensor uses it, so a view that a model keeps is never overwritten.
        self.taken: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]] = weakref.WeakKeyDictionary()

    def holes(self, leaving: Collection[torch.UntypedStorage] = ()) -> Iterator[Extent]:
        start = 0
        taken = sorted(stretch for storage, stretch in self.taken.items() if storage not in leaving)
        for first, end in [*taken, (len(self.memory), 0)]:
            if first > start:
                yield Extent(first - start, self, start)
            start = end

    def cut(self, start: int, nbytes: int) -> Tensor:
        with torch_compat.without_subclass_dispatch():
            stretch = share(self.memory)[start : start + nbytes]
        self.taken[stretch.untyped_storage()] = start, start + nbytes
        return stretch

    def holds(self, pieces: Collection[Piece]) -> bool:
        return any(piece.flat.untyped_storage() in self.taken for piece in pieces)


class Arena:
    """The slabs in which a card's cached weights lie.

    Note [Slabs]
    torch's allocator cuts any cached segment for any request, and can hand a segment back only when all of it is free.
    Weights that come and go among activations therefore leave the card's free memory in useless pieces. So torch sees
    only a few slabs, which are allocated while its cache is empty, and go back to the driver as soon as they are freed.
    A block's tensors may lie in several holes, so that blocks of unlike sizes waste little of a slab.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slabs: list[_Slab] = []

    @property
    def sizes(self) -> list[int]:
        return [len(slab.memory) for slab in self._slabs]

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

    def add(self, nbytes: int) -> None:
        self._slabs.append(_Slab(nbytes, self._device))

    def find(self, sizes: Sequence[int], leaving: Collection[Piece] = ()) -> list[Extent] | None:
        """Return free extents for tensors of these sizes, were the ``leaving`` pieces gone; None if they do not fit."""
        storages = {piece.flat.untyped_storage() for piece in leaving}
        holes = sorted((hole for slab in self._slabs for hole in slab.holes(storages)), key=lambda hole: -hole.nbytes)
        total = sum(sizes)
        left = [hole.nbytes for hole in holes]
        if sum(left) < total:
            return None
        if whole := [hole for hole in holes if hole.nbytes >= total]:
            return [whole[-1]._replace(nbytes=total)]
        # The largest holes come first, so that a running block keeps few slabs from being freed.
        chosen = [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            number = next((number for number, nbytes in enumerate(left) if nbytes >= sizes[index]), None)
            if number is None:
                return None
            chosen[index] = number
            left[number] -= sizes[index]
        # Neighbours in one hole share an extent, and so take one copy.
        places = []
        starts = [hole.start for hole in holes]
        for number, run in itertools.groupby(zip(chosen, sizes), key=lambda pair: pair[0]):
            if nbytes := sum(size for _, size in run):
                places.append(Extent(nbytes, holes[number].slab, starts[number]))
                starts[number] += nbytes
        return places

    def take(self, sizes: Sequence[int]) -> list[Piece] | None:
        places = self.find(sizes)
        if places is None:
            return None
        offsets = itertools.accumulate([place.nbytes for place in places], initial=0)
        return [Piece(offset, place.slab.cut(place.start, place.nbytes)) for offset, place in zip(offsets, places)]

    def shrink(self, nbytes: float, in_use: Collection[Piece]) -> None:
        """Give up the emptiest slabs, until at most so much is left. Each is freed when its last piece is."""
        idle = [slab for slab in self._slabs if not slab.holds(in_use)]
        idle.sort(key=lambda slab: sum(hole.nbytes for hole in slab.holes()) / len(slab.memory))
        while idle and self.nbytes > nbytes:
            leaving = idle.pop()
            self._slabs = [slab for slab in self._slabs if slab is not leaving]

    def holds(self, pieces: Collection[Piece]) -> bool:
        return all(any(slab.holds([piece]) for slab in self._slabs) for piece in pieces)
