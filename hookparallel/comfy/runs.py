"""What each placed model did in one run of a workflow, as data for the Report node's picture and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ..devices import backend
from ..placement.values import CPU, DISK
from ..utils.sizes import readable
from ..utils.text import columns, printable
from .placed_model import PlacedModel

_PLACES = {CPU: "RAM", DISK: "In the file"}
Picture = dict[str, Any]


def picture(subject: PlacedModel | None, models: Sequence[PlacedModel], run: object) -> Picture:
    """Return what the Report node shows for its model, ``subject``. With ``run`` None, each model's last run."""
    if subject is None:  # the node is linked to the loader
        used = [each for each in models if each.run.has_begun and run is not None and run == each.run.key]
        subject = next((each for each in used if each.network is not each.model), None)
    shown = [each for each in dict.fromkeys([subject, *models]) if each and (each is subject or each.run.has_begun)]
    seen: Counter[str] = Counter()
    entries = []
    for each in shown:
        seen[each.name] += 1
        name = each.name + (f" ({seen[each.name]})" if seen[each.name] > 1 else "")
        entries.append(
            {"name": name, "is_current": each.run.has_begun and run in (None, each.run.key), **each.figures()}
        )
    current = [entry for entry in entries if entry["is_current"]]
    seconds = sum(entry["seconds"] for entry in current)
    names = dict.fromkeys(name for entry in entries for name in (*entry["held"], *entry["blocks"]))
    devices = [
        {
            "name": _PLACES.get(name, name),
            "total": None if name == DISK else backend.memory(torch.device(name))[1],
            "held": [entry["held"].get(name, 0) for entry in entries],
            "blocks": sum(entry["blocks"].get(name, 0) for entry in current),
            "busy": min(1.0, sum(entry["busy"].get(name, 0) for entry in current) / seconds) if seconds > 0 else None,
        }
        for name in sorted(names, key=lambda name: (name in _PLACES, name))
    ]
    verdict = _verdict(entries[0] if subject else None, {name for entry in current for name in entry["blocks"]})
    return {
        "verdict": verdict + (_why_not_split(entries[0]) if subject else ""),
        "warnings": [f"{entry['name']}: {warning}" for entry in current for warning in entry["warnings"]],
        "devices": devices,
        "models": [
            {key: entry[key] for key in ("name", "mode", "calls", "is_current", "is_loaded", "moved")}
            for entry in entries
        ],
    }


def _verdict(model: dict[str, Any] | None, computing: set[str]) -> str:
    """Say in a sentence or two which devices computed the model. ``computing`` are those that ran any model."""
    if model is None:
        return "This model has no placement, so ComfyUI ran it as usual."
    if not model["is_current"] or not model["calls"]:
        return "This run did not use the model's placement: its result was cached, or came from another branch."
    computed = [_PLACES.get(name, name).replace("RAM", "the CPU") for name, count in model["blocks"].items() if count]
    held = [_PLACES.get(name, name) for name, size in model["held"].items() if size and not model["blocks"].get(name)]
    storing = " and ".join(name.replace("In the", "its") for name in held)
    if len(computed) > 1:
        how = "at the same time" if model["was_split"] else "in turn, which adds memory but not speed"
        return f"{' and '.join(computed)} computed {how}."
    alone = f"{computed[0] if computed else 'One device'} computed alone"
    if others := [name for name in model["held"] if name in computing - {CPU} and not model["blocks"].get(name)]:
        return f"{alone}. {' and '.join(others)} held weights for it, and computed only for other models."
    return f"{alone}, and {storing} only held weights." if storing else f"{alone}, and held the whole model."


def _why_not_split(model: dict[str, Any]) -> str:
    """Name the best split that "automatic" did not choose, and say why."""
    chosen = model["prediction"]
    if not (chosen and model["is_current"] and model["calls"]) or model["was_split"]:
        return ""
    splits = [(choice, reason) for choice, reason in chosen.alternatives if " split" in choice]
    if not splits:
        return ""
    choice, reason = next((each for each in splits if "token" in each[0]), splits[0])
    return f" Automatic expected {chosen.seconds:.3g} s a step for that, and did not choose {choice}: {reason}."


def as_text(found: Picture) -> str:
    lines = [found["verdict"], *(f"Warning: {printable(warning)}" for warning in found["warnings"])]
    for model in found["models"]:
        state = f"{model['mode']}, {model['calls']} calls" if model["is_current"] else "not used in this run"
        moved = ", ".join(f"{link} {readable(nbytes)}" for link, nbytes in model["moved"].items())
        lines.append(
            f"{model['name']}: {state}" + (f"; the last moved {moved}" if moved and model["is_current"] else "")
        )
    rows = [
        [
            device["name"],
            *(readable(size) if size else "-" for size in device["held"]),
            device["blocks"] or "-",
            f"{max(0.01, device['busy']):.0%}" if device["blocks"] and device["busy"] else "-",
        ]
        for device in found["devices"]
    ]
    header = ["device", *(model["name"] for model in found["models"]), "blocks run", "busy"]
    return "\n".join([*lines, columns(header, rows)] if rows else lines)
