"""Correcting a plan from the calls that it serves: their batch, their time and their memory."""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict

import torch

from ..devices import backend
from ..devices.trace import Span
from ..hooks.context import Context
from ..model.batch_spec import BatchSpec, size_of_call
from ..placement.machine import Machine
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.strategies.chain import Chain
from ..utils.arguments import Arguments
from ..utils.fqn import ancestors
from .runtime import Runtime

Change = tuple[Strategy, str]  # and the reason

_LOW_HEADROOM = 0.05  # of a card's memory


class Tuner:
    """For a fixed plan, this only warns when a call nearly fills a card."""

    def __init__(self, strategy: Strategy, context: Context) -> None:
        self.strategy, self.context = strategy, context
        self.rows = context.options.rows or BatchSpec(getattr(strategy, "per_row", None))
        self._largest = self._trials = 0
        self._peaks: dict[torch.device, int] = {}

    def before(self, arguments: Arguments) -> Change | None:
        return None

    def start(self, size: int, runtime: Runtime) -> None:
        """The call begins, under whatever plan ``before`` led to. ``size`` counts the elements of its inputs."""
        self._trials = self.context.trials
        if size > self._largest:
            self._largest = size
            self._peaks = {
                device: backend.peak_memory(device) for executor in runtime.executors for device in executor.computing
            }

    def after(self, error: BaseException | None, runtime: Runtime, machine: Machine) -> Change | None:
        peaks, self._peaks = self._peaks, {}
        if self._trials != self.context.trials and not error:
            return None  # the peak is that of the unsplit trial
        for device, before in peaks.items():
            out = isinstance(error, torch.OutOfMemoryError) and device != backend.CPU
            if (peak := backend.peak_memory(device)) > before or out:
                free, total = backend.memory(device)
                left = max(0, free + backend.allocated(device) - peak)
                if left < _LOW_HEADROOM * total or (out and len(peaks) == 1):
                    when = "in a call that ran out of memory" if out else "at the peak of a call"
                    self.context.events.emit(
                        "low_headroom", once=(device, out), device=str(device), free=left, total=total, when=when
                    )
        return None


class ChainTuner(Tuner):
    strategy: Chain

    def before(self, arguments: Arguments) -> Change | None:
        batch = self.rows.batch(arguments)
        if (batch > 1) == (self.strategy.batch > 1):
            return None
        return self.strategy.for_calls(max(batch, 1)), f"the batch is now {batch}"


class AutoTuner(Tuner):
    strategy: Auto

    def __init__(self, strategy: Strategy, context: Context) -> None:
        super().__init__(strategy, context)
        self._fitted = 0  # the largest batch times tokens that a plan was made for
        self._due = False
        self._spans: list[Span] = []
        self._samples = 1
        self._floors: dict[torch.device, int] = {}
        self._activations = 0
        self._out_of_memory = False

    def before(self, arguments: Arguments) -> Change | None:
        batch, tokens = size_of_call(arguments, self.rows)
        old = self.strategy.workload
        if self._out_of_memory:
            self._out_of_memory = False
            reason = "the last call ran out of memory"
        elif batch != old.batch or batch * tokens > 1.1 * self._fitted:
            reason = f"the call has a batch of {batch} and about {tokens} tokens"
        else:
            return None
        self._due = old.flops is None or old.after_oom or batch * tokens > 1.1 * self._fitted
        self._fitted = max(self._fitted if batch == old.batch else 0, batch * tokens)
        scale = tokens / old.tokens
        flops = old.flops and {path: flops * scale for path, flops in old.flops.items()}
        activations = old.activations and int(old.activations * scale * batch / old.batch)
        workload = dataclasses.replace(old, batch=batch, tokens=tokens, flops=flops, activations=activations)
        return self.strategy.for_calls(workload), reason

    def start(self, size: int, runtime: Runtime) -> None:
        if self._due:
            self._floors = dict.fromkeys(runtime.primary.computing, 0)
            self._observe(self.strategy.workload.batch)
        if runtime.splitter:
            runtime.splitter.observer = self._observe if self._due else lambda samples: None

    def _observe(self, samples: int | None) -> None:
        tracer = self.context.tracer
        if samples is not None:
            tracer.stop(self._spans)
            self._spans, self._samples = [], samples
            tracer.recordings.append(self._spans)
            self._floors = {device: backend.peak_memory(device, restart=True) for device in self._floors}
        elif any(spans is self._spans for spans in tracer.recordings):
            tracer.stop(self._spans)
            self._activations = max(backend.peak_memory(device) - floor for device, floor in self._floors.items())

    def after(self, error: BaseException | None, runtime: Runtime, machine: Machine) -> Change | None:
        self._observe(None)
        workload = self.strategy.workload
        if isinstance(error, torch.OutOfMemoryError):
            # The call's tensors live as long as its error does, so the weights move when the next call begins.
            spare = [
                machine[name].free - runtime.layout.footprint[name] for name in map(str, runtime.primary.computing)
            ]
            left = min(spare)
            # The next call is measured with the cards nearly empty. What was too little is never tried again.
            room = workload.room if workload.after_oom else max(workload.room, int(1.25 * left))
            self.strategy = self.strategy.for_calls(dataclasses.replace(workload, room=room, after_oom=True))
            self._out_of_memory = True
            self.context.events.emit("room_made", nbytes=left)
            return None
        failed = frozenset(self.context.unsplittable)
        if error or not (self._due or failed != workload.unsplittable):
            return None
        reason = "the split did not suit the call"
        if self._due:
            self._due, reason = False, "a call was measured"
            activations = self._activations * workload.batch // self._samples
            workload = dataclasses.replace(
                workload, flops=self._flops(runtime, machine), activations=activations, after_oom=False
            )
        self._spans = []
        return self.strategy.for_calls(dataclasses.replace(workload, unsplittable=failed)), reason

    def _flops(self, runtime: Runtime, machine: Machine) -> dict[str, float] | None:
        flops = dict.fromkeys(["", *runtime.spec.blocks], 0.0)
        for span in self._spans:
            if span.track == "compute" and span.device in runtime.primary.computing:
                block = next(path for path in ancestors(span.name) if path in flops)
                flops[block] += span.seconds * machine[str(span.device)].flops / self._samples
        # A first call also loads and compiles kernels, which shows in the first block of each kind.
        alike = defaultdict(list)
        for path in runtime.spec.blocks:
            alike[runtime.spec.subtree_bytes[path]].append(path)
        for paths in alike.values():
            typical = statistics.median(flops[path] for path in paths)
            flops.update({path: typical for path in paths if flops[path] > 4 * typical > 0})
        return flops if any(flops.values()) else None


def tuner_for(strategy: Strategy, context: Context) -> Tuner:
    kind = AutoTuner if isinstance(strategy, Auto) else ChainTuner if isinstance(strategy, Chain) else Tuner
    return kind(strategy, context)
