"""Prefetching weights into a ring of buffers, on side streams, in the order that the last call took."""

from __future__ import annotations

from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..checkpoint.safetensors import Shard
from ..devices import backend
from ..devices.backend import CPU, Moment
from ..devices.trace import Span, labelled
from ..hooks.blocks.stand_ins import RingStandIns
from ..hooks.context import Context
from ..model import formats
from ..model.index import Leaf
from ..placement.values import DISK
from ..utils.fqn import title
from .flat import Piece, allocate, offsets_of, view_in

_MAX_ORDER = 100_000


@dataclass(eq=False)
class Source:
    """A stretch of a buffer, filled by one copy of a piece or, without one, by a read for each leaf."""

    start: int
    nbytes: int
    piece: Piece | None
    leaves: list[tuple[int, Leaf]]


@dataclass(eq=False)
class Feed:
    """Everything that one stage streams."""

    path: str
    sources: list[Source] = field(default_factory=list)
    offsets: dict[Leaf, int] = field(default_factory=dict)
    witnesses: list[Tensor] = field(default_factory=list)
    nbytes: int = 0
    fetched_version: int = 0

    def add(self, leaves: list[Leaf], piece: Piece | None) -> None:
        offsets, nbytes = offsets_of([leaf.tensor for leaf in leaves])
        placed = [(self.nbytes + offset, leaf) for offset, leaf in zip(offsets, leaves)]
        self.sources.append(Source(self.nbytes, nbytes, piece, placed))
        self.offsets.update({leaf: offset for offset, leaf in placed})
        self.witnesses += [tensor for leaf in leaves for weight in leaf.weights for tensor in weight.witnesses()]
        self.nbytes += nbytes
        self.fetched_version = self.version()

    def version(self) -> int:
        return formats.total_version(self.witnesses)


