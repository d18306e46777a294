"""Splitting tokens over cards, or into slices on one, as tracing finds them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ....devices import backend
from ....placement import token_plans
from ....utils import trees
from ....utils.arguments import Arguments
from ....utils.fqn import parent
from ...backward import refuse_backward
from ...executor import Executor
from ...registration import Hooks
from ..base import Ranks, Verdict
from ..verify import compare
from ..verify.hook_state import HookState
from ..verify.signature import signature
from .comm import Comm
from .split import ContextParallel, InFlight
from .steering import Steering
from .traced_hooks import TracedHooks
from .tracer import BlockTracer

_MAIN = 0.5  # a block with this part of the largest one's activations or work is worth a warning if it runs whole
_MOSTLY = 0.5  # of the blocks' activations


class TracedSplit(ContextParallel[TracedHooks]):
    """Blocks are checked one by one, so no call ever has to run whole. See Note [Tracing a block].

    What remains to check is that every rank gives its blocks the same arguments, which the first call of a kind does.
    """

    def __init__(self, ranks: Ranks) -> None:
        split, spec = ranks.split, ranks.spec
        plan = split.plan or token_plans.find(spec.classes)
        written = {path: run for run in (plan.blocks if plan else ()) for path in spec.children.get(run.path, ())}
        self._paths = list(written) if split.plan else spec.blocks
        self._spare, self._weights = ranks.spare, Counter(spec.subtree_bytes)
        self._hook_state: HookState | None = None  # during a call that is being checked
        self._allowed = 0.0
        tracer = BlockTracer(
            ranks.primary.root.module,
            written,
            ranks.batch_spec,
            ranks.streamed,
            ranks.checks.findings,
            ranks.services.transfers,
        )
        self._steering = Steering(ranks, tracer)
        super().__init__(ranks)

    def _new_hooks(self, ranks: Ranks, modules: Mapping[str, nn.Module], executor: Executor, comm: Comm) -> TracedHooks:
        blocks = {path: modules[path] for path in self._paths}
        return TracedHooks(blocks, executor, comm, self._steering, Hooks(ranks.services.owner))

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
                self._checks.remember(flight.key, Verdict(obstacle=problem))
                self._undo(flight.baseline, problem)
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
        if flight and not error and torch.is_grad_enabled():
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
