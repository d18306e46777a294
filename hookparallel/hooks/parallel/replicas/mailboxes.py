"""How the threads of a token split hand each other tensors: every rank sends one to every other."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....devices import backend
from ....devices.backend import StreamEvent
from ....errors import HookParallelError, Stopped
from ....placement.machine import DeviceSpec
from ....sharding.mesh import copy_aside
from ...registration import Services

Pending = Callable[[], list[Tensor]]  # waits, and returns a tensor from each rank

_POLL = 0.2  # seconds; no hook runs when the caller is interrupted, so nobody may be left to end its turn


class Mailboxes:
    """Each rank pulls its tensors with plain copies between cards."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        timeout: float,
        services: Services,
        on_stop: Callable[[int], BaseException],
    ) -> None:
        """``on_stop`` gives the error that a rank raises when it is stopped."""
        self.devices, self.services, self._timeout, self._on_stop = devices, services, timeout, on_stop
        self.speed = services.transfers.speed(devices[0], devices[-1]) or DeviceSpec.link  # in bytes a second
        self._in_flight: dict[int, object] = {}
        self.reset()

    def reset(self) -> None:
        if self._in_flight:  # after a fault, copies may still be using these tensors
            for device in self.devices:
                backend.synchronize(device)
            self._in_flight.clear()
        pairs = itertools.permutations(range(len(self.devices)), 2)
        self._boxes: dict[tuple[str, int, int], queue.SimpleQueue[Any]] = {
            (kind, *pair): queue.SimpleQueue() for pair in pairs for kind in ("offer", "receipt")
        }
        self._baton: queue.SimpleQueue[None] | None = None  # if ranks take turns: whoever takes its one item may run
        self._holder: int | None = None

    def begin(self, takes_turns: bool) -> None:
        """With ``takes_turns``, one rank at a time runs the model's code, until it must wait at an exchange."""
        if takes_turns:
            self._baton, self._holder = queue.SimpleQueue(), 0

    def take_turn(self, rank: int) -> None:
        for _ in range(int(self._timeout / _POLL) + 1):  # after that it goes on anyway, and the exchange times out
            with contextlib.suppress(queue.Empty):
                if baton := self._baton:
                    baton.get(timeout=_POLL)
                    self._holder = rank
                return

    def end_turn(self, rank: int) -> None:
        if (baton := self._baton) and self._holder == rank:
            self._holder = None
            baton.put(None)

    def abort(self, sender: int | None = None) -> None:
        """Stop whoever waits for this rank, or for any."""
        if sender is None:
            self._baton = None
        for (_, origin, _), box in self._boxes.items():
            if sender in (None, origin):
                box.put(Stopped)

    def _take(self, kind: str, sender: int, receiver: int) -> Any:
        box = self._boxes[kind, sender, receiver]
        self.end_turn(receiver)
        try:
            message = box.get(timeout=min(self._timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            raise HookParallelError(
                f"{self.devices[receiver]} waited {self._timeout:g} s for {self.devices[sender]} at an exchange. "
                "It is stuck or took another path through the model; if it is only slow, raise timeout=."
            ) from None
        if message is Stopped:
            box.put(Stopped)
            raise self._on_stop(receiver)
        self.take_turn(receiver)
        return message

    def all_gather(self, rank: int, tensor: Tensor, shapes: Sequence[Sequence[int]]) -> Pending:
        """Begin to send this rank's tensor to the others, and to receive one of ``shapes[peer]`` from each."""
        device, peers = self.devices[rank], [peer for peer in range(len(self.devices)) if peer != rank]
        sent = tensor.contiguous()
        incoming = [tensor if peer == rank else tensor.new_empty(shape) for peer, shape in enumerate(shapes)]
        # Both ends stay referenced until this rank's stream has waited for the copies, so no record_stream is needed.
        self._in_flight[id(incoming)] = sent, incoming
        ready = backend.now(device)
        for peer in peers:
            self._boxes["offer", rank, peer].put((sent, ready))
        landed = [self._pull(rank, peer, incoming[peer], ready) for peer in peers]
        landed += [self._take("receipt", peer, rank) for peer in peers]

        def wait() -> list[Tensor]:
            for event in landed:
                event.make_wait(backend.current_stream(device))
            del self._in_flight[id(incoming)]
            return incoming

        return wait

    def _pull(self, rank: int, peer: int, target: Tensor, allocated: StreamEvent) -> StreamEvent:
        source, written = self._take("offer", peer, rank)
        if source.shape != target.shape:
            raise HookParallelError(
                f"{source.device} sent {tuple(source.shape)} where {target.device} expected {tuple(target.shape)}. "
                "The token plan does not fit this model."
            )
        read, landed = copy_aside(source, target, written, allocated, self.services.transfers, self.services.tracer)
        self._boxes["receipt", rank, peer].put(read)
        return landed
