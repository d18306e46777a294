"""Finding the quantized layers of a checkpoint, as ComfyUI and its converters describe them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from ..errors import HookParallelError, quoted
from ..model import kitchen
from ..model.aliases import Window
from ..model.packed import Format
from ..utils.text import parse_json
from .file import Source, usual_dtype
from .keys import suffixes
from .packed import Packed, round_up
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
_HEADER, _OLD_MARKER = "_quantization_metadata", "scaled_fp8"
_LONGEST_DESCRIPTION = 64 << 10


class Layer:
    """The tensors that a file has for one weight, and what it says about them."""

    def __init__(self, key: str, sources: Mapping[str, Source], header: Mapping[str, Any], where: str) -> None:
        self.key, self.weight = key, sources[key]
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
        """None if it is not quantized, or not in a way that the file tells."""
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
        kind, payload = _FORMATS[name][0], self._payload(*_FORMATS[name])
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
            scale, dtype = self._scale("scale", tiles), torch.float8_e4m3fn if kind == "nvfp4" else torch.float8_e8m0fnu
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
        source, name = self.companions.get(part), _SPELLINGS[part][0]
        if source is None:
            raise self._error(f"lacks its {name}")
        shape = next((shape for shape in shapes if math.prod(shape) == math.prod(source.shape)), None)
        if shape is None or (shape and source.shape not in (shape, (math.prod(shape),))):
            raise self._error(f"has a {name} of the shape {source.shape}, and needs {' or '.join(map(str, shapes))}")
        return _as(source, shape, source.dtype)

    def _error(self, problem: str) -> HookParallelError:
        return HookParallelError(f"The quantized layer {self._where} {problem}. Download or convert the file again.")


def _as(source: Source, shape: tuple[int, ...], dtype: torch.dtype) -> Source:
    """The same bytes."""
    return source.view(Window(0, torch.Size(shape), torch.empty(shape, device="meta").stride(), dtype))


def layers_of(checkpoint: Checkpoint) -> list[Layer]:
    where = quoted(str(checkpoint.path))
    header: dict[str, Any] = {}
    for text in filter(None, (file.metadata.get(_HEADER) for file in checkpoint.files)):
        content = parse_json(text, f"The {_HEADER} of {where}")
        if not (isinstance(content, dict) and isinstance(content.get("layers"), dict)):
            raise HookParallelError(f"The {_HEADER} of {where} lists no layers. Download or convert the file again.")
        header |= content["layers"]
    sources = checkpoint.sources
    weights = [key for key, source in sources.items() if key.rpartition(".")[2] == "weight" and source.packing is None]
    return [Layer(key, sources, header, where) for key in weights]


def with_packed_weights(
    checkpoint: Checkpoint, wanted: Collection[str], raw: Collection[str], keeps_fp8: bool, otherwise: torch.dtype
) -> dict[str, Source]:
    """The checkpoint's tensors, with each quantized weight and its scales as one.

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
