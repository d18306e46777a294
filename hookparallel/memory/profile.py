"""What calls need and in which order they come, learned from earlier ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from ..model.call_size import CallSize, Shapes, growth
from ..model.shape_trace import Peaks

_LIKE = 1.05  # a call that is at most this much larger than one that was measured is not measured again
_MOST_SIZES = 32
_REMEMBERED_CALLS = 1024
_RUNS_AHEAD = 24  # of like calls

Kind = TypeVar("Kind", bound=Hashable)


class Need(NamedTuple):
    """What a call is expected to take."""

    nbytes: Mapping[torch.device, float]  # what torch reserves for its activations, gaps included
    seconds: Mapping[str, float]  # of computing, by hooked module
    is_sure: bool  # or else it is a guess, and the call is measured

    def on(self, card: torch.device) -> float:
        return self.nbytes.get(card, math.inf)


UNKNOWN = Need({}, {}, False)


@dataclass
class _Sample:
    """The measured need of one size of call."""

    need: Need
    is_stale: bool = False  # the model or its plan has changed since


class CallProfile:
    """What is known about one entry point of one model. It stores needs, and never whether they fit."""

    def __init__(self, owner: int, path: str) -> None:
        self.owner = owner  # the id of the model's store
        self.path = path  # of the module that is called
        self.latest = UNKNOWN  # of its last call
        self.traces: dict[CallSize, Peaks | None] = {}  # None for a call whose shapes cannot be traced
        self.is_convolutional: bool | None = None  # whether the module is; None until someone has looked
        self.ran_out: Shapes | None = None  # of the last call that failed for lack of memory
        self._samples: dict[Shapes, _Sample] = {}

    def need(self, size: CallSize, can_retry: bool) -> Need:
        """Estimate a call's need from the likest measured one. A stale one serves only if weights can give way."""
        best: tuple[float, float, Shapes] | None = None
        for known, sample in self._samples.items():
            factor = growth(size.shapes, known)
            if factor < math.inf and (can_retry or not sample.is_stale):
                # Attention may grow with the square.
                found = sum(sample.need.nbytes.values()) * factor**2, factor, known
                best = min(best or found, found)
        exact = self._samples.get(size.shapes)
        if exact and not exact.is_stale:
            best = 0, 1, size.shapes
        if best is None:
            return UNKNOWN
        _, factor, known = best
        sample = self._samples[known]
        is_like = factor <= _LIKE and growth(known, size.shapes) <= 2
        # A cache is made anew, a little longer, in every call. That leaves gaps.
        nbytes = {card: each * factor**2 + size.cache_bytes / 4 for card, each in sample.need.nbytes.items()}
        return Need(nbytes, sample.need.seconds, sample.need.is_sure and is_like and not sample.is_stale)

    def remember(self, size: CallSize, measured: Need) -> None:
        """Record what a call took. A first call also loads kernels, so it takes a second to be sure."""
        earlier = self._samples.pop(size.shapes, None)
        if earlier and not earlier.is_stale:
            nbytes = {card: max(each, earlier.need.nbytes.get(card, 0)) for card, each in measured.nbytes.items()}
            measured = measured._replace(nbytes=nbytes)
        self.latest = measured._replace(is_sure=measured.is_sure and earlier is not None)
        self._samples[size.shapes] = _Sample(self.latest)
        if len(self._samples) > _MOST_SIZES:
            del self._samples[next(iter(self._samples))]

    def note_trace(self, size: CallSize, peaks: Peaks | None) -> None:
        self.traces[size] = peaks
        if len(self.traces) > _MOST_SIZES:
            del self.traces[next(iter(self.traces))]

    def invalidate(self) -> None:
        """Mark every measurement as stale, since calls may now need more or less than they did."""
        for sample in self._samples.values():
            sample.is_stale = True

    def forget(self) -> None:
        """Drop every measurement and trace, after a call that ran out of memory."""
        self._samples = {}
        self.traces = {}
        self.latest = UNKNOWN


class CallHistory(Generic[Kind]):
    """Predicts the next calls: those that followed the last time that the recent calls were most like these."""

    def __init__(self) -> None:
        self._calls: list[Kind] = []
        self._matches: list[int] = []  # for each earlier call, how many calls up to it equal those up to the latest
        self._first: Kind | None = None  # with which a job begins
        self._last: Kind | None = None  # with which the last whole job ended

    def add(self, call: Kind) -> None:
        self._first = self._first or call
        if call == self._first and self._calls[-1:] not in ([], [call]):
            self._last = self._calls[-1]
        before = [0, *self._matches]
        self._matches = [length + 1 if earlier == call else 0 for earlier, length in zip(self._calls, before)]
        self._calls.append(call)
        if len(self._calls) > _REMEMBERED_CALLS:
            del self._calls[0], self._matches[0]

    def upcoming(self) -> list[Kind]:
        """Predict the calls after the latest. Of a run of like ones, such as denoising steps, two are enough."""
        best = max(reversed(range(len(self._matches))), key=self._matches.__getitem__, default=None)
        if best is None or not self._matches[best]:
            return self._calls[-1:]
        runs = itertools.islice(itertools.groupby(self._calls[best + 1 :]), _RUNS_AHEAD)
        return [call for _, run in runs for call in itertools.islice(run, 2)]

    def may_end_a_job(self) -> bool:
        """Whether the latest call may be the last of its job. In a first job, any may."""
        return self._last in (None, self._calls[-1])
