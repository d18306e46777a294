"""``hookparallel plan``."""

from __future__ import annotations

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from .. import installing
from ..checkpoint.pretrained import Built
from ..engine.planner import Plan
from ..errors import HookParallelError, quoted
from ..events import Events, Listener
from ..placement.machine import Machine, described
from ..placement.plan import job_to_json
from ..placement.strategies.auto import Auto
from ..placement.values import DISK
from ..utils.sizes import readable
from ..utils.text import columns, printable, write_file
from .result import Result

_BAR = 30


def run(
    path: Path,
    built: dict[str | None, Built],
    placement: str,
    machine: Path | None,
    batch: int | None,
    tokens: int | None,
    save: Path | None,
) -> Result:
    is_auto = placement.strip().lower() == "auto"
    if not is_auto and (batch or tokens):
        raise HookParallelError("--batch and --tokens are hints for --placement auto. Leave them out, or use auto.")
    loaders = {each.model: each.loader for each in built.values() if each.loader}
    inputs = [file.path for loader in loaders.values() for file in loader.checkpoint.files]
    inputs += [each for file in inputs for each in (file.parent / "config.json", *file.parent.glob("*.index*.json"))]
    inputs += [each for each in (path, path / "model_index.json", machine) if each]
    if save and os.path.exists(save) and any(os.path.exists(each) and save.samefile(each) for each in inputs):
        raise HookParallelError(f"--save would overwrite the input {quoted(str(save))}. Name another file.")

    said: list[dict[str, Any]] = []
    plans = installing.plan(
        built[None].model if None in built else {str(name): each.model for name, each in built.items()},
        Auto(batch=batch, tokens=tokens) if is_auto else placement,
        loaders,
        lambda name: Events(Listener(said.append, model=name)),
        described(machine) if machine else None,
    )
    tables = {name: plan.placement for name, (plan, _) in plans.items()}
    saved = (
        tables[None].to_json() if None in tables else job_to_json({str(name): each for name, each in tables.items()})
    )
    if save:
        write_file(save, saved)

    memory, on_disk = _memory(list(plans.values()))
    lines = [
        (name, _bar(**row), f"{readable(row['used'])} of {readable(row['total'])}") for name, row in memory.items()
    ]
    lines += [(DISK, "", readable(on_disk))] if on_disk else []
    found = tables[None].prediction if None in tables else None
    data = {
        "placement": json.loads(saved),
        "memory": memory,
        "prediction": found and {**vars(found), "alternatives": dict(found.alternatives)},
        "warnings": [event for event in said if event["level"] != "info"],
    }
    parts = [f"{printable(name)}: {table}" if name else str(table) for name, table in tables.items()]
    return Result("\n\n".join([*parts, columns(("device", "weights and buffers", ""), lines)]), data)


def _memory(plans: list[tuple[Plan, Machine]]) -> tuple[dict[str, dict[str, int]], int]:
    """What is used of each device, and the bytes on disk. Models that share a card share its buffers too."""
    used: Counter[str] = Counter()
    shared: Counter[str] = Counter()
    totals = {name: found.memory for _, machine in plans for name, found in machine.devices.items() if name != DISK}
    for plan, _ in plans:
        rings = plan.layout.rings if plan.placement.pool else Counter()
        used += plan.layout.footprint - rings
        shared |= rings
    return {name: {"used": used[name] + shared[name], "total": total} for name, total in totals.items()}, used[DISK]


def _bar(used: int, total: int) -> str:
    filled = min(_BAR, -(-_BAR * used // max(total, 1)))
    return f"[{'#' * filled}{'.' * (_BAR - filled)}]"
