"""Tensors that note what is done to them, and are read only later.

A model's own library renames, fuses, splits and casts a checkpoint's tensors as it loads them. Given ``Deferred`` ones,
it runs in a moment and takes no RAM, and what it leaves in the model says how to make each weight from the file.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..model.aliases import Window
from ..utils import torch_compat
from ..utils.torch_compat import tree_leaves, tree_map
from .file import Computed, Source

_aten = torch.ops.aten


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
        return self.memory.source.view(self.window)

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
        if isinstance(first, Deferred) and (func.is_view or func is _aten._unsafe_view.default):
            views = func(first.meta, *args[1:], **kwargs)
            return tree_map(lambda view: _over(first.memory, view), views)
        if isinstance(first, Deferred) and func in (_aten._to_copy.default, _aten.clone.default):
            return Deferred.of(first.source.cast(kwargs.get("dtype") or first.dtype))
        inputs = [leaf.source for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Deferred)]
        if func is _aten.cat.default and (joined := _joined(*args, **kwargs)):
            return Deferred.of(joined)
        keys = tuple(dict.fromkeys(key for source in inputs for key in source.keys))
        written = torch_compat.written_arguments(func, args, kwargs)
        if any(isinstance(target, Deferred) for target in written):
            return _edit(func, args, kwargs, written, keys)
        run = _recorded(func, args, kwargs)
        shapes = None if written else _on_meta(func, args, kwargs)
        if not isinstance(shapes, Tensor):
            return run()
        packing = inputs[0].packing if shapes.dtype == inputs[0].dtype else None
        return Deferred.of(Computed(keys, tuple(shapes.shape), shapes.dtype, packing, run, _rows(func, inputs, args)))


def _rows(func: Any, inputs: list[Source], args: Any) -> tuple[tuple[Source, ...], ...]:
    """Return the sources at each index of a result's first axis, if it only stacks them or joins such stacks.

    That is so when experts are stacked, and the gates' stack is then joined to that of the layers beside them.
    """
    axis = (*args, 0)[1]
    stacks = [getattr(source, "rows", ()) for source in inputs]
    if func is _aten.stack.default and axis == 0 and len(inputs) == len(args[0]):
        return tuple((source,) for source in inputs)
    if func is _aten.cat.default and axis == 1 and len(inputs) == len(args[0]) and all(stacks):
        return tuple(sum(parts, ()) for parts in zip(*stacks))
    return ()


def _over(memory: _Memory, meta: Tensor) -> Deferred:
    tensor: Deferred = torch_compat.make_wrapper(
        Deferred,
        meta.shape,
        strides=meta.stride(),
        storage_offset=meta.storage_offset(),
        dtype=meta.dtype,
        device="cpu",
    )
    tensor.memory = memory
    tensor.meta = meta
    return tensor


def _joined(tensors: Sequence[Tensor], dim: int = 0) -> Source | None:
    sources = [tensor.source for tensor in tensors if isinstance(tensor, Deferred)]
    return sources[0].joined(sources[1:]) if dim == 0 and len(sources) == len(tensors) else None


def _recorded(func: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
    """Return the operation as a function, with its arguments as they are now. It can take more, which go first."""
    noted = tree_map(lambda leaf: leaf.source if isinstance(leaf, Deferred) else leaf, (args, kwargs))

    def run(*leading: Tensor) -> Any:
        args, kwargs = tree_map(lambda leaf: leaf.values() if isinstance(leaf, Source) else leaf, noted)
        return func(*leading, *args, **kwargs)

    return run


def _on_meta(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run an operation on meta tensors. Returns None if the shape of the result depends on values."""

    def meta(leaf: Any) -> Any:
        return leaf.meta if isinstance(leaf, Deferred) else leaf.to("meta") if isinstance(leaf, Tensor) else leaf

    args, kwargs = tree_map(meta, (args, kwargs))
    try:
        return func(*args, **{**kwargs, **({"device": torch.device("meta")} if "device" in kwargs else {})})
    except (RuntimeError, NotImplementedError):
        return None


def _edit(func: Any, args: Any, kwargs: Any, written: list[Any], keys: tuple[str, ...]) -> Deferred:
    """Defer an edit in place, by replacing the source that its target shares with its views."""
    target: Deferred = args[0]
    if len(written) > 1 or written[0] is not target or torch.Tag.inplace_view in func.tags:
        raise NotImplementedError(f"{func} cannot be deferred")
    before = target.memory.source
    window = target.window
    run = _recorded(func, args[1:], kwargs)

    def edited() -> Tensor:
        memory = before.values()
        run(window.onto(memory))
        return memory

    target.memory.source = Computed(keys, before.shape, before.dtype, before.packing, edited)
    return target
