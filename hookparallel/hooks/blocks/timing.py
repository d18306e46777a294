"""The time that each block computes for, while a timeline or Auto is recording."""

from __future__ import annotations

from ...devices import backend
from ...devices.timeline import Span, Timeline
from ...utils.fqn import display_name
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


class Timing(BlockHook):
    """Adds a span to the timeline for each call of a module."""

    only_while_measured = True

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        return [] if hooked.encloses or hooked.is_guest else [cls(plan.services.timeline)]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        if self._timeline.recordings:
            call.saved[self] = backend.now(call.device, timed=True)

    def post_forward(self, call: BlockCall, state: ForwardState) -> None:
        if self in call.saved:
            end = backend.now(call.device, timed=True)
            self._timeline.add(Span("compute", display_name(call.hooked.path), call.device, call.saved[self], end))
