"""What every way of asking for a placement has in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .. import values
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Diagnostic, Placement
from ..values import ALL, CPU

Budgets = Mapping[Any, int | float | str]

Shares = Mapping[Any, float]


class Host(NamedTuple):
    """What a strategy's defaults depend on. Planning imports no torch, so it is handed these."""

    cards: list[str]
    current_card: Callable[[], str]
    size_of_example: Callable[[Any], tuple[int, int]]  # the batch and the tokens of a call's arguments


class Strategy:
    """Something that becomes a placement, given a model and a machine. To add one, subclass this in a new file."""

    budgets: Mapping[str, int | str] | None = None
    per_row: tuple[str, ...] | None = None  # the arguments that the user says have one row for each sample
    needs_speeds = False  # the machine is measured first
    may_fall_back = False  # a split that the model refuses is a warning, and another plan is made
    may_slice = False  # a call that would not fit runs in slices of its tokens
    shown_if_overfull = False  # a mere plan that overfills a device is returned with a warning

    def resolve(self, host: Host) -> Strategy:
        """Return the strategy with its defaults filled in."""
        return self

    def device_names(self) -> list[str]:
        """Return the devices that a plan may use. No others are touched."""
        raise NotImplementedError

    def can_give_way(self, card: str) -> bool:
        """Whether weights on this card may move to RAM when something else needs its memory."""
        return bool(self.budgets and self.budgets.get(card) == self.budgets.get(CPU) == ALL)

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        """Return the placement, or raise ``DoesNotFit``. Most choose what computes where, and then call ``fit``."""
        raise NotImplementedError

    def __repr__(self) -> str:
        fields = ", ".join(
            f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_" and name != "workload" and value
        )
        return f"{type(self).__name__}({fields})"


def with_notes(placement: Placement, notes: Iterable[Diagnostic]) -> Placement:
    return dataclasses.replace(placement, notes=(*placement.notes, *notes))


def overflow_budgets(budgets: Budgets | None, computing: Iterable[str]) -> dict[str, int | str]:
    """Return budgets for a mode whose shares name the devices. The overflow goes to RAM unless a store is named."""
    if budgets is None:
        return {}
    parsed = {**dict.fromkeys(computing, ALL), **values.budgets(budgets)}
    return parsed if set(parsed) - set(computing) else {CPU: ALL, **parsed}
