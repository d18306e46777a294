"""What a call with sharded tensors does around each hooked module: weights for every card, stages, and slices."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....devices import backend
from ....devices.backend import StreamEvent
from ....devices.timeline import Span, Timeline
from ....model import foreign_hooks
from ....model.index import Region
from ....placement.solver.schedule import prefetched_in_turn
from ....sharding.call import ShardedCall
from ....utils import torch_compat, trees
from ....utils.fqn import display_name
from ...executor import Executor
from ...interface import BlockCall, HookedModule
from ...param_groups import OffloadedGroup, ParamGroup


@dataclass
class _ModuleUndo:
    """What must be undone after one call of a module."""

    depth: int
    exchanges: int  # how many there had been before it
    paired: list[Any] = field(default_factory=list)
    lent: list[tuple[ParamGroup, Mapping[Region, Tensor]]] = field(default_factory=list)
    starts: dict[torch.device, StreamEvent] = field(default_factory=dict)


class ShardedModules:
    """Serves each module of a sharded call. The first executor runs the hooks; the others only lend their weights."""

    def __init__(
        self, call: ShardedCall, executors: Sequence[Executor], timeline: Timeline, rows: Sequence[int] | None
    ) -> None:
        self.call = call
        self.latest = ""  # the block that ended last
        self.busy: dict[torch.device, tuple[StreamEvent, StreamEvent]] = {}  # from the first block to the last
        self._primary, *self._others = self._executors = executors
        self._timeline = timeline
        self._micro_batches = bool(rows) and call.mesh.size == 1
        self._idle = [executor for executor, count in zip(executors, rows or ()) if not count]
        self._cards = [executor.root.device for executor in executors]
        self._copies: dict[Region, dict[torch.device, Tensor]] = defaultdict(dict)
        self._undos: dict[BlockCall, _ModuleUndo] = {}
        self._exchanges = 0
        call.stages.card = self._cards[0]
        call.after_exchange = self._after_exchange

    def go_to(self, block: BlockCall) -> None:
        """Begin a new stage if the block is on another card, or else run the deferred work that is due before it.

        Later slices run only now that the next block begins, when the model has let go of the last one's input.
        Micro-batches wait for the end of their stage, unless the weights that they keep are in the way.
        """
        call = self.call
        card = block.device
        hooked = block.hooked
        if card != call.stages.card and not hooked.encloses and call.mesh.size == 1:
            with call.direct():
                call.mirrors.check_lent()
                call.end_loans(call.stages.go_to(card, call.mesh.slices, in_waves=self._micro_batches))
                call.stages.carry_wanted()
                self._prefetch_in_turn(card)
        elif hooked.is_block and not self._micro_batches:
            self._flush()
            call.held.restart()
        elif call.after_flush and any(each.weights.is_held_up(hooked.path) for each in self._executors):
            self._flush()
            self._primary.weights.prefetch(card)

    def _flush(self) -> None:
        """Run the deferred operations, and count their time for the last block."""
        is_timed = self.call.tape.pending and self.latest and self._timeline.recordings
        cards = [self.call.stages.card, *self._cards[1:]] if is_timed else []
        starts = {card: backend.now(card, timed=True) for card in cards if card}
        self.call.flush()
        for card, start in starts.items():
            self._timeline.add(Span("compute", self.latest, card, start, backend.now(card, timed=True)))

    def _prefetch_in_turn(self, card: torch.device) -> None:
        """Prefetch behind each micro-batch in turn. See Note [Activations first] and Note [Streaming into stages]."""
        prefetcher = self._primary.weights.prefetchers.get(card)
        parts = self.call.mesh.slices
        if self._micro_batches and prefetcher:
            prefetcher.prefetch(prefetched_in_turn(prefetcher.buffers, 0, parts))
            for part in range(1, parts):
                self.call.tape.schedule(part, prefetcher.prefetch, prefetched_in_turn(prefetcher.buffers, part, parts))

    def _after_exchange(self) -> None:
        """Start the prefetches that waited for an exchange. See Note [Activations first]."""
        self._exchanges += 1
        for executor in self._executors if self._others else ():
            executor.weights.prefetch(executor.root.device)

    def enter(self, block: BlockCall) -> None:
        with torch_compat.without_functions():
            self._enter(block)

    def _enter(self, block: BlockCall) -> None:
        """Borrow the other cards' copies of the module's weights, and pair them with the first card's."""
        call = self.call
        hooked = block.hooked
        undo = self._undos[block] = _ModuleUndo(call.depth, self._exchanges)
        call.depth += hooked.is_block
        if not call.tensors:  # the copies that a block on another card is given are activations too
            for tensor in trees.tensors([block.args, block.kwargs]):
                call.mirrors.note_input(tensor)
        for executor in () if foreign_hooks.is_skipped(block.module) else self._others:
            for group in executor.weights.groups_of(hooked.path):
                undo.lent.append((group, {}))  # first, in case of an interrupt
                undo.lent[-1] = group, group.lend()
                for region, tensor in undo.lent[-1][1].items():
                    if region not in call.mirrors.edited:
                        self._copies[region][group.device] = tensor
            if own := executor.hooked_at.get(hooked.path):
                own.calls += bool(call.tensors) and executor not in self._idle
        undo.paired = call.mirrors.pair(self._weights_of(hooked))
        if hooked.is_block and self._others and (self._timeline.recordings or not self.busy):
            undo.starts = {card: backend.now(card, timed=True) for card in self._cards}
            self.busy = self.busy or {card: (start, start) for card, start in undo.starts.items()}

    def _weights_of(self, hooked: HookedModule) -> Iterator[tuple[Region, Tensor, dict[torch.device, Tensor]]]:
        bound = {
            region: tensor
            for group in self._primary.weights.groups_of(hooked.path)
            for region, tensor in group.memory.items()
        }
        for region in hooked.regions:
            tensor = bound.get(region, region.tensor)
            copies = self._copies[region]
            if bound and region.tensor.device in self._cards[1:] and region not in self.call.mirrors.edited:
                copies[region.tensor.device] = region.tensor
            if tensor.device == hooked.device and tensor.layout is torch.strided and tensor.numel():
                yield region, tensor, copies

    def leave(self, block: BlockCall) -> None:
        call = self.call
        hooked = block.hooked
        undo = self._undos.get(block)
        if undo is None:
            return
        if call.tape.pending and block.output is None and backend.is_out_of_memory(sys.exc_info()[1]):
            call.tape.discard()
            call.end_loans()
        groups = [*self._primary.weights.groups_of(hooked.path), *(group for group, _ in undo.lent)]
        for group in groups if call.tape.pending else ():
            if isinstance(group, OffloadedGroup):
                group.is_read_later = True
                call.after_flush[group.hand_on] = call.stages.turn
        self.latest = hooked.path if hooked.is_block else self.latest
        if hooked.is_block and self._others:
            for card in self._cards:
                end = backend.now(card, timed=True)
                self.busy[card] = self.busy[card][0], end
                if undo.starts and card != self._cards[0] and call.tensors:
                    self._timeline.add(Span("compute", display_name(hooked.path), card, undo.starts[card], end))

    def release(self, block: BlockCall) -> None:
        undo = self._undos.get(block)
        if undo is None:
            return
        self.call.depth = undo.depth
        self.call.mirrors.unpair(undo.paired)
        for executor in self._executors if self._others else ():  # with no exchange to wait for, the next may come now
            executor.weights.defer_prefetching(self._exchanges > undo.exchanges and not self.call.seeds.by_rows)
        for group, memory in undo.lent:
            for region in memory:
                self._copies[region].pop(group.device, None)
            group.take_back()
        del self._undos[block]

    def close(self) -> None:
        for block in reversed(list(self._undos)):
            self.release(block)
        weights = [weight for region in self._copies if region in self.call.mirrors.edited for weight in region.weights]
        edited = {slot.module for weight in weights for slot in weight.slots}
        for executor in self._executors:
            executor.weights.defer_prefetching(False)
            if edited and executor is not self._primary:
                executor.weights.invalidate_copies(
                    None if executor.root.module is not self._primary.root.module else edited
                )
