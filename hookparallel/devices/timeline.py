"""Timed spans of computing and copying, and their timeline in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from ..utils import torch_compat
from ..utils.text import write_file
from . import backend
from .backend import StreamEvent

GIVING_WAY = "giving way"  # the track of what a block's first call may stop for, and later calls will not


@contextlib.contextmanager
def recording(timelines: list[Timeline], computing: list[torch.device], path: str | os.PathLike[str]) -> Iterator[None]:
    """Record the timelines' spans inside a ``with`` block, and then write them to a file."""
    write_file(path, "")  # a bad path should fail before the step, not after
    for device in computing:
        backend.synchronize(device)
    # Events on different cards cannot be compared, so each card has an origin, taken while all are idle.
    origins = {device: backend.now(device, timed=True) for device in computing}
    spans: list[Span] = []
    for timeline in timelines:
        timeline.recordings.append(spans)
    try:
        yield
    finally:
        for timeline in timelines:
            timeline.stop(spans)
        write_file(path, json.dumps({"traceEvents": list(_trace_events(spans, origins))}))


def _trace_events(spans: list[Span], origins: dict[torch.device, StreamEvent]) -> Iterator[dict[str, object]]:
    """Yield the spans in the Trace Event format. Each device is shown as a process, and each track as a thread."""
    threads = {track: index for index, track in enumerate(sorted({span.track for span in spans}))}
    for pid, (device, origin) in enumerate(origins.items(), 1):
        own = [span for span in spans if span.device == device]
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": str(device)}}
        for track in sorted({span.track for span in own}):
            yield {"ph": "M", "pid": pid, "tid": threads[track], "name": "thread_name", "args": {"name": track}}
        for span in own:
            times = {"ts": span.start.seconds_since(origin) * 1e6, "dur": span.seconds * 1e6}
            yield {"ph": "X", "pid": pid, "tid": threads[span.track], "name": span.name, "cat": span.track, **times}


class Span(NamedTuple):
    """One timed piece of computing or copying on a device."""

    track: str  # "compute", or the source of a copy
    name: str
    device: torch.device
    start: StreamEvent
    end: StreamEvent

    @property
    def seconds(self) -> float:
        return self.end.seconds_since(self.start)


class Timeline:
    """Hands each span of one model to every recording that is in progress."""

    def __init__(self) -> None:
        self.recordings: list[list[Span]] = []

    def add(self, span: Span) -> None:
        for spans in self.recordings:
            spans.append(span)

    def stop(self, spans: list[Span]) -> bool:
        """Stop recording into this list. Returns whether it was being recorded into."""
        before = self.recordings
        self.recordings = [other for other in self.recordings if other is not spans]
        return len(self.recordings) < len(before)


def labelled(name: str) -> AbstractContextManager[object]:
    """Return a context that labels its work in torch.profiler, at no cost while that is off."""
    if torch_compat.is_profiling():
        return torch.profiler.record_function(f"hookparallel: {name}")
    return contextlib.nullcontext()
