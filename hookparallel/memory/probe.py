"""Describing this machine: free memory always, and speeds on request. Only the devices named are touched."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch

from ..checkpoint.source import Checkpoint
from ..devices import backend
from ..devices.backend import CPU
from ..devices.transfer import TransferEngine
from ..errors import summary
from ..events import Events
from ..placement.machine import UNMEASURED_DISK, DeviceSpec, Machine
from ..placement.values import DISK
from .buffer import allocate

_LARGEST_COPY = 32 << 20
_LARGEST_MATRIX = 4096
_LONG_ENOUGH = 2e-3  # device seconds, past which launch cost no longer shows
_STAGED_PACE = 0.8  # of the link, for a copy in four chunks
_LAUNCHES = 200
_PATIENCE = 0.015  # wall seconds for one run of a probe


def read_memory(names: Iterable[str], held: Mapping[str, int], known: Machine | None = None) -> Machine:
    """Describe the devices' memory now. ``held`` bytes are the model's and count as free. Speeds are ``known``'s."""
    found = dict(known.devices) if known else {}
    for name in dict.fromkeys([*names, "cpu"]):
        if name != DISK:
            device = backend.require(name)
            free, total = backend.memory(device)
            before = found.get(name) or DeviceSpec(
                0, 0, capability=backend.capability(device), is_ram=backend.is_ram(device)
            )
            free += held.get(name, 0) + held.get("cpu", 0) * before.is_ram
            found[name] = dataclasses.replace(before, memory=total, free=min(free, total) if before.is_ram else free)
    return Machine(found)


Speeds = dict[tuple[object, ...], float]  # by what was measured, and how


class Prober:
    """Measures the speeds that ``known`` lacks, and adds them there."""

    def __init__(self, known: Speeds, transfers: TransferEngine, events: Events) -> None:
        self._known = known
        self._transfers = transfers
        self._events = events

    def measure(self, machine: Machine, dtype: torch.dtype, pin: bool, checkpoint: Checkpoint | None) -> Machine:
        found = dict(machine.devices)
        for name in machine.cards or ["cpu"]:
            device = torch.device(name)
            link = machine[name].link
            flops = self._speed(f"the speed of {name}", dtype, machine[name].flops, partial(_flops, device, dtype))
            if name != "cpu":
                link = self._speed(f"the link to {name}", pin, link / 2, partial(_upload, device, pin))
            bandwidth = self._speed(f"the memory of {name}", None, math.inf, partial(_bandwidth, device))
            launch = self._speed(f"the launches on {name}", None, 0.0, partial(_launch, device))
            speeds = {"flops": flops, "link": link, "bandwidth": bandwidth, "launch": launch}
            found[name] = dataclasses.replace(machine[name], peers={}, **speeds)  # type: ignore[arg-type]
        for pair in itertools.combinations(machine.cards, 2):
            first, second = map(torch.device, pair)
            # Through pageable RAM, the two halves of a copy take turns.
            staged = min(found[name].link for name in pair) * (1 if pin and backend.can_pin() else 0.5)
            probe = partial(_between, first, second, self._transfers)
            direct = self._speed(f"the link from {first} to {second}", None, 0.0, probe)
            is_staged = direct < _STAGED_PACE * staged
            for name, peer in (pair, pair[::-1]):
                peers = {**found[name].peers, peer: staged if is_staged else direct}
                through_ram = found[name].staged | {peer} if is_staged else found[name].staged
                found[name] = dataclasses.replace(found[name], peers=peers, staged=through_ram)
        if checkpoint:
            speed = self._speed("the disk", checkpoint.path, UNMEASURED_DISK.link, partial(_disk, checkpoint))
            found[DISK] = dataclasses.replace(UNMEASURED_DISK, link=speed)
        return Machine(found)

    def _speed(self, what: str, how: object, cautious: float, probe: Callable[[], float]) -> float:
        if (what, how) not in self._known:
            try:
                # Further digits are noise, which would rank equal cards.
                self._known[what, how] = float(f"{probe():.3g}")
                backend.release_pinned_cache()
            except Exception as error:
                self._events.emit("probe_failed", what=what, reason=summary(error))
        return self._known.get((what, how), cautious)


def _run(device: torch.device, work: Callable[[], object]) -> tuple[float, float]:
    """Run some work once, and return the seconds that it takes the device, and those on the wall clock."""
    backend.synchronize(device)
    began = time.perf_counter()
    start = backend.now(device, timed=True)
    work()
    if not backend.has_streams(device):
        backend.synchronize(device)
    return max(backend.now(device, timed=True).seconds_since(start), 1e-9), time.perf_counter() - began


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    """Return the device's seconds for the better of two runs, since the first pays for loading kernels."""
    return min(_run(device, work)[0] for _ in range(2))


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    room = backend.memory(device)[0] // 4
    side = 32
    while True:
        matrix = torch.full((side, side), 0.01, dtype=dtype, device=device)
        # Each size may need another kernel, whose first launch stalls. So only the quicker run tries the patience.
        seconds, waited = map(min, zip(*(_run(device, partial(torch.mm, matrix, matrix)) for _ in range(2))))
        slow = waited > _PATIENCE
        if seconds > _LONG_ENOUGH or slow or side >= _LARGEST_MATRIX or 8 * side * side * dtype.itemsize > room:
            break
        side *= 2
    return 2 * side**3 / seconds


def _launch(device: torch.device) -> float:
    """Measure the seconds that a launch takes, with kernels so small that each ends before the next can start."""
    number = torch.zeros(1, device=device)
    return _seconds(device, lambda: [number.add_(1) for _ in range(_LAUNCHES)]) / _LAUNCHES


def _copy_bytes(*among: torch.device) -> int:
    return max(1, min(_LARGEST_COPY, *(backend.memory(device)[0] // 4 for device in among)))


def _bandwidth(device: torch.device) -> float:
    memory = allocate(_copy_bytes(device), device)
    return len(memory) / _seconds(device, memory.zero_)


def _upload(device: torch.device, pin: bool) -> float:
    target = allocate(_copy_bytes(device, CPU), device)
    try:
        source = allocate(len(target), CPU, pinned=pin and backend.can_pin())
    except RuntimeError:
        source = allocate(len(target), CPU)  # as the weights will be
    source.zero_()
    return len(target) / _seconds(device, lambda: target.copy_(source, non_blocking=True))


def _between(first: torch.device, second: torch.device, transfers: TransferEngine) -> float:
    if not transfers.is_direct(first, second):
        return 0.0
    nbytes = _copy_bytes(first, second)
    source = allocate(nbytes, first)
    target = allocate(nbytes, second)
    backend.synchronize(first)
    return len(target) / _seconds(second, lambda: target.copy_(source, non_blocking=True))


def _disk(checkpoint: Checkpoint) -> float:
    file = max(checkpoint.files, key=lambda file: file.size)
    buffer = allocate(min(_LARGEST_COPY, file.size), CPU).zero_()
    began = time.perf_counter()
    file.read_into(file.size - len(buffer), buffer)
    return len(buffer) / (time.perf_counter() - began)
