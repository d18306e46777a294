"""Weights side by side in one buffer, so that one copy moves them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..devices.transfer import compact, span
from ..utils.sizes import aligned


def offsets_of(tensors: Sequence[Tensor]) -> tuple[list[int], int]:
    """Where each tensor starts in a flat buffer, and the buffer's size."""
    offsets, end = [], 0
    for tensor in tensors:
        offsets.append(end)
        end += aligned(tensor.nbytes)
    return offsets, end


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """Its own strides, unless it is a slice with gaps, which ``Module.to`` would make contiguous too."""
    gapless = span(tensor) == compact(tensor).numel()
    return tensor.stride() if gapless else torch.empty(tensor.shape, device="meta").stride()


def view_in(flat: Tensor, offset: int, like: Tensor) -> Tensor:
    """A tensor like ``like`` inside a flat buffer. It has a version counter of its own, and is no inference tensor."""
    with torch.inference_mode(False):
        storage, start = flat.untyped_storage(), int(flat.storage_offset()) + offset
        if flat.is_cpu:
            # With a storage to itself, it can be saved without the rest of the buffer.
            storage, start = storage[start : start + like.nbytes], 0
        empty = torch.empty(0, dtype=like.dtype, device=flat.device)
        return empty.set_(storage, start // like.element_size(), like.shape, strides_of(like))


def allocate(nbytes: int, device: torch.device, pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned)
    if pinned and not memory.is_cpu:
        raise RuntimeError(f"pinned memory is on {memory.device}, not in RAM")
    return memory


def share(memory: Tensor) -> Tensor:
    """The same bytes under a storage object of their own, whose users and lifetime can then be told apart."""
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
        if offsets_of(tensors) != (self.offsets, len(self.flat)):
            return False
        start, device = self.flat.data_ptr(), self.flat.device
        return all(
            (tensor.device, tensor.data_ptr(), tensor.stride()) == (device, start + offset, strides_of(tensor))
            for tensor, offset in zip(tensors, self.offsets)
            if tensor.nbytes
        )
