"""A replica on each device, for a split of the batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from ...errors import DoesNotFit, HookParallelError, quoted
from ...utils.sizes import readable
from .. import values
from ..machine import Machine
from ..model_spec import Outline
from ..plan import Placement
from ..rows import Note, Split
from ..solver.fit import fit
from .base import Budgets, Request, Shares, overflow_budgets, with_notes


def replicate(
    outline: Outline, machine: Machine, shares: Mapping[str, float], budgets: Mapping[str, int], split: Split
) -> Placement:
    """A lane on each device. A device but the first that cannot hold its replica is dropped."""
    lead, *others = shares
    kept, notes = [lead], []
    for name in others:
        if not shares[name]:
            continue
        try:
            if budgets:
                fit(outline, [{"": name}], {k: v for k, v in budgets.items() if k == name or k not in shares})
            elif outline.nbytes > machine[name].free:
                raise DoesNotFit(
                    f"the model takes {readable(outline.nbytes)}, and it has {readable(machine[name].free)} free"
                )
            kept.append(name)
        except DoesNotFit as error:
            notes.append(Note("replica_dropped", {"device": name, "reason": str(error).partition(". ")[0]}))
    budgets = {name: budget for name, budget in budgets.items() if name in kept or name not in shares}
    split = dataclasses.replace(split, shares=tuple(shares[name] for name in kept))
    return with_notes(fit(outline, [{"": name} for name in kept], budgets, split), notes)


def rank_shares(shares: Shares) -> dict[str, float]:
    parsed = values.shares(shares)
    lead = next(iter(parsed))
    if not parsed[lead]:
        raise HookParallelError(f"{lead} comes first, so the model itself computes there. Give it a share above zero.")
    return parsed


def row_names(per_row: Iterable[str] | None) -> tuple[str, ...] | None:
    if per_row is None:
        return None
    names = (per_row,) if isinstance(per_row, str) else tuple(per_row) if isinstance(per_row, Iterable) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise HookParallelError(f"per_row lists argument names, like ['x', 'timestep']; got {quoted(per_row)}.")
    return names


class Replicate(Request):
    """The batch is split by these shares, and the devices compute at once.

    With ``budgets``, each replica streams its overflow from the one copy in RAM or on disk. ``per_row`` names the
    arguments that have one row per sample, which spares the check of each new call signature. With ``adapt``, shares
    follow measured speed and free memory.
    """

    def __init__(
        self,
        shares: Shares,
        *,
        budgets: Budgets | None = None,
        per_row: Iterable[str] | None = None,
        adapt: bool = False,
    ) -> None:
        self.shares = rank_shares(shares)
        self.budgets = overflow_budgets(budgets, self.shares)
        self.per_row = row_names(per_row)
        self.adapt = adapt

    def _devices(self) -> list[str]:
        return [*self.shares, *self.budgets]

    def _place(self, outline: Outline, machine: Machine) -> Placement:
        split = Split("batch", (), per_row=self.per_row, adapt=self.adapt)
        return replicate(outline, machine, self.shares, machine.bytes_of(self.budgets), split)
