"""Entering ComfyUI's attention for each part of a split call."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..hooks.parallel.replicas.exchange import exchanging_attention
from ..sharding.entry import attend_in_parts, gather_all
from ..sharding.tensor import shard_of
from ..utils import torch_compat, trees

OVERRIDE = "optimized_attention_override"

_STOCK = "comfy.ldm.modules.attention"
_ARGUMENTS = "q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape"
_DEPTH = 4  # of closures

Attention = Callable[..., Tensor]


class AttentionOverride:
    """Runs whichever dense kernel was chosen on each part.

    Another node's override may go by the tokens' positions, as sparse attention does. So it is called once, with the
    true shapes, and the kernel that it is handed is the one that runs on each part.
    """

    def __init__(self, earlier: Attention | None) -> None:
        self._earlier = earlier
        self.is_dense = earlier is None or _only_selects_a_kernel(earlier)

    @torch.compiler.disable
    def __call__(self, function: Attention, *args: Any, **kwargs: Any) -> Tensor:
        if self._earlier and self.is_dense:
            return _in_parts(functools.partial(self._earlier, function), *args, **kwargs)
        if function.__module__ == _STOCK:
            function = functools.wraps(function)(functools.partial(_in_parts, function))
        if self._earlier is None:
            return function(*args, **kwargs)
        try:
            return self._earlier(function, *args, **kwargs)
        except RuntimeError as error:
            if not torch_compat.is_address_error(error):
                raise
        return _whole(self._earlier, function, args, kwargs)


def _whole(override: Attention, function: Attention, args: Any, kwargs: Any) -> Tensor:
    """Call an override on gathered tensors, because its compiled kernel needs their addresses."""
    calls = {shard.store.call for shard in map(shard_of, trees.tensors(args)) if shard}
    gather_all(trees.tensors([args, kwargs.get("mask")]), "another node's attention")
    with contextlib.ExitStack() as stack:
        for call in calls:
            stack.enter_context(call.unseeded())
        return override(function, *args, **kwargs)


def _in_parts(function: Attention, *args: Any, **kwargs: Any) -> Tensor:
    attend = exchanging_attention() or (attend_in_parts if any(map(shard_of, args[:3])) else None)
    if attend is None:
        return function(*args, **kwargs)
    given = {**dict(zip(_ARGUMENTS, args)), **kwargs}
    query, key, value, heads = (given.pop(name) for name in _ARGUMENTS[:4])
    mask = given.pop("mask", None)
    by_heads = given.pop("skip_output_reshape", False)
    if not given.pop("skip_reshape", False):
        width = query.shape[-1] // heads
        query, key, value = (each.unflatten(-1, (-1, width)).transpose(1, 2) for each in (query, key, value))
    if mask is not None and mask.dim() == 3:
        mask = mask.unsqueeze(1)

    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return function(q, k, v, q.shape[1], mask=mask, skip_reshape=True, skip_output_reshape=True, **given)

    result = attend(kernel, query, key, value, mask)
    return result if by_heads else result.transpose(1, 2).flatten(2)


def _only_selects_a_kernel(override: Attention) -> bool:
    """Whether it holds SageAttention or one of ComfyUI's own kernels, and nothing but functions and plain settings."""
    held = list(_held_by(override, _DEPTH))
    homes = [getattr(each, "__module__", None) or "" for each in held if isinstance(each, types.FunctionType)]
    is_stateless = all(isinstance(each, (types.FunctionType, str, bool, types.NoneType)) for each in held)
    return is_stateless and any(home.partition(".")[0] == "sageattention" or home == _STOCK for home in homes)


def _held_by(node: Any, depth: int) -> Iterator[Any]:
    if not isinstance(node, types.FunctionType):
        yield node
        return
    written_in = node.__globals__.get("__name__", "")  # a wrapper's __module__ is that of what it wraps
    if written_in.startswith("torch.") and hasattr(node, "__wrapped__"):  # by torch.compiler.disable
        yield from _held_by(node.__wrapped__, depth)
        return
    yield node
    is_known = all((home or "").startswith(("sageattention", _STOCK)) for home in (written_in, node.__module__))
    for cell in (node.__closure__ or ()) if depth and not is_known else ():
        yield from _held_by(trees.contents_of(cell), depth - 1)
