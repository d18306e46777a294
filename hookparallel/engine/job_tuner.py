"""Deciding when one model of a job should have all the cards, instead of sharing one."""

from __future__ import annotations

import dataclasses

from ..devices.trace import Tracer
from ..events import Events
from ..hooks.parallel.base import SplitChecks
from ..model.call_size import CallSize
from ..placement.machine import Machine
from ..placement.model_spec import ModelSpec
from ..placement.solver.cost_model import Workload
from ..placement.strategies.shared import Spreadable
from .autotune import AutoTuner, Survey
from .planner import Plan


class JobTuner(AutoTuner):
    """Measures calls as for ``Auto``, but keeps to the shared plan until Auto's would have saved the job time.

    Auto's plan keeps its weights on the cards, so the other models then stream theirs. That is the price.
    """

    def __init__(self, strategy: Spreadable, checks: SplitChecks, tracer: Tracer, events: Events) -> None:
        super().__init__(strategy.auto, checks, tracer, events)
        self.strategy = self._shared = strategy
        self._gain = 0.0  # in seconds a call

    @property
    def may_spread(self) -> bool:
        return self._gain > 0 or self._shared.turns.seconds is None

    def _plan_for(self, workload: Workload) -> None:
        is_sharing = self.strategy is self._shared
        super()._plan_for(workload)
        if is_sharing:
            self.strategy = self._shared

    def before(self, size: CallSize, least: int, survey: Survey) -> str | None:
        reason, calls = super().before(size, least, survey), self._shared.turns.calls
        self._shared.turns.calls += 1
        if self.strategy is not self._shared:
            return reason
        if self.is_measuring or self._gain * calls <= self._shared.seconds_lost_by_others():
            return None
        self._price(*survey()[1:])  # another model may have taken the cards since
        if self._gain * calls <= self._shared.seconds_lost_by_others():
            return None
        self.strategy = self._auto
        return "computing on several cards saves more time than the other models lose"

    def after(self, error: BaseException | None, plan: Plan, machine: Machine, is_telling: bool) -> str | None:
        reason = super().after(error, plan, machine, is_telling)
        if self.strategy is not self._shared:
            return reason
        if reason:
            self._price(plan.spec, machine)
        return None

    def _price(self, spec: ModelSpec, machine: Machine) -> None:
        # Weights that stay on the cards must leave the caller room between jobs, as the cache does.
        room = max(self._auto.workload.room, machine[self._shared.pool.card].working_room)
        self._plan_for(dataclasses.replace(self._auto.workload, room=room))
        self._gain = self._shared.price(self._auto, spec, machine)
