"""Long-lived slabs of a card's memory, cut into places for weights."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .flat import Piece, allocate, share


class _Hole(NamedTuple):
    nbytes: int
    slab: _Slab
    start: int


class _Slab:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.memory = allocate(nbytes, device)
        # A stretch is taken for as long as any tensor uses it, so a view that a model keeps is never overwritten.
        self.taken: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]] = weakref.WeakKeyDictionary()

    def holes(self) -> Iterator[_Hole]:
        start = 0
        for first, end in [*sorted(self.taken.values()), (len(self.memory), 0)]:
            if first > start:
                yield _Hole(first - start, self, start)
            start = end

    def cut(self, start: int, nbytes: int) -> Tensor:
        stretch = share(self.memory)[start : start + nbytes]
        self.taken[stretch.untyped_storage()] = start, start + nbytes
        return stretch

    def holds(self, pieces: Collection[Piece]) -> bool:
        return any(piece.flat.untyped_storage() in self.taken for piece in pieces)


class Arena:
    """Where a card's cached weights lie.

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

    def take(self, sizes: Sequence[int]) -> list[Piece] | None:
        """Places for tensors that would otherwise lie side by side. None if the holes are too few."""
        holes = sorted((hole for slab in self._slabs for hole in slab.holes()), key=lambda hole: hole.nbytes)
        total = sum(sizes)
        if sum(hole.nbytes for hole in holes) < total:
            return None
        if whole := next((hole for hole in holes if hole.nbytes >= total), None):
            return [Piece(0, whole.slab.cut(whole.start, total))]
        holes.reverse()  # the largest first, so that a running block keeps few slabs from being freed
        left = [hole.nbytes for hole in holes]
        chosen: dict[int, int] = {}  # a hole for each tensor
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            number = next((number for number, nbytes in enumerate(left) if nbytes >= sizes[index]), None)
            if number is None:
                return None
            chosen[index] = number
            left[number] -= sizes[index]
        return self._cut(sizes, [chosen[index] for index in range(len(sizes))], holes)

    def _cut(self, sizes: Sequence[int], chosen: list[int], holes: list[_Hole]) -> list[Piece]:
        """Neighbours in one hole become one piece, and so take one copy."""
        pieces, starts = [], [hole.start for hole in holes]
        offset = nbytes = 0
        for size, number, following in zip(sizes, chosen, [*chosen[1:], None]):
            nbytes += size
            if following != number and nbytes:
                pieces.append(Piece(offset, holes[number].slab.cut(starts[number], nbytes)))
                starts[number] += nbytes
                offset, nbytes = offset + nbytes, 0
        return pieces

    def shrink(self, nbytes: float, in_use: Collection[Piece]) -> None:
        """Give up the emptiest slabs, until at most so much is left. Each is freed when its last piece is."""
        idle = [slab for slab in self._slabs if not slab.holds(in_use)]
        idle.sort(key=lambda slab: sum(hole.nbytes for hole in slab.holes()) / len(slab.memory))
        while idle and self.nbytes > nbytes:
            leaving = idle.pop()
            self._slabs = [slab for slab in self._slabs if slab is not leaving]

    def holds(self, pieces: Collection[Piece]) -> bool:
        return all(any(slab.holds([piece]) for slab in self._slabs) for piece in pieces)
