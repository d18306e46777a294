"""Describing this machine: free memory always, and speeds on request. Only the devices named are touched."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Mapping

import torch

from ..checkpoint.safetensors import Checkpoint
from ..devices import backend
from ..devices.backend import CPU
from ..devices.transfer import TransferEngine
from ..errors import summary
from ..events import Events
from ..placement.machine import UNMEASURED_DISK, DeviceSpec, Machine
from ..placement.values import DISK
from .flat import allocate

_LARGEST_COPY = 32 << 20

_LARGEST_MATRIX = 4096

_LONG_ENOUGH = 2e-3  # device seconds, past which launch cost no longer shows

_PATIENCE = 0.03  # wall seconds for one run of a probe


def read_memory(names: Iterable[str], held: Mapping[str, int], known: Machine | None = None) -> Machine:
    """``held`` bytes are the model's own, and count as free. Speeds carry over from ``known``."""
    found = dict(known.devices) if known else {}
    for name in dict.fromkeys([*names, "cpu"]):
        if name != DISK:
            device = backend.require(name)
            free, total = backend.memory(device)
            before = found.get(name) or DeviceSpec(0, 0, capability=backend.capability(device))
            found[name] = dataclasses.replace(before, memory=total, free=free + held.get(name, 0))
    return Machine(found)


def measure_speeds(
    machine: Machine,
    dtype: torch.dtype,
    pin: bool,
    checkpoint: Checkpoint | None,
    transfers: TransferEngine,
    events: Events,
) -> Machine:
    def attempt(what: str, probe: Callable[..., float], cautious: float, *args: object) -> float:
        try:
            return float(f"{probe(*args):.3g}")  # further digits are noise, which would rank equal cards
        except Exception as error:
            events.emit("probe_failed", what=what, reason=summary(error))
            return cautious

    found = dict(machine.devices)
    for name in machine.cards or ["cpu"]:
        device, before = torch.device(name), machine[name]
        flops = attempt(f"the speed of {name}", _flops, before.flops, device, dtype)
        link = before.link if name == "cpu" else attempt(f"the link to {name}", _upload, before.link / 2, device, pin)
        found[name] = dataclasses.replace(before, flops=flops, link=link, peers={})
    for pair in itertools.combinations(machine.cards, 2):
        staged = min(found[name].link for name in pair) / 2
        speed = attempt(f"the link from {pair[0]} to {pair[1]}", _between, staged, *map(torch.device, pair), transfers)
        for name, peer in (pair, pair[::-1]):
            found[name] = dataclasses.replace(found[name], peers={**found[name].peers, peer: speed})
    if checkpoint:
        found[DISK] = dataclasses.replace(
            UNMEASURED_DISK, link=attempt("the disk", _disk, UNMEASURED_DISK.link, checkpoint)
        )
    return Machine(found)


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    """The better of two runs, since the first pays for loading kernels."""
    times = []
    for _ in range(2):
        backend.synchronize(device)
        start = backend.now(device, timed=True)
        work()
        if not backend.has_streams(device):
            backend.synchronize(device)
        times.append(backend.now(device, timed=True).seconds_since(start))
    return max(min(times), 1e-9)


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    room, side = backend.memory(device)[0] // 4, 32
    for attempt in itertools.count():
        began = time.perf_counter()
        matrix = torch.full((side, side), 0.01, dtype=dtype, device=device)
        seconds = _seconds(device, lambda matrix=matrix: matrix @ matrix)  # type: ignore[misc]
        slow = attempt and time.perf_counter() - began > _PATIENCE
        if seconds > _LONG_ENOUGH or slow or side >= _LARGEST_MATRIX or 8 * side * side * dtype.itemsize > room:
            break
        side *= 2
    return 2 * side**3 / seconds


def _copy_bytes(*among: torch.device) -> int:
    return max(1, min(_LARGEST_COPY, *(backend.memory(device)[0] // 4 for device in among)))


def _upload(device: torch.device, pin: bool) -> float:
    target = allocate(_copy_bytes(device, CPU), device)
    try:
        source = allocate(len(target), CPU, pinned=pin)
    except RuntimeError:
        source = allocate(len(target), CPU)  # as the weights will be
    source.zero_()
    return len(target) / _seconds(device, lambda: target.copy_(source, non_blocking=True))


def _between(first: torch.device, second: torch.device, transfers: TransferEngine) -> float:
    if not transfers.is_direct(first, second):
        return min(_upload(first, True), _upload(second, True)) / 2
    nbytes = _copy_bytes(first, second)
    source, target = allocate(nbytes, first), allocate(nbytes, second)
    backend.synchronize(first)
    return len(target) / _seconds(second, lambda: target.copy_(source, non_blocking=True))


def _disk(checkpoint: Checkpoint) -> float:
    info = max(checkpoint.infos.values(), key=lambda info: info.nbytes)
    buffer = allocate(min(_LARGEST_COPY, info.nbytes), CPU).zero_()
    began = time.perf_counter()
    info.file.read_into(info.offset, buffer)
    return len(buffer) / (time.perf_counter() - began)
