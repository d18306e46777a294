"""The answer to "is it working?", read from live tensors and counters and never from the plan."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..utils.sizes import readable
from ..utils.text import columns, printable
from .director import Director


class Report(dict[str, Any]):
    """A JSON-safe dict that prints as a few lines."""

    def __str__(self) -> str:
        shared = self["split_by"]
        header = [
            "device",
            "weights",
            "copies",
            "buffers",
            "blocks run",
            "waited",
            *([shared, "busy"] if shared else []),
        ]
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


def build(director: Director) -> Report:
    runtime, context = director.placer.runtime, director.context
    weights: Counter[str] = Counter()
    for region in director.placer.tensor_index().regions:
        weights[context.weight_store.store_of(region.tensor)] += region.tensor.nbytes
    buffers, copies = runtime.extra_bytes() if runtime else (Counter(), Counter())
    calls = director.block_calls()
    waits, busy, dealt, split_by = {}, {}, {}, None
    if runtime:
        director.placer.check_disk(runtime.tensor_index, runtime.layout)
        for prefetcher in (prefetcher for executor in runtime.executors for prefetcher in executor.prefetchers):
            waits[str(prefetcher.device)] = sum(max(0.0, landed.seconds_since(due)) for due, landed in prefetcher.waits)
    if runtime and (splitter := runtime.splitter):
        split_by = "rows" if splitter.split.kind == "batch" else "tokens"
        busy = {str(device): end.seconds_since(start) for device, (start, end) in splitter.busy.items()}
        dealt = {str(device): count for device, count in splitter.dealt.items()}
    return Report(
        mode=director.placement.mode if runtime else "not installed",
        calls=director.calls,
        split_by=split_by,
        devices={
            name: {
                "weight_bytes": weights[name],
                "copy_bytes": copies[name],
                "buffer_bytes": buffers[name],
                "block_calls": calls[name],
                "wait_seconds": waits.get(name),
                "share": dealt.get(name, 0),
                "busy_seconds": busy.get(name),
            }
            for name in dict.fromkeys([*director.placement.devices, *weights, *buffers])
        },
        moved_last_call={f"{source}>{target}": nbytes for (source, target), nbytes in director.moved.items()},
        pinned_bytes=context.weight_store.pinned_pool.used,
        warnings=[dict(problem) for problem in context.events.problems],
    )
