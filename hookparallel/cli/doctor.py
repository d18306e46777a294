"""``hookparallel doctor``."""

from __future__ import annotations

import itertools
import platform
from typing import Any

import torch

from .. import __version__
from ..devices import backend
from ..devices.transfer import TransferEngine
from ..engine.report import Report
from ..errors import summary
from ..events import CATALOGUE, Events
from ..memory import probe
from ..placement.strategies.offload import Offload
from ..placement.strategies.pipeline import Pipeline
from ..placement.strategies.replicate import Replicate
from ..placement.strategies.sequence import SequenceParallel
from ..placement.values import CPU, DISK
from ..utils.sizes import readable
from ..utils.text import columns, printable
from . import sample
from .result import Result


def run() -> Result:
    events, cards = Events(), backend.accelerators()
    transfers = TransferEngine(events, {})
    dtype = torch.float16 if cards else torch.float32
    machine = probe.Prober({}, transfers, events).measure(probe.read_memory(cards, {}), dtype, True, None)
    versions = {
        "hookparallel": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    found: dict[str, dict[str, Any]] = {
        name: {
            "name": backend.label(torch.device(name)),
            "memory": device.memory,
            "free": device.free,
            "flops": device.flops if name in (cards or [CPU]) else None,
            "link": device.link if name != CPU else None,
            "capability": device.capability,
        }
        for name, device in machine.devices.items()
    }
    pairs: list[dict[str, Any]] = [
        {
            "between": [first, second],
            "p2p_advertised": _advertised(torch.device(first), torch.device(second)),
            "copies_intact": transfers.is_direct(torch.device(first), torch.device(second)),
            "bytes_per_second": machine.bandwidth(first, second),
        }
        for first, second in itertools.combinations(cards, 2)
    ]
    tests = {
        mode: _self_test(strategy, cards[0] if cards else CPU, "disk" in mode)
        for mode, strategy in _modes(cards).items()
    }
    data = {
        "versions": versions,
        "devices": found,
        "links": pairs,
        "self_tests": tests,
        "warnings": events.listener.problems,
    }
    return Result(_text(data), data, ok=all(outcome == "passed" for outcome in tests.values()))


def _advertised(first: torch.device, second: torch.device) -> bool | None:
    try:
        return backend.advertises_peer_access(first, second)
    except RuntimeError:
        return None


def _modes(cards: list[str]) -> dict[str, object]:
    primary, budget = cards[0] if cards else CPU, sample.weight_bytes() // 3
    modes: dict[str, object] = {"stream from disk": Offload(primary, {primary: budget, DISK: "*"})}
    if cards:
        modes["stream from RAM"] = Offload(primary, {primary: budget, CPU: "*"})
    for other in cards[1:] or ([CPU] if cards else []):
        shares = {primary: 1, other: 1}
        modes[f"pipeline with {other}"] = Pipeline(shares)
        modes[f"batch split with {other}"] = Replicate(shares)
        modes[f"token split with {other}"] = SequenceParallel(shares, plan=sample.TOKEN_PLAN)
        if other != CPU:
            modes[f"donor {other}"] = Offload(primary, {primary: budget, other: "*"})
    return modes


def _self_test(strategy: object, primary: str, from_disk: bool) -> str:
    try:
        problem, _, report = sample.check(strategy, primary, from_disk)
    except Exception as error:
        return f"FAILED: {summary(error)}"
    problem = problem or _unmet(report)
    return f"FAILED: {problem}" if problem else "passed"


def _unmet(report: Report) -> str | None:
    """A right result proves nothing about a card that took no part in it."""
    for warning in report["warnings"]:
        if CATALOGUE[warning["event"]].refusable and warning["event"] != "card_lacks_feature":
            return warning["message"]
    for name, row in report["devices"].items():
        if report["split_by"] and not row["share"]:
            return f"{name} computed no share"
        stores = "offload" in report["mode"] and (row["weight_bytes"] or row["buffer_bytes"])
        if not (row["block_calls"] or stores):
            return f"{name} was idle"
    return None


def _text(data: dict[str, Any]) -> str:
    answer = {True: "yes", False: "no", None: "unknown"}
    device_lines = [
        (
            name,
            row["name"],
            f"{readable(row['free'])} of {readable(row['memory'])}",
            f"{row['flops'] / 1e12:.3g} TFLOPS" if row["flops"] else "-",
            f"{readable(row['link'])}/s" if row["link"] else "-",
        )
        for name, row in data["devices"].items()
    ]
    link_lines = [
        (
            " and ".join(row["between"]),
            answer[row["p2p_advertised"]],
            answer[row["copies_intact"]],
            f"{readable(row['bytes_per_second'])}/s",
        )
        for row in data["links"]
    ]
    sections = [
        ", ".join(f"{name} {version}" for name, version in data["versions"].items()),
        columns(("device", "name", "free", "speed", "link from RAM"), device_lines),
        link_lines and columns(("link", "P2P advertised", "direct copies work", "speed"), link_lines),
        columns(("self-test", "result"), data["self_tests"].items()),
        "\n".join(f"Warning: {printable(event['message'])}" for event in data["warnings"]),
    ]
    return "\n\n".join(str(section) for section in sections if section)
