"""Dealing a batch's rows to the cards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch

from ...devices import backend
from ...events import Events
from ...utils.shares import apportion


class RowBalancer:
    """Deals rows by speed, and gives fewer to a device that is short of memory. ``shapes`` is a call's signature."""

    def __init__(self, devices: Sequence[torch.device], speeds: Sequence[float], events: Events) -> None:
        self._devices, self._speeds, self._events = devices, list(speeds), events
        self._caps: dict[Hashable, list[int]] = {}  # the most rows that each device can take
        self._measured: tuple[Hashable, list[int], list[int]] | None = None

    def counts(self, batch: int, shapes: Hashable) -> list[int]:
        return apportion(batch, self._speeds, most=self._caps.get(shapes, ())) if batch else [0]

    def lighten(self, shapes: Hashable, counts: list[int], rank: int) -> None:
        """This rank ran out of memory."""
        self._caps.setdefault(shapes, [sum(counts)] * len(counts))[rank] = counts[rank] * 2 // 3
        rows = str(self.counts(sum(counts), shapes))
        self._events.emit("shares_changed", rows=rows, reason=f"{self._devices[rank]} ran out of memory")

    def measure(self, shapes: Hashable, counts: list[int]) -> None:
        """The call that begins now is one to ``adapt`` to."""
        self._measured = shapes, counts, [backend.peak_memory(device, restart=True) for device in self._devices]

    def discard_measurement(self) -> None:
        self._measured = None

    def adapt(self, read_busy_seconds: Callable[[], Mapping[str, float]]) -> None:
        """Follow the speed and the memory for each row that the measured call showed, if there was one."""
        if self._measured is None:
            return
        busy_seconds = read_busy_seconds()
        (shapes, counts, floors), self._measured = self._measured, None
        seconds = {rank: busy_seconds.get(str(device), 0) for rank, device in enumerate(self._devices) if counts[rank]}
        if len(seconds) < 2 or min(seconds.values()) <= 0:
            return
        rates = {rank: counts[rank] / busy for rank, busy in seconds.items()}
        scale = sum(self._speeds[rank] for rank in rates) / sum(rates.values())
        caps = self._caps.setdefault(shapes, [sum(counts)] * len(counts))
        for rank, rate in rates.items():
            self._speeds[rank] = (self._speeds[rank] + 3 * rate * scale) / 4
            taken = backend.peak_memory(self._devices[rank]) - floors[rank]
            if taken > 0:
                fitting = int(0.9 * backend.memory(self._devices[rank])[0] * counts[rank] / taken)
                caps[rank] = min(caps[rank], max(counts[rank], fitting))
        dealt = self.counts(sum(counts), shapes)
        if dealt != counts:
            self._events.emit("shares_changed", rows=str(dealt), reason="of measured speed and free memory")
