"""Packing, unpacking and multiplying quantized weights, all through comfy-kitchen.

A weight is a dict of its tensors, by the names in ``PARTS``. For a linear layer of N outputs and K inputs:

=========  ===========================  ===============================================================
int8       ``payload`` int8 [N, K]      ``scale`` is one number or [N, 1]. Columns may be rotated.
fp8        ``payload`` fp8 [N, K]       ``scale`` is one number or [N, 1].
nvfp4      ``payload`` uint8 [N, K/2]   ``scale`` for each 16 columns, swizzled, times ``scale_2``.
mxfp8      ``payload`` fp8 [N, K]       ``scale`` for each 32 columns, swizzled.
plain      ``payload`` in any float     No scale, and no need of comfy-kitchen.
=========  ===========================  ===============================================================
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..devices import backend
from ..errors import HookParallelError
from ..placement.solver.validate import capability_for

PARTS = ("payload", "scale", "scale_2", "input_scale", "pre_quant_scale")
BLOCK = {"nvfp4": 16, "mxfp8": 32}  # the columns that share a scale. Rows and columns are padded to this.
UNITS = {"int8": "int8", "fp8": "fp8", "nvfp4": "fp4", "mxfp8": "fp4"}  # which a card needs for the kernel
ROTATION = 256  # the usual number of columns that are rotated together
# The sides of a tile of a swizzled scale.
TILE_ROWS = 128
TILE_COLUMNS = 4

_ALIGNMENT = 16  # of a matrix's sides, for the kernels
_FP8_MAX = 448.0
_FP4_MAX = 6.0

Parts = Mapping[str, Tensor]


def package() -> Any:
    try:
        import comfy_kitchen
    except ImportError:
        raise HookParallelError(
            'Quantized weights need the comfy-kitchen package. Run: pip install "hookparallel[quantized]"'
        ) from None
    return comfy_kitchen


def _on(device: torch.device) -> Any:
    """Return a context with kernels for the device. The compiled ones need CUDA 13, and fail beside an older one."""
    return package().use_backend("eager") if backend.has_older_cuda(device, 13) else contextlib.nullcontext()


def dequantize(kind: str, rotation: int, parts: Parts, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return the weight that a layer multiplies by, apart from ``pre_quant_scale``."""
    payload = parts["payload"]
    if kind == "plain":
        return payload.to(dtype).contiguous()
    kitchen = package()
    scale = parts["scale"]
    with _on(payload.device):
        if kind == "int8":
            layout = kitchen.tensor.TensorWiseINT8Layout
            options = {"convrot": bool(rotation), "convrot_groupsize": rotation or ROTATION}
            return layout.dequantize(payload, layout.Params(scale, dtype, shape, **options))
        if kind == "fp8":
            if scale.dim() or payload.itemsize > 1:
                return payload.to(dtype) * scale.to(dtype)
            return kitchen.dequantize_per_tensor_fp8(payload, scale, dtype)
        if kind == "nvfp4":
            padded = kitchen.dequantize_nvfp4(payload, parts["scale_2"], scale, dtype)
        else:
            padded = kitchen.dequantize_mxfp8(payload, scale, dtype)
    return padded[: shape[0], : shape[1]].contiguous()


@torch.library.custom_op("hookparallel::packed_linear", mutates_args=())
def packed_linear(
    x: Tensor,
    payload: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    scale_2: Tensor | None,
    input_scale: Tensor | None,
    kind: str,
    rotation: int,
    outputs: int,
    is_exact: bool,
) -> Tensor:
    """Run a linear layer. It is one operator, so that each card of a split takes the kernel that it has.

    With ``is_exact``, or without a kernel, the weight is unpacked for this product. A kernel quantizes ``x`` too.
    """
    given = zip(PARTS, (payload, scale, scale_2, input_scale))
    parts = {name: part for name, part in given if part is not None}
    shape = (outputs, x.shape[-1])
    if is_exact or not (x.numel() and _has_kernel(kind, parts, shape, x.device)):
        return functional.linear(x, dequantize(kind, rotation, parts, shape, x.dtype), bias).contiguous()
    rows = x.reshape(-1, shape[1]).contiguous()
    is_fused = x.itemsize == 2  # cuBLAS adds no bias to a float32 result
    with _on(x.device):
        result = _multiply(kind, rotation, parts, rows, bias if is_fused else None)
    if bias is not None and not is_fused:
        result += bias
    return result.view(*x.shape[:-1], outputs)


@packed_linear.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], others[7]))


def _has_kernel(kind: str, parts: Parts, shape: tuple[int, int], device: torch.device) -> bool:
    if kind == "plain" or any(side % BLOCK.get(kind, _ALIGNMENT) for side in shape):
        return False
    if kind == "fp8" and (parts["scale"].dim() or parts["payload"].itemsize > 1):
        return False
    return (backend.capability(device) or (0, 0)) >= capability_for(UNITS[kind])


def _multiply(kind: str, rotation: int, parts: Parts, rows: Tensor, bias: Tensor | None) -> Tensor:
    kitchen = package()
    payload = parts["payload"]
    scale = parts["scale"]
    dtype = rows.dtype
    result: Tensor
    if kind == "int8":
        result = kitchen.int8_linear(rows, payload, scale, bias, dtype, bool(rotation), rotation or ROTATION)
    elif kind == "fp8":
        own = parts["input_scale"] if "input_scale" in parts else _scale_of(rows, _FP8_MAX)
        narrow = kitchen.quantize_per_tensor_fp8(rows, own)
        result = kitchen.scaled_mm_v2.scaled_mm_v2(narrow, payload.t(), own, scale, bias, dtype)
    elif kind == "nvfp4":
        own = parts["input_scale"] if "input_scale" in parts else _scale_of(rows, _FP8_MAX * _FP4_MAX)
        narrow, blocks = kitchen.quantize_nvfp4(rows, own, pad_16x=bool(len(rows) % BLOCK[kind]))
        result = kitchen.scaled_mm_nvfp4(narrow, payload, own, parts["scale_2"], blocks, scale, bias, dtype)
    else:
        narrow, blocks = kitchen.quantize_mxfp8(rows, pad_32x=bool(len(rows) % BLOCK[kind]))
        result = kitchen.scaled_mm_mxfp8(narrow, payload, blocks, scale, bias, dtype)
    return result[: len(rows)]


def _scale_of(values: Tensor, most: float) -> Tensor:
    """Return the scale that takes the largest value to ``most``. Its inverse must be finite in the values' dtype."""
    largest = torch.linalg.vector_norm(values, torch.inf).float()
    return (largest / most).clamp(min=torch.finfo(values.dtype).tiny)


def quantize_int8(rows: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """Return the int8 payload of some rows, and a scale for each."""
    options = {"per_channel": True, "convrot": bool(rotation), "convrot_groupsize": rotation or ROTATION}
    payload, params = package().tensor.TensorWiseINT8Layout.quantize(rows.float(), **options)
    return payload, params.scale


def fp8_scale(rows: Tensor) -> Tensor:
    return _scale_of(rows.float(), _FP8_MAX)


def quantize_fp8(rows: Tensor, scale: Tensor) -> Tensor:
    return package().quantize_per_tensor_fp8(rows.float(), scale)


def rows_of_swizzled(scale: Tensor, rows: Tensor) -> Tensor:
    """Return the swizzled scale of some of a weight's rows."""
    kitchen = package()
    in_order = kitchen.from_blocked(scale.view(torch.uint8), *scale.shape)
    return kitchen.to_blocked(in_order[rows], flatten=False).view(scale.dtype)
