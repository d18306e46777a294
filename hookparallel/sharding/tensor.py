"""The sharded tensor, and the memory behind it.

Note [A sharded tensor's class]
It has the true size, strides and device, and no memory of its own. Its class is ``Tensor`` itself, so code that checks
``type(x)`` decides as it would unsplit. torch finds ``__torch_dispatch__`` among its attributes. An extension that asks
for its address gets an error. To make it an ordinary tensor, its parts are gathered and it is given that memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..utils import torch_compat
from ..utils.torch_compat import SHARD
from .gradients import unrecorded
from .partition import Geometry, Ranges, ShardLayout, view_layout
from .tape import then

if TYPE_CHECKING:
    from .call import ShardedCall

Parts = dict[int, Any]  # by part, a tensor or a ``Thunk``


class Store:
    """The memory behind a sharded tensor and all its views: a buffer for each part or, once gathered, one ``whole``."""

    __slots__ = ("__weakref__", "buffers", "call", "gathers", "layout", "serial", "turn", "whole")

    def __init__(self, call: ShardedCall, layout: ShardLayout, device: torch.device, parts: Parts) -> None:
        self.call = call
        self.layout = layout
        self.buffers = {device: parts}  # in a pipeline, each card that has been given the tensor has a copy
        self.whole: Tensor | None = None
        self.gathers = 0
        self.serial = call.count_store()
        self.turn: float = call.stages.turn  # the stage of a pipeline in which it was last written


class Shard:
    """What one sharded tensor is: a view of a store."""

    __slots__ = ("device", "layout", "store")

    def __init__(self, store: Store, layout: ShardLayout, device: torch.device) -> None:
        self.store = store
        self.layout = layout
        self.device = device

    def buffers(self) -> Parts:
        store = self.store
        if self.device not in store.buffers:
            store.call.stages.carry(store, self.device)
        return store.buffers[self.device]

    def parts(self) -> Parts:
        """Return this view's piece of each part that this process holds."""
        buffers = self.buffers()
        layout = self.layout
        if layout is self.store.layout:
            return buffers
        return {part: then(buffers[part], view_of, piece) for part, piece in layout.pieces.items() if part in buffers}


def shard_of(tensor: Any) -> Shard | None:
    return getattr(tensor, SHARD, None)


def sharded(store: Store, layout: ShardLayout, device: torch.device) -> Tensor:
    dtype, size, stride, offset = layout.geometry
    tensor = torch_compat.tensor_without_memory(size, stride, offset, dtype, device)
    tensor.__dict__ = {SHARD: Shard(store, layout, device), "__torch_dispatch__": _dispatch_outside_a_call}
    store.call.tensors.append(weakref.ref(tensor))
    return tensor


def viewed(tensor: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a view of any tensor, for code that runs inside the dispatcher."""
    if not (shard := shard_of(tensor)):
        return view(tensor)
    geometry = geometry_of(view(on_meta(shard.layout.geometry)))
    return sharded(shard.store, view_layout(shard.layout.period, shard.layout.unit, geometry), shard.device)


def make_plain(tensor: Tensor) -> Tensor:
    """Turn a sharded tensor into an ordinary one, in place. It goes on sharing memory with its views."""
    if shard := shard_of(tensor):
        with shard.store.call.direct(), torch.inference_mode(tensor.is_inference()):
            plain = torch_compat.alias(shard.store.call.whole_view(shard))
            anchor = torch.empty(0, device="cpu", requires_grad=True) if tensor.requires_grad else None
        plain = plain if anchor is None else unrecorded(plain, anchor)
        # Views of it still refer to the object that is swapped out.
        plain.__dict__ = {name: vars(tensor).pop(name) for name in (SHARD, "__torch_dispatch__")}
        torch_compat.swap_implementations(tensor, plain)
    return tensor


def _dispatch_outside_a_call(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Run an operation whole, on a sharded tensor that another thread uses or that an error has left sharded."""
    if len(types) > 1 and torch_compat.dispatch_modes():  # a mode has left the operation to a quantized weight
        return NotImplemented

    def whole(value: Any) -> Any:
        if not (shard := shard_of(value)):
            return value
        with shard.store.call.direct():
            return shard.store.call.whole_view(shard)

    plain_args, plain_kwargs = torch_compat.tree_map(whole, (args, kwargs or {}))
    result = func(*plain_args, **plain_kwargs)
    return args[0] if args and result is plain_args[0] else result


def view_of(buffer: Tensor, geometry: Geometry | tuple[Any, ...]) -> Tensor:
    """Return a view of the buffer with this geometry, whose offset counts from the start of the buffer's storage."""
    dtype, size, stride, offset = geometry
    if buffer.dtype is dtype:
        return buffer.as_strided(size, stride, offset)
    return buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), offset, size, stride)


def geometry_of(tensor: Tensor) -> Geometry:
    return Geometry(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def on_meta(geometry: Geometry) -> Tensor:
    """Return a tensor with no values, on which torch works out what an operation does to a geometry."""
    return view_of(torch.empty(1 << 44, dtype=geometry.dtype, device="meta"), geometry)


def take(tensor: Tensor, axis: int, ranges: Ranges) -> Tensor:
    pieces = [tensor.narrow(axis, start, stop - start) for start, stop in ranges]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors among an operation's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


def with_tensors(values: Any, replace: Any) -> list[Any]:
    """Return an operation's arguments with each tensor replaced."""
    return [
        replace(value) if isinstance(value, Tensor) else with_tensors(value, replace) if type(value) is list else value
        for value in values
    ]
