"""Choosing the fastest placement for a machine."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import DoesNotFit, HookParallelError, quoted
from ...utils.sizes import readable
from .. import values
from ..layout import Layout
from ..machine import Machine, driver_room
from ..model_spec import ModelSpec
from ..plan import Placement, Prediction, Split
from ..solver import interleaving
from ..solver.cost_model import DEFAULT_TOKENS, Candidate, Costs, Workload
from ..solver.fit import ALL_EXPERTS, fit
from ..solver.validate import LOW_HEADROOM
from ..values import ALL, AS_NEEDED, CPU, DISK
from .base import Budgets, Host, Strategy
from .pipeline import interleave
from .replicate import row_names

_ACTIVATIONS_PER_TOKEN = 24  # hidden states alive at once in a transformer block, until they have been measured
_SAFETY = 1.2
_PADDING = 1.05
_NOTICEABLY = 1.05  # slower
_DOUBT = {"single": 0.0, "batch": 0.0, "micro-batches": 0.01, "tokens": 0.03}  # how much a split must gain
_LATER_CARD = 0.01  # how much a card must gain over the one listed before it
_HEADROOMS = (0.95, 0.9, 0.8, 0.65, 0.5, 0.3)  # the parts of a card to try keeping free


class Auto(Strategy):
    """The fastest placement for the measured machine. The first call is measured too, and the plan corrected.

    Args:
        budgets: The devices that may be used, each with the most that it may hold. By default all, with what is free.
            Beside a GPU, ``"cpu"`` only stores.
        batch: The batch size to expect, as a hint for the first plan.
        tokens: The tokens of one sample, as a hint.
        example: A call's arguments, as a tuple or a dict, from which both hints are read.
        per_row: As for ``Replicate``.
    """

    needs_speeds = may_fall_back = may_slice = True

    def __init__(
        self,
        budgets: Budgets | None = None,
        *,
        batch: int | None = None,
        tokens: int | None = None,
        example: Any = None,
        per_row: Iterable[str] | None = None,
    ) -> None:
        for name, hint in (("batch", batch), ("tokens", tokens)):
            if hint is not None and not (type(hint) is int and 0 < hint <= 1 << 30):
                raise HookParallelError(f"{name} is {quoted(hint)}. Give a whole number from 1 to {1 << 30}.")
        self.budgets = None if budgets is None else values.budgets(budgets)
        self.batch = batch
        self.tokens = tokens
        self._example = example
        self.per_row = row_names(per_row)
        self.workload = Workload(batch or 1, tokens or DEFAULT_TOKENS)

    def for_calls(self, workload: Workload) -> Auto:
        changed = copy.copy(self)
        changed.workload = workload
        return changed

    def resolve(self, host: Host) -> Auto:
        bound = copy.copy(self)
        bound.budgets = self.budgets or dict.fromkeys([*host.cards, CPU, DISK], ALL)
        if self._example is not None:
            batch, tokens = host.size_of_example(self._example)
            bound.workload = dataclasses.replace(self.workload, batch=self.batch or batch, tokens=self.tokens or tokens)
            bound._example = None
        return bound

    def device_names(self) -> list[str]:
        return list(self.budgets or ())

    def can_give_way(self, card: str) -> bool:
        return bool(self.budgets and card in self.budgets and self.budgets.get(CPU) == ALL)

    def _room(self, spec: ModelSpec, machine: Machine, name: str) -> int:
        device = machine[name]
        workload = self.workload
        if workload.activations is not None:
            room = max(_SAFETY * workload.activations + driver_room(device.memory), LOW_HEADROOM * device.memory + 1)
        elif name in machine.caps:
            room = 0
        else:
            guess = _ACTIVATIONS_PER_TOKEN * workload.batch * workload.tokens * spec.width * spec.itemsize
            known = workload.tokens != DEFAULT_TOKENS
            room = max(device.working_room, min(guess, device.free / 2) if known else 0)
        room = max(room, workload.room, machine.rooms.get(name, 0))
        if workload.sliced:  # slices make do with the room that there is
            room = min(room, max(workload.sliced, device.free - _PADDING * min(spec.nbytes, spec.least_bytes)))
        return int(room)

    def _usable(self, spec: ModelSpec, machine: Machine) -> dict[str, int]:
        """Return each device's budget in bytes, less the room that calls and other models need."""
        assert self.budgets is not None
        budgets = machine.bytes_of(self.budgets)
        for name in budgets:
            if name in machine.cards:
                # Beside a KV cache, what is left depends on the plan, so ``Costs`` takes off the room.
                room = (
                    LOW_HEADROOM * machine[name].memory + 1 if self.workload.lead else self._room(spec, machine, name)
                )
                spare = max(0, int(machine[name].free - room))
                least = min(spare, int(_PADDING * spec.least_bytes))
                spare = least if self.workload.is_lean else max(least, spare - self.workload.for_others)
                spare = min(spare, machine.caps.get(name, spare))
                budgets[name] = spare if self.budgets[name] == ALL else min(spare, budgets[name])
        if not any(unit.on_disk or unit.converted for unit in spec.units.values()):
            budgets.pop(DISK, None)
        if not set(budgets) - {DISK}:
            raise HookParallelError("Auto has no device to compute on. Add a budget for a GPU or for 'cpu'.")
        return budgets

    def _costs(self, spec: ModelSpec, machine: Machine, budgets: Mapping[str, int]) -> Costs:
        cards = [name for name in budgets if name in machine.cards and self.workload.lead]
        rooms = {name: self._room(spec, machine, name) + self.workload.for_others for name in cards}
        return Costs(spec, machine, budgets, self.workload, rooms)

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        budgets = self._usable(spec, machine)
        if not self.workload.after_oom:
            return self._choose(spec, machine, budgets)
        for part in _HEADROOMS:
            caps = {name: int((1 - part) * machine[name].free) for name in machine.cards}
            with contextlib.suppress(DoesNotFit):
                return self._choose(spec, machine, {k: min(v, caps.get(k, v)) for k, v in budgets.items()})
        return self._choose(spec, machine, budgets)

    def candidates(self, spec: ModelSpec, machine: Machine) -> list[Candidate]:
        return _candidates(self._costs(spec, machine, self._usable(spec, machine)))

    def break_even(self, present: Placement, spec: ModelSpec, machine: Machine) -> float:
        """Return after how many calls this strategy's plan would have saved the time that changing to it takes."""
        try:
            best = self.build_plan(spec, machine)
        except DoesNotFit:
            return math.inf
        assert best.prediction is not None
        old = Layout(spec, present)
        new = Layout(spec, best)
        kind = present.split.kind if present.split else "single"
        cards = {use.compute for uses in old.uses for use in uses}
        seconds = {(each.kind, frozenset(each.shares)): each.seconds for each in self.candidates(spec, machine)}
        # A batch that is too small for its split runs on the first card.
        alone = seconds.get(("single", frozenset([present.where("")[0]])), math.inf)
        gain = seconds.get((kind, frozenset(cards)), alone) - best.prediction.seconds
        if self.workload.lead:  # the same cards, with more room for weights
            gain = present.prediction.seconds - _NOTICEABLY * best.prediction.seconds if present.prediction else 0
        # Replicas are made anew for each plan.
        moved = sum(
            size for key, size in new.sizes.items() if key in new.copied or new.homes.get(key) != old.homes.get(key)
        )
        return moved / min(machine[name].link for name in cards) / gain if gain > 0 else math.inf

    def _choose(self, spec: ModelSpec, machine: Machine, budgets: Mapping[str, int]) -> Placement:
        costs = self._costs(spec, machine, budgets)
        order = [*budgets, CPU]

        def rank(each: Candidate) -> float:
            # Between near equals, the one with fewer cards and copies loses less when an estimate is off.
            doubt = 0.005 * len(each.shares) + _DOUBT[each.kind]
            if len(each.shares) == 1:  # or a few bytes would move it between like cards
                doubt += _LATER_CARD * order.index(next(iter(each.shares)))
            return (each.seconds + 0.02 * each.stream_seconds) * (1 + doubt)

        ranked = sorted(_candidates(costs), key=rank)
        lost: list[tuple[str, str]] = []
        for position, candidate in enumerate(ranked):
            try:
                placement = self._build(spec, costs, candidate)
            except DoesNotFit as error:
                lost.append((candidate.name, error.cause.partition(". ")[0].removesuffix(".")))
                continue
            lost += [(other.name, _why_slower(other)) for other in ranked[position + 1 :]]
            lost += self._not_tried(costs)
            seconds = candidate.seconds - sum(penalty for _, penalty in costs.stages_of(candidate).values())
            prediction = Prediction(candidate.name, seconds, candidate.bottleneck, tuple(lost), candidate.by_replicas)
            return dataclasses.replace(placement, prediction=prediction)
        listed = ", ".join(f"{name} {readable(budget)}" for name, budget in budgets.items())
        raise DoesNotFit(
            f"No placement holds {readable(spec.nbytes)} of weights in what is left after working room ({listed}): "
            f"{lost[0][1]}.",
            "add_memory",
        )

    def _build(self, spec: ModelSpec, costs: Costs, candidate: Candidate) -> Placement:
        if math.isinf(candidate.seconds):
            raise DoesNotFit(_why_slower(candidate))
        budgets = {name: costs.budgets[name] for name in [*candidate.shares, *costs.stores_for(candidate.shares)]}
        if candidate.kind == "single":
            lead = next(iter(candidate.shares))
            budgets |= {name: budget for name, (budget, _) in costs.stages_of(candidate).items()}
            if self.workload.lead and spec.experts:
                with contextlib.suppress(DoesNotFit):  # the card's room then goes to those that are used most
                    return fit(spec, [{"": lead, **candidate.blocks}], budgets, ahead=ALL_EXPERTS)
            return fit(spec, [{"": lead, **candidate.blocks}], budgets)
        if candidate.kind == "micro-batches":
            placement = interleave(spec, candidate, budgets, self.per_row)
            if candidate.stream_seconds and placement.buffers < candidate.buffers:
                raise DoesNotFit(f"there is no room for the {candidate.buffers} buffers that its stages need")
            return placement
        split = Split(candidate.kind, tuple(map(float, candidate.shares.values())), per_row=self.per_row)
        if candidate.kind == "tokens":
            split = dataclasses.replace(split, slices=AS_NEEDED if self.workload.sliced else 1)
        return fit(spec, [{"": name} for name in candidate.shares], budgets, split)

    def _not_tried(self, costs: Costs) -> list[tuple[str, str]]:
        if len([name for name in costs.budgets if name in costs.machine.cards]) < 2:
            return []
        failed = self.workload.unsplittable
        reasons: Mapping[str, object] = {
            "a batch split": "it did not suit the call"
            if "batch" in failed
            else "the batch is 1"
            if self.workload.batch == 1
            else self.workload.lead and costs.why_no_token_split(),
            "a token split": costs.why_no_token_split(),
        }
        return [(name, str(reason)) for name, reason in reasons.items() if reason]


def _candidates(costs: Costs) -> list[Candidate]:
    found = list(costs.candidates())
    workload = costs.workload
    may_interleave = workload.unsplittable.isdisjoint(("batch", "micro-batches")) and not (
        workload.sliced or workload.lead
    )
    if workload.batch > 1 and may_interleave and costs.spec.blocks:
        found += interleaving.candidates(costs, costs.pairs_and_fastest())
    return list(map(costs.with_overheads, found))


def _why_slower(candidate: Candidate) -> str:
    if math.isinf(candidate.seconds):
        return "the weights do not fit"
    return f"{candidate.seconds:.3g} s a step, limited by {candidate.bottleneck}"
