"""A block's arguments come to its device, and its edits of them go back."""

from __future__ import annotations

import functools

from ...model import traits
from ...utils import trees
from ...utils.arguments import accepts, by_name
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


class MoveInputs(BlockHook):
    """Every hooked module has this one. See Note [Keeping copies coherent]."""

    def __init__(self, cache_index: int | None, cache_arguments: tuple[str, ...]) -> None:
        self._cache_index, self._cache_arguments = cache_index, cache_arguments

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        index = None if hooked.encloses else traits.cache_index(hooked.module)
        return [_shared(index, tuple(name for name in plan.cache_arguments if accepts(hooked.module, name)))]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        activations, call.layer = state.activations, self._cache_index
        if self._cache_arguments:
            arguments = by_name(call.module, call.args, call.kwargs)
            activations.declare_caches(arguments.get(name) for name in self._cache_arguments)
        if call.args and (moved := activations.lend(call.args, call)):
            call.args = tuple(moved)
        if call.kwargs and (moved := activations.lend(call.kwargs.values(), call)):
            call.kwargs = dict(zip(call.kwargs, moved))

    def post_forward(self, call: BlockCall, state: ForwardState) -> None:
        activations = state.activations
        if activations.sources:
            activations.write_back(call.originals, call.output)

    def release(self, call: BlockCall, state: ForwardState) -> None:
        if call.swaps:
            trees.unswap(call.swaps)


_shared = functools.cache(MoveInputs)
