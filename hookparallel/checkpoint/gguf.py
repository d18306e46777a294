"""A GGUF file, read through the ``gguf`` package."""

from __future__ import annotations

import struct
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import HookParallelError, quoted, summary
from .computed import Computed
from .file import CheckpointFile, Source, TensorInfo

# In a GGUF header. Large models have some thousand tensors, and their vocabularies under 1.5 million items.
_GGUF_LIMITS = {"tensors": 1 << 15, "fields": 1 << 15, "items": 4_000_000, "bytes": 64 << 20}
_PLAIN = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
}


def _package() -> Any:
    try:
        import gguf
    except ImportError:
        raise HookParallelError('GGUF files need the gguf package. Run: pip install "hookparallel[gguf]"') from None
    return gguf


def _read_header(path: Path) -> Any:
    gguf = _package()

    counts: Counter[str] = Counter()

    def note(what: str, count: int) -> None:
        counts[what] += int(count)
        if counts[what] > _GGUF_LIMITS[what]:
            raise ValueError(f"its header has over {_GGUF_LIMITS[what]:,} {what}")

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        """The package believes any length, and makes arrays for each item of a list, which nothing here needs."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            found = super()._get(offset, dtype, count, override_order)
            if len(found) != count:
                raise ValueError("it ends too early")
            if "data_offset" not in vars(self):
                note("bytes", found.nbytes)
            return found

        def _build_fields(self, offset: int, count: int) -> Any:
            if self.byte_order != "I":
                raise ValueError("it was written for a big-endian machine")
            note("tensors", self._get(8, "uint64")[0])
            note("fields", count)
            return super()._build_fields(offset, count)

        def _get_field_parts(self, offset: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(offset, raw_type)
            kind, count = struct.unpack_from("<IQ", self.data, offset)
            if kind == gguf.GGUFValueType.ARRAY:
                note("fields", count)
                return super()._get_field_parts(offset, raw_type)
            note("items", count)
            end, data = offset + 12, memoryview(self.data)
            if kind == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", data, end)[0]
            else:
                end += count * self.gguf_scalar_to_np[kind]().itemsize
            note("bytes", end - offset)
            return end - offset, [], [], [gguf.GGUFValueType.ARRAY]

    try:
        return Reader(path)
    except (KeyError, IndexError, OverflowError, RecursionError, TypeError, struct.error) as error:
        raise ValueError(summary(error)) from None


class GGUFFile(CheckpointFile):
    FORMAT = "GGUF"

    def sources(self) -> dict[str, TensorInfo]:
        infos = {}
        for tensor in _read_header(self.path).tensors:
            dtype = _PLAIN.get(tensor.tensor_type.name)
            shape = tuple(reversed(tensor.shape.tolist())) if dtype else tensor.data.shape
            packing = None if dtype else int(tensor.tensor_type)
            infos[tensor.name] = TensorInfo(
                (tensor.name,), shape, dtype or torch.uint8, packing, self, tensor.data_offset
            )
        return infos


def unpacked(source: Source) -> Source:
    """The values that quantized blocks stand for."""
    gguf = _package()
    kind = gguf.GGMLQuantizationType(source.packing)

    def unpack() -> Tensor:
        try:
            return torch.from_numpy(gguf.dequantize(source.values().numpy(), kind))
        except NotImplementedError:
            raise HookParallelError(
                f"The gguf package cannot unpack {quoted(source.keys[0])}, which is {kind.name}. Use another file."
            ) from None

    return Computed(source.keys, gguf.quant_shape_from_byte_shape(source.shape, kind), torch.float32, None, unpack)
