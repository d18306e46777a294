"""Carrying a micro-batch's activations from card to card, and the order in which each queues its work there."""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...devices import backend
from ...devices.backend import StreamEvent
from ...devices.trace import Span, labelled
from ...devices.transfer import SPAN_LIMIT, TransferEngine, is_raw, span
from ...errors import Stopped
from ...memory.flat import allocate
from ...model.formats import storages_of
from ...utils.sizes import aligned
from ..activations import ActivationCache, Visit
from ..registration import Services

_POLL = 0.2  # seconds; no hook runs when the caller is interrupted, so nobody may be left to say so


class Turns:
    """Lets one micro-batch at a time use a card, in an order that does not depend on how the threads run.

    Note [Waves]
    Micro-batch m runs its n-th stage in wave m + n. A stage waits for all the stages of earlier waves, and for those
    of earlier micro-batches in its own wave that are on its card. The earliest stage never waits, so nothing can
    deadlock, whatever path the model takes. Each thread writes only its own entry, so there is no lock for an interrupt
    to leave held. The threads wait only until work is queued, and not until it is done.
    """

    def __init__(self, count: int) -> None:
        self._stages: list[tuple[float, torch.device | None]] = [(math.inf, None)] * count  # each one's wave and card
        self._bells: list[queue.SimpleQueue[None]] = [queue.SimpleQueue() for _ in range(count)]
        self.count = 0  # of the micro-batches in this call; none if it runs whole
        self._stopped: set[int] = set()
        self._is_wanted: Callable[[], bool] = lambda: True

    def begin(self, count: int, is_wanted: Callable[[], bool]) -> None:
        """For the first ``count`` micro-batches. ``is_wanted`` turns false if the caller leaves without them."""
        self._stages = [(index - 1 if index < count else math.inf, None) for index in range(len(self._stages))]
        self._bells = [queue.SimpleQueue() for _ in self._bells]
        self.count, self._stopped, self._is_wanted = count, set(), is_wanted

    def take(self, index: int, card: torch.device) -> None:
        """End this micro-batch's stage, and wait until its next may begin. One that is alone never waits."""
        wave = self._stages[index][0] + 1
        if wave == math.inf:
            return
        self._announce(index, wave, card)
        while not self._may_begin(index, wave, card):
            if index in self._stopped or not self._is_wanted():
                raise Stopped
            with contextlib.suppress(queue.Empty):
                self._bells[index].get(timeout=_POLL)

    def _may_begin(self, index: int, wave: float, card: torch.device) -> bool:
        return not any(
            (its_wave, other) < (wave, index) and (its_card == card or (its_wave + 1, other) < (wave, index))
            for other, (its_wave, its_card) in enumerate(self._stages)
        )

    def finish(self, index: int) -> None:
        self._announce(index, math.inf, None)

    def stop(self, index: int) -> None:
        self._stopped.add(index)
        self._bells[index].put(None)

    def _announce(self, index: int, wave: float, card: torch.device | None) -> None:
        self._stages[index] = wave, card
        for other, bell in enumerate(self._bells):
            if other != index and self._stages[other][0] < math.inf:
                bell.put(None)


@dataclass
class _Buffer:
    flat: Tensor
    event: StreamEvent  # of its last use


class Couriers:
    """What the couriers of one model share: the turns, and on each card a buffer for what arrives."""

    def __init__(self, count: int, services: Services) -> None:
        self.turns, self.services = Turns(count), services
        self.landings: dict[torch.device, _Buffer] = {}
        self.streams: set[torch.Stream] = set()  # the side streams that this call has used
        self.of = [Courier(self, index) for index in range(count)]

    def end(self) -> None:
        """After each call. What is freed here may be reused at once on the cards' current streams."""
        for stream in self.streams:
            StreamEvent(stream).make_wait(backend.current_stream(stream.device))
        self.landings, self.streams = {}, set()
        for courier in self.of:
            courier.forget()


