"""The memory on a computing device that one block's weights are copied into."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from ..devices import backend
from ..devices.backend import StreamEvent
from ..devices.transfer import TransferEngine
from .copy_plan import CopyPlan
from .flat import Piece, view_in


class PrefetchBuffer:
    """It is laid out as a ``CopyPlan`` says, but may lie in several pieces. No tensor lies in two."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        # The last block that read it has finished. Fresh memory too may still be in use by work that is queued.
        self.free = backend.now(self.flat.device, timed=True)
        self.ready: StreamEvent = self.free  # the last copy into it has landed
        self.staging: Tensor | None = None
        self.pending: Future[None] | None = None
        self.copy_plan: CopyPlan | None = None  # what it holds
        self.version = 0
        self.users = 0
        self.stand_ins: dict[CopyPlan, Any] = {}  # the weights over it, kept for their next turn

    @property
    def flat(self) -> Tensor:
        """The first piece, which in a ring is the only one."""
        return self.pieces[0].flat

    def join(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            try:
                pending.result()
            except BaseException:
                self.copy_plan, self.pending = None, None if pending.done() else pending
                raise

    def view(self, offset: int, like: Tensor) -> Tensor:
        start, flat = next(piece for piece in reversed(self.pieces) if piece.start <= offset)
        return view_in(flat, offset - start, like)

    def offset_of(self, tensor: Tensor) -> int | None:
        """None for a tensor that lies elsewhere."""
        for start, flat in self.pieces:
            if 0 <= (offset := tensor.data_ptr() - flat.data_ptr()) < len(flat):
                return start + offset
        return None

    def pairs(self, source: Tensor, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Parts of some bytes that belong at this offset, each with its place."""
        for start, flat in self.pieces:
            first, end = max(start, offset), min(start + len(flat), offset + len(source))
            if first < end:
                yield source[first - offset : end - offset], flat[first - start : end - start]

    def copied_to(self, pieces: list[Piece], transfers: TransferEngine) -> PrefetchBuffer:
        """On the computing stream, which must have waited for this one."""
        copy = PrefetchBuffer(pieces)
        for start, flat in self.pieces:
            for source, target in copy.pairs(flat, start):
                transfers.overwrite(source, target)
        copy.copy_plan, copy.version = self.copy_plan, self.version
        copy.ready = backend.now(self.flat.device, timed=True)
        return copy
