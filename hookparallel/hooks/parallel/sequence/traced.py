"""Splitting tokens over cards, or into slices on one, as tracing finds them.

Every block is given all the tokens and returns them all, so whatever the model does between its blocks is right.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ....devices import backend
from ....placement import token_plans
from ....utils import trees
from ....utils.arguments import Arguments, as_call, by_name
from ....utils.fqn import parent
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
from .slices import Arriving, SlicedCall, Whole
from .split import ContextParallel, InFlight
from .steering import Steering
from .tracing import BlockRun, BlockTracer

_SAMPLED = 4  # entries on each axis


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


_MAIN = 0.5  # a block with this part of the largest one's activations or work is worth a warning if it runs whole
_MOSTLY = 0.5  # of the blocks' activations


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
