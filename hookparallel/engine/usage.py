"""Counting and timing what a model's calls do, and warning of hooks and cards that take no part in them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from ..devices import backend
from ..devices.backend import StreamEvent
from ..devices.trace import Span, Tracer
from ..devices.transfer import Link, TransferEngine
from ..events import Events
from ..hooks.executor import Executor
from ..hooks.parallel.base import Splitter
from ..hooks.root import ActiveForward
from ..memory.manager import MANAGER
from ..model import traits
from ..utils import torch_compat
from ..utils.fqn import display_name, parent


class Usage:
    """The counters behind the report. They last for one installation, through all its plans."""

    def __init__(self, transfers: TransferEngine, events: Events) -> None:
        self.calls = 0
        self.has_split = False  # a call, since a host last cleared this
        self.earlier_block_calls: Counter[str] = Counter()  # by device, under earlier plans
        self._transfers, self._events = transfers, events
        self._ran: set[str] = set()  # the blocks that ran under those
        self._moved_before: dict[Link, int] = {}  # the totals when the present call began
        self._last_call: tuple[dict[Link, int], dict[Link, int]] = {}, {}  # and before and after the last one
        self._entries_before = 0
        self._idle: set[torch.device] = set()  # the replicas that got no row in the last split call
        self._refusals: dict[torch.device, int] = {}  # on each card, before this installation
        self._has_completed_a_call = self._has_reset_compiler = False  # under this plan

    @property
    def moved(self) -> Counter[Link]:
        """In the last call."""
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
        self._moved_before, self._entries_before = dict(self._transfers.moved), executor.entries

    def warn_of_bypassed_root(self, module: nn.Module, executor: Executor, is_split: bool) -> None:
        hooked = executor.hooked.get(module)
        path = hooked.path if hooked else "A module"
        if is_split:
            self._events.emit("root_bypassed", once=True, block=path, lost="the work was not split")
        elif hooked and hooked.is_block and not executor.weights.shares_its_card and executor.weights.streams(path):
            self._events.emit("root_bypassed", once=True, block=path, lost="nothing was prefetched")

    def end(self, call: ActiveForward, executor: Executor, splitter: Splitter | None, completed: bool) -> None:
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


class _Call(NamedTuple):
    start: StreamEvent
    end: StreamEvent
    spans: list[Span]


class Activity:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._unread: deque[_Call] = deque()
        self._busy: Counter[str] = Counter()
        self._seconds = 0.0
        self._spans: list[Span] = []
        self._begun: tuple[torch.device, StreamEvent] | None = None

    def clear(self) -> None:
        self._unread, self._busy, self._seconds = deque(), Counter(), 0.0

    def begin(self, device: torch.device) -> None:
        self._tracer.stop(self._spans)
        self._spans, self._begun = [], (device, backend.now(device, timed=True))
        self._tracer.recordings.append(self._spans)

    def end(self, counts: bool) -> None:
        if self._tracer.stop(self._spans) and self._begun and counts:
            self._unread.append(_Call(self._begun[1], backend.now(self._begun[0], timed=True), self._spans))
        self._read(leave=_UNREAD)

    def _read(self, leave: int) -> None:
        while len(self._unread) > leave:
            call = self._unread.popleft()
            self._seconds += call.end.seconds_since(call.start)
            for span in call.spans:
                if span.track == "compute":
                    self._busy[str(span.device)] += span.seconds  # type: ignore[assignment]

    def totals(self) -> tuple[float, dict[str, float]]:
        """The seconds that the calls took, and those that each device's blocks ran for."""
        self._read(leave=0)
        return self._seconds, dict(self._busy)
