"""``hookparallel plan``."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..checkpoint.safetensors import Checkpoint
from ..devices.transfer import TransferEngine
from ..engine.planner import Planner
from ..errors import HookParallelError, quoted
from ..events import Events
from ..hooks.context import Options
from ..model.index import TensorIndex
from ..placement.layout import Layout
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
    inputs = [shard.path for shard in checkpoint.files] + [given for given in (path, machine) if given]
    if save and os.path.exists(save) and any(os.path.exists(given) and save.samefile(given) for given in inputs):
        raise HookParallelError(f"--save would overwrite the input {quoted(str(save))}. Name another file.")
    is_auto = placement.strip().lower() == "auto"
    if not is_auto and (batch or tokens):
        raise HookParallelError("--batch and --tokens are hints for --placement auto. Leave them out, or use auto.")

    events = Events()
    planner = Planner(events, TransferEngine(events), Options(), True, described(machine) if machine else None)
    tensor_index = TensorIndex(skeleton(infos))
    spec = tensor_index.spec(lambda region: True)
    strategy = planner.strategy(Auto(batch=batch, tokens=tokens) if is_auto else placement)
    table = planner.plan(strategy, tensor_index, spec, {}, None, only_shown=True)
    if save:
        table.save(save)

    assert planner.machine is not None
    footprint = Layout(spec, table).footprint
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
        "warnings": events.problems,
    }
    return Result(f"{table}\n\n{columns(('device', 'weights and buffers', ''), lines)}", data)


def _bar(used: int, total: int) -> str:
    filled = min(_BAR, -(-_BAR * used // max(total, 1)))
    return f"[{'#' * filled}{'.' * (_BAR - filled)}]"
