"""Refusing a scale on another card than its weight, a fault that would take the whole CUDA context with it."""

from __future__ import annotations

import torch
from torch import Tensor

from ...errors import HookParallelError
from ...model import formats
from ...utils.fqn import display_name
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


class UnitCheck(BlockHook):
    """Raises before a module runs if one of its quantized weights has been parted from its scales."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._addresses = formats.addresses(tensors)

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        """Return a check of the quantized units that rest on the module's device, if there are any."""
        quantized = plan.tensor_index.quantized
        weights = [slot.weight for _, slots in hooked.units for slot in slots if slot.path in quantized]
        resident = [weight for weight in weights if all(tensor.device == hooked.device for tensor in weight.over({}))]
        tensors = [tensor for weight in resident for tensor in formats.inner_tensors(weight.value)]
        if plan.spill:  # or this would keep their old memory
            plan.spill.on_leaving[hooked.path].append(tensors.clear)
        return [cls(tensors)] if tensors else []

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        if formats.addresses(self._tensors) != self._addresses:
            places = {call.device, *formats.devices_of(self._tensors)}
            if len(places) > 1:
                raise split_unit_error(call.hooked.path, places)


def split_unit_error(path: str, places: set[torch.device]) -> HookParallelError:
    return HookParallelError(
        f"A quantized weight in {display_name(path)} was parted from its scales: they are on "
        f"{' and '.join(sorted(map(str, places)))}, and must be together. Something else moved one of them; "
        "call refresh() on the installation to put it back."
    )
