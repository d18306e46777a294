"""Where the parts of a call are, and how tensors travel between those sites: cards, or the ranks of a process group."""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from ..devices import backend
from ..devices.backend import CPU, StreamEvent
from ..devices.timeline import Span, Timeline, labelled
from ..devices.transfer import TransferEngine
from ..errors import HookParallelError, summary
from ..placement.machine import DeviceSpec
from ..utils.sizes import round_up


class Message(NamedTuple):
    """One tensor on its way. Every process lists every message, and has the tensors of those that start with it."""

    tensor: Tensor | None
    source: int
    target: int
    size: tuple[int, ...]
    dtype: torch.dtype


Arrivals = Callable[[], list[Any]]  # waits, and returns each message's tensor, or None where it ends in another process


def copy_aside(
    source: Tensor,
    target: Tensor,
    written: StreamEvent,
    free: StreamEvent,
    transfers: TransferEngine,
    timeline: Timeline,
) -> tuple[StreamEvent, StreamEvent]:
    """Copy between cards while both go on computing. Returns when the source has been read, and the target filled.

    Such a copy is a barrier between the cards' current streams, so each direction has a pair of streams of its own.
    """
    origin = source.device
    card = target.device
    sending, receiving = (backend.side_stream(end, f"{origin} to {card}") for end in (origin, card))
    with labelled(f"activations to {card}"), backend.using(sending, receiving):
        written.make_wait(sending)
        free.make_wait(receiving)
        start = None
        if timeline.recordings:
            written.make_wait(receiving)
            start = StreamEvent(receiving, timed=True)
        transfers.copy(source, target, non_blocking=CPU not in (origin, card))
        read = StreamEvent(sending)
        landed = StreamEvent(receiving, timed=start is not None)
    if start:
        timeline.add(Span(f"activations from {origin}", "activations", card, start, landed))
    return read, landed


class Mesh:
    """The cards of this process, each with ``slices`` consecutive parts. A single site is wherever a tensor is."""

    def __init__(
        self, cards: Sequence[torch.device], slices: int, transfers: TransferEngine, timeline: Timeline
    ) -> None:
        self.cards = list(cards)
        self.slices = slices
        self.size = len(cards)
        self.home = 0  # the site of plain tensors
        self.local: Sequence[int] = range(self.size)  # the sites of this process
        self.homes: Sequence[int] = (0,)  # those of all processes
        self._transfers = transfers
        self._timeline = timeline
        self._in_flight: dict[int, object] = {}

    def site_of(self, part: int) -> int:
        return part // self.slices

    def card(self, site: int, home: torch.device) -> torch.device:
        return home if site == self.home else self.cards[site]

    @property
    def speed(self) -> float:
        """The speed of the link between sites, in bytes a second. It is the same in every process."""
        return self._transfers.speed(self.cards[0], self.cards[-1]) or DeviceSpec.link

    def send(self, messages: Sequence[Message], home: torch.device, overlap: bool = False) -> Arrivals:
        """Send the messages. With ``overlap`` the cards compute meanwhile, so edit no tensor until it has arrived."""
        tensors: list[Any] = [message.tensor for message in messages]
        leaving = [index for index, message in enumerate(messages) if message.source != message.target]
        if not overlap:
            for index in leaving:
                tensors[index] = self._transfers.move(
                    tensors[index].contiguous(), self.card(messages[index].target, home)
                )
            return lambda: tensors
        copies = []
        for index in leaving:
            source = tensors[index].contiguous()
            tensors[index] = torch.empty_like(source, device=self.card(messages[index].target, home))
            copies.append((source, tensors[index]))
        # Both ends stay referenced until their cards have waited for the copy, so no record_stream is needed.
        self._in_flight[id(copies)] = copies
        ready = {card: backend.now(card) for card in {tensor.device for pair in copies for tensor in pair}}
        events = [
            copy_aside(source, target, ready[source.device], ready[target.device], self._transfers, self._timeline)
            for source, target in copies
        ]

        def wait() -> list[Any]:
            for pair, ends in zip(copies, events):
                for tensor, event in zip(pair, ends):
                    event.make_wait(backend.current_stream(tensor.device))
            del self._in_flight[id(copies)]
            return tensors

        return wait

    def on_all(self, flags: list[bool], home: torch.device) -> list[bool]:
        """Return, for each flag, whether it is true in every process."""
        return flags

    def drain(self) -> None:
        """Wait for copies in flight, which after a fault may still be using tensors that are about to be freed."""
        if self._in_flight:
            for card in self.cards:
                backend.synchronize(card)
            self._in_flight.clear()


