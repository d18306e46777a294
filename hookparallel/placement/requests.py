"""The ways to ask for a placement."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import DoesNotFit, HookParallelError, quoted
from . import token_plans, values
from .fitting import fit
from .machine import Machine
from .outline import Outline
from .table import Note, Placement, Split
from .token_plans import TokenPlan
from .values import ALL, CPU, DISK, readable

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


def _overflow_budgets(budgets: Budgets | None, computing: Iterable[str]) -> dict[str, int | str]:
    """Budgets for a mode whose shares name the devices. The overflow goes to RAM unless a store is named."""
    if budgets is None:
        return {}
    parsed = {**dict.fromkeys(computing, ALL), **values.budgets(budgets)}
    return parsed if set(parsed) - set(computing) else {CPU: ALL, **parsed}


def _idle_stores(placement: Placement, asked: Mapping[str, object]) -> list[Note]:
    used = placement.devices
    return [
        Note("donor_idle", {"device": name, "reason": _why_idle(budget)})
        for name, budget in placement.budgets
        if name not in (*used, CPU, DISK) and name in asked
    ]


def _why_idle(budget: int) -> str:
    return (
        f"the budgets before it hold the whole model, or no layer fits its {readable(budget)}. "
        "Lower an earlier budget to use it"
    )


class Pipeline(Request):
    """Consecutive blocks run where their weights live. Shares are by bytes. With budgets, the overflow streams."""

    def __init__(self, shares: Shares, *, budgets: Budgets | None = None) -> None:
        self.shares = values.shares(shares)
        self.budgets = _overflow_budgets(budgets, self.shares)

    def _devices(self) -> list[str]:
        return [*self.shares, *self.budgets]

    def _place(self, outline: Outline, machine: Machine) -> Placement:
        compute = deal_blocks(outline, self.shares)
        placement = fit(outline, [compute], machine.bytes_of(self.budgets))
        reason = f"its share is less than one of the model's {len(outline.blocks)} blocks. Raise the share"
        idle = [name for name, share in self.shares.items() if share and name not in compute.values()]
        return with_notes(placement, [Note("device_unused", {"device": name, "reason": reason}) for name in idle])


def deal_blocks(outline: Outline, shares: Mapping[str, float]) -> dict[str, str]:
    """Each block goes to the device in whose share its middle lies. What is in no block counts for the first."""
    names = [name for name, share in shares.items() if share]
    total = sum(shares.values())
    ends = [outline.nbytes * end / total for end in itertools.accumulate(shares[name] for name in names)]
    sizes = [outline.subtree_bytes.get(path, 0) for path in outline.blocks]
    passed, turn = outline.nbytes - sum(sizes), 0
    compute = {"": next(iter(shares))}
    for path, nbytes in zip(outline.blocks, sizes):
        while turn < len(names) - 1 and passed + nbytes / 2 > ends[turn]:
            turn += 1
        compute[path] = names[turn]
        passed += nbytes
    return compute


class Offload(Request):
    """One device computes. Weights fill the budgets in order, and are streamed in ahead of use."""

    def __init__(self, compute: Any, budgets: Budgets) -> None:
        self.compute = values.device_name(compute)
        self.budgets = values.budgets(budgets)

    def _devices(self) -> list[str]:
        return [self.compute, *self.budgets]

    def _place(self, outline: Outline, machine: Machine) -> Placement:
        budgets = machine.bytes_of(self.budgets)
        earlier = itertools.takewhile(lambda name: name != self.compute, budgets)
        ahead = sum(budgets[name] for name in earlier)
        if ahead < outline.nbytes:
            # Padding takes some of those budgets, and the last layer may overshoot.
            ahead -= sum(unit.packed_bytes - unit.streamed_bytes for unit in outline.units.values())
            ahead -= max((unit.packed_bytes for unit in outline.units.values()), default=0)
        placement = fit(outline, [{"": self.compute}], budgets, ahead=max(ahead, 0))
        return with_notes(placement, _idle_stores(placement, self.budgets))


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


def _lane_shares(shares: Shares) -> dict[str, float]:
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
        self.shares = _lane_shares(shares)
        self.budgets = _overflow_budgets(budgets, self.shares)
        self.per_row = row_names(per_row)
        self.adapt = adapt

    def _devices(self) -> list[str]:
        return [*self.shares, *self.budgets]

    def _place(self, outline: Outline, machine: Machine) -> Placement:
        split = Split("batch", (), per_row=self.per_row, adapt=self.adapt)
        return replicate(outline, machine, self.shares, machine.bytes_of(self.budgets), split)


class SequenceParallel(Request):
    """One sample's tokens are split: over ``shares`` in this process, or over the ranks of a process ``group``.

    With a group, ``shares`` may list a number for each rank, and ``device`` is this rank's (by default the current
    one). ``overlap`` runs the exchanges beside the projections and the attention. A lane that waits ``timeout``
    seconds for another ends the call with an error.
    """

    def __init__(
        self,
        shares: Any = None,
        *,
        group: Any = None,
        device: Any = None,
        budgets: Budgets | None = None,
        plan: TokenPlan | None = None,
        overlap: bool = True,
        timeout: float = 60.0,
    ) -> None:
        if group is None:
            self.shares = _lane_shares(shares)
        else:
            self.ranks = _rank_shares(shares, group.size())
            self.shares = {values.device_name(device): 1.0} if device is not None else {}
        if not (isinstance(timeout, (int, float)) and 0 < timeout < 1e6):
            raise HookParallelError(f"The timeout is {quoted(timeout)}. Give seconds, above zero and below a million.")
        self.group, self.plan, self.overlap, self.timeout = group, plan, overlap, timeout
        self.budgets = budgets and values.budgets(budgets)

    def _devices(self) -> list[str]:
        return [*self.shares, *_overflow_budgets(self.budgets, self.shares)]

    def _place(self, outline: Outline, machine: Machine) -> Placement:
        plan = self.plan or token_plans.require(outline.classes)
        plan.check(outline)
        budgets = machine.bytes_of(_overflow_budgets(self.budgets, self.shares))
        split = Split("tokens", (), overlap=self.overlap, plan=plan, timeout=float(self.timeout))
        placement = replicate(outline, machine, self.shares, budgets, split)
        if self.group is None:
            return placement
        return dataclasses.replace(placement, split=dataclasses.replace(split, shares=self.ranks), group=self.group)


def _rank_shares(shares: Any, world: int) -> tuple[float, ...]:
    given = [1] * world if shares is None else shares
    if (
        not isinstance(given, (list, tuple))
        or len(given) != world
        or not all(isinstance(share, (int, float)) and 0 < share < 1e9 for share in given)
    ):
        raise HookParallelError(f"With a group, shares list one positive number for each of its {world} ranks.")
    return tuple(map(float, given))


class Table(Request):
    """A finished placement, to be checked against the model."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def _devices(self) -> list[str]:
        return self.placement.devices

    def _place(self, outline: Outline, machine: Machine) -> Placement:
        for row in itertools.chain(*self.placement._tables):
            if row.module not in outline.children:
                raise HookParallelError(
                    f"The placement has a row for {quoted(row.module)}, and the model has no such module. "
                    "It was made for another model; plan again, or correct the row."
                )
        if self.placement.split and self.placement.split.plan:
            self.placement.split.plan.check(outline)
        return self.placement
