"""Weights that gave way earlier in a call return to the card before their block runs."""

from __future__ import annotations

from ...memory.spill import Spill
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


class Reload(BlockHook):
    only_while_watching = True

    def __init__(self, spill: Spill) -> None:
        self._spill = spill

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        return [cls(plan.spill)] if plan.spill and not (hooked.encloses or hooked.is_guest) else []

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        path = self._spill.latest = call.hooked.path
        if path in self._spill.away:
            self._spill.bring_back(path)
