"""Tensors that a file does not hold as they are used: cast, fused, transposed or unpacked.

A model's own library renames, fuses, splits and casts a checkpoint's tensors as it loads them. Given ``Deferred`` ones,
it runs in a moment and takes no RAM, and what it leaves in the model says how to make each weight from the file.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..devices.backend import CPU
from ..devices.transfer import bytes_of
from ..model.aliases import Window
from ..utils import torch_compat
from ..utils.torch_compat import tree_leaves, tree_map
from .file import Source, TensorInfo

_aten = torch.ops.aten


@dataclass(frozen=True)
class Computed(Source):
    """It is computed when it is moved to its place, so that RAM holds one such tensor at a time."""

    compute: Callable[[], Tensor]  # returns memory that nothing else uses

    def values(self) -> Tensor:
        with torch.no_grad():
            return self.compute().contiguous()


@dataclass(frozen=True)
class Cast(Source):
    original: Source

    def values(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=CPU)
        for start, chunk in self.chunks():
            bytes_of(tensor)[start : start + len(chunk)] = chunk
        return tensor

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        before = self.original.dtype
        for start, chunk in self.original.chunks():
            yield start // before.itemsize * self.dtype.itemsize, bytes_of(chunk.view(before).to(self.dtype))


def cast(source: Source, dtype: torch.dtype) -> Source:
    return source if source.dtype == dtype else Cast(source.keys, source.shape, dtype, None, source)


def held(tensor: Tensor, keys: tuple[str, ...] = ()) -> Source:
    """For values that are in RAM already."""
    plain = tensor.detach()
    return Computed(keys, tuple(plain.shape), plain.dtype, None, plain.clone)


def view_of(source: Source, window: Window) -> Source:
    """A view of a source. A contiguous part of a tensor in a file is still in that file."""
    shape = tuple(window.shape)
    is_contiguous = torch.empty_strided(shape, window.stride, device="meta").is_contiguous()
    if is_contiguous and (window.offset, shape, window.dtype) == (0, source.shape, source.dtype):
        return source
    if is_contiguous and isinstance(source, TensorInfo):
        if window.offset + math.prod(shape) * window.dtype.itemsize > source.nbytes:
            raise ValueError("a tensor is larger than its storage")
        return dataclasses.replace(source, shape=shape, dtype=window.dtype, offset=source.offset + window.offset)
    return Computed(source.keys, shape, window.dtype, source.packing, lambda: window.onto(source.values()))


@dataclass
class _Memory:
    """What a tensor shares with its views. An edit in place replaces the source."""

    source: Source


class Deferred(Tensor):
    """Passes for a tensor in RAM, and notes what is done to it. It is read only if a result depends on its values."""

    memory: _Memory
    meta: Tensor  # with the same geometry

    __torch_function__ = torch_compat.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(source: Source) -> Deferred:
        return _over(_Memory(source), torch.empty(source.shape, dtype=source.dtype, device="meta"))

    @property
    def source(self) -> Source:
        return view_of(self.memory.source, self.window)

    @property
    def window(self) -> Window:
        meta = self.meta
        return Window(int(meta.storage_offset()) * meta.element_size(), meta.shape, meta.stride(), meta.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.memory.source.keys})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, Deferred) and func.is_view:
            views = func(first.meta, *args[1:], **kwargs)
            return tree_map(lambda view: _over(first.memory, view), views)
        if isinstance(first, Deferred) and func in (_aten._to_copy.default, _aten.clone.default):
            return Deferred.of(cast(first.source, kwargs.get("dtype") or first.dtype))
        inputs = [leaf.source for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Deferred)]
        keys = tuple(dict.fromkeys(key for source in inputs for key in source.keys))
        written = torch_compat.written_arguments(func, args, kwargs)
        if any(isinstance(target, Deferred) for target in written):
            return _edit(func, args, kwargs, written, keys)
        run = _recorded(func, args, kwargs)
        shapes = None if written else _on_meta(func, args, kwargs)
        if not isinstance(shapes, Tensor):
            return run()
        packing = inputs[0].packing if shapes.dtype == inputs[0].dtype else None
        return Deferred.of(Computed(keys, tuple(shapes.shape), shapes.dtype, packing, run))


def _over(memory: _Memory, meta: Tensor) -> Deferred:
    tensor: Deferred = torch_compat.make_wrapper(
        Deferred,
        meta.shape,
        strides=meta.stride(),
        storage_offset=meta.storage_offset(),
        dtype=meta.dtype,
        device="cpu",
    )
    tensor.memory, tensor.meta = memory, meta
    return tensor


def _recorded(func: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
    """The operation on its arguments as they are now. It can be given more, which go first."""
    noted = tree_map(lambda leaf: leaf.source if isinstance(leaf, Deferred) else leaf, (args, kwargs))

    def run(*leading: Tensor) -> Any:
        args, kwargs = tree_map(lambda leaf: leaf.values() if isinstance(leaf, Source) else leaf, noted)
        return func(*leading, *args, **kwargs)

    return run


def _on_meta(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """None if the shape of the result depends on values."""

    def meta(leaf: Any) -> Any:
        return leaf.meta if isinstance(leaf, Deferred) else leaf.to("meta") if isinstance(leaf, Tensor) else leaf

    args, kwargs = tree_map(meta, (args, kwargs))
    try:
        return func(*args, **{**kwargs, **({"device": torch.device("meta")} if "device" in kwargs else {})})
    except (RuntimeError, NotImplementedError):
        return None


def _edit(func: Any, args: Any, kwargs: Any, written: list[Any], keys: tuple[str, ...]) -> Deferred:
    target: Deferred = args[0]
    if len(written) > 1 or written[0] is not target or torch.Tag.inplace_view in func.tags:
        raise NotImplementedError(f"{func} cannot be deferred")
    before, window, run = target.memory.source, target.window, _recorded(func, args[1:], kwargs)

    def edited() -> Tensor:
        memory = before.values()
        run(window.onto(memory))
        return memory

    target.memory.source = Computed(keys, before.shape, before.dtype, before.packing, edited)
    return target
