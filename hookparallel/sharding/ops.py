"""What torch's schema and tags say about an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..utils import torch_compat
from .tensor import tensors_in

ATTENTION = "scaled_dot_product_attention"

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_WAIT_FOR_THE_CARD = {"nonzero", "masked_select", "unique_dim", "_unique2", "bincount"}

# For each matrix product, the argument whose last axis it sums over.
_PRODUCTS = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("addmm", "baddbmm"), 1),
    **dict.fromkeys(("hookparallel::packed_linear", "comfy_kitchen::int8_linear", "bitsandbytes::gemm_4bit"), 0),
}
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution", "cudnn_convolution")


class Op:
    """One overload of an operator, with the facts about it that the dispatcher and the rules ask for."""

    def __init__(self, func: Any) -> None:
        schema = torch_compat.schema_of(func)
        tags = func.tags
        self.func = func
        self.name = schema.name.removeprefix("aten::")
        self.is_aten = func.namespace == "aten"
        self.positions = {argument.name: index for index, argument in enumerate(schema.arguments)}
        self._defaults = {argument.name: argument.default_value for argument in schema.arguments}
        self._written = torch_compat.names_of_written_arguments(func)
        self.outs = [argument.name for argument in schema.arguments if argument.is_out]
        self.returns = len(schema.returns)
        self.returns_tensors = all(str(each.type) == "Tensor" for each in schema.returns)
        self.is_composite = torch_compat.is_composite(func)  # torch defines it by other operators
        self.reshapes = torch.Tag.inplace_view in tags
        self.may_view = func.is_view or self.name in _UNDECLARED_VIEWS
        self.is_view = self.may_view and not self.is_composite
        self.is_pointwise = torch.Tag.pointwise in tags and not self.is_composite
        self.is_random = torch.Tag.nondeterministic_seeded in tags and self.name != ATTENTION
        self.adds = self.name in ("add", "addcmul")
        self.is_blank = self.name in _BLANK
        self.is_repeatable = not (
            self.is_random or self.reshapes or self.is_blank or self.name in _WAIT_FOR_THE_CARD or self.outs
        ) and (self.name not in (ATTENTION, "record_stream") and bool(schema.returns or self._written))
        self.is_work = self.name in _PRODUCTS or self.name in CONVOLUTIONS or self.name == ATTENTION
        self.call: Callable[..., Any] = torch_compat.kernel_of(func) if self.is_aten else self._call_on_its_card

    def _call_on_its_card(self, *args: Any, **kwargs: Any) -> Any:
        """Call it with its tensors' card current. Extensions often launch on the current card, wherever those are."""
        cards = [tensor.device.index for tensor in tensors_in((*args, *kwargs.values())) if not tensor.is_cpu]
        with torch.accelerator.device_index(cards[0] if cards else None):
            return self.func(*args, **kwargs)

    def get(self, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
        index = self.positions.get(name, len(args))
        return args[index] if index < len(args) else kwargs.get(name, self._defaults.get(name))

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """Return the names of the arguments that this call writes to. A batch norm writes only in training."""
        return [] if self._written and self.get(args, kwargs, "training") is False else self._written

    def work(self, args: Sequence[Any], result: Any) -> int:
        """Return about how many multiplications a product, convolution or attention took."""
        if self.name in _PRODUCTS:
            return result.numel() * args[_PRODUCTS[self.name]].shape[-1]
        if self.name == ATTENTION:
            return 2 * result.numel() * args[1].shape[-2]
        return result.numel() * args[1].shape[1:].numel()


op_of = functools.cache(Op)
