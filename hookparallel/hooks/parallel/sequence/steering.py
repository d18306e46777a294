"""Deciding, for each block of a call, how many tokens each rank computes, and in how many slices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ....devices import backend
from ....devices.backend import OutOfMemory
from ....devices.meter import Meter
from ....devices.trace import TRACING, Span
from ....placement.values import AS_NEEDED
from ....utils import trees
from ....utils.arguments import Arguments
from ....utils.shares import apportion
from ....utils.sizes import readable
from ...executor import Executor
from ..base import Ranks
from ..replicate import Finished
from .comm import Comm
from .cuts import BlockCuts
from .slices import Round, rounds_of
from .tracing import BlockRun, BlockTracer

_COUNTS = (2, 4, 8, 16, 32, 64)
_MOST_TO_KEEP_WEIGHTS = 16  # rather than take more slices than this, weights give way
_DOUBT = 0.8  # a call is refused only if even this part of the estimate is too much


class Room(NamedTuple):
    """On one rank's card, in bytes."""

    free: int
    sure: int  # once weights have given way, but for those that the model needs to stream
    most: int  # once all have


class Deal(NamedTuple):
    counts: list[int]  # of tokens, by rank
    slices: int


def deal(cuts: BlockCuts, shares: Sequence[float], slices: int, rooms: Sequence[Room]) -> Deal | None:
    """None if another rank than the first has room for no token."""
    counts = apportion(cuts.tokens, shares, least=[1] * len(shares))
    if slices != AS_NEEDED:
        return Deal(counts, slices)

    def fits(slices: int, limits: Sequence[int]) -> bool:
        return all(need(cuts, own, slices) <= limit for own, limit in zip(counts, limits))

    free, sure, _ = zip(*rooms)
    if fits(1, sure):
        return Deal(counts, 1)
    for slices in _COUNTS:
        if fits(slices, free if slices < _MOST_TO_KEEP_WEIGHTS else sure):
            return Deal(counts, slices)
    for rank in range(1, len(counts)):  # the first takes over what the others have no room for
        while need(cuts, counts[rank], slices) > sure[rank]:
            step = -(-counts[rank] // 16)
            counts[0], counts[rank] = counts[0] + step, counts[rank] - step
            if counts[rank] < 2 * slices:
                return None
    return Deal(counts, slices)


def need(cuts: BlockCuts, own: int, slices: int) -> int:
    is_whole = own == cuts.tokens and slices == 1
    return cuts.memory.whole(own) if is_whole else cuts.memory.sliced(cuts.tokens, own, slices)


def require_room(path: str, card: torch.device, cuts: BlockCuts, dealt: Deal, room: Room) -> None:
    """For the first rank."""
    needed = need(cuts, dealt.counts[0], dealt.slices)
    if _DOUBT * needed <= room.most:
        return
    enough = next((count for count in _COUNTS if need(cuts, dealt.counts[0], count) <= room.most), None)
    remedy = f"Use slices={enough}" if enough else "Use a shorter or smaller input or a smaller batch, or free memory"
    raise OutOfMemory(
        f"{path} needs about {readable(needed)} for {cuts.tokens} tokens in {dealt.slices} slices, and {card} has "
        f"{readable(max(0, room.most))} left for it. {remedy}."
    )


_ROOMY = 40  # a block with room for this many of its largest argument is taken to fit


class Order(NamedTuple):
    cuts: BlockCuts
    counts: list[int]
    rounds: list[Round]


@dataclass
class Outcome:
    """What became of one block's call."""

    path: str
    size: int  # the bytes of its largest argument
    refusal: str | None


class _Word(NamedTuple):
    """From the first rank to the others."""

    order: Order | None
    outcome: Outcome
    left_alone: str | None
    is_conclusive: bool


class Steering:
    """One for all the ranks in a process. Apart from ``data`` and ``decide``, only the first rank uses it."""

    def __init__(self, ranks: Ranks, tracer: BlockTracer) -> None:
        self.split, self.tracer, self._events = ranks.split, tracer, ranks.services.events
        self._timeline = ranks.services.tracer
        self._least_weights, self._has_threads = min(ranks.spec.nbytes, ranks.spec.least_bytes), ranks.group is None
        # Whether a block may return before the others' tokens have arrived, which takes memory and torch's dispatcher.
        self.may_lag = ranks.split.slices == 1 and ranks.split.overlap and not ranks.options.send_home
        # Of the present call:
        self.outcomes: list[Outcome] = []
        self.least_room = 0  # if it needed slices: the bytes that a card needs to take part
        self.left_alone: str | None = None  # why the other ranks dropped out
        self._meters: dict[torch.device, tuple[Meter, int]] = {}  # each with all the room that the call can have

    def begin(self, spare: Mapping[torch.device, int]) -> None:
        """``spare`` are the bytes of the weights that would give way on each card."""
        self.outcomes, self.least_room, self.left_alone = [], 0, None
        is_open = self.split.slices == AS_NEEDED
        self._meters = {
            card: (Meter(card), backend.memory(card)[0] + nbytes) for card, nbytes in spare.items() if nbytes or is_open
        }

    def end(self) -> None:
        self._meters = {}

    def data(self, arguments: Arguments) -> list[Tensor]:
        return trees.tensors([value for name, value in arguments.items() if (name,) not in self.tracer.spec.notes])

    def _room(self, card: torch.device) -> Room:
        free, (meter, most) = backend.memory(card)[0], self._meters.get(card, (None, 0))
        most -= meter.held() if meter else 0
        return Room(free, max(free, most - self._least_weights), max(free, most))

    def decide(self, run: BlockRun, comm: Comm | None, executor: Executor) -> tuple[Order | None, Comm | None]:
        """On every rank. Returns None for a block that runs whole, and ``comm`` unless the first is now alone."""
        card = executor.calls[-1].device
        try:
            rooms = comm.tell(self._room(card)) if comm else [self._room(card)]
        except torch.OutOfMemoryError:  # another rank's, on its way here
            if comm is None or comm.rank:
                raise
            self.left_alone, comm, rooms = "another card ran out of memory", None, [self._room(card)]
        if comm and comm.rank:
            told: _Word = comm.tell(None)[0]
            if self._has_threads:
                if told.left_alone:
                    raise Finished
                return told.order, comm
            # Each process keeps its own verdicts, and they must all be the same.
            self.outcomes.append(told.outcome)
            self.left_alone, self.tracer.is_conclusive = told.left_alone, told.is_conclusive
            return self.decide(run, None, executor) if told.left_alone else (told.order, comm)
        size = max((tensor.nbytes for tensor in self.data(run.arguments) if tensor.is_floating_point()), default=0)
        if not (comm or self.split.slices > 1 or (self.split.slices == AS_NEEDED and _ROOMY * size > rooms[0].sure)):
            return None, None
        start = backend.now(card, timed=True) if self._timeline.recordings else None
        found = self.tracer.find(run, executor.is_live, lambda: self._room(card).free)
        if start:
            self._timeline.add(Span(TRACING, run.path, card, start, backend.now(card, timed=True)))
        if isinstance(found, BlockCuts) and found.tokens < len(rooms):
            found = "there are fewer of them than cards"
        elif isinstance(found, BlockCuts) and not comm and len(rounds_of([found.tokens], 2)) < 2:
            found = "there are too few of them to slice"
        self.outcomes.append(Outcome(run.path, size, found if isinstance(found, str) else None))
        order = self._order(run.path, card, found, rooms) if isinstance(found, BlockCuts) else None
        if comm:
            comm.tell(_Word(order, self.outcomes[-1], self.left_alone, self.tracer.is_conclusive))
        return order, None if self.left_alone else comm

    def _order(self, path: str, card: torch.device, cuts: BlockCuts, rooms: list[Room]) -> Order | None:
        dealt = deal(cuts, self.split.shares[: len(rooms)], self.split.slices, rooms)
        if dealt is None:
            self.left_alone = "another card has no room for a share"
            return self._order(path, card, cuts, rooms[:1])
        if backend.has_streams(card):
            require_room(path, card, cuts, dealt, rooms[0])
        if dealt.slices == len(dealt.counts) == 1:
            return None
        if self.split.slices == AS_NEEDED and need(cuts, cuts.tokens, 1) > rooms[0].sure:
            held = self._meters[card][0].held() if card in self._meters else 0
            least = need(cuts, cuts.tokens // 4, _COUNTS[-1])  # of a rank with a small share
            self.least_room = max(self.least_room, held + least)
        rounds = rounds_of(dealt.counts, dealt.slices)
        if len(rounds) > 1:
            reason = "they would not fit whole" if self.split.slices == AS_NEEDED else "that was asked for"
            self._events.emit("tokens_sliced", once=len(rounds), slices=len(rounds), device=str(card), reason=reason)
        return Order(cuts, dealt.counts, rounds)
