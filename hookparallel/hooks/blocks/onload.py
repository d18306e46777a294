"""Weights that rest on another device are swapped for stand-ins on the block's own while it runs."""

from __future__ import annotations

from ...model import foreign_hooks
from ...utils.torch_compat import graph_position
from ..backward import refuse_backward
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan
from ..onload.offloaded import OffloadedGroup
from ..onload.param_groups import ParamGroup


class Onload(BlockHook):
    def __init__(self, group: ParamGroup) -> None:
        self._group = group

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        groups = plan.weights.groups_of(hooked.path)
        return [_OnloadStreamed(group) if isinstance(group, OffloadedGroup) else cls(group) for group in groups]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        if not self._group.stays_bound:
            # Where the block's autograd nodes begin. It also marks the group as bound.
            call.saved[self] = graph_position()
            self._group.bind(state.watches)

    def release(self, call: BlockCall, state: ForwardState) -> None:
        if call.saved.pop(self, None) is not None:
            self._group.release(state.interrupted)


class _OnloadStreamed(Onload):
    """The buffer is about to hold other weights, so nothing that leaves the block may point into it."""

    _group: OffloadedGroup

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        if not foreign_hooks.is_skipped(call.module):
            super().pre_forward(call, state)

    def post_forward(self, call: BlockCall, state: ForwardState) -> None:
        if self not in call.saved:
            return
        refuse_backward(call.output, call.saved[self])
        containers = [*call.args, *call.kwargs.values()] if call.seen else None
        call.output = self._group.detach_views(call.module, containers, call.output)
