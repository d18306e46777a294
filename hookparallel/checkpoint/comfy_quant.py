"""Quantized weights in a checkpoint: reading ComfyUI's formats, and keeping each with its scales as one source.

A model's library renames it, cuts it and joins it like any other tensor. As long as only whole rows are picked, it
stays packed, and its scales follow. Anything else gets its unpacked values, so no conversion can part the two.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..devices.transfer import bytes_of
from ..errors import HookParallelError, quoted
from ..model import kitchen
from ..model.aliases import Window
from ..model.packed import Format, PackedWeight, Runs
from ..utils.sizes import round_up
from ..utils.text import parse_json
from .file import CHUNK, Cast, Computed, Source, TensorInfo, usual_dtype
from .keys import suffixes
from .source import Checkpoint

_FORMATS = {  # by the name in a file: the kind, and the dtype of the payload
    "float8_e4m3fn": ("fp8", torch.float8_e4m3fn),
    "float8_e5m2": ("fp8", torch.float8_e5m2),
    "int8_tensorwise": ("int8", torch.int8),
    "nvfp4": ("nvfp4", torch.uint8),
    "mxfp8": ("mxfp8", torch.float8_e4m3fn),
}
_FP8 = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
_SPELLINGS = {
    "scale": ("weight_scale", "scale_weight"),
    "scale_2": ("weight_scale_2",),
    "input_scale": ("input_scale", "scale_input"),
    "pre_quant_scale": ("pre_quant_scale",),
    "description": ("comfy_quant",),
}
_HEADER = "_quantization_metadata"
_OLD_MARKER = "scaled_fp8"
_LONGEST_DESCRIPTION = 64 << 10


@dataclass(frozen=True)
class Packed(Source):
    """A quantized weight with its scales. The shape counts any padding, since no file says how much there is."""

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
        width = self.shape[-1]
        steps = [window.offset // self.dtype.itemsize, *window.stride[:-1]]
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
        """Return the format and the tensors of the rows that were picked. Each stays in its file if it can."""
        parts = dict(self.parts)
        if not self.rows:
            return self.format, parts
        block = kitchen.BLOCK.get(self.format.kind, 1)
        runs = self.rows
        order: Runs = ()
        in_file = sorted(runs)
        start = in_file[0][0]
        end = in_file[-1][1]
        is_a_stretch = all(one[1] == other[0] for one, other in itertools.pairwise(in_file))
        if len(runs) > 1 and is_a_stretch and not (end - start) % block:
            order = tuple((first - start, last - start) for first, last in runs)
            runs = ((start, end),)
        parts["payload"] = _rows_of(parts["payload"], runs, block)
        if block > 1:
            parts["scale"] = _rows_of_swizzled(parts["scale"], self.rows)
        elif "scale" in parts and parts["scale"].shape:
            parts["scale"] = _rows_of(parts["scale"], self.rows)
        return dataclasses.replace(self.format, order=order), parts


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
    """Return some runs of a source's rows, padded with zeros to a multiple of ``block``."""
    count = sum(end - start for start, end in runs)
    if len(runs) == 1 and not count % block:
        return _stretch(source, *runs[0])

    def gather() -> Tensor:
        rows = source.values().view(torch.uint8)[_indexes(runs)]
        return torch.nn.functional.pad(rows, (0, 0, 0, -count % block)).view(source.dtype)

    return Computed(source.keys, (round_up(count, block), source.shape[1]), source.dtype, None, gather)


def _rows_of_swizzled(scale: Source, runs: Runs) -> Source:
    """Return some rows' swizzled scale. Rows are mixed inside a tile, so only whole tiles are cut out as they are."""
    if not any(row % kitchen.TILE_ROWS for run in runs for row in run):
        return _rows_of(scale, runs)
    shape = round_up(sum(end - start for start, end in runs), kitchen.TILE_ROWS), scale.shape[1]
    return Computed(
        scale.keys, shape, scale.dtype, None, lambda: kitchen.rows_of_swizzled(scale.values(), _indexes(runs))
    )


def quantized(source: Source, kind: str) -> Packed:
    """Return a source for a linear layer's weight that quantizes it when it is read, some rows at a time."""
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
    """Quantizes one weight in pieces, and keeps the scale that this finds."""

    def __init__(self, source: Source, kind: str, rotation: int) -> None:
        self._source = source
        self._kind = kind
        self._rotation = rotation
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
        scales = torch.empty(self._source.shape[0], 1, dtype=torch.float32, device="cpu")
        start = 0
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
    """The payload of a weight that is quantized as it is read."""

    quantizer: _Quantizer

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        start = 0
        for piece in self.quantizer.payload():
            yield start, bytes_of(piece)
            start += piece.nbytes


