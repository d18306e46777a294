"""Bringing a block its weights: stand-ins for those that rest elsewhere, and those that have given way."""

from __future__ import annotations

from ...memory.spill import Spill
from ...model import foreign_hooks
from ...sharding.gradients import refuse_backward
from ...utils.torch_compat import graph_position
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan
from ..param_groups import OffloadedGroup, ParamGroup


class Onload(BlockHook):
    """Binds a parameter group's stand-ins before its module runs, and releases them after it."""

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
    """Also copies out whatever leaves the block and points into the buffer, which is about to hold other weights."""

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


class Reload(BlockHook):
    """Brings weights that gave way earlier in a call back to the card before their block runs."""

    only_while_measured = True

    def __init__(self, spill: Spill) -> None:
        self._spill = spill

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        return [cls(plan.spill)] if plan.spill and not (hooked.encloses or hooked.is_guest) else []

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        path = self._spill.latest = call.hooked.path
        if path in self._spill.away:
            self._spill.bring_back(path)
