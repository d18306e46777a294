"""Splitting a batch over replicas."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import devices, trees
from ..errors import HookParallelError, quoted
from ..placement.shares import deal, ranges
from .arguments import Arguments, accepts
from .batch_check import BatchCheck, Verdict
from .lane import refusing_backward
from .replica import Replica
from .rows import Rows, join, signature
from .splitter import Splitter, as_a_trial, raise_first


@dataclass
class _Flight:
    """A call that is split."""

    verdict: Verdict
    shapes: object
    batch: int
    counts: list[int]
    positional: int
    pristine: Arguments  # for redoing rows: the model may edit what it is given
    swaps: trees.Swaps = field(default_factory=list)
    working: list[tuple[Replica, slice, list[tuple[Tensor, Tensor, int]] | None]] = field(default_factory=list)


class BatchSplit(Splitter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.rows = self.context.options.rows or Rows(self.split.per_row)
        self._speeds = list(self.split.shares)
        self._caps: dict[object, list[int]] = {}  # the most rows that each device can take, by call signature
        self._flight: _Flight | None = None
        self._measured: tuple[object, list[int], list[int]] | None = None
        for name in self.split.per_row or ():
            if not accepts(self.model, name.partition(".")[0]):
                raise HookParallelError(f"per_row names {quoted(name)}, which the model's forward lacks. Correct it.")

    def scatter(self, arguments: Arguments, positional: int) -> Arguments:
        batch, shapes = self.rows.batch(arguments), signature(arguments)
        self._adapt()
        counts = deal(batch, self._speeds, most=self._caps.get(shapes, ())) if batch else [0]
        obstacle = self._obstacle(arguments)
        if batch < 2:
            obstacle = (
                f"it has {batch} row, so {self.device} computes alone. Use Auto or SequenceParallel for one sample"
            )
        elif counts[0] == batch:
            obstacle = (
                obstacle or f"{self.device} ends soonest alone, by the shares. Use a larger batch or other shares"
            )
        verdict = Verdict(obstacle=obstacle) if obstacle else self._verdict(arguments, positional, shapes, counts)
        if verdict.obstacle:
            self.dealt.clear()
            self.dealt[self.device], self.busy = batch, {}
            self.context.events.emit("batch_not_split", reason=verdict.obstacle)
            self.observer(batch)
            return arguments

        cut = {id(trees.get_at(arguments, path)) for path in verdict.cuts}
        pristine = trees.map_tensors(arguments, lambda t: t if id(t) in cut else t.clone(), fresh=True)
        self._flight = flight = _Flight(verdict, shapes, batch, counts, positional, pristine)
        shares = ranges(counts)
        if self.split.adapt:
            self._measured = shapes, counts, [devices.peak_memory(device, restart=True) for device in self.devices]
        for replica, rows in zip(self.replicas, shares[1:]):
            if rows.stop > rows.start:
                shard = self.rows.shard(arguments, verdict.cuts, rows, batch)
                own = {id(trees.get_at(shard, path)) for path in verdict.cuts}
                try:
                    received, copies = replica.receive(shard, self.device)
                except torch.OutOfMemoryError:
                    flight.working.append((replica, rows, None))
                    continue
                flight.working.append((replica, rows, [copy for copy in copies if id(copy[0]) in own]))
                replica.start(received, positional)
        self._clock_in()
        self.observer(counts[0])
        return self.rows.shard(arguments, verdict.cuts, shares[0], batch, flight.swaps)

    def _verdict(self, arguments: Arguments, positional: int, shapes: object, counts: list[int]) -> Verdict:
        if self.rows.declared:
            return Verdict(next(self.rows.candidates(arguments, sum(counts))))
        key = "batch", shapes, tuple(counts), self.model.training, frozenset(self.context.settings.items())
        verdict = self.context.verdicts.get(key)
        if verdict is None:
            with as_a_trial():
                check = BatchCheck(self.rows, self.replicas, self.device, positional, self.context.links)
                verdict = check.run(self._copied(arguments), counts, self._tolerance(arguments))
            if verdict.conclusive:
                self._remember(key, verdict)
            if verdict.obstacle:
                self.context.unsplittable.add("batch")
            else:
                cut = ", ".join(map(trees.dotted, verdict.cuts))
                self.context.events.emit("split_checked", once=key, what=f"a batch of {sum(counts)}", arguments=cut)
        return verdict

    def gather(self, output: Any, error: BaseException | None) -> Any:
        flight = self._flight
        if flight is None:
            return output
        # An argument that the model returns is about to hold the whole batch again.
        given = {id(container) for container, *_ in flight.swaps}
        returned = [(path, node) for path, node in trees.walk(output) if id(node) in given] if given else []
        if returned:
            output = trees.map_tensors(output, lambda tensor: tensor, fresh=True)
        trees.unswap(flight.swaps)
        self.observer(None)
        if error:
            self.abandon()
            if isinstance(error, torch.OutOfMemoryError):
                self._lighten(flight, 0)
            return output
        ended = devices.now(self.device, timed=True)
        results = [replica.finish() for replica, *_ in flight.working]
        self._flight = None
        errors = [(replica, error) for (replica, *_), (_, error) in zip(flight.working, results)]
        raise_first([failure for failure in errors if not isinstance(failure[1], torch.OutOfMemoryError)])
        self._clock_out([replica for replica, *_ in flight.working], ended)
        self.dealt.clear()
        self.dealt[self.device] = flight.counts[0]
        parts, counts = [output], flight.counts[:1]
        for (replica, rows, copies), (result, failure) in zip(flight.working, results):
            if failure or copies is None:
                for part, count in self._redo(flight, replica, rows):
                    parts.append(part)
                    counts.append(count)
                continue
            parts.append(replica.send(result, self.device))
            counts.append(rows.stop - rows.start)
            self.dealt[replica.device] = counts[-1]
            with replica.on_stream():
                for original, copy, version in copies:
                    if not copy.is_inference() and copy._version != version:
                        self.context.links.overwrite(copy, original)
        joined = join(parts, counts, flight.verdict.axes)
        for path, node in [] if self.rows.declared else returned:  # the check has shown that nothing is stored in it
            joined = trees.put_at(joined, path, node) if path else node
        return refusing_backward(joined) if torch.is_grad_enabled() else joined

    def _redo(self, flight: _Flight, replica: Replica, rows: slice) -> list[tuple[Any, int]]:
        """On the model itself, no more rows at a time than it has just shown it can take."""
        self._lighten(flight, self.devices.index(replica.device))
        self._measured = None
        count = rows.stop - rows.start
        self.context.events.emit("rows_redone", device=str(replica.device), rows=count, target=str(self.device))
        self.dealt[self.device] += count
        parts = []
        for start in range(rows.start, rows.stop, flight.counts[0]):
            some = slice(start, min(start + flight.counts[0], rows.stop))
            shard = self.rows.shard(flight.pristine, flight.verdict.cuts, some, flight.batch)
            own = {id(trees.get_at(shard, path)) for path in flight.verdict.cuts}
            shard = trees.map_tensors(shard, lambda t, own=own: t if id(t) in own else t.clone())  # type: ignore[misc]
            parts.append((self._call_again(shard, flight.positional), some.stop - some.start))
        return parts

    def _lighten(self, flight: _Flight, lane: int) -> None:
        caps = self._caps.setdefault(flight.shapes, [flight.batch] * len(self.devices))
        caps[lane] = flight.counts[lane] * 2 // 3
        rows = str(deal(flight.batch, self._speeds, most=caps))
        self.context.events.emit("shares_changed", rows=rows, reason=f"{self.devices[lane]} ran out of memory")

    def _adapt(self) -> None:
        """Follow the speed and the memory per row that the last call showed."""
        measured, self._measured = self._measured, None
        if measured is None or len(self.busy) < 2:
            return
        shapes, counts, floors = measured
        lanes = [lane for lane, device in enumerate(self.devices) if device in self.busy and counts[lane]]
        seconds = [end.seconds_since(start) for start, end in (self.busy[self.devices[lane]] for lane in lanes)]
        if min(seconds) <= 0:
            return
        rates = [counts[lane] / busy for lane, busy in zip(lanes, seconds)]
        scale = sum(self._speeds[lane] for lane in lanes) / sum(rates)
        caps = self._caps.setdefault(shapes, [sum(counts)] * len(self.devices))
        for lane, rate in zip(lanes, rates):
            self._speeds[lane] = (self._speeds[lane] + 3 * rate * scale) / 4
            if (taken := devices.peak_memory(self.devices[lane]) - floors[lane]) > 0:
                fitting = int(0.9 * devices.memory(self.devices[lane])[0] * counts[lane] / taken)
                caps[lane] = min(caps[lane], max(counts[lane], fitting))
        if (dealt := deal(sum(counts), self._speeds, most=caps)) != counts:
            self.context.events.emit("shares_changed", rows=str(dealt), reason="of measured speed and free memory")

    def abandon(self) -> None:
        super().abandon()
        if self._flight:
            trees.unswap(self._flight.swaps)
        self._flight = self._measured = None
