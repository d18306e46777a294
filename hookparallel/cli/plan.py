"""``hookparallel plan``, and the empty models that it plans for."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import installing
from ..checkpoint import pretrained
from ..checkpoint.file import Source
from ..checkpoint.loader import Loader
from ..checkpoint.options import LoadOptions
from ..checkpoint.pretrained import Built, LoadRequest
from ..checkpoint.source import Checkpoint
from ..engine.planner import Plan
from ..errors import HookParallelError, quoted
from ..events import Events, Listener
from ..placement.machine import Machine, described
from ..placement.plan import job_to_json
from ..placement.strategies.auto import Auto
from ..placement.values import DISK
from ..utils import hf_compat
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
    """Plan for the empty models, save the placement if asked, and show it with each device's memory."""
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
    packed = {event.get("model") or "": event["formats"] for event in said if event["event"] == "weights_packed"}
    data = {
        "placement": json.loads(saved),
        "memory": memory,
        "prediction": found and {**vars(found), "alternatives": dict(found.alternatives)},
        "quantized": packed,
        "warnings": [event for event in said if event["level"] != "info"],
    }
    parts = [f"{printable(name)}: {table}" if name else str(table) for name, table in tables.items()]
    parts += [f"Quantized weights{name and f' of {printable(name)}'}: {text}." for name, text in packed.items()]
    return Result("\n\n".join([*parts, columns(("device", "weights and buffers", ""), lines)]), data)


def _memory(plans: list[tuple[Plan, Machine]]) -> tuple[dict[str, dict[str, int]], int]:
    """Return what is used of each device, and the bytes on disk. Models that share a card share its buffers too."""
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


def request_for(path: Path, dtype: str, variant: str | None, rename: list[str], quantize: str | None) -> LoadRequest:
    if wrong := [pair for pair in rename if "=" not in pair]:
        raise HookParallelError(f"--rename is {quoted(wrong[0])}. Write it like old.=new.")
    pairs = {old: new for old, _, new in (pair.partition("=") for pair in rename)}
    return LoadRequest(path.expanduser(), LoadOptions(dtype, variant, pairs or None, quantize=quantize), may_load=False)


def models_in(
    request: LoadRequest, prefix: str | None = None, class_name: str | None = None
) -> dict[str | None, Built]:
    """Build the empty models to plan for, by name in a pipeline or under None, of the real classes if known."""
    path = Path(request.source)
    is_pipeline = (path / "model_index.json").is_file()
    if class_name or is_pipeline or (prefix is None and _names_a_class(path)):
        with contextlib.suppress(pretrained.OnlyByLibrary):
            return pretrained.build_from_folder(request, class_name)
    if is_pipeline:
        folders = [config.parent for config in sorted(path.glob("*/config.json"))]
        return {folder.name: models_in(request.for_component(folder))[None] for folder in folders}
    checkpoint = Checkpoint(path, request.load.variant)
    load = dataclasses.replace(request.load, prefix=prefix or "")
    sources = load.sources(checkpoint, keeps_fp8=load.dtype == "auto")
    if not sources:
        under = f" under {quoted(prefix)}" if prefix else ""
        raise HookParallelError(f"{quoted(str(path))} has no tensors{under}. Check it.")
    return {None: Built(skeleton(sources), Loader(checkpoint, load))}


def _names_a_class(path: Path) -> bool:
    """Whether the checkpoint is a model's own, with a config.json for a library that is installed."""
    is_usual = path.is_dir() or path.name.startswith(("model.", "pytorch_model.", "diffusion_pytorch_model."))
    config = pretrained.config_beside(path) if is_usual else {}
    libraries = {hf_compat.CLASS_NAME: "diffusers", "model_type": "transformers"}
    return any(key in config and importlib.util.find_spec(name) for key, name in libraries.items())


class _HeaderLayer(nn.Module):
    """A module of a skeleton, of which only the tensors are known."""

    def forward(self) -> None:
        """Do nothing. It is never run, but having one marks a module as callable."""


def skeleton(infos: dict[str, Source]) -> nn.Module:
    """Build a meta model with a checkpoint's module tree, for planning from the header alone."""
    tree: dict[str, object] = {}
    for key, info in sorted(infos.items(), key=lambda item: [part.zfill(9) for part in item[0].split(".")]):
        *route, name = key.split(".")
        node: object = tree
        for step in route:
            node = node.setdefault(step, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or name in node or not all(route) or len(route) > 64:
            raise HookParallelError(
                f"The key {quoted(key)} does not fit a tree of modules. Plan from the model instead."
            )
        node[name] = torch.empty(info.shape, dtype=info.dtype, device="meta")

    def build(node: dict[str, object]) -> nn.Module:
        if isinstance(weight := node.get("weight"), Tensor) and weight.dim() == 2:
            module: nn.Module = nn.Linear(1, 1, bias=False, device="meta")  # as far as --quantize can tell
        else:
            module = nn.ModuleList() if node and all(name.isdigit() for name in node) else _HeaderLayer()
        for name, child in node.items():
            if isinstance(child, Tensor):
                module._parameters[name] = nn.Parameter(child, requires_grad=False)
            elif isinstance(child, dict):
                module._modules[name] = build(child)
        return module

    return build(tree)
