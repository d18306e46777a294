"""Timelines in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

import torch

from . import devices
from .hooks.tracing import Span, Tracer
from .placement import files


@contextlib.contextmanager
def recording(tracer: Tracer, computing: list[torch.device], path: str | os.PathLike[str]) -> Iterator[None]:
    files.write(path, "")  # a bad path should fail before the step, not after
    for device in computing:
        devices.synchronize(device)
    # Events on different cards cannot be compared, so each card has an origin, taken while all are idle.
    origins = {device: devices.now(device, timed=True) for device in computing}
    spans: list[Span] = []
    tracer.recordings.append(spans)
    try:
        yield
    finally:
        tracer.stop(spans)
        tracks = {track: index for index, track in enumerate(sorted({span.track for span in spans}))}
        events: list[dict[str, object]] = []
        for process, device in enumerate(computing, 1):
            own = [span for span in spans if span.device == device]
            events.append({"ph": "M", "pid": process, "name": "process_name", "args": {"name": str(device)}})
            for track in sorted({span.track for span in own}):
                events.append(
                    {"ph": "M", "pid": process, "tid": tracks[track], "name": "thread_name", "args": {"name": track}}
                )
            for span in own:
                start = span.start.seconds_since(origins[device])
                times = {"ts": start * 1e6, "dur": span.seconds * 1e6}
                events.append(
                    {
                        "ph": "X",
                        "pid": process,
                        "tid": tracks[span.track],
                        "name": span.name,
                        "cat": span.track,
                        **times,
                    }
                )
        files.write(path, json.dumps({"traceEvents": events}))
