"""The handle that ``install`` returns."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from .devices.timeline import recording
from .engine import report
from .engine.config import Config, StrPath
from .engine.engine import Engine
from .engine.runtime import Session
from .events import Events
from .placement import values


class Installation:
    """The handle of a placed model or job. As a context manager, it uninstalls at the end.

    Attributes:
        extras: The mapping that was passed to ``install``, for your own hooks.
    """

    def __init__(self, engine: Engine, session: Session) -> None:
        self._engine = engine
        self._session = session
        self.extras: Mapping[str, Any] = {} if session.config.extras is None else session.config.extras

    @property
    def placement(self) -> Any:
        """The ``Placement`` in force, which ``Auto`` may change between calls. For a job, a dict of them."""
        return self._session.placement

    def _current(self) -> dict[Engine, Session]:
        """Return the models that have not been uninstalled or installed again since."""
        return {self._engine: self._session} if self._engine.session is self._session else {}

    def report(self) -> report.Report:
        """Say what is really where, and what happened.

        Returns:
            A JSON-safe dict that prints as a table: the bytes and the blocks run on each device, what the last call
            moved, and every warning so far. For a job these are sums, and ``"models"`` has each model's own.
        """
        return self._engine.report(self._session)

    def refresh(self) -> None:
        """Carry edits that torch does not record to every lasting copy of a weight, and put back moved weights.

        Call this after you change a few values between calls through numpy, your own kernel or a view's ``.data``.
        """
        for engine in self._current():
            engine.refresh()

    def recover(self) -> None:
        """Clean up after a call that ``KeyboardInterrupt`` ended. The next call, or ``uninstall``, does this too."""
        for engine in self._current():
            engine.recover()

    def timeline(self, path: StrPath) -> contextlib.AbstractContextManager[None]:
        """Record the calls inside a ``with`` block.

        Args:
            path: The file to write, in the Trace Event format, which Perfetto opens.
        """
        names = dict.fromkeys(name for session in self._current().values() for name in session.placement.devices)
        computing = [torch.device(name) for name in names if name != values.DISK]
        return recording([engine.runtime.services.timeline for engine in self._current()], computing, path)

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *_: object) -> None:
        for engine in self._current():
            engine.make_idle("uninstalled")
        uninstall(list(self._current()), None, isinstance(self, JobInstallation))


class JobInstallation(Installation):
    """The handle of a job. Each model keeps it alive, so it must not keep alive one that the user has dropped."""

    def __init__(self, engines: Mapping[str, Engine], config: Config, named: set[str]) -> None:
        self.extras = {} if config.extras is None else config.extras
        self._events = Events(config.listener)
        self._named = named
        self._engines = weakref.WeakValueDictionary(engines)
        for engine in engines.values():
            engine.runtime.session.job = self
            engine.jobs = [*(job for job in engine.jobs if not job.members() <= set(engines.values())), self]
        # The largest model is the one that might get all the cards.
        largest = max((each.runtime.session for each in engines.values()), key=_bytes_of)
        largest.after_call = lambda: None if largest.tuner.may_spread else self._warn_of_idle_cards()
        largest.after_call()

    def members(self) -> set[Engine]:
        """Return its models that are still placed, also if a later job has placed them again."""
        return {engine for engine in self._engines.values() if self in engine.jobs}

    def _warn_of_idle_cards(self) -> None:
        placements = [engine.runtime.session.placement for engine in self.members() if self._named]
        self._named = self._named.difference(*(placement.devices for placement in placements))
        while self._named:
            self._events.emit("card_idle", device=self._named.pop())

    @property
    def placement(self) -> Any:
        return {session.config.name: session.placement for session in self._current().values()}

    def _current(self) -> dict[Engine, Session]:
        return {
            engine: engine.session for engine in self._engines.values() if engine.session and engine.session.job is self
        }

    def report(self) -> report.Report:
        current = self._current()
        if any(session.usage.calls for session in current.values()):
            self._warn_of_idle_cards()
        found = report.of_job({str(session.config.name): engine.report(session) for engine, session in current.items()})
        found["warnings"] += self._events.listener.problems
        return found


def _bytes_of(session: Session) -> int:
    return sum(row.nbytes for row in session.placement.rows)


def uninstall(engines: list[Engine], to: torch.device | None, is_a_job: bool) -> None:
    """Uninstall these models. A job leaves placed those that it shares with another, whose other models stay."""
    for engine in engines:
        if is_a_job and (others := [job for job in engine.jobs if not job.members() <= set(engines)]):
            engine.jobs = others
            engine.runtime.session.job = others[-1]
            engine.runtime.events.emit("left_installed")
        else:
            engine.uninstall(to)
