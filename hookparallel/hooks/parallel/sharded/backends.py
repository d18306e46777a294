"""Kernels that bypass torch's operators, as a model may have been set to use."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ....model import formats
from ....sharding.entry import IS_SPLIT, by_tokens, split_attention
from ....utils import hf_compat
from ....utils.hf_compat import ATTENTION_BACKEND

NATIVE_CALLER = hf_compat.NATIVE_ATTENTION  # the function of diffusers' that calls torch's attention

_DISPATCH = "diffusers.models.attention_dispatch"


def replaces_torchs_attention() -> bool:
    """SageAttention's instructions are to assign its own function to torch's name."""
    function = functional.scaled_dot_product_attention
    is_foreign = not isinstance(function, types.BuiltinFunctionType) and not hasattr(function, IS_SPLIT)
    return is_foreign and function.__module__.partition(".")[0] in ("sageattention", "flash_attn")


def diffusers_backends(modules: Iterable[nn.Module]) -> dict[Any, list[Any]]:
    """By backend, the attention processors that use it. Empty if all of them call torch's attention."""
    dispatch = sys.modules.get(_DISPATCH)
    processors = [
        module.processor for module in modules if hasattr(getattr(module, "processor", None), ATTENTION_BACKEND)
    ]
    found: dict[Any, list[Any]] = {}
    for processor in processors if dispatch else ():
        registry = getattr(dispatch, hf_compat.BACKEND_REGISTRY)
        name = getattr(processor, ATTENTION_BACKEND) or registry.get_active_backend()[0]
        found.setdefault(name, []).append(processor)
    return found if any("native" not in name for name in found) else {}


def redirect(name: Any, processors: list[Any]) -> tuple[Callable[..., Tensor], Callable[[], None]]:
    """Have the processors call torch's attention for one call. Returns what stands in for that, and the undoing."""
    dispatch = sys.modules[_DISPATCH]
    before = [vars(processor).get(ATTENTION_BACKEND, processor) for processor in processors]

    def undo() -> None:
        for processor, own in zip(processors, before):
            vars(processor).pop(ATTENTION_BACKEND, None)
            if own is not processor:
                setattr(processor, ATTENTION_BACKEND, own)

    for processor in processors:
        setattr(processor, ATTENTION_BACKEND, dispatch.AttentionBackendName.NATIVE)
    kernel = split_attention(functools.partial(dispatch.dispatch_attention_fn, backend=name), tokens_first=True)

    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return kernel(*(each.transpose(1, 2) for each in (query, key, value)), **options).transpose(1, 2)

    return attention, undo


def linear_in_parts(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For a quantized weight that calls a compiled kernel itself. Each card makes it anew from its own copies."""

    def layer(rows: Tensor, own_bias: Tensor | None, *memory: Tensor) -> Tensor:
        return functional.linear(rows, formats.with_memory(weight, memory), own_bias)

    return by_tokens(layer, input, bias, *map(formats.bare, formats.inner_tensors(weight)))
