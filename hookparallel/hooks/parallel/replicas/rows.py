"""Splitting a batch by replicas: each computes some rows, and their results are joined."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....devices import backend
from ....errors import HookParallelError
from ....model import formats
from ....model.call_size import Cuts
from ....model.changes import ModelState
from ....sharding.gradients import refuse_backward
from ....utils import trees
from ....utils.arguments import Arguments, as_call
from ....utils.sizes import ranges
from ....utils.torch_compat import graph_position
from ....utils.trees import Path
from ..base import Ranks, shapes_of
from . import vouching
from .replica import Replica
from .splitter import ReplicaSplitter


class Unjoinable(HookParallelError):
    """The shares' results do not make one result."""


def _shape(node: Any) -> tuple[int, ...]:
    if isinstance(node, Tensor):
        return node.shape
    return (len(node),) if isinstance(node, (list, tuple)) else ()


@dataclass
class Joiner:
    """Concatenates what has rows, and requires everything else to be equal in all shares."""

    counts: Sequence[int]  # the rows of each share
    allowed: float  # between the shares' values of what has no rows

    def join(self, parts: Sequence[Any], path: Path = ()) -> Any:
        first = parts[0]
        name = trees.dotted(("the result", *path))
        trees.check_depth(len(path))
        if any(type(part) is not type(first) for part in parts):
            raise Unjoinable(f"{name} has a different type in each share of the batch.")
        axis = self._axis(parts)
        if axis is not None:
            return torch.cat(list(parts), axis) if isinstance(first, Tensor) else type(first)(itertools.chain(*parts))
        children = trees.children(first)
        if not children and not all(self._is_same(first, part) for part in parts[1:]):
            raise Unjoinable(f"{name} has no rows, and differs between the shares. Remove per_row.")
        if any([key for key, _ in trees.children(part)] != [key for key, _ in children] for part in parts):
            raise Unjoinable(f"{name} has a different structure in each share of the batch.")
        joined = {key: self.join([trees.get(part, key) for part in parts], (*path, key)) for key, _ in children}
        changed = {key: joined[key] for key, child in children if joined[key] is not child}
        return trees.remade(first, changed) if changed else first

    def _axis(self, parts: Sequence[Any]) -> int | None:
        """Return the axis of the rows, which is the first where the parts' sizes are the shares' counts, or None."""
        shapes = list(map(_shape, parts))
        if len(set(map(len, shapes))) > 1 or not (isinstance(parts[0], Tensor) or self._may_be_samples(parts[0])):
            return None
        return next((axis for axis, sizes in enumerate(zip(*shapes)) if list(sizes) == list(self.counts)), None)

    def _may_be_samples(self, first: Any) -> bool:
        """Whether a sequence may hold one item for each row, rather than outputs that merely are as many."""
        if len(set(self.counts)) > 1:
            return True
        return isinstance(first, list) and all(t.shape[:1] != (self.counts[0],) for t in trees.tensors(first))

    def _is_same(self, first: Any, other: Any) -> bool:
        """Whether the first share's value may stand for the batch."""
        if isinstance(first, (Tensor, float)):
            return vouching.difference(first, other, self.allowed) is None
        is_empty = trees.kind_of(type(first)) is trees.OBJECT and not trees.vars_of(first)
        if first is other or callable(first) or is_empty or isinstance(first, torch.device):
            return True
        try:
            return (first == other) is True
        except Exception:
            return False


@dataclass
class _ReplicaRows:
    """The rows of one replica."""

    replica: Replica
    rows: slice
    has_arrived: bool = False  # its arguments did fit
    cut: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)  # each original, its copy and its version


@dataclass
class _RowCall:
    """A call that is split."""

    cuts: Cuts
    shapes: Hashable
    counts: list[int]
    positional: int
    pristine: Arguments  # for redoing rows: the model may edit what it is given
    state: ModelState
    graph_position: int = field(default_factory=graph_position)
    swaps: trees.Swaps = field(default_factory=list)
    shares: list[_ReplicaRows] = field(default_factory=list)
    wrote_shared_weights: bool = False


