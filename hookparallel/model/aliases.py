"""Tensors that are views of one stretch of memory, which must move as one to stay so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..devices.transfer import span


class Window(NamedTuple):
    """Where a view lies in the memory that it shares."""

    offset: int  # in bytes
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    def onto(self, memory: Tensor) -> Tensor:
        start = (_start(memory) + self.offset) // self.dtype.itemsize
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=self.dtype, device=memory.device)
            return empty.set_(memory.untyped_storage(), start, self.shape, self.stride)


def window_of(view: Tensor, memory: Tensor) -> Window | None:
    """Return where a view lies in some memory, or None if it is that memory itself."""
    window = Window(_start(view) - _start(memory), view.shape, view.stride(), view.dtype)
    return None if window == (0, memory.shape, memory.stride(), memory.dtype) else window


def overlapping(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Yield the indexes of each group of tensors whose bytes overlap."""
    by_storage = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_storage[tensor.untyped_storage()].append(index)
    for indexes in by_storage.values():
        if len(indexes) == 1:
            continue
        groups: list[list[int]] = []
        end = 0
        for index in sorted(indexes, key=lambda index: _start(tensors[index])):
            if _start(tensors[index]) >= end:
                groups.append([])
            groups[-1].append(index)
            end = max(end, _end(tensors[index]))
        yield from (sorted(group) for group in groups if len(group) > 1)


def covering(tensors: Sequence[Tensor]) -> Tensor:
    """Return one of the tensors if it holds all the others, or else a flat one that does."""
    start = min(map(_start, tensors))
    end = max(map(_end, tensors))
    for tensor in tensors:
        if (_start(tensor), _end(tensor)) == (start, end) and tensor.is_contiguous():
            return tensor
    if all(window_of(tensor, tensors[0]) is None for tensor in tensors):
        return tensors[0]
    widest = max(tensor.element_size() for tensor in tensors)
    start -= start % widest  # so that each view stays aligned wherever the memory goes
    dtype = tensors[0].dtype if len({tensor.dtype for tensor in tensors}) == 1 else torch.uint8
    whole = Window(start - _start(tensors[0]), torch.Size([(end - start) // dtype.itemsize]), (1,), dtype)
    return whole.onto(tensors[0])


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _end(tensor: Tensor) -> int:
    return _start(tensor) + span(tensor) * tensor.element_size()
