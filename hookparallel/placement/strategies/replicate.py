"""The weights on each device, for a split of the batch or of the tokens."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ...errors import DoesNotFit, HookParallelError, quoted
from ...utils.sizes import readable
from .. import values
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Diagnostic, Placement, Split
from ..solver.fit import fit
from ..token_plans import TokenPlan
from .base import Budgets, Host, Shares, Strategy, overflow_budgets, with_notes


def replicate(
    spec: ModelSpec, machine: Machine, shares: Mapping[str, float], budgets: Mapping[str, int], split: Split
) -> Placement:
    """Place a rank on each device. A device but the first that cannot hold its replica is dropped."""
    primary, *others = shares
    kept = [primary]
    notes = []
    for name in others:
        if not shares[name]:
            continue
        try:
            if budgets:
                fit(spec, [{"": name}], {k: v for k, v in budgets.items() if k == name or k not in shares})
            elif spec.nbytes > machine[name].free:
                raise DoesNotFit(
                    f"the model takes {readable(spec.nbytes)}, and it has {readable(machine[name].free)} free"
                )
            kept.append(name)
        except DoesNotFit as error:
            notes.append(Diagnostic("replica_dropped", {"device": name, "reason": str(error).partition(". ")[0]}))
    budgets = {name: budget for name, budget in budgets.items() if name in kept or name not in shares}
    split = dataclasses.replace(split, shares=tuple(shares[name] for name in kept))
    return with_notes(fit(spec, [{"": name} for name in kept], budgets, split), notes)


def rank_shares(shares: Shares) -> dict[str, float]:
    parsed = values.shares(shares)
    primary = next(iter(parsed))
    if not parsed[primary]:
        raise HookParallelError(
            f"{primary} comes first, so the model itself computes there. Give it a share above zero."
        )
    return parsed


def row_names(per_row: Iterable[str] | None) -> tuple[str, ...] | None:
    if per_row is None:
        return None
    names = (per_row,) if isinstance(per_row, str) else tuple(per_row) if isinstance(per_row, Iterable) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise HookParallelError(f"per_row lists argument names, like ['x', 'timestep']; got {quoted(per_row)}.")
    return names


class Replicate(Strategy):
    """Each device has the model's weights and computes some rows of the batch, all at once.

    Args:
        shares: Each device's relative speed, like ``{"cuda:0": 2, "cuda:1": 1}``. The model itself is on the first.
        budgets: The most that each device may hold. Each streams the rest from one copy in RAM or on disk.
        per_row: The arguments that have one row for each sample. By naming them you vouch that the model never mixes
            rows, and each device then runs a replica of it in a thread, which keeps compiled blocks compiled.
        adapt: Let the shares follow measured speed and free memory.
    """

    budgets: dict[str, int | str]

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

    def device_names(self) -> list[str]:
        return [*self.shares, *self.budgets]

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        split = Split("batch", (), per_row=self.per_row, adapt=self.adapt)
        return replicate(spec, machine, self.shares, machine.bytes_of(self.budgets), split)


class SequenceParallel(Strategy):
    """Each device computes some of one sample's tokens, all at once or in slices, and attention sees them all.

    Args:
        shares: Each device's relative speed, like ``{"cuda:0": 1, "cuda:1": 1}``. With ``group``, a list with a number
            for each rank.
        group: A ``torch.distributed`` process group, to split over processes rather than in this one.
        device: With ``group``, this rank's card. By default it is number ``LOCAL_RANK``, or else the current one.
        budgets: As for ``Replicate``.
        slices: Run each block on so many slices of a device's tokens in turn, which takes less memory. With ``"auto"``,
            only a call that would not fit is sliced, and as finely as it takes.
        plan: Where the model's tokens and attention are, for a model whose compiled blocks are to stay compiled.
        overlap: Run the exchanges beside the attention.
        timeout: The seconds that a rank waits for another before it ends the call with an error.
    """

    def __init__(
        self,
        shares: Any = None,
        *,
        group: Any = None,
        device: Any = None,
        budgets: Budgets | None = None,
        slices: int | Literal["auto"] = 1,
        plan: TokenPlan | None = None,
        overlap: bool = True,
        timeout: float = 60.0,
    ) -> None:
        if group is None:
            self.shares = rank_shares(shares)
        else:
            self.ranks = _group_shares(shares, group.size())
            self.shares = {values.device_name(device): 1.0} if device is not None else {}
        if not (isinstance(timeout, (int, float)) and 0 < timeout < 1e6):
            raise HookParallelError(f"The timeout is {quoted(timeout)}. Give seconds, above zero and below a million.")
        if slices != "auto" and not (type(slices) is int and 0 < slices <= values.MAX_SLICES):
            raise HookParallelError(
                f"slices is {quoted(slices)}. Give a whole number from 1 to {values.MAX_SLICES}, or 'auto'."
            )
        self.slices = slices
        self.group = group
        self.plan = plan
        self.overlap = overlap
        self.timeout = timeout
        self.budgets = values.budgets(budgets) if budgets else None

    def resolve(self, host: Host) -> SequenceParallel:
        bound = copy.copy(self)
        bound.shares = self.shares or {_own_card(host): 1.0}
        return bound

    def can_give_way(self, card: str) -> bool:
        budgets = overflow_budgets(self.budgets, self.shares)
        return self.group is None and budgets.get(card) == budgets.get(values.CPU) == values.ALL

    def device_names(self) -> list[str]:
        return [*self.shares, *overflow_budgets(self.budgets, self.shares)]

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        slices = values.AS_NEEDED if self.slices == "auto" else self.slices
        if self.plan:
            self.plan.check(spec)
        budgets = machine.bytes_of(overflow_budgets(self.budgets, self.shares))
        split = Split("tokens", (), overlap=self.overlap, plan=self.plan, timeout=float(self.timeout), slices=slices)
        placement = replicate(spec, machine, self.shares, budgets, split)
        if self.group is None:
            return placement
        return dataclasses.replace(placement, split=dataclasses.replace(split, shares=self.ranks), group=self.group)


def _own_card(host: Host) -> str:
    """Return card ``LOCAL_RANK`` (torchrun's), or the current one, as a launcher may show a process only its own."""
    number = os.environ.get("LOCAL_RANK", "")
    return host.cards[int(number)] if number.isdecimal() and int(number) < len(host.cards) else host.current_card()


def _group_shares(shares: Any, world: int) -> tuple[float, ...]:
    given = [1] * world if shares is None else shares
    if (
        not isinstance(given, (list, tuple))
        or len(given) != world
        or not all(isinstance(share, (int, float)) and 0 < share < 1e9 for share in given)
    ):
        raise HookParallelError(f"With a group, shares list one positive number for each of its {world} ranks.")
    return tuple(map(float, given))
