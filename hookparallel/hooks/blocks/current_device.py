"""A block's card is the current one while it runs, since kernels from other libraries launch there."""

from __future__ import annotations

import functools

from ...devices import backend
from ...utils.torch_compat import current_device_index, set_device_index
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


class CurrentDevice(BlockHook):
    def __init__(self, index: int) -> None:
        self._index = index

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        return [_for_card(hooked.device.index)] if backend.has_streams(hooked.device) else []

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        previous = current_device_index()
        if previous != self._index:
            call.saved[self] = previous
            set_device_index(self._index)

    def release(self, call: BlockCall, state: ForwardState) -> None:
        if self in call.saved:
            set_device_index(call.saved[self])


_for_card = functools.cache(CurrentDevice)