@dataclass(eq=False)
class Buffer:
    flat: Tensor
    free: Moment  # the last block that read it has finished
    staging: Tensor | None = None
    ready: Moment | None = None  # the last copy into it has landed
    pending: Future[None] | None = None
    feed: Feed | None = None
    version: int = 0
    users: int = 0
    stand_ins: dict[Feed, RingStandIns] = field(default_factory=dict)

    def join(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            try:
                pending.result()
            except BaseException:
                self.feed, self.pending = None, None if pending.done() else pending
                raise


class Streamer:
    """The ring of one computing device."""

    def __init__(
        self, device: torch.device, feeds: list[Feed], buffers: int, context: Context, spare_ram: float
    ) -> None:
        self.device = device
        self.waits: list[tuple[Moment, Moment]] = []  # of the last call: when a block was due, and its weights landed
        self._context, self._spare_ram = context, spare_ram
        self._size = max(feed.nbytes for feed in feeds)
        self._stream = backend.side_stream(device, "weights in")
        pieces = [source.piece for feed in feeds for source in feed.sources]
        donors = {piece.flat.device for piece in pieces if piece} - {CPU, device}
        self._donor_streams = {donor: backend.side_stream(donor, f"weights to {device}") for donor in donors}
        self._staged = {donor for donor in donors if not context.links.is_direct(donor, device)}
        self._needs_staging = device != CPU and (bool(self._staged) or None in pieces)
        self._reads_pinned = any(piece and piece.pinned for piece in pieces)
        self._reads_own_card = device != CPU and any(piece and piece.flat.device == device for piece in pieces)
        self.ring = [self._new_buffer() for _ in range(min(buffers, len(feeds)))]
        self._blocking = {feed for feed in feeds if any(map(self._blocks_the_host, feed.sources))}
        self._copier = backend.worker(device, f"copies to {device}") if self._blocking else None
        self._order, self._position = list(feeds), 0
        self._taken: list[Feed] = []
        if self._stream is None and device != CPU:
            context.events.emit("no_overlap", once=device, device=str(device), reason="it has no streams")
            self._blocking.clear()

    def _new_buffer(self) -> Buffer:
        # Fresh memory may still be in use by work queued on the stream that allocated it.
        buffer = Buffer(allocate(self._size, self.device), backend.now(self.device))
        if self._needs_staging:
            pins = self._context.residence.pins
            before = pins.used
            buffer.staging = pins.buffer(self._size, self._spare_ram)
            self._spare_ram -= max(0, pins.used - before - self._size)
        return buffer

    def _blocks_the_host(self, source: Source) -> bool:
        if source.piece is None or self.device == CPU:
            return True
        if source.piece.flat.device in self._staged:
            return not all(buffer.staging is not None and buffer.staging.is_pinned() for buffer in self.ring)
        return source.piece.flat.is_cpu and not source.piece.pinned

    def holds(self, tensor: Tensor) -> bool:
        address = tensor.data_ptr()
        return (
            any(0 <= address - buffer.flat.data_ptr() < len(buffer.flat) for buffer in self.ring)
            and tensor.device == self.device
        )

    def begin(self, prefetch: bool) -> None:
        """Nothing is prefetched across calls: tools edit weights between them in ways that no counter shows."""
        self._position, self._taken, self.waits = 0 if prefetch else _MAX_ORDER, [], []
        self._follow_edits()
        self._prefetch()

    def _follow_edits(self) -> None:
        """An edit of weights that rest on a card may still be queued there, so copies wait for that card's stream."""
        for donor, stream in self._donor_streams.items():
            backend.now(donor).precede(stream)
        if self._reads_own_card:
            backend.now(self.device).precede(self._stream)

    def drain(self) -> None:
        """The resting weights may be edited or freed after this, so no copy may still be reading them."""
        for buffer in self.ring:
            if buffer.pending:
                buffer.pending.exception()  # a block that needs this copy raises its error
        if self._stream is not None:
            Moment(self._stream).precede(None if self._reads_pinned else backend.current_stream(self.device))
        for donor, stream in self._donor_streams.items():
            Moment(stream).precede(backend.current_stream(donor))

    def acquire(self, feed: Feed) -> Buffer:
        if len(self._taken) < _MAX_ORDER:
            self._taken.append(feed)
        self._advance(feed)
        buffer = next((buffer for buffer in self.ring if buffer.feed is feed), None)
        if buffer is None or (buffer.version != feed.version() and not buffer.users):
            buffer = buffer or self._vacant(self._upcoming()) or self._vacant([]) or self._grow()
            self._fetch(buffer, feed)
        stream = backend.current_stream(self.device)
        due = Moment(stream, timed=True)
        buffer.join()
        assert buffer.ready is not None
        buffer.ready.precede(stream)
        self.waits.append((due, buffer.ready))
        buffer.users += 1
        return buffer

    def release(self, buffer: Buffer) -> None:
        buffer.free = backend.now(self.device)
        buffer.users -= 1
        self._prefetch()

    def give_up(self, buffer: Buffer) -> None:
        """Leave the buffer's memory to a view of it. See Note [References that outlive a block]."""
        if stream := backend.current_stream(self.device):
            buffer.flat.record_stream(stream)  # it may be freed while this stream still reads it
        buffer.feed, buffer.stand_ins, buffer.flat = None, {}, allocate(0, self.device)
        self._context.events.emit("buffer_given_up", once=self.device, device=str(self.device), nbytes=self._size)

    def stop_prefetching(self) -> None:
        self._position = _MAX_ORDER

    def end(self, learn: bool, interrupted: bool = False) -> None:
        if interrupted:  # any record of a copy or a reader may be missing
            if self._copier:
                self._copier.submit(lambda: None).result()
            for device in (self.device, *self._donor_streams):
                backend.synchronize(device)
        self.drain()
        for buffer in self.ring:
            buffer.feed, buffer.users, buffer.pending = None, 0, None
        if learn and self._taken and self._taken != self._order:
            self._order = self._taken
            self._context.events.emit("order_learned", once=self.device, device=str(self.device))

    def close(self) -> None:
        if self._copier:
            self._copier.shutdown()
        self.ring = []

    def _grow(self) -> Buffer:
        """Only a block that calls other blocks can have every buffer in use."""
        self.ring.append(self._new_buffer())
        return self.ring[-1]

    def _advance(self, feed: Feed) -> None:
        """Follow the order past skipped blocks, or back to a repeated one."""
        if self._position == _MAX_ORDER:
            return
        for start in (self._position, 0):
            try:
                self._position = self._order.index(feed, start) + 1
                return
            except ValueError:
                continue

    def _upcoming(self) -> list[Feed]:
        return self._order[self._position : self._position + len(self.ring)]

    def _vacant(self, wanted: list[Feed]) -> Buffer | None:
        return next((buffer for buffer in self.ring if not buffer.users and buffer.feed not in wanted), None)

    def _prefetch(self) -> None:
        upcoming = self._upcoming()
        for feed in upcoming:
            if all(buffer.feed is not feed for buffer in self.ring) and (buffer := self._vacant(upcoming)):
                self._fetch(buffer, feed)

    def _fetch(self, buffer: Buffer, feed: Feed) -> None:
        if buffer.pending:
            buffer.pending.exception()
        buffer.feed, buffer.pending, buffer.version = None, None, feed.version()
        if len(buffer.flat) < self._size:
            buffer.flat = allocate(self._size, self.device)
            buffer.free = backend.now(self.device)
        if feed.fetched_version != buffer.version:
            self._follow_edits()
        feed.fetched_version = buffer.version
        if self._copier and feed in self._blocking:
            buffer.pending = self._copier.submit(self._copy, buffer, feed)
        else:
            self._copy(buffer, feed)
        buffer.feed = feed

    def _copy(self, buffer: Buffer, feed: Feed) -> None:
        tracer = self._context.tracer
        with labelled(f"copy {title(feed.path)} to {self.device}"), backend.using(self._stream):
            buffer.free.precede(self._stream)
            start = Moment(self._stream, timed=True) if tracer.recordings else None
            try:
                for source in feed.sources:
                    self._copy_source(buffer, source)
            finally:
                buffer.ready = Moment(self._stream, timed=True)
        if start:
            origins = sorted({str(source.piece.flat.device) if source.piece else DISK for source in feed.sources})
            tracer.add(Span(f"copies from {' and '.join(origins)}", title(feed.path), self.device, start, buffer.ready))

    def _copy_source(self, buffer: Buffer, source: Source) -> None:
        links, stretch = self._context.links, slice(source.start, source.start + source.nbytes)
        target, overlap = buffer.flat[stretch], self._stream is not None
        if source.piece is None:
            if buffer.ready:
                buffer.ready.precede(None)  # the staging buffer's last upload must have left it
            self._read(source, buffer.flat if buffer.staging is None else buffer.staging)
            if buffer.staging is not None:
                links.copy(buffer.staging[stretch], target, non_blocking=overlap)
            return
        flat = source.piece.flat
        if flat.device in (CPU, self.device):  # the latter for a tied weight that another card streams from here
            links.copy(flat, target, non_blocking=overlap)
            return
        # A copy between cards is a barrier between their current streams, so the donor needs a side stream too.
        donor_stream = self._donor_streams[flat.device]
        with backend.using(donor_stream):
            if flat.device not in self._staged or buffer.staging is None:
                links.copy(flat, target, non_blocking=overlap)
                return
            if buffer.ready:
                buffer.ready.precede(donor_stream)
            links.copy(flat, buffer.staging[stretch], non_blocking=buffer.staging.is_pinned())
            Moment(donor_stream).precede(self._stream)
            links.copy(buffer.staging[stretch], target, non_blocking=overlap)

    def _read(self, source: Source, host: Tensor) -> None:
        reads: dict[Shard, list[tuple[int, Tensor]]] = defaultdict(list)
        for offset, leaf in source.leaves:
            mapped = self._context.residence.mapping_of(leaf.tensor)
            if mapped and mapped.is_clean:
                reads[mapped.extent.shard].append((mapped.extent.offset, host[offset : offset + leaf.tensor.nbytes]))
                self._context.links.count(DISK, CPU, leaf.tensor.nbytes)
            elif leaf.tensor.nbytes:
                self._context.links.overwrite(leaf.tensor, view_in(host, offset, leaf.tensor))
        for shard, targets in reads.items():
            shard.read_all(targets)