class QuantizedLayer:
    """The tensors that a file has for one weight, and what it says about them."""

    def __init__(self, key: str, sources: Mapping[str, Source], header: Mapping[str, Any], where: str) -> None:
        self.key = key
        self.weight = sources[key]
        stem = key.removesuffix("weight")
        self._where = f"{quoted(stem.rstrip('.') or key)} in {where}"
        names = [(part, stem + name) for part, names in _SPELLINGS.items() for name in names]
        self.companions = {part: sources[name] for part, name in names if name in sources}
        markers = [stem[: len(stem) - len(rest)] + _OLD_MARKER for rest in (*suffixes(stem), "")]
        self._marker = next((sources[name] for name in markers if name in sources), None)
        # A header may name its layers without the prefix that the keys have.
        paths = list(suffixes(stem.rstrip(".")))[: None if self.weight.dtype.itemsize == 1 else 1]
        self._in_header = next((header[path] for path in paths if path in header), None)

    @property
    def keys(self) -> list[str]:
        return [
            key for source in (self.weight, *self.companions.values(), self._marker) if source for key in source.keys
        ]

    def description(self) -> dict[str, Any] | None:
        """Return how the layer is quantized. None if it is not, or not in a way that the file tells."""
        found = self._in_header
        if found is None and (source := self.companions.get("description")):
            if source.dtype != torch.uint8 or source.nbytes > _LONGEST_DESCRIPTION:
                raise self._error("has a comfy_quant that is no short text")
            found = parse_json(source.values().numpy().tobytes(), f"The comfy_quant of {self._where}")
        if found is None:
            is_scaled = "scale" in self.companions and (self.weight.dtype in _FP8 or self._marker is not None)
            if not is_scaled or math.prod(self.companions["scale"].shape) not in (1, *self.weight.shape[:1]):
                return None
            is_exact = self._marker is not None and math.prod(self._marker.shape) == 2
            return {"format": _FP8.get(self.weight.dtype, "float8_e4m3fn"), "full_precision_matrix_mult": is_exact}
        if not isinstance(found, dict):
            raise self._error(f"is described as {quoted(found)}")
        return (found["params"] if isinstance(found.get("params"), dict) else {}) | found

    def packed(self, description: Mapping[str, Any], dtype: torch.dtype) -> Packed:
        name = description.get("format")
        if not isinstance(name, str) or name not in _FORMATS:
            raise HookParallelError(
                f"{self._where} has the quantization format {quoted(name)}, which cannot be loaded. Use a file in one "
                f"of: {', '.join(_FORMATS)}."
            )
        kind = _FORMATS[name][0]
        payload = self._payload(*_FORMATS[name])
        shape = (payload.shape[0], 2 * payload.shape[1]) if kind == "nvfp4" else payload.shape
        rotation = description.get("convrot_groupsize", kitchen.ROTATION) if description.get("convrot") else 0
        is_valid = type(rotation) is int and rotation in (4, 16, 64, 256, 1024, 4096) and not shape[-1] % rotation
        if description.get("convrot") and not (is_valid and kind == "int8"):
            raise self._error(f"is {name} and {shape[-1]} wide, and cannot be rotated in groups of {quoted(rotation)}")
        format = Format(kind, rotation, bool(description.get("full_precision_matrix_mult")))
        parts = {"payload": dataclasses.replace(payload, keys=tuple(self.keys)), **dict(self._scales(kind, shape))}
        return Packed(tuple(self.keys), shape, dtype, None, format, parts)

    def _payload(self, kind: str, dtype: torch.dtype) -> Source:
        weight = self.weight
        is_padded = kind not in kitchen.BLOCK or not any(
            side % step for side, step in zip(weight.shape, (kitchen.BLOCK[kind], 8 if kind == "nvfp4" else 32))
        )
        if len(weight.shape) < 2 or not is_padded or (kind != "fp8" and len(weight.shape) > 2):
            raise self._error(f"is {kind}, which cannot have the shape {weight.shape}")
        if kind == "fp8" and weight.dtype.is_floating_point:
            return weight
        if weight.dtype not in (dtype, torch.uint8, torch.float4_e2m1fn_x2):
            raise self._error(f"is described as {kind}, but holds {weight.dtype}")
        return _as(weight, weight.shape, dtype)

    def _scales(self, kind: str, shape: tuple[int, ...]) -> Iterator[tuple[str, Source]]:
        if block := kitchen.BLOCK.get(kind):
            tiles = round_up(shape[0], kitchen.TILE_ROWS), round_up(shape[1] // block, kitchen.TILE_COLUMNS)
            scale = self._scale("scale", tiles)
            dtype = torch.float8_e4m3fn if kind == "nvfp4" else torch.float8_e8m0fnu
            if scale.dtype not in (dtype, torch.uint8):
                raise self._error(f"is {kind}, but its weight_scale is {scale.dtype}")
            yield "scale", _as(scale, tiles, dtype)
        else:
            by_row = [(shape[0], 1)] if len(shape) == 2 else []
            yield "scale", self._scale("scale", (), *by_row).cast(torch.float32)
        if kind == "nvfp4":
            yield "scale_2", self._scale("scale_2", ()).cast(torch.float32)
        if "input_scale" in self.companions and kind in ("fp8", "nvfp4"):
            scale = self._scale("input_scale", ()).cast(torch.float32)
            if 0 < float(scale.values()) != 1:  # converters write 1 where they have measured nothing
                yield "input_scale", scale
        if "pre_quant_scale" in self.companions:
            yield "pre_quant_scale", self._scale("pre_quant_scale", shape[-1:])

    def _scale(self, part: str, *shapes: tuple[int, ...]) -> Source:
        source = self.companions.get(part)
        name = _SPELLINGS[part][0]
        if source is None:
            raise self._error(f"lacks its {name}")
        shape = next((shape for shape in shapes if math.prod(shape) == math.prod(source.shape)), None)
        if shape is None or (shape and source.shape not in (shape, (math.prod(shape),))):
            raise self._error(f"has a {name} of the shape {source.shape}, and needs {' or '.join(map(str, shapes))}")
        return _as(source, shape, source.dtype)

    def _error(self, problem: str) -> HookParallelError:
        return HookParallelError(f"The quantized layer {self._where} {problem}. Download or convert the file again.")


def _as(source: Source, shape: tuple[int, ...], dtype: torch.dtype) -> Source:
    """Return the same bytes in another shape and dtype."""
    return source.view(Window(0, torch.Size(shape), torch.empty(shape, device="meta").stride(), dtype))


def layers_of(checkpoint: Checkpoint) -> list[QuantizedLayer]:
    where = quoted(str(checkpoint.path))
    header: dict[str, Any] = {}
    for text in filter(None, (file.metadata.get(_HEADER) for file in checkpoint.files)):
        content = parse_json(text, f"The {_HEADER} of {where}")
        if not (isinstance(content, dict) and isinstance(content.get("layers"), dict)):
            raise HookParallelError(f"The {_HEADER} of {where} lists no layers. Download or convert the file again.")
        header |= content["layers"]
    sources = checkpoint.sources
    weights = [key for key, source in sources.items() if key.rpartition(".")[2] == "weight" and source.packing is None]
    return [QuantizedLayer(key, sources, header, where) for key in weights]


def with_packed_weights(
    checkpoint: Checkpoint, wanted: Collection[str], raw: Collection[str], keeps_fp8: bool, otherwise: torch.dtype
) -> dict[str, Source]:
    """Return the checkpoint's tensors, with each quantized weight and its scales as one.

    Args:
        checkpoint: Whose layers these are.
        wanted: The keys that may be loaded. Other layers are not looked at.
        raw: The keys that the model has places for as they are. A layer whose scale is among them is left alone.
        keeps_fp8: Keep fp8 weights without scales at their size, even if no other weight is quantized.
        otherwise: The dtype that weights stand for, if the file has no tensor of 16 bits or more.
    """
    layers = [layer for layer in layers_of(checkpoint) if layer.key in wanted]
    own = [layer for layer in layers if "scale" in layer.companions and layer.companions["scale"].keys[0] in raw]
    found = [(layer, description) for layer in layers if layer not in own and (description := layer.description())]
    taken = {key for layer, _ in found for key in layer.keys}
    sources = {key: source for key, source in checkpoint.sources.items() if key not in taken}
    dtype = usual_dtype((source for key, source in sources.items() if key in wanted), otherwise)
    for key, source in sources.items() if (keeps_fp8 or found) and not own else ():
        if source.dtype in _FP8 and len(source.shape) > 1:
            sources[key] = Packed(source.keys, source.shape, dtype, None, Format("plain"), {"payload": source})
        elif source.dtype in _FP8:
            sources[key] = source.cast(dtype)
    return sources | {layer.key: layer.packed(description, dtype) for layer, description in found}
