"""A weight that stays quantized, and passes for an ordinary one in a model's own layers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import HookParallelError
from ..utils import torch_compat
from . import kitchen

Runs = tuple[tuple[int, int], ...]  # of rows, each with its start and its end

_aten = torch.ops.aten


@dataclass(frozen=True)
class Format:
    """How a packed weight's tensors stand for its values."""

    kind: str  # see ``kitchen``
    rotation: int = 0  # how many columns are rotated together
    is_exact: bool = False  # the layer's input is never quantized
    order: Runs = ()  # where the weight's rows are in the payload, if not in order. It can then rest in its file.

    @property
    def units(self) -> str | None:
        """The matrix units that would compute it."""
        return None if self.is_exact else kitchen.UNITS.get(self.kind)


STACKED = Format("stacked")  # not quantized: its parts, one after another, are its values
_VIEW = Format("plain", is_exact=True)  # of some unpacked values


class PackedWeight(Tensor):
    """A weight kept in its file's form, with the shape and dtype of its values. It can be read but not edited.

    A linear layer and an embedding use it packed. Any other operation gets its unpacked values. comfy-kitchen's own
    tensor class would not do: it loses edits without a word, and has no place for the scales of a layer's input.
    """

    format: Format
    payload: Tensor

    @staticmethod
    def of(format: Format, parts: Mapping[str, Tensor], shape: Any, dtype: torch.dtype) -> PackedWeight:
        payload = parts["payload"]
        strides = payload.stride() if format == _VIEW else None  # kernels, and so the last bits, depend on them
        weight: PackedWeight = torch_compat.make_wrapper(
            PackedWeight, shape, strides=strides, dtype=dtype, device=payload.device
        )
        vars(weight).update(parts, format=format)
        return weight

    @property
    def parts(self) -> dict[str, Tensor]:
        names = [name for name in vars(self) if name.startswith("part_")]
        return {name: vars(self)[name] for name in (*kitchen.PARTS, *names) if name in vars(self)}

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.parts), (self.format, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: Mapping[str, Tensor], context: Any, shape: Any, strides: Any) -> PackedWeight:
        return PackedWeight.of(context[0], parts, shape, context[1])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format.kind}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def dequantize(self) -> Tensor:
        if self.format == _VIEW:
            return self.payload.to(self.dtype)
        if self.format == STACKED:
            return _joined(list(self.parts.values()), self.shape)
        parts = {**self.parts, "payload": self._payload_in_order()}
        values = kitchen.dequantize(self.format.kind, self.format.rotation, parts, tuple(self.shape), self.dtype)
        return values * parts["pre_quant_scale"].to(self.dtype) if "pre_quant_scale" in parts else values

    def _payload_in_order(self) -> Tensor:
        if not self.format.order:
            return self.payload
        as_bytes = self.payload.view(torch.uint8)
        return torch.cat([as_bytes[start:end] for start, end in self.format.order]).view(self.payload.dtype)

    def _with_parts(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> PackedWeight:
        parts = {name: change(part) for name, part in self.parts.items()}
        return PackedWeight.of(self.format, parts, self.shape, dtype or self.dtype)

    def _is_like(self, other: object) -> bool:
        def form(weight: PackedWeight) -> Any:
            return weight.format, weight.shape, [(name, t.shape, t.dtype) for name, t in weight.parts.items()]

        return isinstance(other, PackedWeight) and form(self) == form(other)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return _linear(*args, **kwargs)
        if func is functional.embedding and _can_pick_rows(args[1]) and kwargs.get("max_norm") is None:
            return _embedding(args[0], args[1])
        if func in _NEED_MEMORY:
            return func(args[0].dequantize(), *args[1:], **kwargs)
        if func in _TAKE_ADDRESSES:
            raise HookParallelError(
                "A quantized weight has no plain memory for safetensors or a kernel to read. Keep the checkpoint that "
                "it came from, or take its values with dequantize()."
            )
        with torch_compat.without_subclass_functions():
            if func != torch_compat.set_data:
                return func(*args, **kwargs)
            if not (isinstance(args[0], PackedWeight) and args[0]._is_like(args[1])):
                raise _read_only()
            func(*args)
            vars(args[0]).update(args[1].parts)
            return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, PackedWeight) and (result := first._without_unpacking(func, args, kwargs)) is not None:
            return result
        written = torch_compat.tree_leaves(torch_compat.written_arguments(func, args, kwargs))
        if any(isinstance(each, PackedWeight) for each in written):
            raise _read_only()
        args, kwargs = torch_compat.tree_map(_unpacked, (args, kwargs))
        result = func(*args, **kwargs)
        if not (isinstance(first, PackedWeight) and func.is_view):
            return result
        # A write to the view would be lost, so it is read-only too.
        with torch.inference_mode(first.is_inference()):
            return torch_compat.tree_map(_as_read_only, result)

    def _without_unpacking(self, func: Any, args: Any, kwargs: Any) -> PackedWeight | None:
        """Run an operation on the parts as they are. Returns None if it needs the unpacked values."""
        if func in (_aten.detach.default, _aten.alias.default):
            with torch.inference_mode(self.is_inference()):
                return self._with_parts(Tensor.detach)
        if func is _aten.select.int and self.format == STACKED and args[1] == 0:
            parts = list(self.parts.values())
            index = range(len(self))[args[2]]
            count = len(parts) // len(self)
            with torch.inference_mode(self.is_inference()):
                return _as_read_only(_joined(parts[index * count :][:count], self.shape[1:]))
        if func is _aten.clone.default:
            return self._with_parts(Tensor.clone)
        if func is _aten._to_copy.default and (dtype := kwargs.get("dtype") or self.dtype).is_floating_point:
            device = kwargs.get("device") or self.device
            cast = dtype if self.format == STACKED else None
            return (
                self._with_parts(lambda part: part.to(device, cast, copy=True), dtype) if dtype.itemsize > 1 else None
            )
        if func is _aten.copy_.default and self._is_like(args[1]):
            for name, part in self.parts.items():
                part.copy_(args[1].parts[name])
            return self
        return None


