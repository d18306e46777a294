"""A block runs on its own device: its arguments come there, that card is the current one, and edits go back."""

from __future__ import annotations

import functools

from ...devices import backend
from ...model import traits
from ...utils import trees
from ...utils.arguments import accepts, by_name
from ...utils.torch_compat import current_device_index, set_device_index
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


class MoveInputs(BlockHook):
    """Brings every hooked module its arguments, and carries edits back. See Note [Keeping copies coherent]."""

    def __init__(self, cache_index: int | None, cache_arguments: tuple[str, ...]) -> None:
        self._cache_index = cache_index
        self._cache_arguments = cache_arguments

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        index = None if hooked.encloses else traits.cache_index(hooked.module)
        return [_shared(index, tuple(name for name in plan.cache_arguments if accepts(hooked.module, name)))]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        activations = state.activations
        call.layer = self._cache_index
        if self._cache_arguments:
            arguments = by_name(call.module, call.args, call.kwargs)
            activations.declare_caches(arguments.get(name) for name in self._cache_arguments)
        if call.args and (moved := activations.move_inputs(call.args, call)):
            call.args = tuple(moved)
        if call.kwargs and (moved := activations.move_inputs(call.kwargs.values(), call)):
            call.kwargs = dict(zip(call.kwargs, moved))

    def post_forward(self, call: BlockCall, state: ForwardState) -> None:
        activations = state.activations
        if activations.sources:
            activations.write_back(call.originals, call.output)

    def release(self, call: BlockCall, state: ForwardState) -> None:
        if call.swaps:
            trees.unswap(call.swaps)


_shared = functools.cache(MoveInputs)


class CurrentDevice(BlockHook):
    """Makes a block's card the current one while it runs, since kernels from other libraries launch there."""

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
