"""Checking a whole plan against the machine, before anything moves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping

from ...errors import DoesNotFit
from ...utils.fqn import display_name
from ...utils.sizes import readable
from ..layout import Layout
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Diagnostic, Placement
from ..values import CPU, DISK
from .fit import refit

LOW_HEADROOM = 0.03  # of a card's memory
_FEATURES = {  # the compute capability that brought it, and its name
    "fp8": ((8, 9), "fp8 matrix units"),
    "fp4": ((10, 0), "fp4 matrix units"),
    "bf16": ((8, 0), "bf16"),
    "attention": ((8, 0), "flash attention"),
}
_INT8_SINCE = (7, 5)

FP8_SINCE = _FEATURES["fp8"][0]
FLASH_SINCE = _FEATURES["attention"][0]


def capability_for(units: str) -> tuple[int, int]:
    """Return the first compute capability that has matrix units for "int8", "fp8" or "fp4"."""
    return _INT8_SINCE if units == "int8" else _FEATURES[units][0]


def check_memory(
    layout: Layout, machine: Machine, lenient: bool, held_by_others: Callable[[], Mapping[str, int]]
) -> Iterator[Diagnostic]:
    """Raise if the plan overfills a device, or only warn if ``lenient``. Also warn of a card that is nearly full."""
    for name, nbytes in layout.footprint.items():
        device = machine[name]
        if nbytes > device.free:
            problem = f"plan puts {readable(nbytes)} on {name}, which has {readable(device.free)} free"
            problem += f" of {readable(device.memory)}"
            remedy = "lower_share"
            if held := held_by_others().get(name):
                problem += f", while other placed models hold {readable(held)} there"
                remedy = "uninstall_others"
            if not lenient:
                raise DoesNotFit(f"The {problem}.", remedy)
            reason = f"it cannot be installed, since the {problem}"
            yield Diagnostic("allocation_suspect", {"spot": name, "reason": reason, "remedy": remedy})
        elif name not in (CPU, DISK) and device.free - nbytes < LOW_HEADROOM * device.memory:
            fields = {"device": name, "free": device.free - nbytes, "total": device.memory, "when": "for activations"}
            yield Diagnostic("low_headroom", fields)


def lacking(capability: tuple[int, int] | None) -> list[str]:
    """Return the needs that such a card does not meet."""
    needs = [need for need, (since, *_) in _FEATURES.items() if capability and capability < since]
    return needs + ["plain fp8"] * ("fp8" in needs)


def check_features(
    spec: ModelSpec, layout: Layout, machine: Machine, remedied: Collection[str]
) -> Iterator[Diagnostic]:
    said = set()
    for hook_points in layout.hook_points:
        for path, point in hook_points.items():
            capability = machine[point.device].capability
            needs = {need for unit in point.units for need in unit.needs}
            for need in sorted(need for need in needs if need.startswith("packed ")):
                needs.remove(need)
                units = need.removeprefix("packed ")
                if (capability or (0, 0)) < capability_for(units) and (point.device, need) not in said:
                    said.add((point.device, need))
                    yield Diagnostic("computed_unpacked", {"device": point.device, "units": units})
            if capability is None:
                continue
            if path in spec.attention and not point.encloses:
                needs.add("attention")
            for need in sorted(needs - set(remedied)):
                since, feature = _FEATURES[need.removeprefix("plain ")]
                remedy = f"lacks_{need.removeprefix('plain ')}"
                if capability < since and (point.device, feature) not in said:
                    said.add((point.device, feature))
                    fields = {"device": point.device, "feature": feature, "block": display_name(path), "remedy": remedy}
                    yield Diagnostic("card_lacks_feature", fields)


def slowed_by_missing_features(machine: Machine, needs: Collection[str]) -> Machine:
    """Halve older cards' speed beside those with fp8 or fp4 matrix units, which double the probed 16-bit speed."""
    used = {need.removeprefix("packed ") for need in needs} & {"fp8", "fp4"}
    since = max(map(capability_for, used), default=(0, 0))
    older = [name for name in machine.cards if (machine[name].capability or since) < since]
    if len(older) == len(machine.cards):
        return machine
    slowed = {name: dataclasses.replace(machine[name], flops=machine[name].flops / 2) for name in older}
    return dataclasses.replace(machine, devices={**machine.devices, **slowed})


def within_budgets(
    spec: ModelSpec, placement: Placement, unstaged: Layout, staged: Collection[tuple[str, str]]
) -> tuple[Placement, Layout]:
    """Fit the placement again if it has outgrown its budgets, as when a LoRA adds layers or a link is staged."""
    layout = Layout(spec, placement, staged) if staged else unstaged
    budgets = dict(placement.budgets)
    if placement.pool or all(layout.footprint[name] <= budget for name, budget in budgets.items()):
        return placement, layout
    if staged and budgets.get(CPU):
        staging = layout.staging - unstaged.staging
        if staging > budgets[CPU]:
            raise DoesNotFit(
                f"Copies from the donor go through {readable(staging)} of buffers in RAM, but the budget of cpu is "
                f"{readable(budgets[CPU])}. Raise it."
            )
        budgets[CPU] -= staging
    refitted = dataclasses.replace(refit(spec, placement, budgets, placement.buffers), budgets=placement.budgets)
    return refitted, Layout(spec, refitted, staged)
