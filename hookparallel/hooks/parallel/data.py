"""Splitting a batch over replicas."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...devices import backend
from ...devices.backend import CPU, OutOfMemory
from ...errors import HookParallelError, quoted, summary
from ...model.batch_spec import BatchSpec, Cuts
from ...utils import trees
from ...utils.arguments import Arguments, accepts
from ...utils.shares import ranges
from ...utils.torch_compat import graph_position
from ...utils.trees import is_below
from ..backward import refuse_backward
from .base import SHARED_WRITE, Ranks, Splitter, Verdict, raise_first
from .joining import Joiner, RowBalancer, Unjoinable, layout_of
from .replicate import Replica, SharedWrite, worker_error
from .verify import compare
from .verify.state import ModelState, State, signature
from .verify.trial import Baseline, Outcome, Unsplittable, copied

_REMEDY = "If it can be split, name the per-row arguments with per_row="


class BatchCheck:
    """Finds out, by trials, how a call's batch can be cut without changing what the model itself gives for it.

    ``trial(rank, arguments)`` runs a rank on copies of the arguments. Rank 0 is the model itself.
    """

    def __init__(self, batch_spec: BatchSpec, state: ModelState, trial: Callable[[int, Arguments], Outcome]) -> None:
        self._batch_spec, self._state, self._trial = batch_spec, state, trial

    def run(self, arguments: Arguments, counts: list[int], allowed: float) -> Verdict:
        """``arguments`` are copies, which this may change."""
        candidates = list(self._batch_spec.candidates(arguments, sum(counts)))
        varying = [path for path in candidates[0] if not self._batch_spec.is_uniform(path)]
        conclusive = _make_rows_differ([trees.get_at(arguments, path) for path in varying])
        try:
            whole = self._trial(0, arguments)
        except Unsplittable as reason:
            return Verdict(obstacle=str(reason))
        except torch.OutOfMemoryError:
            return Verdict(obstacle=f"the whole batch fits no card for a check. {_REMEDY}")
        except Exception as error:
            # The fault may be in this call's values, and the model itself will then raise it.
            return Verdict(obstacle=f"its check failed ({summary(error)})", conclusive=False)
        for path, value in whole.assigned.items():
            if trees.tensors(value):
                return Verdict(obstacle=f"the model stores tensors in {path[0]}, as in a cache")
        problems = []
        for cuts in candidates:
            try:
                return replace(self._try(arguments, counts, cuts, whole, allowed), conclusive=conclusive)
            except (Unjoinable, Unsplittable) as error:
                problems.append(str(error).rstrip("."))
            except Exception as error:
                problems.append(f"a share fails with {summary(error)}")
        return Verdict(obstacle=f"no way of cutting it matches the unsplit result ({problems[0]}). {_REMEDY}")

    def _try(self, arguments: Arguments, counts: list[int], cuts: Cuts, whole: Outcome, allowed: float) -> Verdict:
        parts = [
            self._trial(rank, self._batch_spec.shard(arguments, cuts, rows, sum(counts)))
            for rank, rows in enumerate(ranges(counts))
            if counts[rank]
        ]
        outputs, dealt = [part.output for part in parts], [count for count in counts if count]
        layout = layout_of(whole.output, outputs, sum(counts))
        joined = Joiner(dealt, layout, compare.between([part.device for part in parts])).join(outputs)
        if problem := compare.difference(whole.output, joined, allowed):
            raise Unsplittable(problem)
        for part in parts:
            if any(is_below(path[:-1], cuts) for path in part.assigned):
                raise Unsplittable("the model writes into an argument that is cut")
            between = compare.between([whole.device, part.device])
            if problem := compare.effects(whole, part, self._state, cuts, self._batch_spec.notes, between):
                raise Unsplittable(f"{problem} from the whole batch")
        edits_rows = any(is_below(path, cuts) for path in whole.edited)
        return Verdict(cuts, layout, edits_rows)


def _make_rows_differ(per_row: list[object]) -> bool:
    """Equal rows, as in a warm-up call, would hide a model that mixes them. Returns whether they now differ."""
    tensors = [node for node in per_row if isinstance(node, Tensor)]
    generator = torch.Generator().manual_seed(0)
    differ = False
    for tensor in tensors:
        if not bool((tensor == tensor[:1]).all()):
            differ = differ or tensor is tensors[0]
        elif tensor.is_floating_point() and 0 not in tensor.stride():
            noise = torch.rand(tensor.shape, generator=generator, device=CPU).to(tensor.device, tensor.dtype)
            if tensor.dim() > 1:
                tensor.add_(noise)
            else:
                tensor.mul_(1 - noise / 2)
            differ = differ or tensor is tensors[0]
    return differ


@dataclass
class _Share:
    """The rows of one replica."""

    replica: Replica
    rows: slice
    given: State | None = None  # its copies of the arguments; None if they did not fit
    cut: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)  # each original, its copy and its version


@dataclass
class InFlightSplit:
    """A call that is split."""

    key: Hashable
    verdict: Verdict
    shapes: Hashable
    counts: list[int]
    arguments: Arguments
    positional: int
    pristine: Arguments  # for redoing rows: the model may edit what it is given
    graph_position: int = field(default_factory=graph_position)
    swaps: trees.Swaps = field(default_factory=list)
    shares: list[_Share] = field(default_factory=list)
    baseline: Baseline | None = None
    wrote_shared_weights: bool = False

    @property
    def batch(self) -> int:
        return sum(self.counts)


class DataParallel(Splitter):
    """Each rank computes some rows of the batch, and their results are joined."""

    splits = "rows"

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._balancer = RowBalancer(self.devices, self.split.shares, self._events)
        self._flight: InFlightSplit | None = None
        for name in self.split.per_row or ():
            if not accepts(self.model, name.partition(".")[0]):
                raise HookParallelError(f"per_row names {quoted(name)}, which the model's forward lacks. Correct it.")

    def scatter(self, arguments: Arguments, positional: int) -> Arguments:
        batch, shapes = self.batch_spec.batch(arguments), signature(arguments)
        if self._waits_for_hooks():
            self._checks.observer(batch)
            return arguments
        self._balancer.adapt(self.busy_seconds)
        counts = self._balancer.counts(batch, shapes)
        if batch < 2:
            return self._run_one_row(arguments, batch)
        state = self._model_state()
        if obstacle := self._obstacle(arguments, state):
            return self._run_whole(arguments, batch, obstacle)
        if counts[0] == batch:
            alone = f"{self.device} ends soonest alone, by the shares. Use a larger batch or other shares"
            return self._run_whole(arguments, batch, alone)
        key = "batch", shapes, tuple(counts), self._circumstances(state)
        if not (verdict := self._checks.verdicts.get(key)):
            verdict = self._check(key, arguments, positional, counts)
            state = self._model_state()
        if verdict.obstacle:
            return self._run_whole(arguments, batch, verdict.obstacle)
        cut = self._cut_tensors(arguments, verdict)
        pristine = trees.map_tensors(arguments, lambda t: t if id(t) in cut else t.clone(), fresh=True)
        return self._launch(InFlightSplit(key, verdict, shapes, counts, arguments, positional, pristine), state)

    def _run_one_row(self, arguments: Arguments, batch: int) -> Arguments:
        if not self._checks.allow_fallback:
            alone = f"it has {batch} row, so {self.device} computes alone. Use Auto or SequenceParallel for one sample"
            return self._run_whole(arguments, batch, alone)
        self.dealt, self.busy = Counter({self.device: batch}), {}  # Auto has kept the split for the larger batches
        self._events.emit("auto_rejected", once="one row", choice="a batch split", reason="the batch is 1")
        return arguments

    def _run_whole(self, arguments: Arguments, batch: int, reason: str) -> Arguments:
        self.dealt, self.busy = Counter({self.device: batch}), {}
        self._events.emit("batch_not_split", once=reason.partition(" (")[0], reason=reason)
        self._checks.observer(batch)
        return arguments

    @staticmethod
    def _cut_tensors(arguments: Arguments, verdict: Verdict) -> dict[int, Tensor]:
        return {id(t): t for t in trees.tensors([trees.get_at(arguments, path) for path in verdict.cuts])}

    def _launch(self, flight: InFlightSplit, state: ModelState) -> Arguments:
        """Start the replicas, and return the model's own share."""
        self._flight, cuts, spans = flight, flight.verdict.cuts, ranges(flight.counts)
        if self.split.adapt:
            self._balancer.measure(flight.shapes, flight.counts)
        flight.shares = [_Share(*pair) for pair in zip(self.replicas, spans[1:]) if pair[1].stop > pair[1].start]
        received = [self._hand_over(flight, share, state) for share in flight.shares]
        own = self.batch_spec.shard(flight.arguments, cuts, spans[0], flight.batch, flight.swaps)
        self.primary.keep_on_cpu(own)
        flight.baseline = self._baseline(own, cuts, state)
        self._start(flight, own, received)
        self._clock_in()
        return own

    def _start(self, flight: InFlightSplit, own: Arguments, received: list[Arguments | None]) -> None:
        for share, arguments in zip(flight.shares, received):
            if arguments is not None:
                share.replica.start(arguments, flight.positional)
        self._checks.observer(flight.counts[0])

    def _hand_over(self, flight: InFlightSplit, share: _Share, state: ModelState) -> Arguments | None:
        shard = self.batch_spec.shard(flight.arguments, flight.verdict.cuts, share.rows, flight.batch)
        try:
            share.replica.follow(state, self.primary.watches)
            received, copies = share.replica.receive(shard)
        except torch.OutOfMemoryError:
            return None
        share.given = State(dict(received))
        for key, original in self._cut_tensors(shard, flight.verdict).items():
            if not copies[key].is_inference():
                share.cut.append((original, copies[key], copies[key]._version))
        return received

    def _check(self, key: Hashable, arguments: Arguments, positional: int, counts: list[int]) -> Verdict:
        if self.batch_spec.declared:
            cuts = next(self.batch_spec.candidates(arguments, sum(counts)))
            if all(is_below(path, cuts) for path in State(arguments).generators):
                return Verdict(cuts)
            return Verdict(
                obstacle="the cards would draw from one generator at once. Pass a list with one for each row"
            )
        check = BatchCheck(self.batch_spec, self._model_state(), functools.partial(self._trial, positional, counts))
        with self._uncounted():
            verdict = check.run(copied(arguments, self._transfers), counts, self._tolerance(arguments))
        if verdict.conclusive:
            self._checks.remember(key, verdict)
        if verdict.obstacle:
            self._checks.unsplittable.add("batch")
        else:
            cut = ", ".join(map(trees.dotted, verdict.cuts))
            self._events.emit("split_checked", once=key, what=f"a batch of {sum(counts)}", arguments=cut)
        return verdict

    def _trial(self, positional: int, counts: list[int], rank: int, arguments: Arguments) -> Outcome:
        """What does not fit its rank, as the whole batch may not, runs on a replica that has given up its weights."""
        replica = self.replicas[(rank or counts.index(max(counts[1:]), 1)) - 1]
        try:
            if rank:
                return self._trial_on_replica(replica, arguments, positional)
            return self._trial_on_model(arguments, positional)
        except torch.OutOfMemoryError:
            pass  # outside the handler, whose traceback holds the failed attempt's tensors
        with replica.making_room():
            return self._trial_on_replica(replica, arguments, positional)

    def _trial_on_replica(self, replica: Replica, arguments: Arguments, positional: int) -> Outcome:
        def call() -> Any:
            replica.start(received, positional, trial.guard)
            try:
                output, error = replica.finish()
            finally:
                self.abandon()
            if isinstance(error, SharedWrite):
                raise Unsplittable(SHARED_WRITE)
            if error:
                raise error if isinstance(error, Exception) else worker_error(replica.device, error)
            return output

        trial = self._new_trial()
        replica.follow(self._model_state(), self.primary.watches)
        received, _ = replica.receive(arguments)
        with replica.on_stream():
            return trial.run(replica.state, replica.device, received, call)

    def _on_shared_write(self) -> None:
        """The model runs to its end, since an edit that stopped halfway would leave its weights damaged."""
        if self._flight:
            self._flight.wrote_shared_weights = True
            self._stop_replicas()
            for replica in self.replicas:
                backend.synchronize(replica.device)

    def gather(self, output: Any, error: BaseException | None) -> Any:
        flight = self._flight
        if flight is None:
            return output
        self._checks.observer(None)
        if error:
            self.abandon()
            if backend.is_out_of_memory(error):
                self._lighten(flight, 0)
            return output
        try:
            output = self._collect(flight, output)
        finally:
            trees.unswap(flight.swaps)
        refuse_backward(output, flight.graph_position)
        return output

    def _collect(self, flight: InFlightSplit, output: Any) -> Any:
        ended = backend.now(self.device, timed=True)
        results = [share.replica.finish() for share in flight.shares]
        self._flight = None
        errors = [(share.replica, error) for share, (_, error) in zip(flight.shares, results)]
        raise_first([failure for failure in errors if not backend.is_out_of_memory(failure[1])])
        self._verify_weights(flight)
        if flight.wrote_shared_weights or any(isinstance(error, SharedWrite) for _, error in errors):
            return self._run_again_whole(flight, SHARED_WRITE)
        self._clock_out([share.replica for share in flight.shares], ended)
        done = [
            (share.replica, share.given)
            for share, (_, error) in zip(flight.shares, results)
            if share.given and not error
        ]
        assert flight.baseline is not None
        if not self.batch_spec.declared and (problem := self._divergence(flight.baseline, done, flight.verdict.cuts)):
            return self._run_again_whole(flight, problem)
        try:
            return self._join(flight, output, results)
        except Unjoinable as error:
            if self.batch_spec.declared:
                raise
            problem = str(error).rstrip(".")
        return self._run_again_whole(flight, problem)

    def _verify_weights(self, flight: InFlightSplit) -> None:
        """Replicas have resident weights of their own, so they may edit them."""

    def _join(self, flight: InFlightSplit, output: Any, results: list[tuple[Any, BaseException | None]]) -> Any:
        # An argument that the model returns is about to hold the whole batch again.
        given = {id(container) for container, *_ in flight.swaps}
        returned = [(path, node) for path, node in trees.walk(output) if id(node) in given] if given else []
        if returned:
            output = trees.map_tensors(output, lambda tensor: tensor, fresh=True)
        self.dealt = Counter({self.device: flight.counts[0]})
        parts, edits = [(output, flight.counts[0])], []
        for share, (result, failure) in zip(flight.shares, results):
            if failure or share.given is None:
                parts += self._redo(flight, share.replica, share.rows)
                continue
            self.dealt[share.replica.device] = share.rows.stop - share.rows.start
            parts.append((share.replica.send(result), self.dealt[share.replica.device]))
            edits += [(share.replica, copy, given) for given, copy, version in share.cut if copy._version != version]
        outputs, counts = zip(*parts)
        joined = Joiner(counts, flight.verdict.layout, compare.between(self.devices)).join(outputs)
        for replica, copy, original in edits:
            with replica.on_stream():
                self._transfers.overwrite(copy, original)
        if not self.batch_spec.declared:  # the check has shown that nothing is stored in such an argument
            for path, node in returned:
                joined = trees.put_at(joined, path, node) if path else node
        return joined

    def _run_again_whole(self, flight: InFlightSplit, reason: str) -> Any:
        """See Note [Trusting a split]."""
        self._checks.unsplittable.add("batch")
        self._balancer.discard_measurement()
        self._undo(flight.key, None if flight.verdict.edits_rows else flight.baseline, reason)
        trees.unswap(flight.swaps)
        return self._call_again(self._run_whole(flight.arguments, flight.batch, reason), flight.positional)

    def _lighten(self, flight: InFlightSplit, rank: int) -> None:
        self._balancer.lighten(flight.shapes, flight.counts, rank)

    def _redo(self, flight: InFlightSplit, replica: Replica, rows: slice) -> list[tuple[Any, int]]:
        """On the model itself, no more rows at a time than it has just shown it can take."""
        self._lighten(flight, self.replicas.index(replica) + 1)
        self._balancer.discard_measurement()
        assert flight.baseline is not None
        if not flight.baseline.can_undo_state():
            self._checks.edits_state = True
            raise OutOfMemory(f"{replica.device} ran out of memory on its rows. Make the call again.")
        count = rows.stop - rows.start
        self._events.emit("rows_redone", device=str(replica.device), rows=count, target=str(self.device))
        self.dealt[self.device] += count
        parts = []
        for start in range(rows.start, rows.stop, flight.counts[0]):
            some = slice(start, min(start + flight.counts[0], rows.stop))
            shard = self.batch_spec.shard(flight.pristine, flight.verdict.cuts, some, flight.batch)
            own = self._cut_tensors(shard, flight.verdict)
            shard = trees.map_tensors(shard, lambda t, own=own: t if id(t) in own else t.clone())  # type: ignore[misc]
            # The rows start from the state that the call began with, and the model ends in the one that it has now.
            ending = self._baseline({}, ())
            flight.baseline.undo_state()
            try:
                parts.append((self._call_again(shard, flight.positional), some.stop - some.start))
            finally:
                ending.undo_state()
        return parts

    def abandon(self) -> None:
        super().abandon()
        if self._flight:
            trees.unswap(self._flight.swaps)
        self._flight = None
        self._balancer.discard_measurement()
