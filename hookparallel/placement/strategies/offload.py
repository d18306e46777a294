"""One device computes, and the others hold weights."""

from __future__ import annotations

import itertools
from typing import Any

from ...utils.sizes import readable
from .. import values
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Placement
from ..rows import Diagnostic
from ..solver.fit import fit
from ..values import CPU, DISK
from .base import Budgets, Strategy, with_notes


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
        used, notes = placement.devices, []
        for name, budget in placement.budgets:
            if name not in (*used, CPU, DISK) and name in self.budgets:
                reason = f"the model fits without it, or no layer fits its {readable(budget)}"
                fields = {"device": name, "reason": reason, "remedy": "use_donor"}
                notes.append(Diagnostic("donor_idle", fields))
        return with_notes(placement, notes)
