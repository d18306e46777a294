"""Weights side by side in one buffer, so that one copy moves them all: at rest, and on their way to a block."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..devices import backend
from ..devices.backend import StreamEvent
from ..devices.transfer import TransferEngine, compact, span
from ..model import formats
from ..model.index import Region
from ..model.packed import is_stacked
from ..utils.sizes import aligned


def offsets_of(tensors: Sequence[Tensor]) -> tuple[list[int], int]:
    """Return where each tensor starts in a flat buffer, and the buffer's size."""
    offsets = []
    end = 0
    for tensor in tensors:
        offsets.append(end)
        end += aligned(tensor.nbytes)
    return offsets, end


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides for a copy: the tensor's own, or contiguous ones if it has gaps, as in ``Module.to``."""
    gapless = span(tensor) == compact(tensor).numel()
    return tensor.stride() if gapless else torch.empty(tensor.shape, device="meta").stride()


def view_in(flat: Tensor, offset: int, like: Tensor) -> Tensor:
    """Return a tensor like ``like`` inside a flat buffer. It has its own version, and is no inference tensor."""
    with torch.inference_mode(False):
        storage = flat.untyped_storage()
        start = int(flat.storage_offset()) + offset
        if flat.is_cpu:
            # With a storage to itself, it can be saved without the rest of the buffer.
            storage = storage[start : start + like.nbytes]
            start = 0
        empty = torch.empty(0, dtype=like.dtype, device=flat.device)
        return empty.set_(storage, start // like.element_size(), like.shape, strides_of(like))


def allocate(nbytes: int, device: torch.device, pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned)
    if pinned and not memory.is_cpu:
        raise RuntimeError(f"pinned memory is on {memory.device}, not in RAM")
    return memory


def share(memory: Tensor) -> Tensor:
    """Return the same bytes under a storage of their own, whose users and lifetime can then be told apart."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory.untyped_storage()[:])


class Piece(NamedTuple):
    """A part of a buffer that is not all in one place."""

    start: int  # in the buffer
    flat: Tensor


@dataclass(eq=False)
class FlatBuffer:
    """Weights that rest side by side, so that one copy moves them all."""

    flat: Tensor
    offsets: list[int]
    pinned: bool = False

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these tensors, and no others, still lie in the buffer as they were packed."""
        if offsets_of(tensors) != (self.offsets, len(self.flat)):
            return False
        start = self.flat.data_ptr()
        device = self.flat.device
        return all(
            (tensor.device, tensor.data_ptr(), tensor.stride()) == (device, start + offset, strides_of(tensor))
            for tensor, offset in zip(tensors, self.offsets)
            if tensor.nbytes
        )


@dataclass(eq=False)
class CopySource:
    """A stretch of a buffer, filled by one copy of a flat buffer or, without one, by a read for each region."""

    start: int
    nbytes: int
    flat_buffer: FlatBuffer | None
    regions: list[tuple[int, Region]]
    skipped: int = 0  # if it is a part of one region, the bytes before that


@dataclass(eq=False)
class CopyPlan:
    """Everything that one hooked module streams: where it is copied from, and where it lies in a buffer."""

    path: str
    experts: int = 0  # how many lie side by side in its weights
    sources: list[CopySource] = field(default_factory=list)
    offsets: dict[Region, int] = field(default_factory=dict)
    version_sources: list[Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # of its regions, with their padding
    nbytes: int = 0
    fetched_version: int = 0

    def add(self, regions: list[Region], flat_buffer: FlatBuffer | None) -> None:
        offsets, nbytes = offsets_of([region.tensor for region in regions])
        placed = [(self.nbytes + offset, region) for offset, region in zip(offsets, regions)]
        self.sources.append(CopySource(self.nbytes, nbytes, flat_buffer, placed))
        self.offsets.update({region: offset for offset, region in placed})
        self.version_sources += [
            tensor for region in regions for weight in region.weights for tensor in weight.version_sources()
        ]
        self.sizes += [aligned(region.tensor.nbytes) for region in regions]
        self.nbytes += nbytes
        self.fetched_version = self.version()

    def version(self) -> int:
        return formats.total_version(self.version_sources)

    @functools.cached_property
    def by_expert(self) -> dict[int | None, list[CopySource]]:
        """What is copied for each expert, and under None for all of them alike."""
        weights = {region.weights[0] for region in self.offsets if is_stacked(region.weights[0].value)}
        # A stacked weight has the same number of regions for each expert, in the experts' order.
        owners = {part: index * self.experts // len(w.regions) for w in weights for index, part in enumerate(w.regions)}
        found: dict[int | None, list[CopySource]] = defaultdict(list)
        for source in self.sources:
            for offset, region in source.regions:
                tensor = region.tensor
                whole = source.flat_buffer
                is_own = region not in owners and region.weights[0].slots[0].owner == self.path  # and no inner norm's
                has_all = is_own and tensor.dim() > 1 and len(tensor) == self.experts and tensor.is_contiguous()
                experts: Sequence[int | None] = range(self.experts) if has_all else [owners.get(region)]
                nbytes = tensor.nbytes // len(experts)
                for index, expert in enumerate(experts if nbytes else ()):
                    start = offset + index * nbytes
                    part = whole and FlatBuffer(whole.flat[start - source.start :][:nbytes], [0], whole.pinned)
                    found[expert].append(CopySource(start, nbytes, part, [(start, region)], index * nbytes))
        return found


class PrefetchBuffer:
    """Memory for one block's streamed weights, laid out by a ``CopyPlan``, in pieces that part no tensor."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        # The last block that read it has finished. Fresh memory too may still be in use by work that is queued.
        self.free = backend.now(self.flat.device, timed=True)
        self.ready: StreamEvent = self.free  # the last copy into it has landed
        self.staging: Tensor | None = None
        self.pending: Future[None] | None = None
        self.copy_plan: CopyPlan | None = None  # what it holds
        self.version = 0
        self.users = 0
        self.stand_ins: dict[object, Any] = {}  # the weights over it, kept for their next turn

    @property
    def flat(self) -> Tensor:
        """The first piece, which in a ring is the only one."""
        return self.pieces[0].flat

    def join(self) -> None:
        """Wait for the helper thread to issue the buffer's copy, and raise any error of that."""
        pending = self.pending
        self.pending = None
        if pending:
            try:
                pending.result()
            except BaseException:
                self.copy_plan = None
                self.pending = None if pending.done() else pending
                raise

    def view(self, offset: int, like: Tensor) -> Tensor:
        start, flat = next(piece for piece in reversed(self.pieces) if piece.start <= offset)
        return view_in(flat, offset - start, like)

    def offset_of(self, tensor: Tensor) -> int | None:
        """Return where a tensor starts in the buffer, or None if it lies elsewhere."""
        for start, flat in self.pieces:
            # Not by address: to ask for one would clear the mark of Note [Unseen writes].
            offset = int(tensor.storage_offset() * tensor.itemsize - flat.storage_offset())
            if tensor.untyped_storage() is flat.untyped_storage() and 0 <= offset < len(flat):
                return start + offset
        return None

    def pairs(self, source: Tensor, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Cut the bytes that belong at this offset by the buffer's pieces, and yield each part with its place."""
        for start, flat in self.pieces:
            first = max(start, offset)
            end = min(start + len(flat), offset + len(source))
            if first < end:
                yield source[first - offset : end - offset], flat[first - start : end - start]

    def copied_to(self, pieces: list[Piece], transfers: TransferEngine) -> PrefetchBuffer:
        """Copy the buffer into other pieces on the computing stream, which must have waited for it to be ready."""
        copy = PrefetchBuffer(pieces)
        for start, flat in self.pieces:
            for source, target in copy.pairs(flat, start):
                transfers.overwrite(source, target)
        copy.copy_plan = self.copy_plan
        copy.version = self.version
        copy.ready = backend.now(self.flat.device, timed=True)
        return copy