class ProcessMesh(Mesh):
    """A mesh whose sites are a process group's ranks. Each computes the plain tensors itself, and sends raw bytes."""

    def __init__(
        self, group: Any, timeout: float, card: torch.device, slices: int, transfers: TransferEngine, timeline: Timeline
    ) -> None:
        super().__init__([card] * group.size(), slices, transfers, timeline)
        self.home = group.rank()
        self.local = (self.home,)
        self.homes = range(self.size)
        self._group = group
        self._timeout = timeout
        self._through_ram = distributed.get_backend(group) == "gloo"

    @property
    def speed(self) -> float:
        return DeviceSpec.link

    def send(self, messages: Sequence[Message], home: torch.device, overlap: bool = False) -> Arrivals:
        tensors: list[Any] = [message.tensor if message.target == self.home else None for message in messages]
        leaving = [(index, message) for index, message in enumerate(messages) if message.source != message.target]
        if not leaving:
            return lambda: tensors
        outgoing = sorted((each for _, each in leaving if each.source == self.home), key=lambda each: each.target)
        incoming = sorted((each for each in leaving if each[1].target == self.home), key=lambda each: each[1].source)
        sent_sizes = [sum(_nbytes(each) for each in outgoing if each.target == rank) for rank in self.homes]
        sizes = [sum(_nbytes(each) for _, each in incoming if each.source == rank) for rank in self.homes]
        sent = torch.empty(sum(sent_sizes), dtype=torch.uint8, device=CPU if self._through_ram else self.cards[0])
        for flat, message in zip(sent.split(list(map(_nbytes, outgoing))) if outgoing else (), outgoing):
            assert message.tensor is not None
            _unpacked(flat, message).copy_(message.tensor)
        received = sent.new_empty(sum(sizes))
        self._transfers.count(home, "other ranks", len(sent))
        work = self._guarded(
            lambda: distributed.all_to_all_single(received, sent, sizes, sent_sizes, self._group, async_op=True)
        )

        def wait() -> list[Any]:
            # Given a timeout, NCCL holds up the host; without one, only the stream, and its own timeout applies.
            timeout = [datetime.timedelta(seconds=self._timeout)] if self._through_ram else []
            self._guarded(lambda: work.wait(*timeout))
            flats = received.to(home).split([_nbytes(message) for _, message in incoming]) if incoming else ()
            for flat, (index, message) in zip(flats, incoming):
                tensors[index] = _unpacked(flat, message)
            return tensors

        return wait

    def on_all(self, flags: list[bool], home: torch.device) -> list[bool]:
        own = torch.tensor(flags, dtype=torch.bool, device=CPU)
        messages = [
            Message(own if source == self.home else None, source, target, (len(flags),), torch.bool)
            for source in self.homes
            for target in self.homes
        ]
        return torch.stack([each for each in self.send(messages, CPU)() if each is not None]).all(0).tolist()

    def _guarded(self, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except RuntimeError as error:
            raise HookParallelError(
                f"Rank {self.home} lost an exchange ({summary(error)}). Another rank has died, raised, or been silent "
                f"for {self._timeout:g} s. The process group cannot be used again; restart the job."
            ) from error


def _nbytes(message: Message) -> int:
    """Return a message's size, padded so that the next is aligned for any dtype."""
    return round_up(math.prod(message.size) * message.dtype.itemsize, 16)


def _unpacked(flat: Tensor, message: Message) -> Tensor:
    return flat.view(message.dtype)[: math.prod(message.size)].view(message.size)
