"""What an old card lacks, made up for while its blocks run: ``widen_fp8`` and ``safe_attention``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...model.index import is_fp8, is_plain_fp8
from ...placement.solver.validate import FLASH_SINCE, FP8_SINCE
from ...sharding.entry import split_attention
from ...utils import torch_compat, trees
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan
from ..modes import HookMode
from ..param_groups import BoundSlot, bound_slots

_SCORES_AT_ONCE = 1 << 26  # elements, which bounds the memory that long sequences take


class Upcast(BlockHook):
    """Widens plain fp8 weights for as long as their block runs on a card that has no fp8 units."""

    def __init__(self, slots: list[BoundSlot]) -> None:
        self._slots = slots

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        narrow = []
        events = plan.services.events
        for device, slots in hooked.units:
            if plan.options.widen_fp8 and plan.is_older(device, FP8_SINCE) and is_plain_fp8(slots):
                narrow += [slot for slot in slots if is_fp8(slot.weight.value)]
                events.emit("fp8_widened", once=device, device=str(device))
        return [cls(bound_slots(narrow, plan.modules))] if narrow else []

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        inputs = trees.tensors((call.args, call.kwargs))
        wide = (tensor.dtype for tensor in inputs if tensor.is_floating_point() and not is_fp8(tensor))
        dtype = next(wide, torch.get_default_dtype())
        for slot in self._slots:
            narrow = slot.get()
            slot.swap_in(narrow, nn.Parameter(narrow.to(dtype), requires_grad=False))

    def release(self, call: BlockCall, state: ForwardState) -> None:
        for slot in self._slots:
            slot.swap_out()


class SafeAttention(BlockHook):
    """Runs one card's attention by plain matrix products. ``sdpa_kernel`` would switch every card and thread."""

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        if not plan.options.safe_attention or hooked.encloses or not plan.is_older(hooked.device, FLASH_SINCE):
            return []
        plan.services.events.emit("safe_attention", once=hooked.device, device=str(hooked.device))
        return [cls()]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        call.saved[self] = _MathAttentionMode(state.is_live)
        call.saved[self].switch(True)

    def release(self, call: BlockCall, state: ForwardState) -> None:
        if self in call.saved:
            call.saved[self].switch(False)


class _MathAttentionMode(HookMode):
    """Replaces torch's attention with ``math_attention``."""

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is functional.scaled_dot_product_attention and self.is_live():
            function = split_attention(math_attention)
        return function(*args, **kwargs)


def math_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    queries = query.shape[-2]
    keys = key.shape[-2]
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, float("-inf"))
    step = max(1, _SCORES_AT_ONCE // max(1, query.shape[:-2].numel() * keys))
    parts = []
    for start in range(0, max(queries, 1), step):
        rows = slice(start, start + step)
        per_query = attn_mask is not None and attn_mask.dim() > 1 and attn_mask.shape[-2] > 1
        mask = attn_mask[..., rows, :] if attn_mask is not None and per_query else attn_mask
        if is_causal:
            later = torch.arange(keys, device=query.device) > torch.arange(queries, device=query.device)[rows, None]
            mask = torch.where(later, float("-inf"), query.new_zeros(()) if mask is None else mask)
        part, _ = torch_compat.attention_by_matmul(query[..., rows, :], key, value, mask, dropout_p, **options)
        parts.append(part)
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-2)
