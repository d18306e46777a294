"""In a call of few tokens, only the experts that the router has chosen are copied to the card."""

from __future__ import annotations

from torch import Tensor, nn

from ...events import Events
from ...model import traits
from ...utils import torch_compat
from ...utils.arguments import by_name
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan
from ..param_groups import OffloadedGroup
from ..registration import ours

_FEW = 2  # choices for each expert. With more, nearly all are chosen, and prefetching hides their copy.


class ChooseExperts(BlockHook):
    """Tells a streamed group which experts the router has chosen, so that only those are copied."""

    def __init__(self, group: OffloadedGroup, events: Events) -> None:
        self._group = group
        self._events = events

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        streamed = [group for group in plan.weights.groups_of(hooked.path) if isinstance(group, OffloadedGroup)]
        return [cls(group, plan.services.events) for group in streamed if group.copy_plan.experts]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        count = self._group.copy_plan.experts
        arguments = by_name(call.module, call.args, call.kwargs)
        routing = arguments.get("top_k_index", arguments.get("router_indices"))
        if type(routing) is not Tensor or state.sharding or routing.numel() > _FEW * count:
            return
        if reason := _why_all_may_be_read(call.module):
            self._events.emit("experts_copied_whole", once=reason, block=call.hooked.path, reason=reason)
            return
        self._events.emit("experts_on_demand", once=call.device, device=str(call.device))
        # An index past the end means no expert, and one kernel reads the last in its place.
        self._group.chosen = sorted({min(index, count - 1) for index in routing.flatten().tolist()})

    def release(self, call: BlockCall, state: ForwardState) -> None:
        self._group.chosen = None


def _why_all_may_be_read(module: nn.Module) -> str | None:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if torch_compat.global_hooks() or not all(map(ours, hooks)):
        return "a hook on them could read any"
    return None if traits.reads_only_chosen_experts(module) else "their forward is not one of transformers' own"
