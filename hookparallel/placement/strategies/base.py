"""What every way of asking for a placement has in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from .. import values
from ..machine import Machine
from ..model_spec import Outline
from ..plan import Placement
from ..rows import Note
from ..values import ALL, CPU

Budgets = Mapping[Any, int | float | str]

Shares = Mapping[Any, float]


class Request:
    """Something that becomes a placement, given a model and a machine."""

    _needs_speeds = False
    _shown_if_overfull = False  # a mere plan that overfills a device is returned with a warning

    def _bound(self, cards: list[str]) -> Request:
        """The request with its defaults filled in from the names of the machine's cards."""
        return self

    def _devices(self) -> list[str]:
        raise NotImplementedError

    def _place(self, outline: Outline, machine: Machine) -> Placement:
        raise NotImplementedError

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_" and value)
        return f"{type(self).__name__}({fields})"


def with_notes(placement: Placement, notes: Iterable[Note]) -> Placement:
    return dataclasses.replace(placement, notes=(*placement.notes, *notes))


def overflow_budgets(budgets: Budgets | None, computing: Iterable[str]) -> dict[str, int | str]:
    """Budgets for a mode whose shares name the devices. The overflow goes to RAM unless a store is named."""
    if budgets is None:
        return {}
    parsed = {**dict.fromkeys(computing, ALL), **values.budgets(budgets)}
    return parsed if set(parsed) - set(computing) else {CPU: ALL, **parsed}
