"""``widen_fp8``: plain fp8 weights are cast for as long as their block runs on a card that has no fp8 units."""

from __future__ import annotations

import torch
from torch import nn

from ...model.index import is_fp8, is_plain_fp8
from ...placement.solver.validate import FP8_SINCE
from ...utils import trees
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan
from ..onload.param_groups import BoundSlot, bound_slots


class Upcast(BlockHook):
    def __init__(self, slots: list[BoundSlot]) -> None:
        self._slots = slots

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        narrow, events = [], plan.services.events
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