class RowSplitter(ReplicaSplitter):
    """Each rank computes some rows of the batch, and their results are joined."""

    def __init__(self, ranks: Ranks, replicas: list[Replica]) -> None:
        super().__init__(ranks, replicas)
        self._open: _RowCall | None = None

    def _launch(self, arguments: Arguments, positional: int) -> Arguments | None:
        batch = self.batch_spec.batch(arguments)
        shapes = shapes_of(arguments)
        counts = self._deal_rows(batch, shapes)
        if counts is None:
            return None
        cuts = self.batch_spec.cuts(arguments, batch)
        spans = ranges(counts)
        cut = _cut_tensors(arguments, cuts)
        pristine = trees.map_tensors(arguments, lambda t: t if id(t) in cut else t.clone(), fresh=True)
        opened = self._open = _RowCall(cuts, shapes, counts, positional, pristine, self._model_state())
        opened.shares = [_ReplicaRows(*pair) for pair in zip(self.replicas, spans[1:]) if pair[1].stop > pair[1].start]
        received = [self._hand_over(opened, share, arguments) for share in opened.shares]
        own = self.batch_spec.shard(arguments, cuts, spans[0], batch, opened.swaps)
        self.primary.keep_on_cpu(own)
        takes_turns = self._takes_turns((shapes, *counts))
        for share, given in zip(opened.shares, received):
            if given is not None:
                share.replica.start(given, positional)
                if takes_turns:
                    share.replica.wait()
        self._clock_in()
        return own

    def _hand_over(self, opened: _RowCall, share: _ReplicaRows, arguments: Arguments) -> Arguments | None:
        shard = self.batch_spec.shard(arguments, opened.cuts, share.rows, sum(opened.counts))
        try:
            share.replica.follow(opened.state, self.primary.watches)
            received, copies = share.replica.receive(shard)
        except RuntimeError as error:
            if not backend.is_out_of_memory(error):
                raise
            return None
        share.has_arrived = True
        for key, original in _cut_tensors(shard, opened.cuts).items():
            if not copies[key].is_inference():
                share.cut.append((original, copies[key], copies[key]._version))
        return received

    def _on_shared_write(self) -> None:
        """Stop the replicas. The model runs to its end, since an edit that stopped halfway would damage its weights."""
        if self._open:
            self._open.wrote_shared_weights = True
            self._stop_replicas()
            for replica in self.replicas:
                backend.synchronize(replica.device)

    def gather(self, output: Any, error: BaseException | None) -> Any:
        opened = self._open
        try:
            if opened and not error:
                output = self._collect(opened, output)
                refuse_backward(output, opened.graph_position)
            elif opened:
                self._balancer.discard_measurement()
                if backend.is_out_of_memory(error):
                    self._balancer.lighten(opened.shapes, opened.counts, 0)
        finally:
            self.abandon()
        return output

    def _collect(self, opened: _RowCall, output: Any) -> Any:
        """Wait for the replicas, redo the rows of any that ran out of memory, and join the results."""
        ended = backend.now(self.device, timed=True)
        results = [share.replica.finish() for share in opened.shares]
        errors = [(share.replica, error) for share, (_, error) in zip(opened.shares, results)]
        self._raise_first([failure for failure in errors if not backend.is_out_of_memory(failure[1])])
        if opened.wrote_shared_weights:
            raise self._shared_write_error()
        self._clock_out([share.replica for share in opened.shares], ended)
        if opened.swaps:  # an argument that the model returns is about to hold the whole batch again
            output = trees.map_tensors(output, lambda tensor: tensor, fresh=True)
        self.dealt = Counter({self.device: opened.counts[0]})
        parts = [(output, opened.counts[0])]
        for share, (result, failure) in zip(opened.shares, results):
            if failure or not share.has_arrived:
                parts += self._redo(opened, share)
                continue
            self.dealt[share.replica.device] = share.rows.stop - share.rows.start
            parts.append((share.replica.send(result), self.dealt[share.replica.device]))
            with share.replica.on_stream():
                for original, copy, version in share.cut:
                    if copy._version != version:
                        self._transfers.overwrite(copy, original)
        outputs, counts = zip(*parts)
        return Joiner(counts, vouching.between(self.devices)).join(outputs)

    def _redo(self, opened: _RowCall, share: _ReplicaRows) -> list[tuple[Any, int]]:
        """Redo a replica's rows on the model itself, no more at a time than it has just shown it can take."""
        rows = share.rows
        device = share.replica.device
        parts = []
        self._balancer.lighten(opened.shapes, opened.counts, self.replicas.index(share.replica) + 1)
        self._balancer.discard_measurement()
        self._events.emit("rows_redone", device=str(device), rows=rows.stop - rows.start, target=str(self.device))
        self.dealt[self.device] += rows.stop - rows.start
        # The model ends in the state that its own share has left.
        ending = ModelState(self.model)
        small = [each for each in self.model.buffers() if formats.is_plain(each) and not formats.goes_by_version(each)]
        buffers = [(each, each.clone()) for each in small]
        try:
            for start in range(rows.start, rows.stop, opened.counts[0]):
                some = slice(start, min(start + opened.counts[0], rows.stop))
                shard = self.batch_spec.shard(opened.pristine, opened.cuts, some, sum(opened.counts))
                own = _cut_tensors(shard, opened.cuts)
                shard = trees.map_tensors(shard, lambda t, own=own: t if id(t) in own else t.clone())  # type: ignore[misc]
                opened.state.restore()
                self.primary.keep_on_cpu(shard)
                parts.append(
                    (self.primary.run_forward_again(*as_call(shard, opened.positional)), some.stop - some.start)
                )
        finally:
            ending.restore()
            for buffer, value in buffers:
                self._transfers.overwrite(value, buffer)
        return parts

    def abandon(self) -> None:
        super().abandon()
        if self._open:
            trees.unswap(self._open.swaps)
        self._open = None

    def recover(self) -> None:
        super().recover()
        self._balancer.discard_measurement()


def _cut_tensors(arguments: Arguments, cuts: Cuts) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensor in trees.tensors([trees.get_at(arguments, path) for path in cuts])}
