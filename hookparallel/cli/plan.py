"""``hookparallel plan``."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..checkpoint.source import Checkpoint
from ..engine.planner import Planner, resolve_strategy
from ..errors import HookParallelError, quoted
from ..events import Events
from ..model.index import TensorIndex
from ..placement.machine import described
from ..placement.strategies.auto import Auto
from ..placement.values import DISK
from ..utils.sizes import readable
from ..utils.text import columns
from .result import Result
from .skeleton import skeleton

_BAR = 30


def run(
    path: Path,
    placement: str,
    machine: Path | None,
    batch: int | None,
    tokens: int | None,
    prefix: str | None,
    save: Path | None,
) -> Result:
    checkpoint = Checkpoint(path)
    start = prefix.rstrip(".") + "." if prefix else ""
    infos = {key.removeprefix(start): info for key, info in checkpoint.infos.items() if key.startswith(start)}
    if not infos:
        raise HookParallelError(
            f"{quoted(str(path))} has no tensors{f' under {quoted(prefix)}' if prefix else ''}. Check it."
        )
    inputs = [file.path for file in checkpoint.files] + [each for each in (path, machine) if each]
    if save and os.path.exists(save) and any(os.path.exists(each) and save.samefile(each) for each in inputs):
        raise HookParallelError(f"--save would overwrite the input {quoted(str(save))}. Name another file.")
    is_auto = placement.strip().lower() == "auto"
    if not is_auto and (batch or tokens):
        raise HookParallelError("--batch and --tokens are hints for --placement auto. Leave them out, or use auto.")

    events, given = Events(), described(machine) if machine else None
    planner = Planner.without_a_model(events, given)
    tensor_index = TensorIndex(skeleton(infos))
    strategy = resolve_strategy(Auto(batch=batch, tokens=tokens) if is_auto else placement, given)
    plan = planner.plan(strategy, tensor_index, tensor_index.spec(lambda region: True), {}, only_shown=True)
    table, footprint = plan.placement, plan.layout.footprint
    if save:
        table.save(save)

    memory = {
        name: {"used": footprint[name], "total": found.memory}
        for name, found in planner.machine.devices.items()
        if name != DISK
    }
    lines = [
        (name, _bar(**row), f"{readable(row['used'])} of {readable(row['total'])}") for name, row in memory.items()
    ]
    lines += [(DISK, "", readable(footprint[DISK]))] if footprint[DISK] else []
    found = table.prediction
    data = {
        "placement": json.loads(table.to_json()),
        "memory": memory,
        "prediction": found and {**vars(found), "alternatives": dict(found.alternatives)},
        "warnings": events.listener.problems,
    }
    return Result(f"{table}\n\n{columns(('device', 'weights and buffers', ''), lines)}", data)


def _bar(used: int, total: int) -> str:
    filled = min(_BAR, -(-_BAR * used // max(total, 1)))
    return f"[{'#' * filled}{'.' * (_BAR - filled)}]"
