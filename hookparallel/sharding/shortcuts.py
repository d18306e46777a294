"""Skipping torch's dispatcher for a function call whose outcome is known, which halves what the host spends on it.

The first call of each signature goes through the dispatcher, and what it came to is noted. If that was one step on the
function's own tensors, later calls run that step at once. If it only took views of plain tensors, they run natively.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils import torch_compat
from ..utils.torch_compat import SHARD
from .call import ShardedCall
from .dispatch import Dispatcher, Leaf
from .steps import CannotSplit, Step
from .tensor import with_tensors

_BY_VALUE = {str, types.NoneType, types.EllipsisType, torch.dtype, torch.device, torch.layout, torch.memory_format}
_NATIVE = object()
_ITSELF = object()
_UNKNOWN = object()


class _Replay(NamedTuple):
    """The one step that a function call came to, and how to make its arguments from the function's."""

    step: Step
    args: list[Any]  # of the operator, with a ``_Given`` for each tensor
    kwargs: dict[str, Any]
    is_tuple: bool  # the function returns the operator's list as one


class _Given(int):
    """The position of a tensor among the function's."""


class _Unusual(Exception):
    """An argument has no signature."""


def run(dispatcher: Dispatcher, func: Callable[..., Any], slow: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function by its shortcut, or else through the dispatcher, which ``slow(func, args, kwargs)`` does."""
    call = dispatcher.call
    tensors: list[Tensor] = []
    key: tuple[Any, ...] | None
    try:
        key = func, _signature(args, tensors, call), kwargs and (*kwargs, _signature(kwargs.values(), tensors, call))
    except _Unusual:
        key = None
    if key is None:  # outside the handler, or any error of the function would be chained to ours
        return slow(func, args, kwargs)
    known = dispatcher.steps.get(key if kwargs else key[:2], _UNKNOWN)
    if known is _NATIVE:
        with torch_compat.without_subclass_dispatch():
            return func(*args, **kwargs)
    if known is _ITSELF:
        return tensors[0]
    if known is _UNKNOWN:
        return _learn(dispatcher, key if kwargs else key[:2], tensors, slow, func, args, kwargs)
    if known is not None and (result := _replay(call, known, tensors)) is not None:
        return result
    return slow(func, args, kwargs)


def _replay(call: ShardedCall, replay: _Replay, tensors: list[Tensor]) -> Any:
    """Run a noted step. None if the dispatcher must after all: for a model's own mode, a full card or odd values."""
    args = [
        tensors[arg]
        if type(arg) is _Given
        else [tensors[each] if type(each) is _Given else each for each in arg]
        if type(arg) is list
        else arg
        for arg in replay.args
    ]
    home = next(shard.device for tensor in tensors if (shard := tensor.__dict__.get(SHARD)))
    mode = torch_compat.pop_innermost(None)
    try:
        if mode is not call.mode:
            return None
        call.tally.operations += 1
        result = replay.step(call, args, replay.kwargs, home)
        return tuple(result) if replay.is_tuple else result
    except (torch.OutOfMemoryError, CannotSplit):
        return None
    finally:
        torch_compat.push_innermost(mode)
        if call.mirrors.used:
            call.mirrors.mark_again()


def _learn(dispatcher: Dispatcher, key: Hashable, tensors: list[Tensor], slow: Callable[..., Any], *called: Any) -> Any:
    leaves = dispatcher.leaves = []
    try:
        result = slow(*called)
    finally:
        dispatcher.leaves = None
    if len(set(map(id, tensors))) == len(tensors):  # or it is not known which is which
        dispatcher.remember(key, _shortcut(leaves, tensors, result))
    return result


def _shortcut(leaves: list[Leaf], tensors: list[Tensor], result: Any) -> Any:
    if not any(map(torch_compat.is_sharded, tensors)):
        return _NATIVE if leaves and all(leaf.is_view for leaf in leaves) else None
    if len(tensors) == 1 and result is tensors[0] and all(leaf.is_view and leaf.result is result for leaf in leaves):
        return _ITSELF if leaves else None
    if len(leaves) != 1 or (leaf := leaves[0]).step is None:
        return None
    is_tuple = type(result) is tuple and type(leaf.result) is list
    if not (result is leaf.result or (is_tuple and list(map(id, result)) == list(map(id, leaf.result)))):
        return None
    positions = {id(tensor): _Given(index) for index, tensor in enumerate(tensors)}
    used: list[Any] = []
    args = with_tensors(leaf.args, lambda tensor: used.append(positions.get(id(tensor))) or used[-1])  # type: ignore[func-returns-value]
    return _Replay(leaf.step, args, leaf.kwargs, is_tuple) if set(used) == set(positions.values()) else None


def _signature(values: Sequence[Any], tensors: list[Tensor], call: ShardedCall) -> tuple[Any, ...]:
    """Return a key for the arguments. Unlike a rule's, it has the values of floats, since those are replayed."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or kind in _BY_VALUE:
            key.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            if (shard := value.__dict__.get(SHARD)) is None:
                if value.layout is not torch.strided or value.is_nested or value.is_conj() or value.is_neg():
                    raise _Unusual
                if kind.__torch_dispatch__ is not torch_compat.NO_DISPATCH:  # a quantized weight
                    raise _Unusual
                key.append((value.shape, value.stride(), value.dtype, value.device))
            elif shard.store.call is call and shard.store.whole is None:
                key.append((shard.layout, shard.device))
            else:
                raise _Unusual
        elif kind is float or kind is bool:
            key.append(repr(value))  # which tells 1 from 1.0, and 0.0 from -0.0
        elif kind is tuple or kind is list or kind is torch.Size:
            key.append((kind, _signature(value, tensors, call)))
        elif kind is slice:
            key.append((kind, _signature((value.start, value.stop, value.step), tensors, call)))
        else:
            raise _Unusual
    return tuple(key)
