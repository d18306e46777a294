"""From anything that may be given as a placement to a strategy."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ...errors import HookParallelError, quoted
from ...utils.text import read_file
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Placement, checked, read
from .auto import Auto
from .base import Strategy
from .other_tools import Allocation, Chain
from .rules import Rules


class GivenPlacement(Strategy):
    """A finished placement, to be checked against the model."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def device_names(self) -> list[str]:
        return self.placement.devices

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        for row in itertools.chain(*self.placement._tables):
            if row.module not in spec.children:
                raise HookParallelError(
                    f"The placement has a row for {quoted(row.module)}, and the model has no such module. "
                    "It was made for another model; plan again, or correct the row."
                )
        if self.placement.split and self.placement.split.plan:
            self.placement.split.plan.check(spec)
        return self.placement


def saved_job(placement: object) -> dict[str, Placement] | None:
    """Return the placements by name, if this is the path of a job's placement file."""
    if isinstance(placement, str) and placement.strip().lower().endswith(".json"):
        placement = Path(placement.strip())
    found = read(read_file(placement)) if isinstance(placement, os.PathLike) else None
    return found if isinstance(found, dict) else None


def as_strategy(placement: object) -> Strategy:
    if isinstance(placement, Strategy):
        return placement
    if isinstance(placement, Placement):
        return GivenPlacement(checked(placement))
    if isinstance(placement, Mapping):
        return Rules(placement)
    if isinstance(placement, (list, tuple)):
        return Chain(placement)
    if isinstance(placement, os.PathLike):
        return GivenPlacement(Placement.from_json(read_file(placement)))
    if isinstance(placement, str) or type(placement).__name__ == "device":
        text = str(placement).strip()
        if text.lower() == "auto":
            return Auto()
        if text.lower().endswith(".json"):
            return GivenPlacement(Placement.from_json(read_file(text)))
        return Rules({"": text}) if re.fullmatch(r"[A-Za-z_]{1,31}(:[0-9]{1,3})?", text) else Allocation(text)
    raise HookParallelError(
        f"{quoted(placement)} is not a placement. Give 'auto', a dict of rules, hp.Pipeline, hp.Offload, hp.Replicate, "
        "hp.SequenceParallel, an allocation string, a device chain or the path of a saved placement."
    )
