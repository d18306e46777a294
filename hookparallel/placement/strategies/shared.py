"""Models that take turns on a card, and share its memory."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from ...errors import DoesNotFit
from ..layout import Layout
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import CardPool, Placement, resolve, tabulate
from ..solver.cost_model import Workload
from ..solver.fit import fit
from ..values import ALL, CPU, DISK
from .auto import Auto
from .base import Strategy
from .pipeline import Offload

_ALIKE = 0.7  # a card with this part of the best one's speed is worth computing on
_MARGIN = 0.1  # of a model's computing time, which even streaming that is hidden may cost it
CLEARLY = 0.85  # of a call's time on one card
_AS_FAST = 1.02
_LARGE_TABLE = 1 / 16  # of a card

Key = TypeVar("Key")


class Shared(Strategy):
    """Streams a model through a card that it shares with others.

    All the weights that can stream rest in RAM. Which of them are on the card is decided as the models run. With
    ``ram``, only so many bytes rest there, and the others stay in their file.
    """

    needs_speeds = True

    def __init__(self, pool: CardPool, may_slice: bool, ram: int | None = None) -> None:
        self.pool = pool
        self.may_slice = may_slice
        self.ram = ram

    def device_names(self) -> list[str]:
        return [self.pool.card, CPU] + ([] if self.ram is None else [DISK])

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        card = machine[self.pool.card]
        # The budget only says how finely to cut the blocks, and should leave most of the card to activations.
        most = min(card.memory, self.pool.limit or card.memory)
        ram = {} if not self.ram else {CPU: self.ram}
        budgets = {self.pool.card: most // 3, **ram, CPU if self.ram is None else DISK: 2 * spec.nbytes + most}
        # A large table of tokens would take its room all through a job. It needs no second buffer, so it is added last.
        table = spec.own_bytes[spec.table[0]] if spec.table and self.ram is None else 0
        table = table if _LARGE_TABLE * most < table < most else 0
        budgets[self.pool.card] += table
        try:
            placement = fit(spec, [{"": self.pool.card}], budgets, ahead=spec.nbytes)
        except DoesNotFit:
            placement = fit(spec, [{"": self.pool.card}], {**budgets, self.pool.card: most}, ahead=spec.nbytes)
        if table:
            where = resolve(spec, placement.rows) | dict.fromkeys(spec.table, (self.pool.card, CPU))
            blocks = [row.module for row in placement.rows if row.block]
            placement = dataclasses.replace(placement, rows=tabulate(spec, where, blocks), buffers=1)
        return dataclasses.replace(placement, budgets=tuple(ram.items()), pool=self.pool)


@dataclasses.dataclass(eq=False)
class JobUsage:
    """What is known of one model's part in a job."""

    nbytes: int
    least: int  # the bytes that it needs on a card to stream
    link: float  # bytes a second from RAM to its card
    calls: int = 0
    seconds: float | None = None  # that a call computes for


class Spreadable(Shared):
    """The shared strategy of a job's model on several cards. It may go over to ``auto``, and compute on them all."""

    may_fall_back = True

    def __init__(self, pool: CardPool, auto: Auto, usage: JobUsage, others: list[JobUsage]) -> None:
        super().__init__(pool, may_slice=True)
        self.auto = auto
        self.usage = usage
        self._others = others
        self.per_row = auto.per_row

    def device_names(self) -> list[str]:
        return self.auto.device_names()

    def among_others(self, measured: Auto, spec: ModelSpec, machine: Machine) -> Workload:
        """Return its workload, with the room it leaves. Weights that gain it nothing would only have to give way."""
        # The caller needs room between jobs, as beside the cache.
        room = max(measured.workload.room, machine[self.pool.card].working_room)
        for_others = max((other.least for other in self._others), default=0)
        full = dataclasses.replace(measured.workload, room=room, for_others=for_others, is_lean=False)
        lean = dataclasses.replace(full, is_lean=True)
        seconds = [min(each.seconds for each in measured.for_calls(w).candidates(spec, machine)) for w in (lean, full)]
        return lean if seconds[0] <= _AS_FAST * seconds[1] else full

    def price(self, measured: Auto, spec: ModelSpec, machine: Machine) -> float:
        """Note how long a call takes. Returns the seconds that several cards would clearly save of it, or would add."""
        self.usage.seconds = sum((measured.workload.flops or {}).values()) / machine[self.pool.card].flops
        self.usage.seconds *= measured.workload.batch
        candidates = measured.candidates(spec, machine)
        alone = min((each.seconds for each in candidates if len(each.shares) == 1), default=math.inf)
        spread = min((each.seconds for each in candidates if len(each.shares) > 1), default=math.inf)
        return 0.0 if math.isinf(spread) or CLEARLY * alone <= spread <= alone else alone - spread

    def seconds_to_spread(self, measured: Auto, spec: ModelSpec, machine: Machine) -> float:
        """Return the seconds that it takes to move the weights which Auto's plan keeps on the cards."""
        try:
            footprint = Layout(spec, measured.build_plan(spec, machine)).footprint
        except DoesNotFit:
            return math.inf
        return sum(footprint[name] / machine[name].link for name in machine.cards)

    def seconds_lost_by_others(self) -> float:
        """Return what the others would have lost so far by streaming everything. One yet to run counts as like this."""
        own = self.usage
        lost = 0.0
        for other in self._others:
            seconds = (own.seconds or 0) * other.nbytes / max(1, own.nbytes) if other.seconds is None else other.seconds
            lost += (other.calls or own.calls) * max(_MARGIN * seconds, other.nbytes / other.link - seconds)
        return lost