class Courier:
    """Note [Crossing to another card]
    A card's stream soon holds other micro-batches' work, so a copy must neither wait for it nor hold it up.

        old card's stream:  pack  record
        side streams:                    wait  copy to the landing buffer  record
        new card's stream:                                                       wait  unpack  record(landing is free)

    The pack is a snapshot, so the model may edit or free its tensors. It is kept until the old card has waited for the
    copy. The call's own arguments need no pack, since they are written only in this micro-batch's turn, or after
    ``before_write``.
    """

    def __init__(self, shared: Couriers, index: int) -> None:
        self._shared, self.index, self.turns = shared, index, shared.turns
        self.forget()

    def forget(self) -> None:
        self.card: torch.device | None = None  # on which it is this micro-batch's turn
        self.has_run_a_block = False  # in this turn
        self._given: set[torch.UntypedStorage] = set()
        self._left: dict[torch.device, StreamEvent] = {}  # when its last turn on each card ended
        self._reads: dict[torch.device, list[_Buffer]] = {}  # what side streams may still be reading there

    def begin(self, arguments: Iterable[Tensor]) -> None:
        self.card, self._given = None, set(storages_of(filter(is_raw, arguments)))

    def can_pack(self, tensor: Tensor, card: torch.device) -> bool:
        is_plain = is_raw(tensor) and span(tensor) <= SPAN_LIMIT * tensor.numel()
        return is_plain and backend.has_streams(tensor.device) and backend.has_streams(card)

    def cross(self, card: torch.device, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Go on to another card, with copies of these tensors from the present one."""
        old, flats = self.card, list(map(_bytes_spanned, tensors))
        starts = [0, *itertools.accumulate(aligned(len(flat)) for flat in flats)]
        pack = allocate(starts[-1], old) if flats and old else None
        for flat, start in zip(flats, starts) if pack is not None else ():
            pack[start : start + len(flat)].copy_(flat)  # type: ignore[index]
        if old:
            self._left[old] = backend.now(old)
        self.card = None
        self.turns.take(self.index, card)
        self.card, self.has_run_a_block = card, False
        self._finish_reads(card)
        return [] if pack is None else self._carry(pack, tensors, starts)

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        """For what is needed in the middle of a stage, such as a ControlNet's residual."""
        is_at_rest = device == self.card != tensor.device and tensor.device in self._left
        if is_at_rest and self.can_pack(tensor, device) and tensor.untyped_storage() in self._given:
            return self._carry(_bytes_spanned(tensor), [tensor], [0])[0]
        return self._shared.services.transfers.move(tensor, device)

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        for storage in storages_of(tensors):
            self.stop_trusting(storage)

    def stop_trusting(self, storage: torch.UntypedStorage) -> None:
        """It is written out of turn."""
        if storage in self._given and storage.device != self.card:
            self._given.discard(storage)
            self._finish_reads(storage.device)

    def _finish_reads(self, card: torch.device) -> None:
        for read in self._reads.get(card, ()):
            read.event.make_wait(backend.current_stream(card))
        self._reads.pop(card, None)

    def _carry(self, source: Tensor, tensors: Sequence[Tensor], starts: Sequence[int]) -> list[Tensor]:
        origin, card, services = source.device, self.card, self._shared.services
        assert card is not None
        landing, read = self._landing(card, len(source)), _Buffer(source, StreamEvent(None))
        sending, receiving = (backend.side_stream(end, f"{origin} to {card}") for end in (origin, card))
        self._shared.streams.update(filter(None, (sending, receiving)))
        self._reads.setdefault(origin, []).append(read)
        with labelled(f"activations to {card}"), backend.using(sending, receiving):
            self._left[origin].make_wait(sending)
            landing.event.make_wait(receiving)
            if services.tracer.recordings:
                self._left[origin].make_wait(receiving)
            start = StreamEvent(receiving, timed=True)
            try:
                services.transfers.copy(source, landing.flat[: len(source)], non_blocking=True)
            finally:
                read.event, landing.event = StreamEvent(sending), StreamEvent(receiving, timed=True)
        services.tracer.add(Span(f"activations from {origin}", "activations", card, start, landing.event))
        landing.event.make_wait(backend.current_stream(card))
        try:
            return [_unpacked(landing.flat[start:], like) for like, start in zip(tensors, starts)]
        finally:
            landing.event = backend.now(card)

    def _landing(self, card: torch.device, nbytes: int) -> _Buffer:
        landings = self._shared.landings
        if card in landings and len(landings[card].flat) < nbytes:
            landings[card].event.make_wait(backend.current_stream(card))
            del landings[card]
        if card not in landings:
            # Fresh memory may still be in use by work queued on the stream that allocated it.
            landings[card] = _Buffer(allocate(nbytes, card), backend.now(card))
        return landings[card]


def _bytes_spanned(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span(tensor),), (1,)).view(torch.uint8)


