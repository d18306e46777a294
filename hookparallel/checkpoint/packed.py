"""A quantized weight of a checkpoint, as one source of ordinary floats.

A model's library renames it, cuts it and joins it like any other tensor. As long as only whole rows are picked, it
stays packed, and its scales follow. Anything else gets its unpacked values, so no conversion can part the two.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices.transfer import bytes_of
from ..model import kitchen
from ..model.aliases import Window
from ..model.packed import Format, PackedWeight, Runs
from .file import CHUNK, Cast, Computed, Source, TensorInfo


@dataclass(frozen=True)
class Packed(Source):
    """The shape counts any padding, since a file does not say how much of it there is."""

    format: Format
    parts: Mapping[str, Source]  # of the file's whole layer
    rows: Runs = ()  # those that were picked, if not all

    def values(self) -> Tensor:
        format, parts = self.picked()
        shape = (math.prod(self.shape[:-1]), self.shape[-1]) if self.rows else self.shape
        weight = PackedWeight.of(format, {name: part.values() for name, part in parts.items()}, shape, self.dtype)
        return weight.dequantize().view(self.shape)

    def cast(self, dtype: torch.dtype) -> Source:
        return dataclasses.replace(self, dtype=dtype) if dtype.is_floating_point else super().cast(dtype)

    def view(self, window: Window) -> Source:
        if self.is_all(window) or not self._has_whole_rows(window):
            return super().view(window)
        width = self.shape[-1]
        strides = [stride // width for stride in window.stride[:-1]]
        rows = _indexes(self._runs()).as_strided(
            window.shape[:-1], strides, window.offset // self.dtype.itemsize // width
        )
        return dataclasses.replace(self, shape=tuple(window.shape), rows=_as_runs(rows.flatten()))

    def _has_whole_rows(self, window: Window) -> bool:
        if len(self.parts["payload"].shape) != 2 or len(window.shape) < 2 or 0 in window.shape:
            return False
        width, steps = self.shape[-1], [window.offset // self.dtype.itemsize, *window.stride[:-1]]
        is_a_row = (window.dtype, window.shape[-1], window.stride[-1]) == (self.dtype, width, 1)
        return is_a_row and not any(step % width for step in steps)

    def joined(self, others: Sequence[Source]) -> Source | None:
        pieces = [each for each in (self, *others) if isinstance(each, Packed) and each.parts is self.parts]
        if len(pieces) <= len(others) or any((len(each.shape), each.dtype) != (2, self.dtype) for each in pieces):
            return super().joined(others)
        rows = _indexes(tuple(run for each in pieces for run in each._runs()))
        return dataclasses.replace(self, shape=(len(rows), self.shape[1]), rows=_as_runs(rows))

    def _runs(self) -> Runs:
        return self.rows or ((0, self.parts["payload"].shape[0]),)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it is a weight of this shape, once its padding is dropped."""
        if self.rows and len(shape) != 2:
            return False
        block = kitchen.BLOCK.get(self.format.kind, 1)
        padded = [round_up(side, block) for side in shape]
        return self.shape == ((shape[0], padded[1]) if self.rows else tuple(padded))

    def picked(self) -> tuple[Format, dict[str, Source]]:
        """The tensors of the rows that were picked. Each stays in its file if it can."""
        parts = dict(self.parts)
        if not self.rows:
            return self.format, parts
        block, runs = kitchen.BLOCK.get(self.format.kind, 1), self.rows
        order: Runs = ()
        in_file = sorted(runs)
        start, end = in_file[0][0], in_file[-1][1]
        is_a_stretch = all(one[1] == other[0] for one, other in itertools.pairwise(in_file))
        if len(runs) > 1 and is_a_stretch and not (end - start) % block:
            order, runs = tuple((first - start, last - start) for first, last in runs), ((start, end),)
        parts["payload"] = _rows_of(parts["payload"], runs, block)
        if block > 1:
            parts["scale"] = _rows_of_swizzled(parts["scale"], self.rows)
        elif "scale" in parts and parts["scale"].shape:
            parts["scale"] = _rows_of(parts["scale"], self.rows)
        return dataclasses.replace(self.format, order=order), parts


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _indexes(runs: Runs) -> Tensor:
    return torch.cat([torch.arange(start, end, device="cpu") for start, end in runs])


