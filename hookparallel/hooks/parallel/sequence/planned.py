"""Splitting tokens by a written plan, which a trial of the whole model checks."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ....devices.backend import CPU
from ....errors import HookParallelError, summary
from ....utils import trees
from ....utils.arguments import Arguments
from ...backward import refuse_backward
from ..base import Ranks, Verdict
from ..verify import compare
from ..verify.signature import signature
from ..verify.trial import Outcome, Unsplittable, copied
from .planned_hooks import PlannedHooks
from .split import ContextParallel


class PlannedSplit(ContextParallel):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._hooks: list[PlannedHooks] = [
            PlannedHooks(modules, executor, self.split, comm, ranks.services)
            for modules, executor, comm in self._each_rank(ranks)
        ]

    def scatter(self, arguments: Arguments, positional: int) -> Arguments:
        if self._waits_for_hooks():
            return arguments
        if obstacle := self._obstacle(arguments):
            return self._run_whole(arguments, obstacle)
        # A plan that is right is right for any size. Every other verdict speaks only for these shapes.
        circumstances, verdicts = self._circumstances(), self._checks.verdicts
        kind = "tokens", signature(arguments, shapes=False), circumstances
        key = "tokens", signature(arguments), circumstances, "these shapes"
        verdict = verdicts.get(key) or verdicts.get(kind)
        if verdict is None:
            with self._uncounted():
                verdict = self._check(arguments, positional)
            if verdict.conclusive:
                self._checks.remember(key if verdict.unchecked or verdict.obstacle else kind, verdict)
        if verdict.obstacle:
            return self._run_whole(arguments, verdict.obstacle)
        self._take_off(key, arguments, positional)
        return arguments

    def _check(self, arguments: Arguments, positional: int) -> Verdict:
        """A missed exchange or a badly cut table gives a plausible wrong picture, so the first use is compared."""
        arguments = _with_distinct_tokens(copied(arguments, self._transfers))
        self._checks.observer(self.batch_spec.batch(arguments))
        try:
            whole = self._trial_on_model(arguments, positional)
        except torch.OutOfMemoryError:
            whole = None
        except Unsplittable as reason:
            return Verdict(obstacle=str(reason))
        finally:
            self._checks.observer(None)
        if whole is None:
            self._events.emit("split_unchecked", reason=f"the unsplit call does not fit {self.device}")
            if not self._processes:
                return Verdict(unchecked=True)
        try:
            return self._compare(whole, self._trial_of_split(arguments, positional), self._tolerance(arguments))
        except Unsplittable as reason:
            return Verdict(obstacle=str(reason))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            is_named = isinstance(error, HookParallelError)
            if self._processes or (is_named and not self._checks.allow_fallback):
                raise
            return Verdict(obstacle=summary(error) if is_named else f"the split fails with {summary(error)}")

    def _compare(self, whole: Outcome | None, split: Outcome, allowed: float) -> Verdict:
        wrong = whole and compare.difference(whole.output, split.output, allowed)
        effect = whole and compare.effects(whole, split, self._model_state(), (), self.batch_spec.notes, allowed)
        unchecked = whole is None or not self._hooks[0].split_every_list
        if self._processes:  # all ranks must reach one verdict, or some would go on alone
            flags = torch.tensor([bool(wrong), bool(effect), unchecked], device=self.device)
            world = len(self.split.shares)
            anywhere = torch.stack(self._processes.start([flags] * world, [(3,)] * world)()).any(0).tolist()
            wrong = wrong or ("it differs on another rank" if anywhere[0] else None)
            effect = effect or ("the model keeps a value on another rank" if anywhere[1] else None)
            unchecked = anywhere[2]
        if wrong:
            raise HookParallelError(
                f"The token split does not match the unsplit model: {wrong}. The token plan misses an attention or a "
                "table, or a patch mixes tokens between blocks. Correct the plan, or use another mode."
            )
        if effect:
            return Verdict(obstacle=f"{effect} from all the tokens")
        if not unchecked:
            self._events.emit("split_checked", what="the tokens", arguments="as the token plan says")
        return Verdict(unchecked=unchecked)

    def _trial_of_split(self, arguments: Arguments, positional: int) -> Outcome:
        def call() -> Any:
            try:
                guard = functools.partial(trial.guard, must_fit=False)  # the real call is no smaller
                self._launch(copies, positional, guard)
                with guard():
                    output = self._call_again(copies, positional)
                self._land()
                return output
            finally:
                self.abandon()

        trial, copies = self._new_trial(), copied(arguments, self._transfers)
        return trial.run(self._model_state(), self.device, copies, call)

    def gather(self, output: Any, error: BaseException | None) -> Any:
        flight = self._flight
        try:
            if flight is None or error:
                return output
            self._land()
        finally:
            if flight or error:
                self.abandon()
        if problem := self.replicas and self._divergence(flight.baseline, flight.working, ()):
            self._undo(flight.key, flight.baseline, problem)
            return self._call_again(self._run_whole(flight.arguments, problem), flight.positional)
        refuse_backward(output, flight.graph_position)
        return output


def _with_distinct_tokens(arguments: Arguments) -> Arguments:
    """Equal tokens, as in a warm-up call, would hide a plan that mixes them up."""
    generator = torch.Generator().manual_seed(0)
    for tensor in trees.tensors(arguments):
        can_differ = tensor.is_floating_point() and tensor.dim() > 2 and tensor.numel() and 0 not in tensor.stride()
        if can_differ and bool((tensor == tensor.flatten()[0]).all()):
            tensor.add_(torch.rand(tensor.shape, generator=generator, device=CPU).to(tensor.device, tensor.dtype))
    return arguments
