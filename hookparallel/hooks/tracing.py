"""Timed spans of computing and copying, recorded on request."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from ..devices import Moment


class Span(NamedTuple):
    track: str  # "compute", or the source of a copy
    name: str
    device: torch.device
    start: Moment
    end: Moment

    @property
    def seconds(self) -> float:
        return self.end.seconds_since(self.start)


class Tracer:
    def __init__(self) -> None:
        self.recordings: list[list[Span]] = []

    def add(self, span: Span) -> None:
        for spans in self.recordings:
            spans.append(span)

    def stop(self, spans: list[Span]) -> None:
        self.recordings = [other for other in self.recordings if other is not spans]


def labelled(name: str) -> AbstractContextManager[object]:
    """A label in torch.profiler, at no cost while that is off."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"hookparallel: {name}")
    return contextlib.nullcontext()