def _unpacked(flat: Tensor, like: Tensor) -> Tensor:
    """As from ``TransferEngine.move``, it has the same strides, and a version counter."""
    with torch.inference_mode(False):
        copy = flat[: span(like) * like.itemsize].view(like.dtype).clone()
        return copy.as_strided(like.shape, like.stride()).detach()


class StagedActivations(ActivationCache):
    """Keeps to Note [Keeping copies coherent], with two savings.

    - An edited copy goes home only before the next operation. By then the parent has usually dropped the original.
    - An inference tensor that has copies is lent as a copy on its own card too, whose version then shows any edit.
    """

    def __init__(self, transfers: TransferEngine, weights_in_ram: bool, cpu_computes: bool, courier: Courier) -> None:
        super().__init__(transfers, weights_in_ram, cpu_computes)
        self._courier = courier

    def go_to(self, device: torch.device, needed: Any) -> None:
        old = self._courier.card
        if self.is_behind:
            self.catch_up()
        if old == device:
            return
        sources: dict[Tensor, Tensor] = {}
        for tensor in _shallow_tensors(needed) if old else ():
            if tensor.device != device and self._courier.can_pack(tensor, device) and not self._copy_of(tensor, device):
                if tensor.device == old:
                    sources[tensor] = tensor
                elif old and (near := self._copy_of(tensor, old)):  # its own card is busy with others
                    sources[tensor] = near.tensor
        for tensor, copy in zip(sources, self._courier.cross(device, list(sources.values()))):
            if not self._copy_of(tensor, device):  # two views may be the same
                self._remember(tensor, copy)

    def before_write(self, tensors: list[Tensor]) -> None:
        self._courier.before_write(tensors)

    def _move(self, tensor: Tensor, device: torch.device) -> Tensor:
        return self._courier.move(tensor, device)

    def _expose(self, tensor: Tensor, visit: Visit) -> Tensor:
        if self._courier.can_pack(tensor, visit.device) and tensor.is_inference() and self._copies_of(tensor):
            return self.fetch(tensor, visit.device)
        return super()._expose(tensor, visit)

    def _after_edits(self) -> None:
        self.is_behind = True

    def _spread(self, storage: torch.UntypedStorage, homeward: bool, source: Any = None) -> None:
        self._courier.stop_trusting(storage)
        super()._spread(storage, homeward, source)

    def send_to_device(self, output: Any, device: torch.device) -> Any:
        self.catch_up()
        return super().send_to_device(output, device)


def _shallow_tensors(node: Any, depth: int = 3) -> list[Tensor]:
    """A cache is no plain container, so its tensors are not among these. Any that are missed follow one by one."""
    if type(node) is Tensor:
        return [node]
    if not depth or not (isinstance(node, tuple) or (type(node) is dict and depth == 2)):
        return []
    children = node.values() if isinstance(node, dict) else node
    return [tensor for child in children for tensor in _shallow_tensors(child, depth - 1)]
