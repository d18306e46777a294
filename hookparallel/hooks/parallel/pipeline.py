"""An interleaved pipeline: a batch's rows follow each other through one copy of the weights."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ...devices import backend
from ...errors import HookParallelError
from ...model import formats
from ...utils import torch_compat, trees
from ...utils.arguments import Arguments
from .base import Ranks, Verdict
from .data import DataParallel, InFlightSplit
from .replicate import Replica
from .verify.state import ModelState, display
from .verify.trial import Outcome, Unsplittable, copy_of


class MicroBatch(Replica):
    """A second module tree over the model's own weights. Only its buffers and attributes are copies."""

    _streams: list[torch.Stream | None]

    def _needs_own(self, model: ModelState, path: trees.Path, value: Any) -> bool:
        return not model.is_weight(path) and model.weight_storages.keys().isdisjoint(formats.storages_of([value]))

    def _own_copy(self, value: Any) -> Any:
        return copy_of(value, formats.inner_tensors(value)[0].device, self._transfers)

    def receive(self, arguments: Arguments) -> tuple[Arguments, dict[int, torch.Tensor]]:
        """It computes on the caller's streams, so that the order of the turns is the order on the cards."""
        self._stream = backend.current_stream(self.device)
        self._streams = list(map(backend.current_stream, [*self.executor.computing, self.device]))
        return super().receive(arguments)

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return backend.using(*self._streams)


class InterleavedPipeline(DataParallel):
    """A batch split whose ranks are micro-batches. They share the cards, and take turns on each."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        assert ranks.couriers is not None
        self._couriers, self._turns = ranks.couriers, ranks.couriers.turns
        self.primary.weights.defer_prefetching(True)

    def busy_seconds(self) -> dict[str, float]:
        return {}

    def _run_one_row(self, arguments: Arguments, batch: int) -> Arguments:
        self.dealt = Counter({self.device: batch})
        return arguments

    def _check(self, key: Hashable, arguments: Arguments, positional: int, counts: list[int]) -> Verdict:
        verdict = super()._check(key, arguments, positional, counts)
        if self.batch_spec.declared and not verdict.obstacle:
            # ``per_row`` vouches for the rows, but each micro-batch would repeat an edit of a weight.
            shard = self.batch_spec.shard(arguments, verdict.cuts, slice(0, counts[0]), sum(counts))
            try:
                with self._uncounted():
                    self._trial_on_model(shard, positional, only_weights=True)
            except Unsplittable as reason:
                verdict = Verdict(obstacle=str(reason))
            self._checks.remember(key, verdict)
        self.primary.start_over()
        return verdict

    def _trial(self, positional: int, counts: list[int], rank: int, arguments: Arguments) -> Outcome:
        if rank:
            return self._trial_on_replica(self.replicas[rank - 1], arguments, positional)
        return self._trial_on_model(arguments, positional)

    def _start(self, flight: InFlightSplit, own: Arguments, received: list[Arguments | None]) -> None:
        self._checks.observer(flight.counts[0], flight.batch)
        caller = torch_compat.module_call_frame()
        self._turns.begin(1 + len(received), functools.partial(torch_compat.is_executing, caller))
        self._couriers.of[0].begin(trees.tensors(own))
        self._couriers.of[0].cross(self.device, [])
        for index, (share, arguments) in enumerate(zip(flight.shares, received), 1):
            if arguments is None:
                self._turns.finish(index)
            else:
                self._couriers.of[index].begin(trees.tensors(arguments))
                share.replica.start(arguments, flight.positional, functools.partial(self._in_turns, index))

    @contextlib.contextmanager
    def _in_turns(self, index: int) -> Iterator[None]:
        try:
            yield
        finally:
            self._turns.finish(index)

    def gather(self, output: Any, error: BaseException | None) -> Any:
        if self._flight and not error:
            try:
                output = self.primary.bring_home(output)
            except Exception:
                self.abandon()
                raise
            self._turns.finish(0)
            for replica in self.replicas:
                replica.wait()
        return super().gather(output, error)

    def _call_again(self, arguments: Arguments, positional: int) -> Any:
        return self.primary.bring_home(super()._call_again(arguments, positional))

    def _lighten(self, flight: InFlightSplit, rank: int) -> None:
        """Other shares would take the same memory."""

    def _verify_weights(self, flight: InFlightSplit) -> None:
        assert flight.baseline is not None
        state = flight.baseline.model
        if weight := next(filter(state.is_weight, state.edited()), None):
            reason = f"the model edits its weight {display(weight)} in some calls"
            self._checks.remember(flight.key, Verdict(obstacle=reason))
            raise HookParallelError(
                f"The model edited its weight {display(weight)} in this call, though not in its check, and each "
                "micro-batch may have repeated the edit. Load the weights again, and use no micro-batches."
            )

    def _join(self, flight: InFlightSplit, output: Any, results: list[tuple[Any, BaseException | None]]) -> Any:
        joined = super()._join(flight, output, results)
        self.dealt = Counter(dict.fromkeys(self.primary.computing, flight.batch))
        return joined

    def _stop_replicas(self) -> None:
        for index in range(1, len(self.devices)):
            self._turns.stop(index)
        super()._stop_replicas()

    def abandon(self) -> None:
        super().abandon()
        self._turns.begin(0, lambda: True)

    def recover(self) -> None:
        super().recover()
        self._couriers.end()

    def end(self) -> None:
        self._turns.begin(0, lambda: True)
        self._couriers.end()
        super().end()
