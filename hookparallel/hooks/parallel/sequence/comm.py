"""The two transports of a token split, behind one interface: every rank sends one tensor to every other."""

from __future__ import annotations

import datetime
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, distributed

from ....devices import backend
from ....devices.backend import CPU, StreamEvent
from ....devices.trace import Span, labelled
from ....devices.transfer import TransferEngine
from ....errors import HookParallelError, Stopped, summary
from ....placement.machine import DeviceSpec
from ...registration import Services
from ..replicate import Finished

Pending = Callable[[], list[Tensor]]  # waits, and returns a tensor from each rank

_KINDS = ("offer", "receipt", "word", "next")


class Comm(Protocol):
    rank: int
    speed: float  # bytes a second, and the same on every rank

    def start(self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Pending:
        """Begin to send ``outgoing[rank]`` to each rank, and to receive a tensor of ``shapes[rank]`` from each."""

    def tell(self, message: Any) -> list[Any]:
        """Returns what each rank has told the others."""

    def announce(self, goes_on: bool) -> None:
        """By the first rank: whether it has come to another block, or needs the others no more."""

    def follow(self) -> None:
        """By the others, after a block. Threads end here once the first needs them no more."""


class Mailboxes:
    """Ranks that are threads of one process. Each pulls its tensors with plain copies between cards."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        timeout: float,
        services: Services,
        on_stop: Callable[[int], BaseException],
    ) -> None:
        """``on_stop`` gives the error that a rank raises when it is stopped."""
        self.devices, self.timeout, self.services, self._on_stop = devices, timeout, services, on_stop
        self._pairs = list(itertools.permutations(range(len(devices)), 2))
        # A copy between cards is a barrier between their current streams, so each direction has a pair of its own.
        self.streams = {
            (a, b): [backend.side_stream(devices[end], f"{devices[a]} to {devices[b]}") for end in (a, b)]
            for a, b in self._pairs
        }
        self.in_flight: dict[int, object] = {}
        self.reset()

    def reset(self) -> None:
        if self.in_flight:  # after a fault, copies may still be using these tensors
            for device in self.devices:
                backend.synchronize(device)
            self.in_flight.clear()
        self._boxes: dict[tuple[str, int, int], queue.SimpleQueue[Any]] = {
            (kind, *pair): queue.SimpleQueue() for kind in _KINDS for pair in self._pairs
        }

    def abort(self, sender: int | None = None) -> None:
        """Stop whoever waits for this rank, or for any."""
        for (_, origin, _), box in self._boxes.items():
            if sender in (None, origin):
                box.put(Stopped)

    def post(self, kind: str, sender: int, receiver: int, message: object) -> None:
        self._boxes[kind, sender, receiver].put(message)

    def take(self, kind: str, sender: int, receiver: int) -> Any:
        box = self._boxes[kind, sender, receiver]
        try:
            message = box.get(timeout=min(self.timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            raise HookParallelError(
                f"{self.devices[receiver]} waited {self.timeout:g} s for {self.devices[sender]} at an exchange. "
                "It is stuck or took another path through the model; if it is only slow, raise timeout=."
            ) from None
        if message is Stopped:
            box.put(Stopped)
            raise self._on_stop(receiver)
        return message


class ThreadComm:
    """One rank's end of the ``Mailboxes``."""

    def __init__(self, mailboxes: Mailboxes, rank: int) -> None:
        self._mailboxes, self.rank = mailboxes, rank
        self._peers = [peer for peer in range(len(mailboxes.devices)) if peer != rank]
        self.speed = mailboxes.services.transfers.speed(mailboxes.devices[0], mailboxes.devices[-1]) or DeviceSpec.link

    def tell(self, message: Any) -> list[Any]:
        for peer in self._peers:
            self._mailboxes.post("word", self.rank, peer, message)
        heard = {peer: self._mailboxes.take("word", peer, self.rank) for peer in self._peers}
        return [heard.get(rank, message) for rank in range(len(heard) + 1)]

    def announce(self, goes_on: bool) -> None:
        for peer in self._peers:
            self._mailboxes.post("next", self.rank, peer, goes_on)

    def follow(self) -> None:
        if self.rank and not self._mailboxes.take("next", 0, self.rank):
            raise Finished

    def start(self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Pending:
        mailboxes, rank, device = self._mailboxes, self.rank, self._mailboxes.devices[self.rank]
        sent = {peer: outgoing[peer].contiguous() for peer in self._peers}
        incoming = [
            outgoing[rank] if peer == rank else outgoing[rank].new_empty(shape) for peer, shape in enumerate(shapes)
        ]
        # Both ends stay referenced until this rank's stream has waited for the copies, so no record_stream is needed.
        mailboxes.in_flight[id(incoming)] = sent, incoming
        ready = backend.now(device)
        for peer in self._peers:
            mailboxes.post("offer", rank, peer, (sent[peer], ready))
        landed = [self._pull(peer, incoming[peer], ready) for peer in self._peers]
        landed += [mailboxes.take("receipt", peer, rank) for peer in self._peers]

        def wait() -> list[Tensor]:
            stream = backend.current_stream(device)
            for event in landed:
                event.make_wait(stream)
            del mailboxes.in_flight[id(incoming)]
            return incoming

        return wait

    def _pull(self, peer: int, target: Tensor, allocated: StreamEvent) -> StreamEvent:
        mailboxes, services = self._mailboxes, self._mailboxes.services
        source, written = mailboxes.take("offer", peer, self.rank)
        if source.shape != target.shape:
            raise HookParallelError(
                f"{source.device} sent {tuple(source.shape)} where {target.device} expected {tuple(target.shape)}. "
                "The token plan does not fit this model."
            )
        sending, receiving = mailboxes.streams[peer, self.rank]
        with labelled(f"exchange to {target.device}"), backend.using(sending, receiving):
            written.make_wait(sending)
            allocated.make_wait(receiving)
            start = StreamEvent(receiving, timed=True) if services.tracer.recordings else None
            services.transfers.copy(source, target, non_blocking=CPU not in (source.device, target.device))
            landed = StreamEvent(receiving, timed=start is not None)
            mailboxes.post("receipt", self.rank, peer, StreamEvent(sending))
        if start:
            services.tracer.add(Span(f"exchanges with {source.device}", "exchange", target.device, start, landed))
        return landed


class ProcessGroupComm:
    """Ranks that are processes, over ``torch.distributed``. Tensors travel as bytes, since gloo lacks fp8."""

    def __init__(self, group: Any, timeout: float, transfers: TransferEngine) -> None:
        self._group, self._timeout, self._transfers = group, timeout, transfers
        self.rank: int = group.rank()
        self.speed = DeviceSpec.link
        self._through_ram = distributed.get_backend(group) == "gloo"

    def tell(self, message: Any) -> list[Any]:
        told = [None] * self._group.size()
        self._guarded(lambda: distributed.all_gather_object(told, message, self._group))
        return told

    def announce(self, goes_on: bool) -> None:
        """Every process wants the result, so each runs to the end."""

    def follow(self) -> None:
        """See ``announce``."""

    def start(self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Pending:
        own = outgoing[self.rank]
        parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in outgoing]
        sizes = [torch.Size(shape).numel() * own.element_size() for shape in shapes]
        parts[self.rank], sizes[self.rank] = parts[self.rank][:0], 0
        sent = torch.cat(parts).to(CPU if self._through_ram else own.device)
        received = sent.new_empty(sum(sizes))
        self._transfers.count(own.device, "other ranks", len(sent))
        work = self._guarded(
            lambda: distributed.all_to_all_single(
                received, sent, sizes, list(map(len, parts)), self._group, async_op=True
            )
        )

        def wait() -> list[Tensor]:
            # Given a timeout, NCCL holds up the host; without one, only the stream, and its own timeout applies.
            timeout = [datetime.timedelta(seconds=self._timeout)] if self._through_ram else []
            self._guarded(lambda: work.wait(*timeout))
            pieces = zip(received.to(own.device).split(sizes), shapes)
            return [
                own if peer == self.rank else flat.view(own.dtype).view(shape)
                for peer, (flat, shape) in enumerate(pieces)
            ]

        return wait

    def _guarded(self, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except RuntimeError as error:
            raise HookParallelError(
                f"Rank {self.rank} lost an exchange ({summary(error)}). Another rank has died, raised, or been silent "
                f"for {self._timeout:g} s. The process group cannot be used again; restart the job."
            ) from error
