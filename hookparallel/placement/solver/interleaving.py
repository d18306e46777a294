"""Choosing the stages of an interleaved pipeline: some first guesses are played, and the best are improved."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...utils.sizes import apportion
from ..values import MAX_BUFFERS, MAX_MICRO_BATCHES
from .cost_model import Candidate, Costs
from .schedule import Stage, Streaming

_MOST_STAGES = 48
_STAGE_COST = 0.001  # of a step: each stage also costs the host a little
_COPY_COST = 0.02  # of the time that weights stream for, even where that hides
_FULL = 0.97  # of a budget; stages are made of whole blocks
# How many first guesses are improved, and by how many moves of a cut.
_REFINED = 3
_ROUNDS = 12


class _Schedule(NamedTuple):
    """Some stages with their predicted time. The best sorts first."""

    leaves_a_card_out: bool
    score: float
    seconds: float
    streaming: float
    buffers: int
    stages: tuple[Stage, ...]


def candidates(costs: Costs, teams: Sequence[Sequence[str]]) -> Iterator[Candidate]:
    """Yield an interleaved pipeline for each set of cards. Only the two most promising are worked out in full."""
    batch = costs.workload.batch
    options = []
    for group in teams:
        counts = {min(batch, times * len(group), MAX_MICRO_BATCHES) for times in (1, 2)}
        ways = [Interleaver(costs, _even_shares(costs, group), count) for count in sorted(counts)]
        options.append(min(ways, key=lambda way: way.guesses[0]))
    options.sort(key=lambda way: way.guesses[0])
    for rank, way in enumerate(options):
        yield way.candidate(refine=rank < 2)


def _even_shares(costs: Costs, group: Sequence[str]) -> dict[str, float]:
    """Return the parts of the model that take each card equally long, to compute or else to stream."""
    stores = costs.stores_for(group)
    machine = costs.machine

    def part(name: str, seconds: float) -> float:
        streamed = seconds * machine.bandwidth(stores[0], name) / 2 if stores else 0.0
        computed = seconds * machine[name].flops / max(costs.workload.batch * costs.sample_flops, 1)
        return min(computed, (_FULL * costs.budgets[name] + streamed) / max(costs.spec.nbytes, 1))

    low = 1e-12
    high = 1e12
    for _ in range(40):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if sum(part(name, middle) for name in group) < 1 else (low, middle)
    return {name: max(part(name, high), 1e-9) for name in group}


class Interleaver:
    """Chooses the stages of an interleaved pipeline, for some cards and a number of micro-batches.

    More stages leave the cards less idle at the start and the end of a step, and add crossings between them.

    Note [Streaming into stages]
    A card runs one stage for every micro-batch before it goes on to the next. With buffers for two stages, each weight
    therefore streams once a step: after each micro-batch has arrived, a part of the next stage follows it.
    """

    def __init__(self, costs: Costs, shares: Mapping[str, float], micro_batches: int) -> None:
        self._costs = costs
        self._shares = shares
        self._root = next(iter(shares))
        self._rows = apportion(costs.workload.batch, [1] * micro_batches)
        self._stores = costs.stores_for(shares)
        self._player = costs.even_player
        self._work_before = self._player.work_before
        self._rate = functools.cache(self._rate_once)
        self.guesses = sorted(map(self._rate, set(self._first_guesses())))

    def candidate(self, refine: bool, keep_shares: bool = False) -> Candidate:
        best = min(self._refined(each, keep_shares) for each in self.guesses[:_REFINED]) if refine else self.guesses[0]
        used = dict.fromkeys([self._root, *(stage.card for stage in best.stages)])
        blocks = self._costs.spec.blocks
        return Candidate(
            f"an interleaved pipeline over {' and '.join(used)}" + ", streaming the overflow" * bool(best.streaming),
            best.seconds,
            f"computing and copying, in {len(best.stages)} stages",
            "micro-batches",
            {card: self._shares[card] for card in used},
            {path: card for card, start, end in best.stages for path in blocks[start:end]},
            best.streaming,
            len(self._rows),
            best.buffers,
        )

    def _first_guesses(self) -> Iterator[tuple[Stage, ...]]:
        """Yield stages that deal the blocks round the cards once, twice, and so on."""
        cards = list(self._shares)
        before = self._work_before
        for count in range(len(cards), max(len(cards), min(len(before) - 1, _MOST_STAGES)) + 1):
            owners = [cards[index % len(cards)] for index in range(count)]
            sizes = [self._shares[card] / owners.count(card) for card in owners]
            ends = [_nearest(before, before[-1] * part / sum(sizes)) for part in itertools.accumulate(sizes)]
            yield _stages(owners, [0, *ends[:-1], len(before) - 1])

    def _refined(self, schedule: _Schedule, keep_shares: bool) -> _Schedule:
        """Even out stages of whole blocks by moving one cut at a time, alone or with all those after it."""
        for _ in range(_ROUNDS):
            owners = [stage.card for stage in schedule.stages]
            cuts = [0, *(stage.end for stage in schedule.stages)]
            last = len(cuts) - 1
            moved = []
            for index, step in itertools.product(range(1, last), (-1, 1)):
                for stop in {index + 1, last}:
                    new = [cut + step * (index <= at < stop) for at, cut in enumerate(cuts)]
                    moved.append(_stages(owners, new))
            best = min(map(self._rate, filter(self._keeps_shares, moved) if keep_shares else moved), default=schedule)
            if best[:2] >= schedule[:2]:
                break
            schedule = best
        return schedule

    def _keeps_shares(self, stages: Sequence[Stage]) -> bool:
        """Whether each card gets its share of the blocks, to within one."""
        blocks = len(self._work_before) - 1
        total = sum(self._shares.values())
        dealt = {card: sum(end - start for own, start, end in stages if own == card) for card in self._shares}
        return all(abs(dealt[card] - blocks * share / total) < 1 for card, share in self._shares.items())

    def _rate_once(self, stages: tuple[Stage, ...]) -> _Schedule:
        costs = self._costs
        dealt: dict[str, list[Stage]] = {card: [] for card in self._shares}
        for stage in stages:
            dealt[stage.card].append(stage)
        crowded = {card: own for card, own in dealt.items() if own and self._bytes(own) > costs.budgets[card]}
        longest = max((end - start for own in crowded.values() for _, start, end in own), default=1)
        route = stages if stages[0].card == self._root else (Stage(self._root, 0, 0), *stages)
        ways = []
        for buffers in {2, 2 * longest} if 2 * longest <= MAX_BUFFERS else {2}:
            streaming = {}
            for card, own in crowded.items():
                is_root = card == self._root
                fits = buffers == 2 or costs.has_room(own, buffers, is_root)
                streaming[card] = costs.streaming(own, self._stores, buffers, is_root) if fits else Streaming(math.inf)
            copying = sum(each.seconds for each in streaming.values())
            # Without buffers for two stages, the micro-batches pass each block together, and the cards take turns.
            rows = self._rows if buffers == 2 * longest or not crowded else [sum(self._rows)]
            seconds = math.inf if math.isinf(copying) else self._player.play(route, rows, streaming, buffers)
            score = (seconds + _COPY_COST * copying) * (1 + _STAGE_COST * len(stages))
            ways.append(_Schedule(not all(dealt.values()), score, seconds, copying, buffers, stages))
        return min(ways)

    def _bytes(self, stages: Sequence[Stage]) -> int:
        """Return the weights of one card's stages."""
        before = self._player.bytes_before
        in_blocks = sum(before[end] - before[start] for _, start, end in stages)
        return in_blocks + self._costs.bytes[""] * (stages[0].card == self._root)


def _stages(owners: Sequence[str], cuts: Sequence[int]) -> tuple[Stage, ...]:
    """Return the stages between these cuts, without empty ones, and with neighbours on one card merged."""
    stages: list[Stage] = []
    for card, start, end in zip(owners, cuts, cuts[1:]):
        if end > start:
            merges = stages and stages[-1].card == card
            stages.append(Stage(card, stages.pop().start if merges else start, end))
    return tuple(stages)


def _nearest(ascending: Sequence[float], value: float) -> int:
    above = min(max(1, bisect.bisect_left(ascending, value)), len(ascending) - 1)
    return above if ascending[above] - value <= value - ascending[above - 1] else above - 1
