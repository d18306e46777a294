"""Taking the parts of a tensor to another card, one after another, as a pipeline does with its micro-batches.

Note [Waves]
The model's code runs a stage for the first part. When it goes on to another card, each part in turn finishes that
stage and leaves, so the new card begins the first part while the old one computes the second. A card's stream thus
holds other parts' work, which a copy must neither wait for nor hold up:

    old card's stream:  the part's stage  record
    side streams:                                 wait  copy to a landing buffer  record
    new card's stream:                                                                   wait  unpack  record(free)
"""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices import backend
from ..devices.backend import StreamEvent
from ..devices.trace import Span, Tracer
from ..devices.transfer import TransferEngine, bytes_of
from .mesh import copy_aside
from .partition import Geometry
from .tape import Role, Tape, now
from .tensor import Store, shard_of, view_of


@dataclass
class _Buffer:
    flat: Tensor
    event: StreamEvent  # of its last use


class Stages:
    def __init__(self, tape: Tape, transfers: TransferEngine, tracer: Tracer) -> None:
        self.turn = 0  # the stages so far
        self.card: torch.device | None = None  # of the present one
        self.wanted: list[weakref.ref[Tensor]] = []  # the tensors that have been moved to another card since it began
        self._tape, self._transfers, self._tracer = tape, transfers, tracer
        self._left: dict[tuple[torch.device, int], tuple[int, StreamEvent]] = {}  # by card and part: turn, and its end
        self._reads: dict[tuple[torch.device, int], list[_Buffer]] = defaultdict(list)  # by side streams, from there
        self._landings: dict[tuple[torch.device, int, int], _Buffer] = {}
        self._landed: Counter[tuple[torch.device, int]] = Counter()  # how many of those this turn has used

    def go_to(self, card: torch.device, parts: int, after_sending: Callable[[int], None]) -> None:
        """End the present stage, and bring along what is ``wanted`` on the new card."""
        shards = [shard for reference in self.wanted if (shard := shard_of(reference())) and shard.device == card]
        old, self.wanted = self.card, []
        missing = [
            store
            for store in dict.fromkeys(each.store for each in shards)
            if store.buffers and card not in store.buffers
        ]
        copies: dict[Store, dict[int, object]] = {store: {} for store in missing}
        self._landed.clear()
        for part in range(parts):
            start = backend.now(old, timed=True) if old and part and self._tracer.recordings else None
            self._tape.run(part)
            if old and start:
                self._tracer.add(
                    Span("compute", f"part {part + 1} of a stage", old, start, backend.now(old, timed=True))
                )
            if old is not None:
                self._left[old, part] = self.turn, backend.now(old)
            for store in missing:
                if part in store.layout.pieces:
                    copies[store][part] = self._send(store, part, card)
            after_sending(part)
        for store in missing:
            store.buffers[card] = copies[store]
        self.card, self.turn = card, self.turn + 1

    def carry(self, stores: Iterable[Store], card: torch.device) -> None:
        """For what is needed in the middle of a stage, such as a skip connection."""
        for store in stores:
            store.buffers[card] = {part: self._send(store, part, card) for part in store.layout.pieces}

    def _send(self, store: Store, part: int, card: torch.device) -> object:
        origin = next(reversed(store.buffers))  # the latest, whose card has the least queued
        source = now(store.buffers[origin][part])
        if not (backend.has_streams(origin) and backend.has_streams(card)):
            return self._transfers.move(source, card)
        turn, written = self._left.get((origin, part), (-1, None))
        if written is None or store.turn > turn or (origin == self.card and turn < self.turn):
            written = backend.now(origin)
        store.turn = self.turn + 1  # the copy is unpacked in the coming turn, or later
        flat, landing = bytes_of(source), self._landing(card, part, source.nbytes)
        self._reads[origin, part].append(read := _Buffer(flat, written))
        target = landing.flat[: len(flat)]
        read.event, landing.event = copy_aside(flat, target, written, landing.event, self._transfers, self._tracer)
        return self._tape.record(
            part, self._unpack, landing, part, store.layout.pieces[part], len(flat), role=Role.ONCE
        )

    def _landing(self, card: torch.device, part: int, nbytes: int) -> _Buffer:
        key = card, part, self._landed[card, part]
        self._landed[card, part] += 1
        if key in self._landings and len(self._landings[key].flat) < nbytes:
            self._landings.pop(key).event.make_wait(backend.current_stream(card))
        if key not in self._landings:
            # Fresh memory may still be in use by work that is queued on the stream that allocated it.
            self._landings[key] = _Buffer(torch.empty(nbytes, dtype=torch.uint8, device=card), backend.now(card))
        return self._landings[key]

    def _unpack(self, landing: _Buffer, part: int, geometry: Geometry, nbytes: int) -> Tensor:
        card = landing.flat.device
        self.finish_reads(card, part)
        landing.event.make_wait(backend.current_stream(card))
        buffer = view_of(landing.flat[:nbytes].clone(), geometry)
        landing.event = backend.now(card)
        return buffer

    def finish_reads(self, card: torch.device, part: int) -> None:
        """After this, the part's buffers on the card may be written or freed."""
        for read in self._reads.get((card, part), ()):
            read.event.make_wait(backend.current_stream(card))
        self._reads.pop((card, part), None)

    def before_write(self, card: torch.device) -> None:
        """To a plain tensor there, which side streams may be reading."""
        for own, part in list(self._reads):
            if own == card:
                self.finish_reads(card, part)

    def close(self, completed: bool) -> None:
        if not completed:  # a copy may be in flight that no event records
            for card in {key[0] for key in self._reads} | {key[0] for key in self._landings}:
                backend.synchronize(card)
        for card, part in list(self._reads):
            self.finish_reads(card, part)
        for landing in self._landings.values():
            landing.event.make_wait(backend.current_stream(landing.flat.device))
        self._landings, self._left = {}, {}
