"""Counting what a model's calls do, and the report that shows it. Its figures come from live tensors and counters."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..devices import backend
from ..devices.backend import StreamEvent
from ..devices.timeline import Span, Timeline
from ..devices.transfer import Link, TransferEngine
from ..events import Events, Listener
from ..hooks.executor import Executor
from ..hooks.parallel.base import Splitter
from ..hooks.root import ActiveForward
from ..memory.manager import MANAGER
from ..memory.store import WeightStore
from ..model import traits
from ..placement.plan import Placement
from ..utils import torch_compat
from ..utils.fqn import display_name, parent
from ..utils.sizes import readable
from ..utils.text import columns, printable

_SIZES = "weight_bytes", "copy_bytes", "buffer_bytes", "reserved_bytes"
_OF_THE_CARD = "reserved_bytes", "refused_allocations"  # every model on a card reports the same


class Usage:
    """The counters behind the report. They last for one installation, through all its plans."""

    def __init__(self, transfers: TransferEngine, events: Events) -> None:
        self.calls = 0
        self.has_split = False  # a call, since a host last cleared this
        self.earlier_block_calls: Counter[str] = Counter()  # by device, under earlier plans
        self._transfers = transfers
        self._events = events
        self._ran: set[str] = set()  # the blocks that ran under those
        self._moved_before: dict[Link, int] = {}  # the totals when the present call began
        self._last_call: tuple[dict[Link, int], dict[Link, int]] = {}, {}  # and before and after the last one
        self._entries_before = 0
        self._idle: set[torch.device] = set()  # the replicas that got no row in the last split call
        self._refusals: dict[torch.device, int] = {}  # on each card, before this installation
        self._has_completed_a_call = self._has_reset_compiler = False  # under this plan

    @property
    def moved(self) -> Counter[Link]:
        """The bytes that crossed each link in the last call."""
        return Counter(self._last_call[1]) - Counter(self._last_call[0])

    def note_cards(self, devices: Iterable[torch.device]) -> None:
        for device in devices:
            self._refusals.setdefault(device, MANAGER.card(device).refusals)

    @property
    def refusals(self) -> dict[str, int]:
        return {
            str(device): max(0, MANAGER.card(device).refusals - before) for device, before in self._refusals.items()
        }

    def retire(self, executors: Iterable[Executor]) -> None:
        for executor in executors:
            self.earlier_block_calls += executor.block_calls()
            self._ran.update(hooked.path for hooked in executor.hooked.values() if hooked.calls)
        self._has_completed_a_call = self._has_reset_compiler = False

    def begin(self, executor: Executor) -> None:
        self._moved_before = dict(self._transfers.moved)
        self._entries_before = executor.entries

    def warn_of_bypassed_root(self, module: nn.Module, executor: Executor, is_split: bool) -> None:
        hooked = executor.hooked.get(module)
        path = hooked.path if hooked else "A module"
        if is_split:
            self._events.emit("root_bypassed", once=True, block=path, lost="the work was not split")
        elif hooked and hooked.is_block and not executor.weights.shares_its_card and executor.weights.streams(path):
            self._events.emit("root_bypassed", once=True, block=path, lost="nothing was prefetched")

    def end(self, call: ActiveForward, executor: Executor, splitter: Splitter | None, completed: bool) -> None:
        """Count a call that has ended, and warn of idle replicas and of hooks that never fired."""
        self._last_call = self._moved_before, dict(self._transfers.moved)
        if splitter and completed and len(dealt := +splitter.dealt) > 1:
            self.has_split = True
            idle = {device for device in splitter.devices if device not in dealt and splitter.splits == "rows"}
            for device in idle & self._idle:  # one small batch among others is no fault
                self._events.emit("replica_idle", once=device, device=str(device), rows=dealt.total())
            self._idle = idle
        hooked = executor.hooked.get(call.module)
        if hooked is not executor.root:
            self.calls += hooked is None  # an encoder or a decoder is an entry point, while a layer is not
            return
        self.calls += 1
        entries = executor.entries - self._entries_before
        if completed:
            self._check_hooks_fired(call, executor, none_ran=entries < min(2, len(executor.hooked)))
        if self._events.debugging:
            self._events.emit("call_finished", call=self.calls, blocks=entries, nbytes=self.moved.total())

    def _check_hooks_fired(self, call: ActiveForward, executor: Executor, none_ran: bool) -> None:
        if self._has_completed_a_call and not none_ran:
            return
        self._has_completed_a_call = True
        # A step cache also runs no block, so only compiled code is suspect, and only once.
        if none_ran and not self._has_reset_compiler and call.is_compiled():
            self._has_reset_compiler = True
            torch_compat.forget_compiled_code(call.module.modules())
        blocks = [hooked for hooked in executor.hooked.values() if hooked.is_block]
        ran = {block.path for block in blocks if block.calls or block.path in self._ran}
        # A whole list that is idle, like a vision tower, is merely unused. So is an expert that no token went to.
        active = {parent(path) for path in ran}
        suspect = [block.path for block in blocks if not ran or parent(block.path) in active]
        if silent := [path for path in suspect if path not in ran and not traits.names_an_expert(path)]:
            self._events.emit("hook_never_fired", once=True, count=len(silent), block=display_name(silent[0]))


_UNREAD = 2  # calls; reading a later one's events would wait for the card


class _TimedCall(NamedTuple):
    """A call's events and spans, whose times have not been read yet."""

    start: StreamEvent
    end: StreamEvent
    spans: list[Span]


class Activity:
    """Times a model's calls, and how long each device computes in them, for a host that shows it."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._unread: deque[_TimedCall] = deque()
        self._busy: Counter[str] = Counter()
        self._seconds = 0.0
        self._spans: list[Span] = []
        self._begun: tuple[torch.device, StreamEvent] | None = None

    def clear(self) -> None:
        self._unread = deque()
        self._busy = Counter()
        self._seconds = 0.0

    def begin(self, device: torch.device) -> None:
        self._timeline.stop(self._spans)
        self._spans = []
        self._begun = (device, backend.now(device, timed=True))
        self._timeline.recordings.append(self._spans)

    def end(self, counts: bool) -> None:
        if self._timeline.stop(self._spans) and self._begun and counts:
            self._unread.append(_TimedCall(self._begun[1], backend.now(self._begun[0], timed=True), self._spans))
        self._read(leave=_UNREAD)

    def _read(self, leave: int) -> None:
        while len(self._unread) > leave:
            call = self._unread.popleft()
            self._seconds += call.end.seconds_since(call.start)
            for span in call.spans:
                if span.track == "compute":
                    self._busy[str(span.device)] += span.seconds  # type: ignore[assignment]

    def totals(self) -> tuple[float, dict[str, float]]:
        """Return the seconds that the calls took, and those that each device's blocks ran for."""
        self._read(leave=0)
        return self._seconds, dict(self._busy)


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
    weights = store.weight_bytes(store.index())
    calls = usage.earlier_block_calls.copy()
    buffers: Counter[str] = Counter()
    copies: Counter[str] = Counter()
    waits: dict[str, float] = {}
    for executor in executors:
        calls += executor.block_calls()
        buffers += executor.weights.buffer_bytes()
        copies += executor.weights.copy_bytes()
        waits |= executor.weights.wait_seconds()
    shares, busy = (splitter.shares(), splitter.busy_seconds()) if splitter else ({}, {})
    refusals = usage.refusals
    tally = splitter and splitter.tally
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
