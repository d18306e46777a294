"""The answer to "is it working?". Its figures are read from live tensors and counters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..devices import backend
from ..events import Listener
from ..hooks.executor import Executor
from ..hooks.parallel.base import Splitter
from ..memory.store import WeightStore
from ..placement.plan import Placement
from ..utils.sizes import readable
from ..utils.text import columns, printable
from .usage import Usage

_SIZES = "weight_bytes", "copy_bytes", "buffer_bytes", "reserved_bytes"
_OF_THE_CARD = "reserved_bytes", "refused_allocations"  # every model on a card reports the same


class Report(dict[str, Any]):
    """A JSON-safe dict that prints as a few lines."""

    def _table(self) -> str:
        shared = self["split_by"]
        header = ["device", "weights", "copies", "buffers", "reserved", "blocks run", "waited"]
        header += [shared, "busy"] if shared else []
        lines = [
            [
                name,
                *(readable(row[key]) if row[key] else "-" for key in _SIZES),
                row["block_calls"] or "-",
                _duration(row["wait_seconds"]),
                *([row["share"] or "-", _duration(row["busy_seconds"])] if shared else []),
            ]
            for name, row in self["devices"].items()
        ]
        text = [f"hookparallel: {self['mode']}, {self['calls']} calls", columns(header, lines)]
        if self["split_share"] is not None:
            gathers = [
                f"{printable(name)} ({each['count']}, {readable(each['nbytes'])})"
                for name, each in self["gathered"].items()
            ]
            text.append(
                f"Split in the last call: {self['split_share']:.0%} of the work. "
                f"Gathered: {', '.join(gathers) or 'nothing'}"
            )
        if refused := sum(row["refused_allocations"] for row in self["devices"].values()):
            text.append(f"Allocations that a full card refused: {refused}")
        if self["pageable_bytes"]:
            text.append(f"Streamed from pageable RAM, at about half the speed: {readable(self['pageable_bytes'])}")
        return "\n".join(text)

    def __str__(self) -> str:
        moved = ", ".join(f"{link} {readable(nbytes)}" for link, nbytes in self["moved_last_call"].items()) or "nothing"
        text = [self._table()]
        text.append(f"Moved in the last call: {moved}" if self["calls"] else "The model has not been called yet.")
        text += [f"{problem['level'].capitalize()}: {printable(problem['message'])}" for problem in self["warnings"]]
        return "\n".join(text)


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.1f} ms"


def build(
    mode: str,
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
    refusals, tally = usage.refusals, splitter and splitter.tally
    return Report(
        mode=mode,
        calls=usage.calls,
        split_by=splitter.splits if splitter else None,
        split_share=tally.split_share if tally else None,
        gathered={name: {"count": count, "nbytes": tally.gathered_bytes[name]} for name, count in tally.gathers.items()}
        if tally
        else {},
        devices={
            name: {
                "weight_bytes": weights[name],
                "copy_bytes": copies[name],
                "buffer_bytes": buffers[name],
                "reserved_bytes": backend.reserved(torch.device(name)) if name in refusals else 0,
                "refused_allocations": refusals.get(name, 0),
                "block_calls": calls[name],
                "wait_seconds": waits.get(name),
                "share": shares.get(name, 0),
                "busy_seconds": busy.get(name),
            }
            for name in dict.fromkeys([*placement.devices, *weights, *buffers])
        },
        moved_last_call={f"{source}>{target}": nbytes for (source, target), nbytes in usage.moved.items()},
        pinned_bytes=store.pinned.used,
        pageable_bytes=sum(executor.weights.pageable_bytes() for executor in executors[:1]),
        warnings=[dict(problem) for problem in listener.problems],
    )


class JobReport(Report):
    """The sums over a job's models, with each one's own report under ``"models"``."""

    def __str__(self) -> str:
        models = [f"\n{printable(name)}: {str(report).partition(': ')[2]}" for name, report in self["models"].items()]
        return "\n".join([self._table(), *models])


def of_job(models: Mapping[str, Report]) -> JobReport:
    reports = list(models.values())
    devices: dict[str, dict[str, Any]] = {}
    for name, row in (item for report in reports for item in report["devices"].items()):
        total = devices.setdefault(name, dict.fromkeys(row))
        for key, figure in row.items():
            if figure is not None:
                total[key] = (max if key in _OF_THE_CARD else sum)([total[key] or 0, figure])
    return JobReport(
        mode=" + ".join(dict.fromkeys(mode for report in reports for mode in report["mode"].split(" + ")))
        or "not installed",
        calls=sum(report["calls"] for report in reports),
        split_by=None,
        split_share=None,
        gathered={},
        devices=devices,
        moved_last_call=dict(sum((Counter(report["moved_last_call"]) for report in reports), Counter())),
        pinned_bytes=sum(report["pinned_bytes"] for report in reports),
        pageable_bytes=sum(report["pageable_bytes"] for report in reports),
        warnings=[warning for report in reports for warning in report["warnings"]],
        models=dict(models),
    )
