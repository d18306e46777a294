"""A machine as data: measured from this one, or described by a user."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import HookParallelError, quoted
from ..utils.sizes import MAX_BYTES, parse_size
from ..utils.text import parse_json, read_file
from .values import ALL, CPU, DISK, MAX_DEVICES, device_name

WORKING_ROOM = 0.15  # of a device's memory, left for activations until they have been measured
MAX_WORKING_ROOM = 4 << 30
CHUNK_SECONDS = 2e-3  # a copy between cards through RAM is cut into pieces that take the link so long
COPY_LATENCY = 5e-5  # seconds, between cards; assumed, not measured
_FLOPS_A_BYTE = 75  # of a card whose memory bandwidth is not stated
_FOR_THE_DRIVER = 256 << 20


def driver_room(memory: int) -> int:
    """Return what to leave of a card for the kernels and handles that CUDA loads late. A tiny one spares little."""
    return max(memory // 50, _FOR_THE_DRIVER if memory >= 8 * _FOR_THE_DRIVER else 0)


@dataclass(frozen=True)
class DeviceSpec:
    """One device's memory and speeds. Speeds that were not measured or stated are a modest card's on PCIe 3."""

    memory: int
    free: int
    flops: float = 3e13
    link: float = 6e9  # bytes a second to and from RAM
    peers: Mapping[str, float] = field(default_factory=dict)  # bytes a second to other cards
    capability: tuple[int, int] | None = None
    bandwidth: float = math.inf  # bytes a second from its own memory
    launch: float = 0.0  # the seconds that the host takes to start a kernel
    staged: frozenset[str] = frozenset()  # the peers whose copies go through RAM, and so take a chunk longer
    is_ram: bool = False  # a card whose memory is the machine's RAM

    @property
    def working_room(self) -> int:
        return int(min(WORKING_ROOM * self.memory, MAX_WORKING_ROOM, self.free / 2))


UNMEASURED_DISK = DeviceSpec(MAX_BYTES, MAX_BYTES, link=1e9)


@dataclass(frozen=True)
class Machine:
    """The devices that a plan may use, by name."""

    devices: Mapping[str, DeviceSpec]
    rooms: Mapping[str, int] = field(default_factory=dict)  # what calls are known to need, by card
    caps: Mapping[str, int] = field(default_factory=dict)  # what a host program grants, in place of working room

    def __getitem__(self, name: str) -> DeviceSpec:
        if name == DISK:
            return self.devices.get(DISK, UNMEASURED_DISK)
        if name not in self.devices:
            raise HookParallelError(f"The machine has no {name}, only {', '.join(self.devices)}. Name one of those.")
        return self.devices[name]

    @property
    def cards(self) -> list[str]:
        return [name for name in self.devices if name not in (CPU, DISK)]

    def bandwidth(self, source: str, target: str) -> float:
        if source in self.cards and target in self.cards:
            stated = self[source].peers.get(target) or self[target].peers.get(source)
            return stated or min(self[source].link, self[target].link) / 2
        return min(self[name].link for name in (source, target) if name != CPU)

    def latency(self, source: str, target: str, nbytes: float) -> float:
        """Return the seconds that a copy takes beyond its bytes over the bandwidth."""
        seconds = nbytes / self.bandwidth(source, target)
        if target not in self[source].staged or not seconds:
            return COPY_LATENCY
        return COPY_LATENCY + seconds / math.ceil(seconds / CHUNK_SECONDS)

    def bytes_of(self, budgets: Mapping[str, int | str]) -> dict[str, int]:
        """Return the budgets in bytes, with ``"*"`` as what the device can spare."""
        found = {name: self._spare(name) if budget == ALL else int(budget) for name, budget in budgets.items()}
        if budgets.get(CPU) == ALL:  # RAM is free only once
            found[CPU] = max(
                0, found[CPU] - sum(found[name] for name in self.cards if self[name].is_ram and name in found)
            )
        return found

    def _spare(self, name: str) -> int:
        if name in self.caps:
            return self.caps[name]
        return max(0, self[name].free - max(self[name].working_room, self.rooms.get(name, 0)))


def described(description: Mapping[str, Any] | str | os.PathLike[str]) -> Machine:
    """Read ``{"cuda:0": {"memory": "16GiB", "flops": 5e13, "link": "12GB"}, "cpu": {"memory": "32GiB"}}``."""
    data = description if isinstance(description, Mapping) else parse_json(read_file(description), "The machine")
    if not isinstance(data, Mapping) or not 0 < len(data) <= MAX_DEVICES:
        raise HookParallelError(f"A machine maps 1 to {MAX_DEVICES} devices to their figures; got {quoted(data)}.")
    found = {}
    for key, figures in data.items():
        name = device_name(key, storage=True)
        found[name] = _device(name, figures)
    if CPU not in found:
        raise HookParallelError('The machine has no RAM. Add it, like "cpu": {"memory": "32GiB"}.')
    return Machine(found)


def _device(name: str, figures: Any) -> DeviceSpec:
    known = [name for name in DeviceSpec.__dataclass_fields__ if name not in ("launch", "staged", "is_ram")]
    if not isinstance(figures, Mapping) or not set(figures) <= set(known) or (name != DISK and "memory" not in figures):
        raise HookParallelError(f"{name} is described by {quoted(figures)}. Give 'memory', and any of {known[1:]}.")

    def speed(value: Any, what: str) -> float:
        number = value if type(value) is float and math.isfinite(value) else parse_size(value, f"{what} of {name}")
        if number <= 0:
            raise HookParallelError(f"The {what} of {name} is {quoted(value)}. Give a speed above zero.")
        return number

    memory = parse_size(figures.get("memory", MAX_BYTES), f"memory of {name}")
    peers = figures.get("peers", {})
    capability = figures.get("capability")
    if not isinstance(peers, Mapping):
        raise HookParallelError(f"The peers of {name} must map cards to speeds, like {{'cuda:1': '10GB'}}.")
    if capability is not None and not (
        isinstance(capability, (list, tuple)) and [*map(type, capability)] == [int, int]
    ):
        raise HookParallelError(f"The capability of {name} is {quoted(capability)}. Write it like [8, 6].")
    flops = speed(figures.get("flops", 2e11 if name == CPU else DeviceSpec.flops), "flops")
    return DeviceSpec(
        memory,
        parse_size(figures.get("free", memory), f"free memory of {name}"),
        flops,
        speed(figures.get("link", UNMEASURED_DISK.link if name == DISK else DeviceSpec.link), "link"),
        {device_name(peer): speed(value, "peer link") for peer, value in peers.items()},
        (capability[0], capability[1]) if capability else None,
        speed(figures.get("bandwidth", flops / _FLOPS_A_BYTE), "bandwidth"),
    )