def cards_to_share(strategy: Strategy, specs: Collection[ModelSpec] | None) -> dict[str, int | None]:
    """Return the cards, with their limits, on which this strategy lets these models, or any at all, share memory."""
    if not isinstance(strategy, (Auto, Offload)) or not strategy.budgets:
        return {}
    ram = strategy.budgets.get(CPU, 0)
    cards = {name: budget for name, budget in strategy.budgets.items() if name not in (CPU, DISK)}
    has_room = ram == ALL or (specs and (int(ram) >= _total(specs) or _can_overflow(strategy, specs)))
    if not has_room or (isinstance(strategy, Offload) and list(cards) != [strategy.compute]):
        return {}
    return {name: None if budget == ALL else int(budget) for name, budget in cards.items() if budget}


def _total(specs: Iterable[ModelSpec]) -> int:
    return sum(spec.nbytes for spec in specs)


def _can_overflow(strategy: Strategy, specs: Iterable[ModelSpec]) -> bool:
    return DISK in (strategy.budgets or ()) and any(spec.on_disk for spec in specs)


def ram_if_short(strategy: Strategy, specs: Collection[ModelSpec], machine: Callable[[], Machine]) -> int | None:
    """Return the budget of RAM, if the models' weights exceed it and may stay on disk instead."""
    if not (strategy.budgets and _can_overflow(strategy, specs)):
        return None
    ram = machine().bytes_of(strategy.budgets).get(CPU, 0)
    return ram if ram < _total(specs) else None


def deal_models(
    specs: Mapping[Key, ModelSpec], strategy: Strategy, cards: Mapping[str, int | None], machine: Machine
) -> dict[Key, Shared]:
    """Deal each model a card: the fastest, or if they overfill it, also those that are nearly as fast."""
    sizes = {model: spec.nbytes for model, spec in specs.items()}
    pools = {name: CardPool(name, limit) for name, limit in cards.items()}
    room = {name: min(machine[name].free, limit or machine[name].free) for name, limit in cards.items()}
    # A card that is nearly full is of no use, however fast.
    least = max(min(spec.nbytes, spec.least_bytes) for spec in specs.values())
    cards = {name: cards[name] for name in cards if room[name] >= min(2 * least, max(room.values()))}
    best = max(cards, key=lambda name: (machine[name].flops, room[name]))
    usable = [best]
    if sum(sizes.values()) > room[best] - machine[best].working_room:
        usable += [name for name in cards if name != best and machine[name].flops >= _ALIKE * machine[best].flops]
    dealt = {}
    for model in sorted(sizes, key=lambda model: -sizes[model]):
        card = dealt[model] = max(usable, key=room.__getitem__)
        room[card] -= sizes[model]
    if (ram := ram_if_short(strategy, specs.values(), lambda: machine)) is not None:
        shares = _allot(specs, ram, is_ram=True)
        return {model: Shared(pools[card], strategy.may_slice, shares[model]) for model, card in dealt.items()}
    # A limit in bytes is for all the models together, which only a pool can keep.
    if not isinstance(strategy, Auto) or len(cards) < 2 or any(cards.values()):
        return {model: Shared(pools[card], strategy.may_slice) for model, card in dealt.items()}
    usage = {
        model: JobUsage(sizes[model], min(sizes[model], specs[model].least_bytes), machine[card].link)
        for model, card in dealt.items()
    }
    return {
        model: Spreadable(pools[card], strategy, usage[model], [usage[other] for other in dealt if other != model])
        for model, card in dealt.items()
    }


def divided(strategy: Strategy, specs: Mapping[Key, ModelSpec], ram: int | None) -> dict[Key, Strategy]:
    """Return each model's strategy, with its part of each budget that is given in bytes. ``ram`` replaces RAM's."""
    if not strategy.budgets:
        return dict.fromkeys(specs, strategy)
    budgets = {**strategy.budgets, **({CPU: ram} if ram else {})}
    parts = {name: _allot(specs, int(budget), name == CPU) for name, budget in budgets.items() if budget != ALL}
    found = {model: copy.copy(strategy) for model in specs}
    for model, changed in found.items():
        vars(changed)["budgets"] = {name: parts[name][model] if name in parts else ALL for name in budgets}
    return found


def _allot(specs: Mapping[Key, ModelSpec], budget: int, is_ram: bool) -> dict[Key, int]:
    """Divide a budget: each model gets what it cannot do without, and then a part of the rest by its size."""
    has_disk = is_ram and any(spec.on_disk for spec in specs.values())
    least = {model: _least(spec, has_disk) for model, spec in specs.items()}
    first = min(1.0, budget / max(1, sum(least.values())))
    more = {model: max(1, spec.nbytes - least[model]) for model, spec in specs.items()}
    rest = max(0, budget - sum(least.values())) / sum(more.values())
    return {model: int(first * least[model] + rest * more[model]) for model in specs}


def _least(spec: ModelSpec, from_disk: bool) -> int:
    """Return the bytes of what cannot stream, and of two buffers for the largest layer that can."""
    streaming = [unit for unit in spec.units.values() if not unit.tied and unit.path != spec.anchor]
    if from_disk:
        streaming = [unit for unit in streaming if unit.on_disk and not unit.converted]
    padded = spec.nbytes + sum(unit.packed_bytes - unit.streamed_bytes for unit in spec.units.values())
    largest = max((unit.packed_bytes for unit in streaming), default=0)
    return min(padded, padded - sum(unit.packed_bytes for unit in streaming) + 2 * largest)
