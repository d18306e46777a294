"""Taking the parts of a tensor to another card, one after another, as a pipeline does with its micro-batches.

Note [Waves]
The model's code runs each stage for the first part, and each further part follows one stage behind the last. Work is
issued in that order, since a link serves copies as they were queued. A card's stream thus holds other parts' work,
which a copy must neither wait for nor hold up:

    old card's stream:  the part's stage  record
    side streams:                                 wait  copy to a landing buffer  record
    new card's stream:                                                                   wait  unpack  record(free)
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices import backend
from ..devices.backend import StreamEvent
from ..devices.timeline import Span, Timeline
from ..devices.transfer import TransferEngine, bytes_of
from .mesh import copy_aside
from .partition import Geometry
from .tape import Role, Tape, now
from .tensor import Store, shard_of, view_of


@dataclass
class _Buffer:
    """Bytes on a card that a copy between stages reads or fills."""

    flat: Tensor
    event: StreamEvent  # of its last use


class Stages:
    """Tracks the stage that each part has reached, and carries parts from card to card. See Note [Waves]."""

    def __init__(self, tape: Tape, transfers: TransferEngine, timeline: Timeline) -> None:
        self.turn = 0  # the stages so far
        self.card: torch.device | None = None  # of the present one
        self.wanted: list[weakref.ref[Tensor]] = []  # the tensors that have been moved to another card since it began
        self._tape = tape
        self._transfers = transfers
        self._timeline = timeline
        # Each part's stages to run.
        self._behind: dict[int, deque[tuple[torch.device | None, int]]] = defaultdict(deque)
        self._left: dict[tuple[torch.device, int], tuple[int, StreamEvent]] = {}  # by card and part: turn, and its end
        self._reads: dict[tuple[torch.device, int], list[_Buffer]] = defaultdict(list)  # by side streams, from there
        self._landings: dict[tuple[torch.device, int, int], _Buffer] = {}
        self._landed: Counter[tuple[torch.device, int]] = Counter()  # how many of those this turn has used

    def go_to(self, card: torch.device, parts: int, in_waves: bool) -> int:
        """End the present stage. Returns the last turn that all parts have finished."""
        for part in range(parts):
            self._tape.end_stage(part)
            self._behind[part].append((self.card, self.turn))
            while len(self._behind[part]) > part * in_waves:
                self.advance(part)
        self.card = card
        self.turn = self.turn + 1
        self._landed.clear()
        return self.turn - 1 - len(self._behind[parts - 1])

    def advance(self, part: int) -> None:
        """Run a part to the end of its stage, or as far as the model's code has come."""
        card, turn = self._behind[part][0] if self._behind[part] else (None, 0)
        start = backend.now(card, timed=True) if card and part and self._timeline.recordings else None
        self._tape.run(part)
        if card and start:
            self._timeline.add(
                Span("compute", f"part {part + 1} of a stage", card, start, backend.now(card, timed=True))
            )
        if card:
            self._left[card, part] = turn, backend.now(card)
        if self._behind[part]:
            self._behind[part].popleft()

    def carry_wanted(self) -> None:
        shards = [shard_of(reference()) for reference in self.wanted]
        self.wanted = []
        for shard in shards:
            if shard and shard.device == self.card and shard.store.buffers:
                shard.buffers()

    def carry(self, store: Store, card: torch.device) -> None:
        """Copy a store to a card. The first part goes at once, and each of the others when it has come this far."""
        origin = next(reversed(store.buffers))  # the latest, whose card has the least queued
        copies = {}
        for part, piece in store.layout.pieces.items():
            landing = self._landing(card, part, math.prod(piece.size) * piece.dtype.itemsize)
            cross = functools.partial(self._cross, landing, part, piece, store.turn)
            source = store.buffers[origin][part]
            copies[part] = self._tape.record(part, cross, source, role=Role.ONCE) if part else cross(now(source))
        store.buffers[card] = copies
        store.turn = self.turn

    def _landing(self, card: torch.device, part: int, nbytes: int) -> _Buffer:
        key = card, part, self._landed[card, part]
        self._landed[card, part] += 1
        if key not in self._landings or len(self._landings[key].flat) < nbytes:
            # Fresh memory may still be in use by work that is queued on the stream that allocated it.
            self._landings[key] = _Buffer(torch.empty(nbytes, dtype=torch.uint8, device=card), backend.now(card))
        return self._landings[key]

    def _cross(self, landing: _Buffer, part: int, geometry: Geometry, made: float, source: Tensor) -> Tensor:
        """Copy one part's buffer to the card of ``landing``. The source was ``made`` in that turn."""
        origin = source.device
        card = landing.flat.device
        if not (backend.has_streams(origin) and backend.has_streams(card)):
            return self._transfers.move(source, card)
        turn, written = self._left.get((origin, part), (-1, None))
        if written is None or made > turn:
            written = backend.now(origin)
        flat = bytes_of(source)
        self._reads[origin, part].append(read := _Buffer(flat, written))
        target = landing.flat[: len(flat)]
        read.event, landed = copy_aside(flat, target, written, landing.event, self._transfers, self._timeline)
        self.finish_reads(card, part)
        landed.make_wait(backend.current_stream(card))
        buffer = view_of(target.clone(), geometry)
        landing.event = backend.now(card)
        return buffer

    def finish_reads(self, card: torch.device, part: int) -> None:
        """Make the card wait for the copies that read the part's buffers, which may then be written or freed."""
        for read in self._reads.get((card, part), ()):
            read.event.make_wait(backend.current_stream(card))
        self._reads.pop((card, part), None)

    def before_write(self, card: torch.device) -> None:
        """Make the card wait for side streams, which may be reading a plain tensor that is about to be written."""
        for own, part in list(self._reads):
            if own == card:
                self.finish_reads(card, part)

    def close(self, completed: bool) -> None:
        if not completed:  # a copy may be in flight that no event records
            for card in {key[0] for key in self._reads} | {key[0] for key in self._landings}:
                backend.synchronize(card)
        for card, part in list(self._reads):
            self.finish_reads(card, part)
        self._landings = {}
        self._left = {}
