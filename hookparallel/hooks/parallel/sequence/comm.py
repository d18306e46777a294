"""The two transports of a token split, behind one interface: every lane sends one tensor to every other."""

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
from ....devices.backend import CPU, Moment
from ....devices.trace import Span, labelled
from ....errors import HookParallelError, summary
from ...context import Context
from ..worker import Stopped

Pending = Callable[[], list[Tensor]]  # waits, and returns a tensor from each lane


class Transport(Protocol):
    rank: int

    def start(self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Pending:
        """Begin to send ``outgoing[lane]`` to each lane, and to receive a tensor of ``shapes[lane]`` from each."""


class Switchboard:
    """Lanes that are threads of one process. Each pulls its tensors with plain copies between cards."""

    def __init__(self, lanes: Sequence[torch.device], timeout: float, context: Context) -> None:
        self.lanes, self.timeout, self.context = lanes, timeout, context
        self._pairs = list(itertools.permutations(range(len(lanes)), 2))
        # A copy between cards is a barrier between their current streams, so each direction has a pair of its own.
        self.streams = {
            (a, b): [backend.side_stream(lanes[end], f"{lanes[a]} to {lanes[b]}") for end in (a, b)]
            for a, b in self._pairs
        }
        self.on_stop: Callable[[int], BaseException] = lambda lane: Stopped()
        self.in_flight: dict[int, object] = {}
        self.reset()

    def reset(self) -> None:
        if self.in_flight:  # after a fault, copies may still be using these tensors
            for device in self.lanes:
                backend.synchronize(device)
            self.in_flight.clear()
        self._boxes: dict[tuple[str, int, int], queue.SimpleQueue[Any]] = {
            (kind, *pair): queue.SimpleQueue() for kind in ("offer", "receipt") for pair in self._pairs
        }

    def abort(self, sender: int | None = None) -> None:
        """Stop whoever waits for this lane, or for any."""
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
                f"{self.lanes[receiver]} waited {self.timeout:g} s for {self.lanes[sender]} at an exchange. "
                "It is stuck or took another path through the model; if it is only slow, raise timeout=."
            ) from None
        if message is Stopped:
            box.put(Stopped)
            raise self.on_stop(receiver)
        return message


class Local:
    def __init__(self, board: Switchboard, rank: int) -> None:
        self._board, self.rank = board, rank
        self._peers = [lane for lane in range(len(board.lanes)) if lane != rank]

    def start(self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Pending:
        board, rank, device = self._board, self.rank, self._board.lanes[self.rank]
        sent = {peer: outgoing[peer].contiguous() for peer in self._peers}
        incoming = [
            outgoing[rank] if lane == rank else outgoing[rank].new_empty(shape) for lane, shape in enumerate(shapes)
        ]
        # Both ends stay referenced until this lane's stream has waited for the copies, so no record_stream is needed.
        board.in_flight[id(incoming)] = sent, incoming
        ready = backend.now(device)
        for peer in self._peers:
            board.post("offer", rank, peer, (sent[peer], ready))
        landed = [self._pull(peer, incoming[peer], ready) for peer in self._peers]
        landed += [board.take("receipt", peer, rank) for peer in self._peers]

        def wait() -> list[Tensor]:
            stream = backend.current_stream(device)
            for moment in landed:
                moment.precede(stream)
            del board.in_flight[id(incoming)]
            return incoming

        return wait

    def _pull(self, peer: int, target: Tensor, allocated: Moment) -> Moment:
        board = self._board
        source, written = board.take("offer", peer, self.rank)
        if source.shape != target.shape:
            raise HookParallelError(
                f"{source.device} sent {tuple(source.shape)} where {target.device} expected {tuple(target.shape)}. "
                "The token plan does not fit this model."
            )
        sending, receiving = board.streams[peer, self.rank]
        with labelled(f"exchange to {target.device}"), backend.using(sending, receiving):
            written.precede(sending)
            allocated.precede(receiving)
            start = Moment(receiving, timed=True) if board.context.tracer.recordings else None
            board.context.links.copy(source, target, non_blocking=CPU not in (source.device, target.device))
            landed = Moment(receiving, timed=start is not None)
            board.post("receipt", self.rank, peer, Moment(sending))
        if start:
            board.context.tracer.add(Span(f"exchanges with {source.device}", "exchange", target.device, start, landed))
        return landed


class Ranks:
    """Lanes that are processes, over ``torch.distributed``. Tensors travel as bytes, since gloo lacks fp8."""

    def __init__(self, group: Any, timeout: float, context: Context) -> None:
        self._group, self._timeout, self._links = group, timeout, context.links
        self.rank: int = group.rank()
        self._through_ram = distributed.get_backend(group) == "gloo"

    def start(self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Pending:
        own = outgoing[self.rank]
        parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in outgoing]
        sizes = [torch.Size(shape).numel() * own.element_size() for shape in shapes]
        parts[self.rank], sizes[self.rank] = parts[self.rank][:0], 0
        sent = torch.cat(parts).to(CPU if self._through_ram else own.device)
        received = sent.new_empty(sum(sizes))
        self._links.count(own.device, "other ranks", len(sent))
        work = self._guarded(
            lambda: distributed.all_to_all_single(
                received, sent, sizes, list(map(len, parts)), self._group, async_op=True
            )
        )

        def wait() -> list[Tensor]:
            self._guarded(lambda: work.wait(datetime.timedelta(seconds=self._timeout)))
            pieces = zip(received.to(own.device).split(sizes), shapes)
            return [
                own if lane == self.rank else flat.view(own.dtype).view(shape)
                for lane, (flat, shape) in enumerate(pieces)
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
