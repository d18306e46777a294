"""Prefetching weights into buffers on a card, on side streams, in the order that the last call took."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..checkpoint.file import CheckpointFile
from ..devices import backend
from ..devices.backend import CPU, StreamEvent
from ..devices.meter import moving_weights
from ..devices.timeline import Span, Timeline, labelled
from ..devices.transfer import bytes_of
from ..placement.values import DISK
from ..utils import torch_compat
from ..utils.fqn import ancestors, display_name
from .buffer import CopyPlan, CopySource, Piece, PrefetchBuffer, allocate, view_in
from .experts import ExpertCache
from .store import WeightStore

_MAX_ORDER = 100_000  # block calls that are remembered
_UNHIDDEN = 3  # the first blocks of a call, whose copies have little to hide behind: the first two may refine a prompt


class KeepPolicy(Protocol):
    """Decides which blocks a prefetcher with no ring keeps, and when it fetches them. ``CardCache`` is one."""

    lock: threading.RLock

    def demand(self, client: Prefetcher, copy_plan: CopyPlan) -> None: ...
    def advance(self, client: Prefetcher, finished: CopyPlan | None) -> None: ...
    def leave(self, client: Prefetcher) -> None: ...


class Prefetcher:
    """The buffers of one computing device, and the copies that fill them ahead of the blocks.

    A block's weights are either kept on the card across calls, or pass through a ring of a few buffers.

    Note [The ring's events]
    Copies run on a side stream, and blocks on the device's current stream. Two events for each buffer order them:

        side stream:     wait(free)  copy  record(ready)
        compute stream:                    wait(ready)  block  record(free)

    ``release`` records ``free``, and ``prefetch`` at once queues the next copy, so the host never waits.
    A copy that would block the host (from pageable RAM or disk) is issued by a helper thread instead, and
    ``acquire`` first waits for that.

    Note [Activations first]
    A card's link serves copies in the order in which they were queued. A prefetch that is queued when one block ends
    would hold up the activations that the next is about to need. So a split sets ``is_deferred``, and calls
    ``prefetch`` itself, after it has queued those. If every block ``has_exchanges``, copies also keep in step with the
    blocks. Were the ring filled at once, the first exchange would wait for all of it, and the link then for a buffer.
    """

    def __init__(
        self,
        device: torch.device,
        copy_plans: list[CopyPlan],
        buffers: int,
        spare_ram: float,
        store: WeightStore,
        timeline: Timeline,
        policy: KeepPolicy | None,
    ) -> None:
        self.device = device
        self.owner = id(store)
        self.kept: dict[CopyPlan, PrefetchBuffer] = {}
        self.experts = ExpertCache(device, copy_plans)
        self._chosen: Sequence[int] | None = None  # of the experts that are being acquired
        self._is_dense = False  # this call has needed all of a layer's experts
        self.position = 0  # in the order of the present call
        self._policy = policy
        self._lock = policy.lock if policy else contextlib.nullcontext()
        self.is_deferred = False
        self.has_exchanges = False
        self._store = store
        self._transfers = store.transfers
        self._events = store.events
        self._timeline = timeline
        self._spare_ram = spare_ram
        self._waits: list[tuple[StreamEvent, StreamEvent]] = []  # when a block was due, and when its weights landed
        self._size = max(copy_plan.nbytes for copy_plan in copy_plans)
        self._stream = backend.side_stream(device, "weights in")
        flat_buffers = [source.flat_buffer for copy_plan in copy_plans for source in copy_plan.sources]
        origins = {flat_buffer.flat.device for flat_buffer in flat_buffers if flat_buffer}
        donors = origins - {CPU, device}
        self._donor_streams = {donor: backend.side_stream(donor, f"weights to {device}") for donor in donors}
        self._staged = {donor for donor in donors if not self._transfers.is_direct(donor, device)}
        self._needs_staging = device != CPU and (bool(self._staged) or None in flat_buffers)
        self._reads_pinned = any(flat_buffer and flat_buffer.pinned for flat_buffer in flat_buffers)
        self._reads_own_card = device != CPU and device in origins
        self._ring = [self._new_buffer() for _ in range(0 if policy else min(buffers, len(copy_plans)))]
        # With no ring, reads from disk land in these, each with the event of its last upload.
        read = [plan.nbytes for plan in copy_plans if policy and not all(each.flat_buffer for each in plan.sources)]
        self._stagings = deque((self._new_staging(max(read)), StreamEvent(None)) for _ in read[:2])
        self._blocking = {copy_plan for copy_plan in copy_plans if any(map(self._blocks_the_host, copy_plan.sources))}
        self._copier = backend.worker(device, f"copies to {device}") if self._blocking else None
        self._copy_plans = self._order = list(copy_plans)
        self._orders: dict[str, list[CopyPlan]] = {}  # by entry point
        self._entry = ""
        self._is_prefetching = False
        self._finished: CopyPlan | None = None  # since the last prefetch
        self._taken: list[CopyPlan] = []
        if self._stream is None and device != CPU:
            self._events.emit("no_overlap", once=device, device=str(device), reason="it has no streams")
            self._blocking.clear()

    def _new_buffer(self) -> PrefetchBuffer:
        buffer = PrefetchBuffer([Piece(0, allocate(self._size, self.device))])
        buffer.staging = self._new_staging(self._size) if self._needs_staging else None
        return buffer

    def _new_staging(self, nbytes: int) -> Tensor:
        staging, unused = self._store.pinned.buffer(nbytes, self._spare_ram)
        self._spare_ram -= unused
        return staging

    def _blocks_the_host(self, source: CopySource) -> bool:
        """Whether issuing this copy would hold up the calling thread, so that the helper thread must issue it."""
        if source.flat_buffer is None or self.device == CPU:
            return True
        if source.flat_buffer.flat.device in self._staged:
            return not all(buffer.staging is not None and buffer.staging.is_pinned() for buffer in self._ring)
        return source.flat_buffer.flat.is_cpu and not source.flat_buffer.pinned

    def seconds_to_load(self, copy_plan: CopyPlan, link: float) -> float:
        return copy_plan.nbytes / link * (2 if copy_plan in self._blocking else 1)

    def is_on_demand(self, copy_plan: CopyPlan) -> bool:
        """Whether these are experts that are not prefetched, as the call has not yet needed all of a layer's."""
        return copy_plan.experts > 0 and not self._is_dense

    def order_of(self, entry: str) -> list[CopyPlan]:
        """Return the blocks that a call of this module is expected to run."""
        if entry not in self._orders:
            turns = self._store.turns
            inside = [plan for plan in self._copy_plans if entry in ancestors(plan.path)]
            is_known = all(plan.path in turns for plan in inside)
            self._orders[entry] = sorted(inside, key=lambda plan: turns[plan.path]) if is_known else inside
        return self._orders[entry]

    def holds(self, tensor: Tensor) -> bool:
        buffers = [*self._ring, *(buffer for buffer in self.kept.values() if buffer.users)]
        return tensor.device == self.device and any(buffer.offset_of(tensor) is not None for buffer in buffers)

    @property
    def buffers(self) -> int:
        return len(self._ring)

    @property
    def is_held_up(self) -> bool:
        """Whether the buffers that are in use leave none for the next block or, in a short ring, for the one after."""
        return sum(not buffer.users for buffer in self._ring) < (1 if self.buffers > 2 else 2)

    def likely_buffer(self, copy_plan: CopyPlan) -> PrefetchBuffer:
        return self._ring[self._copy_plans.index(copy_plan) % len(self._ring)]

    @property
    def kept_bytes(self) -> int:
        return sum([copy_plan.nbytes for copy_plan in self.kept]) + self.experts.nbytes

    def held_bytes(self) -> Counter[str]:
        held = Counter({str(self.device): self.kept_bytes + sum(len(buffer.flat) for buffer in self._ring)})
        stagings = [buffer.staging for buffer in self._ring] + [staging for staging, _ in self._stagings]
        held[str(CPU)] += sum(len(staging) for staging in stagings if staging is not None)
        return +held

    def is_fresh(self, copy_plan: CopyPlan) -> bool:
        """Whether a kept copy still equals its weights. See Note [Lasting copies]."""
        buffer = self.kept.get(copy_plan)
        if buffer is None or buffer.users:
            return buffer is not None
        return buffer.copy_plan is copy_plan and buffer.version == copy_plan.version()

    def load(self, copy_plan: CopyPlan, pieces: list[Piece]) -> None:
        """Fetch a block, to keep it."""
        buffer = self.kept[copy_plan] = PrefetchBuffer(pieces)
        self._fetch(buffer, copy_plan)

    def move(self, copy_plan: CopyPlan, pieces: list[Piece] | None) -> None:
        """Give a kept block other memory, or with None drop it. Call ``follow_copies`` first."""
        old = self.kept[copy_plan]
        self.drop(copy_plan)
        if pieces and old.copy_plan and not old.pending:
            with torch_compat.without_subclass_dispatch():
                self.kept[copy_plan] = old.copied_to(pieces, self._transfers)

    def drop(self, copy_plan: CopyPlan) -> None:
        with self._lock:
            if buffer := self.kept.get(copy_plan):
                # The next copy into its memory must come after its last copy and its last block, on whichever stream.
                buffer.free.make_wait(backend.current_stream(self.device))
                if buffer.pending:
                    buffer.pending.exception()
            self.kept.pop(copy_plan, None)

    def keep_at_most(self, nbytes: float, may_grow: bool) -> None:
        """Keep at most so many bytes of experts or else of blocks, which are copied as they pass through the ring.

        This is for a prefetcher without a policy. However many blocks are kept, about the same bytes for each block are
        left to stream, spread evenly, so that they hide behind the computing. See Note [Resident and kept weights].
        """
        if self.experts.nbytes:
            self.follow_copies()
            return self.experts.keep_at_most(nbytes)
        # With their bits reversed, the indexes sort so that any first few are spread evenly over the blocks.
        spread = {plan: int(f"{index + 1:032b}"[::-1], 2) for index, plan in enumerate(self._copy_plans)}
        first = self.order_of(self._entry)[:_UNHIDDEN]
        for plan in sorted(
            spread, key=lambda each: (each not in self.kept, each not in first, -each.nbytes * spread[each])
        ):
            if plan.nbytes > nbytes and not (plan in self.kept and self.kept[plan].users):
                self.drop(plan)
                continue
            nbytes -= plan.nbytes
            if may_grow and plan not in self.kept:
                with backend.unless_full(), moving_weights(self.device):
                    self.kept[plan] = PrefetchBuffer([Piece(0, allocate(plan.nbytes, self.device))])

    def wait_seconds(self) -> float:
        """Return how long the blocks of the last call waited for their weights."""
        return sum(max(0.0, landed.seconds_since(due)) for due, landed in self._waits)

    def begin(self, entry: str) -> None:
        """Begin a call of a module, and start its first prefetches.

        The ring holds nothing across calls: tools edit weights between them in ways that no counter shows.
        """
        self._entry = entry
        self._order = self.order_of(entry)
        self.position = 0
        self._is_prefetching = True
        self._taken = []
        self._waits = []
        self._follow_edits()
        if self.has_exchanges:
            self.prefetch(1)
        else:  # a split's first activations must not queue behind a whole ring
            self.prefetch(math.ceil(len(self._ring) / 2) if self.is_deferred else math.inf)

    def _follow_edits(self) -> None:
        """Make copies wait for the streams of the cards that weights rest on, where an edit may still be queued."""
        for donor, stream in self._donor_streams.items():
            backend.now(donor).make_wait(stream)
        if self._reads_own_card:
            backend.now(self.device).make_wait(self._stream)

    def follow_copies(self) -> None:
        """Make the computing stream wait for every copy so far, since it reuses freed memory at once."""
        for buffer in [*self._ring, *self.kept.values()]:
            if buffer.pending and not buffer.pending.exception():  # a block that needs a failed copy raises its error
                buffer.pending = None
        if self._stream is not None:
            StreamEvent(self._stream).make_wait(backend.current_stream(self.device))

    def drain(self) -> None:
        """Wait until no copy reads the resting weights, so that they may be edited or freed."""
        self.follow_copies()
        if self._reads_pinned:
            StreamEvent(self._stream).make_wait(None)
        for donor, stream in self._donor_streams.items():
            StreamEvent(stream).make_wait(backend.current_stream(donor))

    def acquire(self, copy_plan: CopyPlan, chosen: Sequence[int] | None = None) -> PrefetchBuffer:
        """Return a buffer with a block's weights, until ``release``. With ``chosen``, it may lack other experts."""
        self._note_turn(copy_plan)
        self._is_dense |= copy_plan.experts > 0 and chosen is None
        with self._lock:
            self._chosen = None if self._is_dense else chosen
            if self._policy:
                self._policy.demand(self, copy_plan)
            elif not self.is_fresh(copy_plan):
                return self._from_the_ring(copy_plan)
            return self._wait_for(self.kept[copy_plan])

    def _from_the_ring(self, copy_plan: CopyPlan) -> PrefetchBuffer:
        buffer = next((buffer for buffer in self._ring if buffer.copy_plan is copy_plan), None)
        if buffer is None or (buffer.version != copy_plan.version() and not buffer.users):
            buffer = buffer or self._vacant(self._upcoming()) or self._vacant([]) or self._grow()
            self._fetch(buffer, copy_plan)
        self._wait_for(buffer)
        if buffer.copy_plan and (kept := self.kept.pop(copy_plan, None)):
            self.kept[copy_plan] = buffer.copied_to(kept.pieces, self._transfers)
        return buffer

    def _wait_for(self, buffer: PrefetchBuffer) -> PrefetchBuffer:
        stream = backend.current_stream(self.device)
        due = StreamEvent(stream, timed=True)
        buffer.join()
        buffer.ready.make_wait(stream)
        self._waits.append((due, buffer.ready))
        buffer.users += 1
        return buffer

    def release(self, buffer: PrefetchBuffer, copy_plan: CopyPlan) -> None:
        buffer.free = backend.now(self.device)
        buffer.users -= 1
        self._finished = copy_plan
        if buffer.copy_plan is None and self.kept.get(copy_plan) is buffer:  # it was edited, given up, or never full
            self.drop(copy_plan)

    def give_up(self, buffer: PrefetchBuffer) -> None:
        """Leave the buffer's memory to a view of it. See Note [References that outlive a block]."""
        if stream := backend.current_stream(self.device):
            buffer.flat.record_stream(stream)  # it may be freed while this stream still reads it
        buffer.copy_plan = None
        buffer.stand_ins = {}
        buffer.pieces = [Piece(0, allocate(0, self.device))]
        self._events.emit("buffer_given_up", once=self.device, device=str(self.device), nbytes=self._size)

    def stop_prefetching(self) -> None:
        self._is_prefetching = False

    def end(self, learn: bool, interrupted: bool = False) -> None:
        """End a call: drain the copies, empty the ring and, with ``learn``, remember the order of the blocks."""
        with self._lock:
            if interrupted:  # any record of a copy or a reader may be missing
                self._settle()
                self.kept.clear()
            self.drain()
            self._is_dense = False
            for buffer in self._ring:
                buffer.copy_plan = None
                buffer.pending = None
            for buffer in [*self._ring, *self.kept.values()]:
                buffer.users = 0
        if learn and self._taken and self._taken != self._order:
            self._orders[self._entry] = self._taken
            self._store.turns.update({plan.path: turn for turn, plan in reversed(list(enumerate(self._taken)))})
            self._events.emit("order_learned", once=self.device, device=str(self.device))

    def _settle(self) -> None:
        if self._copier:
            self._copier.submit(lambda: None).result()
        for device in (self.device, *self._donor_streams):
            backend.synchronize(device)

    def close(self) -> None:
        if self._copier:
            self._copier.shutdown()
        with self._lock:
            self._ring = []
            self.kept = {}
            self._stagings = deque()
            self.experts.keep_at_most(0)
            if self._policy:
                self._policy.leave(self)
            self._policy = None

    def _grow(self) -> PrefetchBuffer:
        """Add a buffer to the ring. Only a block that calls other blocks can have every buffer in use."""
        self._ring.append(self._new_buffer())
        return self._ring[-1]

    def _note_turn(self, copy_plan: CopyPlan) -> None:
        """Record that a block runs, and follow the order past skipped blocks, or back to a repeated one."""
        if len(self._taken) < _MAX_ORDER:
            self._taken.append(copy_plan)
        for start in (self.position, 0):
            try:
                self.position = self._order.index(copy_plan, start) + 1
                return
            except ValueError:
                continue

    def _upcoming(self) -> list[CopyPlan]:
        """Return the next blocks that are not kept, as many as the ring has buffers."""
        found: list[CopyPlan] = []
        for index in range(self.position, len(self._order)):
            copy_plan = self._order[index]
            if copy_plan not in found and not (copy_plan in self.kept and self.kept[copy_plan].copy_plan):
                found.append(copy_plan)
                if len(found) == len(self._ring):
                    break
        return found

    def _vacant(self, wanted: list[CopyPlan]) -> PrefetchBuffer | None:
        return next((buffer for buffer in self._ring if not buffer.users and buffer.copy_plan not in wanted), None)

    def prefetch(self, most: float = math.inf) -> None:
        """Start the copies for the next blocks, into at most so many buffers."""
        finished = self._finished
        self._finished = None
        if not self._is_prefetching:
            return
        if self._policy:
            with self._lock:
                return self._policy.advance(self, finished)
        upcoming = self._upcoming()
        for copy_plan in upcoming[:2] if self.has_exchanges else upcoming:
            is_missing = most and all(buffer.copy_plan is not copy_plan for buffer in self._ring)
            if is_missing and not self.is_on_demand(copy_plan) and (buffer := self._vacant(upcoming)):
                self._fetch(buffer, copy_plan)
                most -= 1

    def _fetch(self, buffer: PrefetchBuffer, copy_plan: CopyPlan) -> None:
        """Start to fill a buffer with a block's weights, or with only the chosen experts."""
        if buffer.pending:
            buffer.pending.exception()
        buffer.copy_plan = None
        buffer.pending = None
        buffer.version = copy_plan.version()
        if not len(buffer.flat):  # it was given up
            buffer.pieces = [Piece(0, allocate(self._size, self.device))]
            buffer.free = backend.now(self.device)
        if copy_plan.fetched_version != buffer.version:
            self._follow_edits()
        copy_plan.fetched_version = buffer.version
        chosen = self._chosen if self.is_on_demand(copy_plan) else None
        if chosen is not None and self.experts.grow(copy_plan):
            buffer.free = backend.now(self.device)  # work that is queued may still use the new memory
        if self._copier and copy_plan in self._blocking:
            buffer.pending = self._copier.submit(self._copy, buffer, copy_plan, chosen)
        else:
            with torch_compat.without_subclass_dispatch():  # it allocates nothing, so no mode need slow it
                self._copy(buffer, copy_plan, chosen)
        buffer.copy_plan = copy_plan if chosen is None else None  # with only some experts, it serves no later use

    def _copy(self, buffer: PrefetchBuffer, copy_plan: CopyPlan, chosen: Sequence[int] | None) -> None:
        with labelled(f"copy {display_name(copy_plan.path)} to {self.device}"), backend.using(self._stream):
            buffer.free.make_wait(self._stream)
            start = StreamEvent(self._stream, timed=True) if self._timeline.recordings else None
            borrows = self._stagings and not all(source.flat_buffer for source in copy_plan.sources)
            if borrows:
                buffer.staging, buffer.ready = self._stagings[0]
            try:
                for source in copy_plan.sources if chosen is None else copy_plan.by_expert[None]:
                    self._copy_source(buffer, source)
                for expert, slot, is_kept in self.experts.slots_for(copy_plan, chosen) if chosen else ():
                    self._copy_expert(buffer, copy_plan.by_expert[expert], slot, is_kept)
            finally:
                buffer.ready = StreamEvent(self._stream, timed=True)
                if borrows and buffer.staging is not None:
                    self._stagings[0] = (buffer.staging, buffer.ready)
                    buffer.staging = None
                    self._stagings.rotate()
        if start:
            origins = {str(each.flat_buffer.flat.device) if each.flat_buffer else DISK for each in copy_plan.sources}
            track = f"copies from {' and '.join(sorted(origins))}"
            self._timeline.add(Span(track, display_name(copy_plan.path), self.device, start, buffer.ready))

    def _copy_expert(
        self, buffer: PrefetchBuffer, sources: list[CopySource], slot: Tensor | None, is_kept: bool
    ) -> None:
        """Copy an expert to its usual place in the buffer, from its slot or else from its store and to its slot.

        In that place, the layer runs the same kernels on the same shapes.
        """
        for source in sources if not is_kept else ():
            self._copy_source(buffer, source)
        parts = slot.split([source.nbytes for source in sources]) if slot is not None else ()
        for source, part in zip(sources, parts):
            for kept, place in buffer.pairs(part, source.start):
                self._transfers.overwrite(*((kept, place) if is_kept else (place, kept)))

    def _copy_source(self, buffer: PrefetchBuffer, source: CopySource) -> None:
        staged = None if buffer.staging is None else buffer.staging[source.start : source.start + source.nbytes]
        if source.flat_buffer is None:
            buffer.ready.make_wait(None)  # the staging buffer's last upload must have left it
            self._read(source, buffer.flat if buffer.staging is None else buffer.staging)
            if staged is not None:
                self._upload(staged, buffer, source.start)
            return
        flat = source.flat_buffer.flat
        # A copy between cards is a barrier between their current streams, so a donor needs a side stream too.
        donor_stream = self._donor_streams.get(flat.device)
        with backend.using(donor_stream):
            if flat.device in self._staged and staged is not None:
                buffer.ready.make_wait(donor_stream)
                self._transfers.copy(flat, staged, non_blocking=staged.is_pinned())
                StreamEvent(donor_stream).make_wait(self._stream)
                flat = staged
            self._upload(flat, buffer, source.start)

    def _upload(self, flat: Tensor, buffer: PrefetchBuffer, start: int) -> None:
        for source, target in buffer.pairs(flat, start):
            self._transfers.copy(source, target, non_blocking=self._stream is not None)

    def _read(self, source: CopySource, host: Tensor) -> None:
        reads: dict[CheckpointFile, list[tuple[int, Tensor]]] = defaultdict(list)
        for offset, region in source.regions:
            nbytes = min(region.tensor.nbytes, source.nbytes)
            if info := self._store.backings.readable(region.tensor):
                reads[info.file].append((info.offset + source.skipped, host[offset : offset + nbytes]))
            elif nbytes < region.tensor.nbytes:
                host[offset : offset + nbytes] = bytes_of(region.tensor)[source.skipped :][:nbytes]
            elif nbytes:
                self._transfers.overwrite(region.tensor, view_in(host, offset, region.tensor))
            if info or self._store.backings.is_mapped(region.tensor):
                self._transfers.count(DISK, CPU, nbytes)
        for file, targets in reads.items():
            file.read_all(targets)
