"""The strategies that add the devices' memory: a pipeline of stages, and offloading from one device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import HookParallelError, quoted
from ...utils.sizes import readable
from .. import values
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Diagnostic, Placement, Split
from ..solver.cost_model import Candidate, Costs, Workload
from ..solver.fit import fit
from ..solver.interleaving import Interleaver
from ..values import CPU, DISK, MAX_MICRO_BATCHES
from .base import Budgets, Shares, Strategy, overflow_budgets, with_notes
from .replicate import rank_shares, row_names


class Pipeline(Strategy):
    """Consecutive blocks run on several devices, each where its weights are. This adds up the devices' memory.

    Args:
        shares: Each device's part of the model's bytes, like ``{"cuda:0": 40, "cuda:1": 60}``. The first also holds
            what is in no block.
        budgets: The most that each device may hold, like ``{"cuda:0": "14GiB"}``. What exceeds it streams from RAM, or
            from the other devices named.
        micro_batches: Cut a batch into so many parts, which follow each other through stages that alternate between
            the devices. This adds up their speed too. Shares are then parts of the blocks, so give relative speeds.
        per_row: With micro-batches, the arguments that have one row for each sample, which tell the size of the batch.
    """

    budgets: dict[str, int | str]
    micro_batches = 1

    def __init__(
        self,
        shares: Shares,
        *,
        budgets: Budgets | None = None,
        micro_batches: int = 1,
        per_row: Iterable[str] | None = None,
    ) -> None:
        if type(micro_batches) is not int or not 1 <= micro_batches <= MAX_MICRO_BATCHES:
            raise HookParallelError(
                f"micro_batches is {quoted(micro_batches)}. Give a whole number from 1 to {MAX_MICRO_BATCHES}."
            )
        self.shares = values.shares(shares) if micro_batches == 1 else rank_shares(shares)
        self.budgets = overflow_budgets(budgets, self.shares)
        self.per_row = row_names(per_row)
        if micro_batches > 1:
            self.micro_batches = micro_batches

    @property
    def needs_speeds(self) -> bool:  # type: ignore[override]
        return self.micro_batches > 1

    def device_names(self) -> list[str]:
        return [*self.shares, *self.budgets]

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        budgets = machine.bytes_of(self.budgets)
        shares = {name: n for name, n in self.shares.items() if n}
        if self.micro_batches > 1 and len(shares) > 1 and spec.blocks:
            room = {name: machine[name].free for name in shares} | budgets
            costs = Costs(spec, machine, room, Workload(self.micro_batches))
            chosen = Interleaver(costs, shares, self.micro_batches).candidate(refine=True, keep_shares=True)
            placement = interleave(spec, chosen, budgets, self.per_row)
        else:
            placement = fit(spec, [apportion_blocks(spec, self.shares)], budgets)
        reason = f"its share is less than one of the model's {len(spec.blocks)} blocks"
        idle = [
            name for name, share in self.shares.items() if share and all(row.compute != name for row in placement.rows)
        ]
        return with_notes(
            placement,
            [Diagnostic("device_unused", {"device": name, "reason": reason, "remedy": "raise_share"}) for name in idle],
        )


def interleave(
    spec: ModelSpec, chosen: Candidate, budgets: Mapping[str, int], per_row: tuple[str, ...] | None
) -> Placement:
    split = Split("micro-batches", (1.0,) * chosen.micro_batches, per_row=per_row) if len(chosen.shares) > 1 else None
    return fit(spec, [{"": next(iter(chosen.shares)), **chosen.blocks}], budgets, split, buffers=chosen.buffers)


def apportion_blocks(spec: ModelSpec, shares: Mapping[str, float]) -> dict[str, str]:
    """Give each block to the device in whose share its middle lies. What is in no block counts for the first."""
    names = [name for name, share in shares.items() if share]
    total = sum(shares.values())
    ends = [spec.nbytes * end / total for end in itertools.accumulate(shares[name] for name in names)]
    sizes = [spec.subtree_bytes.get(path, 0) for path in spec.blocks]
    passed = spec.nbytes - sum(sizes)
    turn = 0
    compute = {"": next(iter(shares))}
    for path, nbytes in zip(spec.blocks, sizes):
        while turn < len(names) - 1 and passed + nbytes / 2 > ends[turn]:
            turn += 1
        compute[path] = names[turn]
        passed += nbytes
    return compute


class Offload(Strategy):
    """One device computes. The weights that do not fit it rest elsewhere, and are copied in ahead of their use.

    Args:
        compute: The device that computes.
        budgets: The most that each device may hold, filled in order, like ``{"cuda:0": "14GiB", "cpu": "*"}``.
            ``"*"`` is what is free, less working room. ``"disk"`` needs ``weights=``.
    """

    budgets: dict[str, int | str]

    def __init__(self, compute: Any, budgets: Budgets) -> None:
        self.compute = values.device_name(compute)
        self.budgets = values.budgets(budgets)

    def device_names(self) -> list[str]:
        return [self.compute, *self.budgets]

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        budgets = machine.bytes_of(self.budgets)
        earlier = itertools.takewhile(lambda name: name != self.compute, budgets)
        ahead = sum(budgets[name] for name in earlier)
        if ahead < spec.nbytes:
            # Padding takes some of those budgets, and the last layer may overshoot.
            ahead -= sum(unit.packed_bytes - unit.streamed_bytes for unit in spec.units.values())
            ahead -= max((unit.packed_bytes for unit in spec.units.values()), default=0)
        placement = fit(spec, [{"": self.compute}], budgets, ahead=max(ahead, 0))
        used = placement.devices
        notes = []
        for name, budget in placement.budgets:
            if name not in (*used, CPU, DISK) and name in self.budgets:
                reason = f"the model fits without it, or no layer fits its {readable(budget)}"
                fields = {"device": name, "reason": reason, "remedy": "use_donor"}
                notes.append(Diagnostic("donor_idle", fields))
        return with_notes(placement, notes)
