"""Predicting a step by playing it: each card runs its blocks in turn, and its link serves copies in order."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..machine import Machine

_BEFORE_EXCHANGE = 1 / 6  # of a block: two of its twelve products by width, which give the keys and values


class Stage(NamedTuple):
    """Consecutive blocks on one card."""

    card: str
    start: int  # its first block
    end: int


class Streaming(NamedTuple):
    """What one card streams in a step. Each block streams an equal portion, or all of itself if it is smaller."""

    seconds: float = 0.0  # infinite if the weights do not fit
    portion: float = 0.0  # bytes
    store: str = ""  # the slowest one that it comes from


class BlockExchange(NamedTuple):
    """What a token split adds to each block on one card, in seconds."""

    link: float  # for which the other cards' keys and values take its link
    wait: float  # the part of that which no computing hides


class Player:
    """Plays the steps of one model. One card, a rank of a split and a plain pipeline have a single micro-batch.

    Args:
        nbytes: The size of each block.
        work: The operations of each block for one sample, and ``rest`` those of the layers outside them.
        activation: The bytes of one sample that cross from stage to stage.
    """

    def __init__(
        self, machine: Machine, nbytes: Sequence[int], work: Sequence[float], rest: float, activation: int
    ) -> None:
        self.bytes_before = list(itertools.accumulate(nbytes, initial=0))
        self.work_before = list(itertools.accumulate(work, initial=0.0))
        self._machine = machine
        self._nbytes = nbytes
        self._work = work
        self._rest = rest
        self._activation = activation

    def crossing(self, source: str, target: str, rows: float) -> float:
        """Return the seconds that so many samples take from card to card."""
        nbytes = self._activation * rows
        return nbytes / self._machine.bandwidth(source, target) + self._machine.latency(source, target, nbytes)

    def play(
        self,
        stages: Sequence[Stage],
        rows: Sequence[float],
        streaming: Mapping[str, Streaming],
        buffers: int = 2,
        exchange: BlockExchange | None = None,
    ) -> float:
        """Return the seconds of a step whose micro-batches have so many rows, in the order of Note [Waves]."""
        if stages[-1].card != stages[0].card:  # the result goes home
            stages = [*stages, Stage(stages[0].card, stages[-1].end, stages[-1].end)]
        links = {stage.card: _Link(buffers) for stage in stages}
        for card, streams in streaming.items():
            if streams.seconds:
                links[card].waiting.extend(self._copies([stage for stage in stages if stage.card == card], streams))
                # Where activations share the link, prefetches keep behind them. See Note [Activations first].
                links[card].prefetch(1 if exchange else buffers if len(rows) == 1 else buffers // 2)
        free = dict.fromkeys(links, 0.0)
        ready = [0.0] * len(rows)
        for wave in range(len(stages) + len(rows) - 1):
            for batch in range(max(0, wave - len(stages) + 1), min(wave + 1, len(rows))):
                index = wave - batch
                stage = stages[index]
                link = links[stage.card]
                if index:
                    crossing = self.crossing(stages[index - 1].card, stage.card, rows[batch])
                    ready[batch] = link.free = max(ready[batch], link.free) + crossing
                begins = max(ready[batch], free[stage.card])
                seconds = self._computing(stage, rows[batch], self._rest * (index == 0))
                if link.is_used or exchange:
                    link.prefetch(prefetched_in_turn(buffers, batch, len(rows)) if len(rows) > 1 else 0)
                    ends = self._run(stage, begins, seconds, link, batch == len(rows) - 1, exchange)
                else:
                    ends = begins + seconds
                free[stage.card] = ready[batch] = ends
        return max(ready)

    def _copies(self, stages: Sequence[Stage], streams: Streaming) -> list[tuple[int, float]]:
        """Divide a card's streaming time among its blocks."""
        blocks = [block for stage in stages for block in range(stage.start, stage.end)]
        portions = [min(self._nbytes[block], streams.portion) + 1 for block in blocks]
        pace = streams.seconds / max(1, sum(portions))
        return [(block, pace * portion) for block, portion in zip(blocks, portions)]

    def _computing(self, stage: Stage, rows: float, rest: float) -> float:
        device = self._machine[stage.card]
        work = self.work_before[stage.end] - self.work_before[stage.start] + rest
        # A step reads every weight once. For a few tokens that takes longer than the arithmetic.
        reading = (self.bytes_before[stage.end] - self.bytes_before[stage.start]) / device.bandwidth
        return max(rows * work / device.flops, reading)

    def _run(
        self, stage: Stage, clock: float, seconds: float, link: _Link, is_last: bool, exchange: BlockExchange | None
    ) -> float:
        """Run a stage block by block, each once its weights have landed. Returns when it ends."""
        work = self.work_before[stage.end] - self.work_before[stage.start]
        if not work:
            return clock + seconds
        for block in range(stage.start, stage.end):
            clock = max(clock, link.arrival(block))
            computing = seconds * self._work[block] / work
            if exchange:
                before = _BEFORE_EXCHANGE * computing
                sent = max(clock + before, link.free)
                link.free = sent + exchange.link
                link.prefetch(1)
                clock = sent - before + exchange.wait
            clock += computing
            if is_last:  # of the micro-batches
                link.vacant.append(clock)
        return clock


class _Link:
    """The copies into one card, in the order of their issue. All times are seconds since the step began."""

    def __init__(self, buffers: int) -> None:
        self.free = 0.0
        self.waiting: deque[tuple[int, float]] = deque()  # the blocks that are yet to be fetched, and for how long
        self.vacant = deque([0.0] * buffers)  # since when each buffer is
        self._landed: dict[int, float] = {}

    @property
    def is_used(self) -> bool:
        return bool(self.waiting or self._landed)

    def prefetch(self, most: int) -> None:
        for _ in range(min(most, len(self.waiting), len(self.vacant))):
            self._fetch()

    def arrival(self, block: int) -> float:
        """Return when the block's weights are on the card."""
        while self.waiting and block not in self._landed:
            self._fetch()
        return self._landed.get(block, 0.0)

    def _fetch(self) -> None:
        block, seconds = self.waiting.popleft()
        self.free = self._landed[block] = max(self.free, self.vacant.popleft() if self.vacant else 0.0) + seconds


def prefetched_in_turn(buffers: int, index: int, count: int) -> int:
    """Return how many blocks follow one of so many micro-batches into a stage. See Note [Streaming into stages]."""
    return buffers // 2 * (index + 1) // count - buffers // 2 * index // count
