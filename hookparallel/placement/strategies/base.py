"""What every way of asking for a placement has in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from .. import values
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Placement
from ..rows import Diagnostic
from ..values import ALL, CPU

Budgets = Mapping[Any, int | float | str]

Shares = Mapping[Any, float]


class Strategy:
    """Something that becomes a placement, given a model and a machine."""

    needs_speeds = False
    shown_if_overfull = False  # a mere plan that overfills a device is returned with a warning

    def resolve(self, cards: list[str]) -> Strategy:
        """The request with its defaults filled in from the names of the machine's cards."""
        return self

    def device_names(self) -> list[str]:
        raise NotImplementedError

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        raise NotImplementedError

    def __repr__(self) -> str:
        fields = ", ".join(
            f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_" and name != "workload" and value
        )
        return f"{type(self).__name__}({fields})"


def with_notes(placement: Placement, notes: Iterable[Diagnostic]) -> Placement:
    return dataclasses.replace(placement, notes=(*placement.notes, *notes))


def overflow_budgets(budgets: Budgets | None, computing: Iterable[str]) -> dict[str, int | str]:
    """Budgets for a mode whose shares name the devices. The overflow goes to RAM unless a store is named."""
    if budgets is None:
        return {}
    parsed = {**dict.fromkeys(computing, ALL), **values.budgets(budgets)}
    return parsed if set(parsed) - set(computing) else {CPU: ALL, **parsed}
