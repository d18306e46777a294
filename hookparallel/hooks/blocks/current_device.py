"""A block's card is the current one while it runs, since kernels from other libraries launch there."""

from __future__ import annotations

import torch

from ...devices import backend
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


class CurrentDevice(BlockHook):
    def __init__(self, index: int) -> None:
        self._index = index

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        return [cls(hooked.device.index)] if backend.has_streams(hooked.device) else []

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        previous = torch.accelerator.current_device_index()
        if previous != self._index:
            call.saved[self] = previous
            torch.accelerator.set_device_index(self._index)

    def release(self, call: BlockCall, state: ForwardState) -> None:
        if self in call.saved:
            torch.accelerator.set_device_index(call.saved[self])