_TAKE_ADDRESSES = (Tensor.data_ptr, Tensor.storage)
_NEED_MEMORY = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


def is_stacked(value: object) -> bool:
    return isinstance(value, PackedWeight) and value.format == STACKED


def _read_only() -> HookParallelError:
    return HookParallelError(
        "A quantized weight cannot be edited, since rounding it again would lose small changes. Leave a LoRA unfused "
        "and set its strength with set_adapters, or edit the 16-bit checkpoint and load that with quantize=. Experts "
        "that were left apart are read-only too; to edit them, load the model without a budget for 'disk'."
    )


def _joined(parts: list[Tensor], shape: torch.Size) -> Tensor:
    """Return the parts as one tensor, with no copy where they lie side by side, as they do on a card."""
    first = parts[0]
    starts = itertools.accumulate([part.numel() for part in parts], initial=int(first.storage_offset()))
    if all(
        each.untyped_storage() is first.untyped_storage() and each.storage_offset() == at
        for each, at in zip(parts, starts)
    ):
        return first.as_strided((shape.numel(),), (1,)).view(shape)
    return torch.cat([part.flatten() for part in parts]).view(shape)


def _unpacked(value: Any) -> Any:
    return value.dequantize() if isinstance(value, PackedWeight) else value


def _as_read_only(view: Tensor) -> PackedWeight:
    return PackedWeight.of(_VIEW, {"payload": view}, view.shape, view.dtype)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x = _unpacked(input)
    bias = _unpacked(bias)
    if not isinstance(weight, PackedWeight) or weight.dim() != 2:
        return functional.linear(x, _unpacked(weight), bias)
    if torch_compat.has_autocast() and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    parts = weight.parts
    format = weight.format
    if "pre_quant_scale" in parts:
        x = x * parts["pre_quant_scale"].to(x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    scales = parts.get("scale"), parts.get("scale_2"), parts.get("input_scale")
    options = format.kind, format.rotation, weight.shape[0], format.is_exact
    return kitchen.packed_linear(x, weight._payload_in_order(), bias, *scales, *options)


def _can_pick_rows(table: object) -> bool:
    is_by_rows = isinstance(table, PackedWeight) and table.format.kind not in kitchen.BLOCK
    return is_by_rows and table.payload.itemsize == 1 and "pre_quant_scale" not in table.parts  # type: ignore[attr-defined]


def _embedding(ids: Tensor, table: PackedWeight) -> Tensor:
    """Look up rows of a packed table, and unpack only those."""
    flat = ids.reshape(-1)
    parts = table.parts
    parts["payload"] = functional.embedding(flat, table._payload_in_order().view(torch.uint8)).view(table.payload.dtype)
    if "scale" in parts and parts["scale"].dim():
        parts["scale"] = functional.embedding(flat, parts["scale"])
    shape = tuple(parts["payload"].shape)
    rows = kitchen.dequantize(table.format.kind, table.format.rotation, parts, shape, table.dtype)
    return rows.view(*ids.shape, shape[1])
