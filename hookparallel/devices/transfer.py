"""Copies between devices: counted, and staged through RAM where a link between cards is not trusted."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Iterable

import torch
import wrapt
from torch import Tensor

from ..errors import summary
from ..events import Events
from ..utils import torch_compat
from . import backend

_PROBE_BYTES = 1 << 20
_SPAN_LIMIT = 16  # a slice keeps its strides while that moves at most this many times its own bytes


Link = tuple[object, object]  # from where to where
LinkFaults = dict[frozenset[torch.device], str | None]  # for each pair of cards that was tested; None if it works


class TransferEngine:
    """Makes one model's copies. A link between two cards is tested before its first use."""

    def __init__(self, events: Events, links: LinkFaults) -> None:
        self.moved: Counter[Link] = Counter()
        self.any_staged = False
        self._probe_bytes = _PROBE_BYTES
        self._events, self._links = events, links
        self._counting = threading.Lock()

    def verify(self, among: Iterable[torch.device], model_bytes: int) -> set[tuple[str, str]]:
        """Test each link. Returns the pairs, in both orders, whose copies go through RAM."""
        self._probe_bytes = min(_PROBE_BYTES, model_bytes // 64)  # so that it stays within a small model's budgets
        staged = [(str(a), str(b)) for a, b in itertools.combinations(among, 2) if not self.is_direct(a, b)]
        return {*staged, *((b, a) for a, b in staged)}

    def is_direct(self, source: torch.device, target: torch.device) -> bool:
        if source == target or backend.CPU in (source, target):
            return True
        pair = frozenset((source, target))
        if pair not in self._links:
            self._probe(source, target)
        fault = self._links.get(pair, "")
        if fault is None:
            return True
        self.any_staged = True
        if fault:
            self._events.emit("link_staged", once=pair, source=str(source), target=str(target), reason=fault)
        return False

    @wrapt.synchronized
    def _probe(self, source: torch.device, target: torch.device) -> None:
        try:
            intact = _arrives(source, target, self._probe_bytes) and _arrives(target, source, self._probe_bytes)
            fault = None if intact else "a test copy arrived corrupted"
        except torch.OutOfMemoryError as error:
            # That says nothing about the link. This one copy goes through RAM, and the next tests it again.
            what = f"the link from {source} to {target}"
            self._events.emit("probe_failed", once=(source, target), what=what, reason=summary(error))
            return
        except Exception as error:
            fault = f"a test copy failed ({summary(error)})"
        self._links[frozenset((source, target))] = fault
        if fault is None:
            self._events.emit("link_verified", source=str(source), target=str(target))

    def count(self, source: object, target: object, nbytes: int) -> None:
        with self._counting:
            self.moved[source, target] += nbytes

    def copy(self, source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> None:
        origin, destination = source.device, target.device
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
        """A copy with the same strides, since kernels, and so the last bits of a result, depend on them.

        It is no inference tensor, so that its version shows edits.
        """
        origin = tensor.device
        if tensor.is_contiguous() and origin != device and not tensor.requires_grad and self.is_direct(origin, device):
            with torch_compat.inference_mode(False):
                copy = tensor.to(device)
            self.count(origin, device, copy.nbytes)
            return copy
        elements = span(tensor)
        dense = elements == tensor.numel()
        if not dense and elements > _SPAN_LIMIT * tensor.numel():
            tensor, dense = tensor.contiguous(), True
        source = tensor if dense else tensor.as_strided((elements,), (1,))
        with torch_compat.inference_mode(False):
            copy = torch.empty_strided(source.shape, source.stride(), dtype=tensor.dtype, device=device)
        self.copy(source, copy)
        if dense:
            return copy
        with torch.inference_mode(False):
            return copy.as_strided(tensor.shape, tensor.stride())


def span(tensor: torch.Tensor) -> int:
    """The number of elements from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of an expanded tensor, which cannot be written to."""
    if 0 not in tensor.stride() or not tensor.numel():
        return tensor
    return tensor.as_strided(
        [size if step else 1 for size, step in zip(tensor.shape, tensor.stride())], tensor.stride()
    )


def _arrives(source: torch.device, target: torch.device, nbytes: int) -> bool:
    room = min(backend.memory(source)[0], backend.memory(target)[0])
    generator = torch.Generator()
    generator.seed()  # fresh data, since memory that an earlier probe filled would pass for a working link
    size = max(64, min(nbytes, room // 16))
    sent = torch.randint(1, 256, (size,), dtype=torch.uint8, generator=generator, device=backend.CPU)
    return torch.equal(sent.to(source).to(target).cpu(), sent)


def same_bytes(first: Tensor, second: Tensor) -> bool:
    return torch.equal(bytes_of(first.contiguous()).cpu(), bytes_of(second.contiguous()).cpu())


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
