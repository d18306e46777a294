"""Device names, budgets and shares, as people type them."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from ..errors import HookParallelError, quoted
from ..utils.sizes import MAX_BYTES, parse_size

CPU = "cpu"
DISK = "disk"
ALL = "*"
MAX_BUFFERS = MAX_MICRO_BATCHES = 16
MAX_DEVICES = MAX_SLICES = 1024
AS_NEEDED = 0  # slices: none while a call fits whole, and otherwise as many as it takes


_DEVICE = re.compile(r"([a-z][a-z_]{0,30})(?:\s*:\s*([0-9]{1,3}))?")


def device_name(value: object, *, storage: bool = False) -> str:
    """Normalize a device's name: ``"CUDA"``, ``" cuda:0"`` and ``torch.device("cuda:0")`` are all ``"cuda:0"``."""
    match = _DEVICE.fullmatch(str(value).strip().lower()) if type(value).__name__ in ("str", "device") else None
    if not match or match[1] == "meta":
        raise HookParallelError(f"{quoted(value)} is not a device. Write one like 'cuda:0', 'cpu' or 'disk'.")
    if match[1] == DISK and not storage:
        raise HookParallelError("'disk' can store weights but not compute. Name a GPU or 'cpu' there.")
    return match[1] if match[1] in (CPU, DISK) else f"{match[1]}:{int(match[2] or 0)}"


def _by_device(given: Any, what: str, example: str, storage: bool) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not 0 < len(given) <= MAX_DEVICES:
        raise HookParallelError(
            f"{what} must map 1 to {MAX_DEVICES} devices to values, like {example}; got {quoted(given)}."
        )
    named = {}
    for key, value in given.items():
        if (name := device_name(key, storage=storage)) in named:
            raise HookParallelError(f"{what} name {name} twice. Name each device once.")
        named[name] = value
    return named


def budgets(given: object) -> dict[str, int | str]:
    named = _by_device(given, "Budgets", "{'cuda:0': '14GiB', 'cpu': '*'}", storage=True)
    return {
        name: ALL if isinstance(value, str) and value.strip() == ALL else parse_size(value, f"budget for {name}")
        for name, value in named.items()
    }


def shares(given: object) -> dict[str, float]:
    named = _by_device(given, "Shares", "{'cuda:0': 40, 'cuda:1': 60}", storage=False)
    for name, value in named.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value <= MAX_BYTES:  # type: ignore[operator]
            raise HookParallelError(
                f"The share of {name} is {quoted(value)}. Give a number that is zero or more, such as 40."
            )
    if not math.fsum(named.values()):
        raise HookParallelError("The shares sum to zero. Give at least one device a share above zero.")
    return {name: float(value) for name, value in named.items()}
