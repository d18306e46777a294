"""Splitting tokens over cards, or into slices on one, as tracing finds them.

Every block is given all the tokens and returns them all, so whatever the model does between its blocks is right.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....devices import backend
from ....devices.backend import OutOfMemory
from ....devices.meter import Meter
from ....devices.trace import TRACING, Span
from ....placement import token_plans
from ....placement.values import AS_NEEDED
from ....utils import trees
from ....utils.arguments import Arguments, as_call, by_name
from ....utils.fqn import parent
from ....utils.shares import apportion
from ....utils.sizes import readable
from ....utils.torch_compat import is_inside_compiled_function
from ...backward import refuse_backward
from ...executor import Executor
from ...registration import Hooks, make_innermost
from ..base import Ranks, Verdict
from ..replicate import Finished
from ..verify import compare
from ..verify.state import signature
from ..verify.trial import HookState
from .attention import Kernel, Redirect
from .comm import Comm
from .slices import Arriving, BlockCuts, Round, SlicedCall, Whole, rounds_of
from .split import ContextParallel, InFlight
from .tracing import BlockRun, BlockTracer

_COUNTS = (2, 4, 8, 16, 32, 64)
_MOST_TO_KEEP_WEIGHTS = 16  # rather than take more slices than this, weights give way
_DOUBT = 0.8  # a call is refused only if even this part of the estimate is too much

_ROOMY = 40  # a block with room for this many of its largest argument is taken to fit
_MAIN = 0.5  # a block with this part of the largest one's activations or work is worth a warning if it runs whole
_MOSTLY = 0.5  # of the blocks' activations
_SAMPLED = 4  # entries on each axis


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
    """Decides, for each block of a call, how many tokens each rank computes, and in how many slices.

    One for all the ranks in a process. Apart from ``data`` and ``decide``, only the first rank uses it.
    """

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


class TracedHooks:
    """The first rank's ``steering`` decides about each block, and the others do as it says."""

    def __init__(
        self, blocks: Mapping[str, nn.Module], executor: Executor, comm: Comm, steering: Steering, hooks: Hooks
    ) -> None:
        self.tokens = 0
        self.samples: list[Any] | None = None  # of what each block was given, if they are wanted
        self._executor, self._steering, self._team = executor, steering, comm
        self._blocks = {block: path for path, block in reversed(list(blocks.items()))}
        self._comm: Comm | None = None  # while other ranks take part
        self._active = self._is_announced = False
        self._depth = 0  # of the blocks in progress
        self._call: SlicedCall | None = None
        self._redirect, self._arriving = Redirect(self._attend, self._is_live), Arriving(self._is_live)
        for block, path in self._blocks.items():
            hooks.around(block, path, functools.partial(self._before, path), self._after, inner=True)

    def _is_live(self) -> bool:
        return self._active and self._executor.is_live()

    def begin(self, is_alone: bool = False) -> None:
        self._comm, self.tokens = None if is_alone else self._team, 0
        self._active, self._depth, self._call, self._is_announced = True, 0, None, False
        for block in self._blocks:
            make_innermost(block)

    def end(self, completed: bool) -> None:
        if completed and self._comm and self._comm.rank == 0:
            self._comm.announce(goes_on=False)
        self._arriving.finish(wait=completed)
        self._active, self._call, self._comm = False, None, None
        self._redirect.switch(False)

    def _before(self, path: str, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_live():
            return None
        self._depth += 1
        if self._depth > 1:
            return None

        def forward(given: Arguments) -> Any:
            positional, named = as_call(given, len(args))
            return block.forward(*positional, **named)

        arguments = by_name(block, args, kwargs)
        if self.samples is not None and self._comm:
            self.samples.append(list(map(_sample, self._steering.data(arguments))))
        if self._comm and self._comm.rank == 0:
            self._comm.announce(goes_on=True)
        elif self._comm and not self._is_announced:
            self._follow(self._comm)
        order, self._comm = self._steering.decide(BlockRun(path, block, arguments, forward), self._comm, self._executor)
        if order is None:
            self._arriving.finish()
            return None
        arguments = self._steering.tracer.per_token(path, arguments)[0]
        self._arriving.hand_to(arguments, order.cuts, order.rounds[0] if self._comm else ())
        self.tokens = max(self.tokens, order.counts[self._comm.rank if self._comm else 0])
        self._call = SlicedCall(arguments, order.cuts, order.rounds, self._comm, self._steering.split.overlap)
        self._redirect.switch(True)
        return as_call(self._call.start(forward), len(args))

    def _attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        assert self._call is not None
        return self._call.attend(kernel, query, key, value, mask)

    def _after(self, block: nn.Module, args: Any, output: Any) -> Any:
        if not (self._is_live() and self._depth):
            return None
        self._depth -= 1
        if self._depth:
            return None
        call, self._call = self._call, None
        self._redirect.switch(False)
        if output is None:
            self._arriving.watch()  # the model may catch the error
            return None
        self._arriving.finish()
        if call:
            may_lag = self._comm and self._steering.may_lag and not is_inside_compiled_function(sys._getframe())
            output, call = call.finish(output, self._arriving.add if may_lag else Whole.done), None
            self._arriving.watch()
        if self._comm and self._comm.rank:
            self._follow(self._comm)  # what follows the last block may need more memory than this card has
        return output

    def _follow(self, comm: Comm) -> None:
        try:
            comm.follow()
        except Finished:
            self._arriving.finish()
            raise
        self._is_announced = True


def _sample(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None, None, max(1, size // _SAMPLED)) for size in tensor.shape)].detach().clone()


class TracedSplit(ContextParallel):
    """Blocks are checked one by one, so no call ever has to run whole. See Note [Tracing a block].

    What remains to check is that every rank gives its blocks the same arguments, which the first call of a kind does.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        split, spec = ranks.split, ranks.spec
        plan = split.plan or token_plans.find(spec.classes)
        written = {path: run for run in (plan.blocks if plan else ()) for path in spec.children.get(run.path, ())}
        paths = list(written) if split.plan else spec.blocks
        self._spare, self._weights = ranks.services.spare, Counter(spec.subtree_bytes)
        self._hook_state: HookState | None = None  # during a call that is being checked
        self._allowed = 0.0
        self._steering = Steering(ranks, BlockTracer(ranks, written))
        self._hooks: list[TracedHooks] = [
            TracedHooks({path: modules[path] for path in paths}, executor, comm, self._steering, self._registered)
            for modules, executor, comm in self._each_rank(ranks)
        ]

    def scatter(self, arguments: Arguments, positional: int) -> Arguments:
        key, self._allowed = ("traced", signature(arguments), self._circumstances()), self._tolerance(arguments)
        self._steering.tracer.begin(key, self._allowed)
        verdict = self._checks.verdicts.get(key)
        if not (self.replicas or self._processes) or self._waits_for_hooks():
            return self._run_alone(arguments)
        if obstacle := self._obstacle(arguments) or (verdict and verdict.obstacle):
            return self._run_alone(self._run_whole(arguments, obstacle))
        is_checked = verdict is None and bool(self.replicas)
        self._hook_state = HookState(self._model_state()) if is_checked else None
        for hooks in self._hooks:
            hooks.samples = [] if is_checked else None
        self._steering.begin({self.device: 0})
        self._take_off(key, arguments, positional)
        return arguments

    def _run_alone(self, arguments: Arguments) -> Arguments:
        if not self.replicas:
            self._state = None  # it refers to the weights, which may have to give way
        self._steering.begin({card: self._spare(card) for card in self.primary.computing})
        self._hooks[0].begin(is_alone=True)
        return arguments

    def gather(self, output: Any, error: BaseException | None) -> Any:
        flight, problem = self._flight, None
        try:
            if flight and not error:
                self._land()
                problem = self._difference(flight)
            if flight and problem:
                self._undo(flight.key, flight.baseline, problem)
                if self._hook_state:
                    self._hook_state.restore()
            elif not flight:
                self.dealt = Counter({self.device: self._hooks[0].tokens})
        finally:
            self.abandon()
        if flight and problem:
            arguments = self._run_alone(self._run_whole(flight.arguments, problem))
            return self.gather(self._call_again(arguments, flight.positional), None)
        if not error or backend.is_out_of_memory(error):
            self._report(None if error else flight, completed=not error)
        if flight and not error:
            refuse_backward(output, flight.graph_position)
        return output

    def _raise_workers_fault(self) -> None:
        if self._steering.left_alone is None:
            super()._raise_workers_fault()

    def _difference(self, flight: InFlight) -> str | None:
        """Why the ranks' blocks may have been given different arguments."""
        if self.replicas and flight.baseline.random.was_used():
            return "the model draws random numbers, and each card would draw others"
        if self._hook_state is None:
            return None
        if (path := self._hook_state.counter()) is not None:
            return f"a hook on {path or 'the model'} counts its calls, and every card would call it"
        first, *others = (hooks.samples for hooks in self._hooks)
        if not self._steering.left_alone and any(compare.difference(first, each, self._allowed) for each in others):
            return "the model's code outside its blocks gives each card other values"
        return None

    def _report(self, flight: InFlight | None, completed: bool) -> None:
        steering, outcomes = self._steering, self._steering.outcomes
        self._checks.sliced_room = steering.least_room
        if traced := steering.tracer.traced:
            self._checks.trials += 1
            cut = dict.fromkeys(trees.dotted(path[:1]) for cuts in traced for path in cuts.arguments)
            self._events.emit("split_checked", what="the tokens", arguments=", ".join(cut))
        refused = [outcome for outcome in outcomes if outcome.refusal]
        obstacle = steering.left_alone
        if sum(each.size for each in refused) > _MOSTLY * sum(each.size for each in outcomes):
            obstacle = max(refused, key=lambda each: each.size).refusal
            self._checks.unsplittable.add("slices")
        elif completed and not outcomes and (flight or self.split.slices > 1):
            obstacle = "none of its blocks ran through its hooks"
        if flight and steering.tracer.is_conclusive:
            self._checks.remember(flight.key, Verdict(obstacle=obstacle))
        if obstacle:
            self._run_whole({}, obstacle)
            return
        largest, said = max((each.size for each in outcomes), default=0), set()
        work = {each.path: each.size * self._weights[each.path] for each in outcomes}
        for each in refused:
            is_large = each.size >= _MAIN * largest or work[each.path] > _MAIN * max(work.values())
            is_main = is_large and each.path.rpartition(".")[2].isdigit()
            if (parent(each.path), each.refusal) not in said:
                said.add((parent(each.path), each.refusal))
                event = "tokens_not_split" if is_main else "block_kept_whole"
                self._events.emit(event, once=(each.path, each.refusal), block=each.path, reason=each.refusal)

    def abandon(self) -> None:
        super().abandon()
        self._steering.end()
        hook_state, self._hook_state = self._hook_state, None
        if hook_state:
            hook_state.unwatch()
        for hooks in self._hooks:
            hooks.samples = None
