"""The dtype and the shape in which each tensor of a checkpoint is loaded."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from ..errors import HookParallelError, quoted
from ..model import formats, traits
from ..model.aliases import Window
from ..model.index import Region, TensorIndex
from ..placement.rows import Diagnostic
from .file import Cast, Source, is_wide_float
from .keys import covers, overlap_error, some
from .source import unpacked


class Fitting:
    """Fits sources to the model's tensors, and notes what that took."""

    def __init__(self, tensor_index: TensorIndex, dtype: torch.dtype | None, has_dtypes: bool, where: str) -> None:
        """``dtype`` is the user's. With ``has_dtypes``, the model's library has applied it already."""
        self._dtype, self.has_dtypes, self._where = dtype, has_dtypes, where
        self._quantized = tensor_index.quantized
        self._kept_in_float32 = traits.kept_in_float32(tensor_index.modules[""])
        self._noted: dict[str, list[tuple[Region, Source]]] = defaultdict(list)

    def fit(self, region: Region, source: Source) -> Source:
        """The source in the region's shape, and in the dtype that it is loaded in."""
        value, shape, declared = region.weights[0].value, tuple(region.tensor.shape), region.tensor.dtype
        is_float = formats.is_plain(value) and declared.is_floating_point
        is_free = is_float and is_wide_float(declared) and not self._is_a_scale(region)
        if isinstance(source, Cast) and not is_free:
            source = source.original  # the library did not know that this layer is quantized
        if source.packing is not None and is_float:
            source = unpacked(source).cast(self.wanted(region, declared))
            self._noted["dequantized"].append((region, source))
        if any(each.window and covers(each, region) and each.value.shape == source.shape for each in region.weights):
            source = source.view(Window(0, region.tensor.shape, region.tensor.stride(), source.dtype))
        name = quoted(source.keys[0] if len(source.keys) == 1 else region.weights[0].name)
        if shape != source.shape:
            raise HookParallelError(
                f"{name} has the shape {source.shape} in {self._where}, and the model needs {shape}. "
                "Check the model's configuration."
            )
        if source.packing is not None and traits.gguf_type(value) not in (None, source.packing):
            raise HookParallelError(
                f"{name} is quantized otherwise in {self._where} than in the model. Build the model for this file."
            )
        if is_free and source.dtype.is_floating_point and not self.has_dtypes:
            source = source.cast(self.wanted(region, source.dtype))
        if declared == source.dtype:
            return source
        if any(weight.window for weight in region.weights):
            raise overlap_error(region)
        if is_float and source.dtype.is_floating_point:
            if self._dtype is None and not self.stays_float32(region):
                self._noted["dtype_differs"].append((region, source))
            return source
        if declared.itemsize == source.dtype.itemsize == 1 and not source.dtype.is_signed:
            return dataclasses.replace(source, dtype=declared)  # fp8 scales are often saved as their bytes
        raise HookParallelError(
            f"{name} is {source.dtype} in {self._where}, and the model needs {declared}. "
            "Build the layer in the checkpoint's format."
        )

    def wanted(self, region: Region, stored: torch.dtype) -> torch.dtype:
        """Without ``dtype=``, a weight is narrowed to a 16-bit model's dtype and otherwise keeps the file's.

        float32 is torch's default, so a model that declares it may have asked for nothing.
        """
        declared = region.tensor.dtype
        if self._dtype is None and not declared.itemsize == 2 < stored.itemsize:
            return stored
        return torch.float32 if self.stays_float32(region) else self._dtype or declared

    def stays_float32(self, region: Region) -> bool:
        return bool(self._kept_in_float32) and not self._kept_in_float32.isdisjoint(region.weights[0].name.split("."))

    def _is_a_scale(self, region: Region) -> bool:
        slot = region.weights[0].slots[0]
        return slot.path in self._quantized and traits.names_a_scale(slot.name)

    def notes(self, fitted: Mapping[Region, Source]) -> Iterator[Diagnostic]:
        if found := self._noted["dtype_differs"]:
            region, source = found[0]
            fields = {"block": region.weights[0].name, "found": str(source.dtype), "declared": str(region.tensor.dtype)}
            yield Diagnostic("dtype_differs", {"count": len(found), **fields})
        if found := self._noted["dequantized"]:
            yield Diagnostic("dequantized", {"count": len(found), "block": found[0][0].weights[0].name})
        converted = {r: source for r, source in fitted.items() if source.is_converted}
        if converted:
            region, source = next(iter(converted.items()))
            how = f"cast to {source.dtype}" if isinstance(source, Cast) else f"made from {some(source.keys)}"
            yield Diagnostic(
                "weights_converted", {"count": len(converted), "block": region.weights[0].name, "how": how}
            )
