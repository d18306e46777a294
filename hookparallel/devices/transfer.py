"""Copies between devices: counted, and staged through RAM where a link between cards is not trusted."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections import Counter
from collections.abc import Iterable

import torch
import wrapt
from torch import Tensor

from ..errors import summary
from ..events import Events
from ..utils import torch_compat
from . import backend, links
from .links import CardLink, CardLinks, Pin, StagingRing

_PROBE_BYTES = 1 << 20
SPAN_LIMIT = 16  # a view keeps its strides while that moves at most this many times its own bytes


Link = tuple[object, object]  # from where to where


class TransferEngine:
    """Makes one model's copies. A link between two cards is tested before its first use."""

    def __init__(self, events: Events, known: CardLinks) -> None:
        self.moved: Counter[Link] = Counter()
        self.any_staged = False
        self._probe_bytes = _PROBE_BYTES
        self._events = events
        self._links = known
        self._rings: dict[tuple[torch.device, torch.device], StagingRing] = {}  # for each direction that has one
        self._counting = threading.Lock()

    def verify(self, among: Iterable[torch.device], model_bytes: int) -> set[tuple[str, str]]:
        """Test each link. Returns the pairs, in both orders, whose copies go through RAM."""
        self._probe_bytes = min(_PROBE_BYTES, model_bytes // 64)  # so that it stays within a small model's budgets
        staged = [(str(a), str(b)) for a, b in itertools.combinations(among, 2) if not self.is_direct(a, b)]
        return {*staged, *((b, a) for a, b in staged)}

    def choose_routes(self, computing: Iterable[torch.device], model_bytes: int, pin: Pin) -> None:
        """Between cards that trade activations, copy through pinned RAM where that is the only or the faster way."""
        ring_of = functools.cache(lambda card: StagingRing.of_at_most(model_bytes // 64, pin))
        self._rings = {}
        for first, second in itertools.combinations(filter(backend.has_streams, computing), 2):
            link = self._links.get(frozenset((first, second)))
            if link and link.staged is None and (ring := ring_of(first)):
                try:
                    links.time_routes(link, first, second, ring)
                except RuntimeError as error:
                    what = f"the routes from {first} to {second}"
                    self._events.emit("probe_failed", once=(first, second), what=what, reason=summary(error))
            if link and link.is_staged:
                self._stage(link, (first, second), ring_of(first), ring_of(second))

    def _stage(self, link: CardLink, pair: tuple[torch.device, torch.device], *rings: StagingRing | None) -> None:
        self._rings.update({way: ring for way, ring in zip((pair, pair[::-1]), rings) if ring})
        if not all(rings):
            reason = "no pinned RAM is left for copies between the cards"
            self._events.emit("no_overlap", once=pair, device=str(pair[1]), reason=reason)
        elif link.fault is None:
            self._events.emit("link_rerouted", once=pair, source=str(pair[0]), target=str(pair[1]))

    def forget_routes(self) -> None:
        self._rings = {}

    def speed(self, source: torch.device, target: torch.device) -> float | None:
        link = self._links.get(frozenset((source, target)))
        return link.speed if link else None

    def is_direct(self, source: torch.device, target: torch.device) -> bool:
        """Whether a plain copy can be trusted."""
        if source == target or backend.CPU in (source, target):
            return True
        pair = frozenset((source, target))
        if pair not in self._links:
            self._probe(source, target)
        fault = self._links[pair].fault if pair in self._links else ""
        if fault is None:
            return True
        self.any_staged = True
        if fault:
            self._events.emit("link_staged", once=pair, source=str(source), target=str(target), reason=fault)
        return False

    @wrapt.synchronized
    def _probe(self, source: torch.device, target: torch.device) -> None:
        try:
            intact = all(links.arrives(*way, self._probe_bytes) for way in ((source, target), (target, source)))
            fault = None if intact else "a test copy arrived corrupted"
        except Exception as error:
            if backend.is_out_of_memory(error):
                # That says nothing about the link. This one copy goes through RAM, and the next tests it again.
                what = f"the link from {source} to {target}"
                self._events.emit("probe_failed", once=(source, target), what=what, reason=summary(error))
                return
            fault = f"a test copy failed ({summary(error)})"
        self._links[frozenset((source, target))] = CardLink(fault)
        if fault is None:
            self._events.emit("link_verified", source=str(source), target=str(target))

    def count(self, source: object, target: object, nbytes: int) -> None:
        with self._counting:
            self.moved[source, target] += nbytes

    def copy(self, source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> None:
        origin = source.device
        destination = target.device
        if self._rings and (ring := self._rings.get((origin, destination))) and _are_like_bytes(source, target):
            ring.copy(bytes_of(source), bytes_of(target), self.speed(origin, destination) or math.inf)
            self.count(origin, backend.CPU, target.nbytes)
            self.count(backend.CPU, destination, target.nbytes)
            return
        if not self.is_direct(origin, destination):
            self.copy(self.move(source, backend.CPU), target)
            return
        target.copy_(source, non_blocking=non_blocking)
        if origin != destination:
            self.count(origin, destination, target.nbytes)

    def overwrite(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Copy into a tensor that already exists, whichever mode it was made in."""
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            self.copy(compact(source), compact(target))

    def move(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return a copy on the device. It keeps the strides, since kernels, and so a result's last bits, go by them.

        It is no inference tensor, so that its version shows edits.
        """
        origin = tensor.device
        is_plain = tensor.is_contiguous() and origin != device and not tensor.requires_grad
        if is_plain and not self._rings and self.is_direct(origin, device):
            with torch_compat.inference_mode(False):
                copy = tensor.to(device)
            self.count(origin, device, copy.nbytes)
            return copy
        elements = span(tensor)
        dense = _is_dense(tensor)
        if not dense and elements > SPAN_LIMIT * tensor.numel():
            tensor = tensor.contiguous()
            dense = True
        source = tensor if dense else tensor.as_strided((elements,), (1,))
        with torch_compat.inference_mode(False):
            copy = torch.empty_strided(source.shape, source.stride(), dtype=tensor.dtype, device=device)
        self.copy(source, copy)
        if dense:
            return copy
        with torch.inference_mode(False):
            return copy.as_strided(tensor.shape, tensor.stride())


def span(tensor: torch.Tensor) -> int:
    """Return the number of elements from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def _is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill their span. A count would not tell: gaps and repeats may make up for each other."""
    step = 1
    for stride, size in sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape) if size > 1):
        if stride != step:
            return not tensor.numel()
        step *= size
    return True


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view without the repeats of an expanded tensor, which cannot be written to."""
    if 0 not in tensor.stride() or not tensor.numel():
        return tensor
    return tensor.as_strided(
        [size if step else 1 for size, step in zip(tensor.shape, tensor.stride())], tensor.stride()
    )


def is_raw(tensor: Tensor) -> bool:
    """Whether its bytes are all there is to it."""
    is_plain = (
        type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    )
    return is_plain and tensor.numel() > 0 and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


def _are_like_bytes(source: Tensor, target: Tensor) -> bool:
    if not (is_raw(source) and is_raw(target)) or (source.dtype, source.shape) != (target.dtype, target.shape):
        return False
    both_contiguous = source.is_contiguous() and target.is_contiguous()
    return both_contiguous or (source.stride() == target.stride() and _is_dense(source))


def same_bytes(first: Tensor, second: Tensor) -> bool:
    return torch.equal(bytes_of(first.contiguous()).cpu(), bytes_of(second.contiguous()).cpu())


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
