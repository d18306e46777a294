"""The answer to "is it working?". Its figures are read from live tensors and counters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..events import Listener
from ..hooks.executor import Executor
from ..hooks.parallel.base import Splitter
from ..memory.store import WeightStore
from ..placement.plan import Placement
from ..utils.sizes import readable
from ..utils.text import columns, printable
from .usage import Usage


class Report(dict[str, Any]):
    """A JSON-safe dict that prints as a few lines."""

    def __str__(self) -> str:
        shared = self["split_by"]
        header = ["device", "weights", "copies", "buffers", "blocks run", "waited"]
        header += [shared, "busy"] if shared else []
        lines = [
            [
                name,
                *(readable(row[key]) if row[key] else "-" for key in ("weight_bytes", "copy_bytes", "buffer_bytes")),
                row["block_calls"] or "-",
                _duration(row["wait_seconds"]),
                *([row["share"] or "-", _duration(row["busy_seconds"])] if shared else []),
            ]
            for name, row in self["devices"].items()
        ]
        moved = ", ".join(f"{link} {readable(nbytes)}" for link, nbytes in self["moved_last_call"].items()) or "nothing"
        text = [f"hookparallel: {self['mode']}, {self['calls']} calls", columns(header, lines)]
        text.append(f"Moved in the last call: {moved}" if self["calls"] else "The model has not been called yet.")
        text += [f"{problem['level'].capitalize()}: {printable(problem['message'])}" for problem in self["warnings"]]
        return "\n".join(text)


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.1f} ms"


def build(
    placement: Placement,
    usage: Usage,
    listener: Listener,
    executors: Sequence[Executor],
    splitter: Splitter | None,
    store: WeightStore,
) -> Report:
    weights, calls = store.weight_bytes(store.index()), usage.earlier_block_calls.copy()
    buffers: Counter[str] = Counter()
    copies: Counter[str] = Counter()
    waits: dict[str, float] = {}
    for executor in executors:
        calls += executor.block_calls()
        buffers += executor.weights.buffer_bytes()
        copies += executor.weights.copy_bytes()
        waits |= executor.weights.wait_seconds()
    shares, busy = (splitter.shares(), splitter.busy_seconds()) if splitter else ({}, {})
    return Report(
        mode=placement.mode if executors else "not installed",
        calls=usage.calls,
        split_by=splitter.splits if splitter else None,
        devices={
            name: {
                "weight_bytes": weights[name],
                "copy_bytes": copies[name],
                "buffer_bytes": buffers[name],
                "block_calls": calls[name],
                "wait_seconds": waits.get(name),
                "share": shares.get(name, 0),
                "busy_seconds": busy.get(name),
            }
            for name in dict.fromkeys([*placement.devices, *weights, *buffers])
        },
        moved_last_call={f"{source}>{target}": nbytes for (source, target), nbytes in usage.moved.items()},
        pinned_bytes=store.pinned.used,
        warnings=[dict(problem) for problem in listener.problems],
    )