def _as_runs(rows: Tensor) -> Runs:
    breaks = ((rows.diff() != 1).nonzero().flatten() + 1).tolist()
    return tuple((int(run[0]), int(run[-1]) + 1) for run in rows.tensor_split(breaks))


def _stretch(source: Source, start: int, end: int) -> Source:
    width = source.shape[1]
    return source.view(
        Window(start * width * source.dtype.itemsize, torch.Size((end - start, width)), (width, 1), source.dtype)
    )


def _rows_of(source: Source, runs: Runs, block: int = 1) -> Source:
    """Padded with zeros to a multiple of ``block``."""
    count = sum(end - start for start, end in runs)
    if len(runs) == 1 and not count % block:
        return _stretch(source, *runs[0])

    def gather() -> Tensor:
        rows = source.values().view(torch.uint8)[_indexes(runs)]
        return torch.nn.functional.pad(rows, (0, 0, 0, -count % block)).view(source.dtype)

    return Computed(source.keys, (round_up(count, block), source.shape[1]), source.dtype, None, gather)


def _rows_of_swizzled(scale: Source, runs: Runs) -> Source:
    """Rows are mixed inside a tile, so only whole tiles can be cut out as they are."""
    if not any(row % kitchen.TILE_ROWS for run in runs for row in run):
        return _rows_of(scale, runs)
    shape = round_up(sum(end - start for start, end in runs), kitchen.TILE_ROWS), scale.shape[1]
    return Computed(
        scale.keys, shape, scale.dtype, None, lambda: kitchen.rows_of_swizzled(scale.values(), _indexes(runs))
    )


def quantized(source: Source, kind: str) -> Packed:
    """A linear layer's weight, which is quantized when it is read, some rows at a time."""
    rows, width = source.shape
    rotation = kitchen.ROTATION if kind == "int8" and not width % kitchen.ROTATION else 0
    quantizer = _Quantizer(source.original if isinstance(source, Cast) else source, kind, rotation)
    dtype, scales = (torch.int8, (rows, 1)) if kind == "int8" else (torch.float8_e4m3fn, ())
    parts = {
        "payload": _Quantized(source.keys, source.shape, dtype, None, quantizer),
        "scale": Computed(source.keys, scales, torch.float32, None, quantizer.scale),
    }
    return Packed(source.keys, source.shape, source.dtype, None, Format(kind, rotation), parts)


class _Quantizer:
    def __init__(self, source: Source, kind: str, rotation: int) -> None:
        self._source, self._kind, self._rotation = source, kind, rotation
        self._scale: Tensor | None = None  # known once the payload has been made

    def _pieces(self) -> Iterator[Tensor]:
        rows, width = self._source.shape
        step = max(1, CHUNK // (16 * width))  # quantizing takes a few copies in float32
        if not isinstance(self._source, TensorInfo):
            return iter(self._source.values().split(step))
        return (_stretch(self._source, start, min(start + step, rows)).values() for start in range(0, rows, step))

    def payload(self) -> Iterator[Tensor]:
        if self._kind == "fp8":
            self._scale = functools.reduce(torch.maximum, map(kitchen.fp8_scale, self._pieces()))
            yield from (kitchen.quantize_fp8(piece, self._scale) for piece in self._pieces())
            return
        # Small results that outlive their pieces would keep the heap from shrinking.
        scales, start = torch.empty(self._source.shape[0], 1, dtype=torch.float32, device="cpu"), 0
        for piece in self._pieces():
            payload, scales[start : start + len(piece)] = kitchen.quantize_int8(piece, self._rotation)
            start += len(piece)
            yield payload
        self._scale = scales

    def scale(self) -> Tensor:
        for _ in self.payload() if self._scale is None else ():
            pass
        assert self._scale is not None
        return self._scale.clone()


@dataclass(frozen=True)
class _Quantized(Source):
    quantizer: _Quantizer

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        start = 0
        for piece in self.quantizer.payload():
            yield start, bytes_of(piece)
            start += piece.nbytes
