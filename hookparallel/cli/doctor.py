"""``hookparallel doctor``."""

from __future__ import annotations

import itertools
import os
import platform
import re
import statistics
from typing import Any

import torch

from .. import __version__
from ..api import install
from ..devices import backend
from ..devices.transfer import TransferEngine
from ..errors import summary
from ..events import Events
from ..memory import probe
from ..placement.machine import Machine
from ..placement.strategies.auto import Auto
from ..placement.values import CPU
from ..utils.sizes import readable
from ..utils.text import columns, printable
from . import self_tests
from .result import Result
from .self_tests import Variant

# In quotes, or with folders that may have spaces in their names.
_PATH = re.compile(
    r"""(?<=['"])(?:[A-Za-z]:|~)?[\\/][^'"]+|(?<![\w/])(?:[A-Za-z]:|~)?[\\/]+(?:[^\\/:\n]+[\\/]+)+[^\s)]*"""
)
_STEP_SECONDS = 0.2  # at most; in a much shorter step, the time to launch kernels would be all that is measured
_WARM_UP = 3
_STEPS = 5


def run(with_benchmark: bool = False) -> Result:
    """Measure the devices and their links, run the self-tests, and describe it all for a bug report."""
    events = Events()
    cards = backend.accelerators()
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
    tests = self_tests.run(cards)
    timings = _benchmark(machine, dtype) if with_benchmark else []
    data = {
        "versions": versions,
        "devices": found,
        "links": pairs,
        "self_tests": tests,
        "benchmark": timings,
        "warnings": events.listener.problems,
    }
    failed = any(outcome.startswith(self_tests.FAILED) for outcome in tests.values())
    data = _anonymous(data)
    return Result(_text(data), data, ok=not (failed or any("error" in row for row in timings)))


def _anonymous(node: Any) -> Any:
    """Return the data with its paths hidden. Errors from other libraries may name paths, and so the user."""
    if isinstance(node, str):
        home = os.path.expanduser("~")
        return _PATH.sub("<path>", node.replace(home, "~") if len(home) > 1 else node)
    if isinstance(node, dict):
        return {key: _anonymous(value) for key, value in node.items()}
    return list(map(_anonymous, node)) if isinstance(node, list) else node


def _advertised(first: torch.device, second: torch.device) -> bool | None:
    try:
        return backend.advertises_peer_access(first, second)
    except RuntimeError:
        return None


def _timing_line(row: dict[str, Any]) -> tuple[str, ...]:
    if "error" in row:
        return row["case"], "-", "-", f"{self_tests.FAILED}: {row['error']}"
    return row["case"], f"{row['predicted_seconds']:.3g} s", f"{row['measured_seconds']:.3g} s", row["choice"]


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
        data["benchmark"]
        and columns(("step", "predicted", "measured", "choice"), map(_timing_line, data["benchmark"])),
        "\n".join(f"Warning: {printable(event['message'])}" for event in data["warnings"]),
    ]
    block = "\n\n".join(str(section) for section in sections if section).replace("`", "'")
    return f"```\n{block}\n```"  # so that its columns survive in a bug report


def _benchmark(machine: Machine, dtype: torch.dtype) -> list[dict[str, Any]]:
    """Return the step times that Auto predicts, beside those measured."""
    cards = machine.cards[:2] or [CPU]
    variant = Variant(dtype=dtype, width=_width(machine, cards, dtype))
    model = self_tests.build(variant)
    nbytes = self_tests.weight_bytes(model)
    cases = {"one device": (cards[:1], 2.0, 1)}  # the cards, the part of the model that each may hold, and the batch
    if machine.cards:
        cases["one card for half the model"] = cards[:1], 0.5, 1
    if len(cards) > 1:
        cases |= {"two cards, batch 1": (cards, 2, 1), "two cards, batch 2": (cards, 2, 2)}
        cases["two cards for 60% each, batch 2"] = cards, 0.6, 2
    rows = []
    for name, (used, part, batch) in cases.items():
        row: dict[str, Any] = {"case": name, "choice": None, "predicted_seconds": None, "measured_seconds": None}
        try:
            strategy = Auto({**dict.fromkeys(used, int(part * nbytes)), CPU: "*"})
            row |= _measure(model, strategy, self_tests.tokens(variant, used[0], batch, 2 * variant.width))
        except Exception as error:
            row["error"] = summary(error)
        rows.append(row)
    return rows


def _width(machine: Machine, cards: list[str], dtype: torch.dtype) -> int:
    """Choose a width that fits and runs fast. The model has 144 width^2 weights, and gets twice its width in tokens."""
    flops = min(machine[name].flops for name in cards)
    free = min(machine[name].free for name in [*cards, CPU])
    fitting = (w for w in (2048, 1024, 512, 256) if 4 * 144 * w**2 * dtype.itemsize < free)
    return next((width for width in fitting if 4 * 144 * width**3 / flops < _STEP_SECONDS), 128)


@torch.no_grad()
def _measure(model: torch.nn.Module, strategy: Auto, x: torch.Tensor) -> dict[str, Any]:
    seconds = []
    with install(model, strategy) as installation:
        for _ in range(_WARM_UP + _STEPS):
            backend.synchronize(x.device)
            start = backend.now(x.device, timed=True)
            model(x).flatten()[0].item()  # waits, also where there are no streams
            seconds.append(backend.now(x.device, timed=True).seconds_since(start))
        prediction = installation.placement.prediction
    return {
        "choice": prediction.choice,
        "predicted_seconds": prediction.seconds,
        "measured_seconds": statistics.median(seconds[_WARM_UP:]),
    }
