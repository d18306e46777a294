"""The engine of a model that ComfyUI loads and unloads again and again."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import nn

from ..checkpoint.source import Checkpoint
from ..devices.timeline import Timeline
from ..engine.config import Config
from ..engine.engine import Engine
from ..engine.planner import Plan, Planner
from ..engine.report import Activity, Usage
from ..engine.runtime import Session
from ..events import Listener
from ..memory.moves import Loading
from ..model.index import TensorIndex
from ..placement.limits import Limits
from ..placement.machine import Machine
from ..placement.model_spec import ModelSpec
from ..placement.plan import Where, resolve
from ..placement.strategies.base import Strategy
from . import host


class _HostedCalls(Activity):
    """Times each call, and keeps it out of the host's recording of allocations."""

    def __init__(self, timeline: Timeline) -> None:
        super().__init__(timeline)
        self._compiler = host.CompilerSwitch()

    def begin(self, device: torch.device) -> None:
        self._compiler.off()
        super().begin(device)

    def end(self, counts: bool) -> None:
        self._compiler.restore()
        super().end(counts)


class HostedEngine(Engine):
    """Serves one request through any number of installs, and keeps what it has learned from one to the next."""

    def __init__(self, model: nn.Module, strategy: Strategy, listener: Listener) -> None:
        super().__init__(model, listener)
        self.limits = self.runtime.limits = Limits(is_hosted=True)
        self.activity = self.calls.activity = _HostedCalls(self.runtime.services.timeline)
        self._request = strategy

    @property
    def latest(self) -> Session | None:
        """The last session, whether it is installed now or not."""
        return getattr(self.runtime, "session", None)

    @property
    def strategy(self) -> Strategy:
        """The strategy, with what it has learned about the calls."""
        return self.latest.tuner.strategy if self.latest else self._request

    @property
    def refused_splits(self) -> Collection[str]:
        return self.latest.split_record.unsplittable if self.latest else ()

    def look(self) -> tuple[ModelSpec, Machine]:
        """Describe the model and the machine as they are now."""
        runtime = self.runtime
        tensor_index, spec, held = runtime.describe()
        planner = Planner(runtime.events, runtime.transfers, runtime.measurements.speeds, Config())
        return spec, planner.look_at_machine(self.strategy, tensor_index, held, None)

    def preview(self) -> dict[str, Where]:
        """Return where an install would put each module now."""
        spec, machine = self.look()
        self.runtime.transfers.verify(map(torch.device, machine.cards), spec.nbytes)
        return resolve(spec, self.limits.plan(self.strategy, spec, machine).rows)

    def _new_session(
        self,
        config: Config,
        strategy: Strategy,
        tensor_index: TensorIndex,
        held: Mapping[str, int],
        loading: Loading,
        checkpoint: Checkpoint | None,
    ) -> tuple[Session, Plan]:
        runtime = self.runtime
        if earlier := self.latest:
            spec = runtime.store.spec(tensor_index)
            usage = Usage(runtime.transfers, runtime.events)
            plan = earlier.planner.plan(self.strategy, tensor_index, spec, held, None, self.limits)
            return dataclasses.replace(earlier, config=config, usage=usage, placement=plan.placement), plan
        return super()._new_session(config, strategy, tensor_index, held, loading, checkpoint)

    def counts(self) -> Counter[str]:
        """Count the blocks that the present install has run on each device, and under "" its calls."""
        if self.session is None:
            return Counter()
        usage = self.session.usage
        earlier = usage.earlier_block_calls + Counter({"": usage.calls})
        return sum((each.block_calls() for each in self.runtime.executors), earlier)
