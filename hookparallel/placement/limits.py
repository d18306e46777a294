"""Keeping any plan within the memory that its model is granted."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import DoesNotFit
from ..utils.sizes import MAX_BYTES
from .layout import Layout
from .machine import Machine
from .model_spec import ModelSpec
from .plan import Placement
from .solver.fit import refit
from .strategies.base import Strategy
from .values import CPU, DISK, MAX_BUFFERS

NOTICEABLE = 0.02  # of a model; a smaller change of a cap is no reason to plan again


@dataclass
class Limits:
    """What one model's plans may take of each card, and must leave free, in bytes.

    Note [Resident and kept weights]
    To shrink a resident weight's place, it must be downloaded, and the plan applied again. So the part of a card that
    the host has once taken back is not filled with resident weights again. Those weights rest elsewhere and stream,
    and their copies are kept on the card while there is room. Dropping a copy costs nothing, and it returns in passing.
    """

    is_hosted: bool = False  # a host program hands out the memory, and sets the next three
    caps: dict[str, int] = field(default_factory=dict)  # for everything but activations
    resident: dict[str, int] = field(default_factory=dict)  # for what is not merely kept
    announced: Counter[str] = field(default_factory=Counter)  # what the host expects activations to take
    for_itself: Counter[str] = field(default_factory=Counter)  # the room that the model's own calls have needed
    for_others: Counter[str] = field(default_factory=Counter)  # and those of other models
    granted: Counter[str] = field(default_factory=Counter)  # what the last plan wanted, within the caps
    planned_caps: dict[str, int] | None = None  # that it was made for

    @property
    def rooms(self) -> Counter[str]:
        return self.for_itself | self.for_others

    def plan(self, strategy: Strategy, spec: ModelSpec, machine: Machine) -> Placement:
        if self.is_hosted:
            return self._plan_within_caps(strategy, spec, machine)
        try:
            return strategy.build_plan(spec, machine)
        except DoesNotFit:
            if not machine.rooms:
                raise
        # Rooms have margins. A plan that streams all it can leaves the most that there is.
        least = int(1.05 * min(spec.nbytes, spec.least_bytes))
        rooms = {card: min(room, machine[card].free - least) for card, room in machine.rooms.items()}
        return strategy.build_plan(spec, dataclasses.replace(machine, rooms=rooms))

    def is_kept_by(self, spec: ModelSpec, layout: Layout) -> bool:
        """Whether the plan that is applied suits the caps."""
        before = self.planned_caps
        if before is None or before.keys() != self.caps.keys():
            return False
        return all(
            layout.footprint[card] <= cap and abs(cap - before[card]) < NOTICEABLE * spec.nbytes
            for card, cap in self.caps.items()
        )

    def can_stand_for(self, spec: ModelSpec, old: Placement, new: Placement) -> bool:
        """Whether a new plan need not be applied. Under a host, kept weights make up for what is not resident."""
        if not self.is_hosted:
            return (new.rows, new.split, new.pool) == (old.rows, old.split, old.pool)
        if _work(old) != _work(new):
            return False
        held = Layout(spec, old).footprint
        wanted = Layout(spec, new).footprint
        for card in {*held, *wanted} - {CPU, DISK}:
            most = max(wanted[card], min(self.granted[card], self.resident.get(card, held[card])))
            is_donor = card not in computing_cards(new)
            if held[card] > most or (is_donor and wanted[card] - held[card] > NOTICEABLE * spec.nbytes):
                return False
        return True

    def _plan_within_caps(self, strategy: Strategy, spec: ModelSpec, machine: Machine) -> Placement:
        self.planned_caps = dict(self.caps)
        caps = {
            card: max(0, min(cap, machine[card].free - machine.rooms.get(card, 0))) for card, cap in self.caps.items()
        }
        try:
            wanted = self._wanted(strategy, spec, machine, caps)
        except DoesNotFit:  # a host guesses at activations, so its figure is no reason to refuse
            caps = {card: max(cap, min(spec.least_bytes, machine[card].free)) for card, cap in caps.items()}
            wanted = self._wanted(strategy, spec, machine, caps)
        layout = Layout(spec, wanted)
        budgets = {**caps, **dict(wanted.budgets)}
        self.granted = Counter({name: size for name, size in layout.footprint.items() if name not in (CPU, DISK)})
        for card in computing_cards(wanted):
            if not layout.rings[card]:  # a plan that does stream there needs its buffers too
                self.granted[card] = int(max(self.granted[card], min(budgets.get(card, math.inf), MAX_BYTES)))
        lasting = {card: max(size, spec.least_bytes) for card, size in self.resident.items()}
        try:
            return shrunk(spec, wanted, {card: lasting[card] for card in computing_cards(wanted) & lasting.keys()})
        except DoesNotFit:
            return wanted

    def _wanted(self, strategy: Strategy, spec: ModelSpec, machine: Machine, caps: Mapping[str, int]) -> Placement:
        # The host's RAM holds every weight while the model is not loaded.
        machine = dataclasses.replace(machine, caps={**caps, CPU: max(machine[CPU].free, 0)})
        return shrunk(spec, strategy.build_plan(spec, machine), caps)


def _work(placement: Placement) -> object:
    """Return which device computes what, in a form that can be compared."""
    tables = [[(row.module, row.compute) for row in rows if row.block or not row.module] for rows in placement._tables]
    return tables, placement.split and dataclasses.replace(placement.split, replicas=())


def computing_cards(placement: Placement) -> set[str]:
    return {row.compute for rows in placement._tables for row in rows} - {CPU}


def buffers_for_stages(placement: Placement) -> int:
    """Return how many buffers to stream through: two stages' worth, or else 2. See Note [Streaming into stages]."""
    if "micro-batches" not in placement.mode:
        return 2
    stages = itertools.groupby(row.compute for row in placement.rows if row.block)
    wanted = 2 * max((len(list(blocks)) for _, blocks in stages), default=1)
    return wanted if wanted <= MAX_BUFFERS else 2


def shrunk(spec: ModelSpec, placement: Placement, caps: Mapping[str, int]) -> Placement:
    """Refit a placement within caps. The same devices compute; the excess rests in RAM, or on disk if any does."""
    footprint = Layout(spec, placement).footprint
    if all(footprint[card] <= cap for card, cap in caps.items()):
        return placement
    budgets = {name: min(size, caps.get(name, size)) for name, size in footprint.items() if name not in (CPU, DISK)}
    budgets[DISK if footprint[DISK] else CPU] = MAX_BYTES
    refitted = refit(spec, placement, budgets, buffers_for_stages(placement))
    return dataclasses.replace(refitted, budgets=(), notes=placement.notes)
