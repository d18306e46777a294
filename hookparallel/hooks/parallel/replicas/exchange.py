"""Exchanging keys and values between the threads of replicas."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....devices import backend
from ....devices.backend import StreamEvent
from ....errors import HookParallelError, Stopped
from ....placement.machine import DeviceSpec
from ....placement.token_plans import head_groups
from ....sharding.mesh import copy_aside
from ....sharding.rules.attention import Kernel
from ....utils import torch_compat
from ....utils.sizes import apportion, ranges
from ...modes import HookMode
from ...registration import Services

Pending = Callable[[], list[Tensor]]  # waits, and returns a tensor from each rank

_POLL = 0.2  # seconds; no hook runs when the caller is interrupted, so nobody may be left to end its turn
Attend = Callable[[Kernel, Tensor, Tensor, Tensor, Tensor | None], Tensor]

_thread = threading.local()

Early = tuple[Pending, list[int]]  # an exchange of the last tokens' values that is under way, and each rank's count


class Mailboxes:
    """The queues through which each thread of a token split offers a tensor, for the others to pull by plain copies."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        timeout: float,
        services: Services,
        on_stop: Callable[[int], BaseException],
    ) -> None:
        """Make the queues. ``on_stop`` gives the error that a rank raises when it is stopped."""
        self.devices = devices
        self.services = services
        self._timeout = timeout
        self._on_stop = on_stop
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
        """Begin a call. With ``takes_turns``, one rank at a time runs, until it must wait at an exchange."""
        if takes_turns:
            self._baton = queue.SimpleQueue()
            self._holder = 0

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
        device = self.devices[rank]
        peers = [peer for peer in range(len(self.devices)) if peer != rank]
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
        read, landed = copy_aside(source, target, written, allocated, self.services.transfers, self.services.timeline)
        self._boxes["receipt", rank, peer].put(read)
        return landed


def exchanging_attention() -> Attend | None:
    """Return what a host's attention override calls instead of its kernel, if this thread's attention is redirected."""
    redirect = getattr(_thread, "redirect", None)
    return redirect.from_host if redirect and redirect.is_live() else None


class Redirect(HookMode):
    """Sends attention to ``attend`` while it is on: that of a host's override and, with ``sdpa``, torch's too."""

    def __init__(self, attend: Attend, is_live: Callable[[], bool], sdpa: bool = True) -> None:
        super().__init__(is_live)
        self._attend = attend
        self._sdpa = sdpa

    @property
    def is_on(self) -> bool:
        return getattr(_thread, "redirect", None) is self

    def switch(self, on: bool) -> None:
        if on or self.is_on:
            _thread.redirect = self if on else None
        super().switch(on and self._sdpa)

    def from_host(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        self.switch(False)  # the host's kernel may well be torch's
        try:
            return self._attend(kernel, query, key, value, mask)
        finally:
            self.switch(True)

    @torch_compat.never_compile
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Pass all but attention on. torch.compile looks through this, so only attention breaks a block's graph."""
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.is_on and self.is_live()):
            return function(*args, **kwargs)
        given = {**dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args)), **kwargs}
        if given.get("is_causal") or given.get("dropout_p"):
            raise HookParallelError(
                "Causal attention and attention with dropout cannot be split by a token plan. Leave it out."
            )
        scale = given.get("scale")
        grouped = given.get("enable_gqa", False)

        def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            return function(query, key, value, mask, scale=scale, enable_gqa=grouped and key.shape[1] < query.shape[1])

        return self._attend(kernel, given["query"], given["key"], given["value"], given.get("attn_mask"))


@dataclass
class Exchange:
    """The exchanges of one call of one block, on one rank."""

    mailboxes: Mailboxes
    rank: int
    segments: list[list[int]]  # for each run of tokens that attention joins, each rank's count
    overlap: bool

    def __post_init__(self) -> None:
        self.counts = [sum(counts) for counts in zip(*self.segments)]

    def attend(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, early: Early | None
    ) -> Tensor:
        if query.dim() != 4 or {query.shape[2], key.shape[2]} != {self.counts[self.rank]}:
            raise HookParallelError(
                f"Attention got queries {tuple(query.shape)} and keys {tuple(key.shape)}, where self-attention over "
                f"{self.counts[self.rank]} tokens was expected. The token plan does not fit it; leave that out."
            )
        return self._attend(kernel, query, key, value, None if mask is None else self._key_mask(mask), early)

    def gather(self, tensor: Tensor, counts: Sequence[int], axis: int) -> Pending:
        shapes = [(*tensor.shape[:axis], count, *tensor.shape[axis + 1 :]) for count in counts]
        return self.mailboxes.all_gather(self.rank, tensor, shapes)

    def _in_order(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        """Join the ranks' tokens in the unsplit model's order, so that a mask over them applies as it is."""
        split = [piece.split([counts[peer] for counts in self.segments], axis) for peer, piece in enumerate(pieces)]
        return torch.cat([part for segment in zip(*split) for part in segment], axis)

    def _key_mask(self, mask: Tensor) -> Tensor:
        mask = mask[(None,) * (4 - mask.dim())]
        if mask.shape[2] > 1 and mask.stride(2):
            raise HookParallelError(
                f"The attention mask {tuple(mask.shape)} differs from query to query, and only a mask over keys can be "
                "split by a token plan. Leave it out."
            )
        mask = mask[:, :, :1]
        if mask.shape[3] == self.counts[self.rank]:
            mask = self._in_order(self.gather(mask, self.counts, 3)(), 3)
        return mask

    def _attend(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, early: Early | None
    ) -> Tensor:
        """Attend to all ranks' keys and values. They travel in groups of heads, each while the one before computes."""
        late = [count - sent for count, sent in zip(self.counts, early[1])] if early else self.counts
        sizes = [(keys * key.shape[3], values * value.shape[3]) for keys, values in zip(self.counts, late)]
        lengths = list(map(sum, sizes))
        batch, heads = key.shape[:2]
        seconds = batch * heads * max(lengths) * key.itemsize / self.mailboxes.speed
        groups = ranges(apportion(heads, [1] * (head_groups(seconds, heads) if self.overlap else 1)))
        unsent = value[:, :, : late[self.rank]]
        messages = (torch.cat([key[:, some].flatten(2), unsent[:, some].flatten(2)], 2) for some in groups)
        exchanges = [self.gather(message, lengths, 2) for message in messages]
        sent_early = early[0]() if early else None
        results = []
        repeats = query.shape[1] // heads
        for some in groups:
            keys = [key[:, some]] * len(sizes)
            values = [value[:, some]] * len(sizes)
            for peer, message in enumerate(exchanges.pop(0)()):
                if peer == self.rank:
                    continue
                flat_keys, flat_values = message.split(sizes[peer], 2)
                keys[peer] = flat_keys.unflatten(2, (self.counts[peer], key.shape[3])).to(key.dtype)
                values[peer] = flat_values.unflatten(2, (late[peer], value.shape[3])).to(value.dtype)
                if sent_early:
                    values[peer] = torch.cat([values[peer], sent_early[peer][:, some]], 2)
            whole = [self._in_order(pieces, 2) for pieces in (keys, values)]
            if repeats > 1:
                whole = [tensor.repeat_interleave(repeats, dim=1) for tensor in whole]
            own = slice(some.start * repeats, some.stop * repeats)
            own_mask = mask[:, own] if mask is not None and mask.shape[1] > 1 else mask
            results.append(kernel(query[:, own], whole[0], whole[1], own_mask).to(query.dtype))
        return torch.cat(results, 1) if len(results) > 1 else results[0]
