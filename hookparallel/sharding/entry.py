"""Entering an attention kernel for each part, where torch's dispatcher would not see it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..errors import HookParallelError, quoted
from ..utils import torch_compat
from .rules.attention import Kernel, attend, can_attend
from .steps import CannotSplit
from .tensor import make_plain, shard_of


def attend_in_parts(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Return the attention kernel's result, computed part by part if the tensors are sharded and allow it."""
    tensors = [each for each in (query, key, value, mask) if each is not None]
    calls = {shard.store.call for shard in map(shard_of, tensors) if shard}
    if len(calls) == 1 and (call := calls.pop()).may_seed and can_attend(query, key, value, mask):
        in_context = torch_compat.with_present_autocast(kernel, query.device.type)
        try:
            with call.direct():
                return attend(call, in_context, query, key, value, mask)
        except CannotSplit:
            pass
    gather_all(tensors, "an attention kernel")
    return kernel(query, key, value, mask)


def by_tokens(layer: Callable[..., Tensor], tokens: Tensor, *weights: Tensor | None) -> Tensor:
    """Return a linear layer's result, computed on each part of the tokens if it can be, whatever kernel it uses."""
    shard = shard_of(tokens)
    given = (tokens, *weights)
    cut = shard.layout.cut if shard and shard.store.whole is None else None
    if not (shard and cut and cut.axis < -1 and (call := shard.store.call).can_run(cut.partition)):
        gather_all([each for each in given if each is not None], "linear")
        return layer(*given)
    axes = [(index, None if index else cut.axis) for index, each in enumerate(given) if each is not None]
    in_context = torch_compat.with_present_autocast(layer, tokens.device.type)
    with call.direct():
        result = call.launch(in_context, call.rows(given, axes, cut, shard.device, "linear"), cut, shard.device)
    call.tally.add_work(result.numel() * tokens.shape[-1], is_split=len(cut.partition.parts) > 1)
    return result


def gather_all(tensors: list[Tensor], name: str) -> None:
    """Make these tensors plain for good, for code that needs their addresses."""
    for tensor in tensors:
        if (shard := shard_of(tensor)) and shard.store.whole is None:
            shard.store.call.tally.add_gather(name, tensor)
        make_plain(tensor)


def split_attention(kernel: Callable[..., Tensor], *, tokens_first: bool = False) -> Callable[..., Tensor]:
    """Wrap an attention function that is no torch operator, such as ``sageattn``, so that a split runs it on each card.

    Each card calls it with some of the queries and heads, and all the keys in any order. So it must not depend on
    positions. A causal call, or one with dropout or with other tensors than a mask, is gathered and runs whole.

    Args:
        kernel: It takes the query, the key and the value first, each (batch, heads, tokens, width). A mask is the
            fourth argument, or ``attn_mask``.
        tokens_first: Its tensors are (batch, tokens, heads, width), as FlashAttention's are. SageAttention's
            ``tensor_layout="NHD"`` says the same.
    """
    if not callable(kernel):
        raise HookParallelError(f"split_attention takes an attention function; got {quoted(kernel)}.")

    @functools.wraps(kernel)
    def wrapped(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_positional = bool(args) and isinstance(args[0], Tensor)
        mask = args[0] if is_positional else kwargs.get("attn_mask")
        others = [*args[is_positional:], *(each for name, each in kwargs.items() if name != "attn_mask")]
        named = [kwargs.get(name) for name in ("is_causal", "causal", "dropout_p", "return_lse")]
        is_windowed = tuple(kwargs.get("window_size") or (-1, -1)) != (-1, -1)
        has_tensors = any(isinstance(each, Tensor) for each in others)
        if (
            has_tensors
            or is_windowed
            or any(named)
            or any(each and type(each) is not str for each in args[is_positional:])
        ):
            gather_all(
                [each for each in (query, key, value, mask, *others) if isinstance(each, Tensor)], "an attention kernel"
            )
            return kernel(query, key, value, *args, **kwargs)
        is_flipped = tokens_first or any(type(each) is str and each == "NHD" for each in others)

        def flip(tensor: Tensor) -> Tensor:
            return tensor.transpose(1, 2) if is_flipped else tensor

        def on_part(query: Tensor, key: Tensor, value: Tensor, own_mask: Tensor | None) -> Tensor:
            positional = (own_mask, *args[1:]) if is_positional else args
            keywords = kwargs if is_positional or mask is None else {**kwargs, "attn_mask": own_mask}
            return flip(kernel(flip(query), flip(key), flip(value), *positional, **keywords))

        return flip(attend_in_parts(on_part, flip(query), flip(key), flip(value), mask))

    vars(wrapped)[IS_SPLIT] = True
    return wrapped


IS_SPLIT = "_hookparallel_splits"  # an attribute of what ``split_attention`` returns
