"""Splitting one sample's tokens over replicas in this process, or over the ranks of a process group."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import nn

from ....devices import backend
from ....errors import HookParallelError, Stopped
from ....utils.arguments import Arguments
from ....utils.torch_compat import graph_position
from ...executor import Executor
from ...registration import Hooks
from ..base import SHARED_WRITE, Ranks, Splitter, Verdict, raise_first
from ..replicate import Replica, Scope, SharedWrite
from ..verify.state import State
from ..verify.trial import Baseline, Unsplittable
from .comm import Comm, Mailboxes, ProcessGroupComm, ThreadComm


class RankHooks(Protocol):
    tokens: int  # that the rank computed of a block, in its last call

    def begin(self) -> None: ...

    def end(self, completed: bool) -> None:
        """On the rank's own thread."""


@dataclass
class InFlight:
    """A call that is split."""

    key: Hashable
    arguments: Arguments
    positional: int
    baseline: Baseline
    graph_position: int
    working: list[tuple[Replica, State]]


class ContextParallel(Splitter):
    """Every rank is given the whole call, and its blocks compute only its own tokens."""

    splits = "tokens"
    _hooks: Sequence[RankHooks]  # of each rank in this process, which a subclass makes

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        group, timeout, services = ranks.group, self.split.timeout, ranks.services
        self._mailboxes = Mailboxes(self.devices, timeout, services, self._why_stopped)
        self._processes = None if group is None else ProcessGroupComm(group, timeout, services.transfers)
        self._registered = Hooks(services.owner)  # on the blocks of all those ranks
        self._flight: InFlight | None = None

    def _each_rank(self, ranks: Ranks) -> Iterator[tuple[Mapping[str, nn.Module], Executor, Comm]]:
        yield ranks.tensor_index.modules, self.primary, self._processes or ThreadComm(self._mailboxes, 0)
        for rank, replica in enumerate(self.replicas, 1):
            yield replica.modules, replica.executor, self._processes or ThreadComm(self._mailboxes, rank)

    def _take_off(self, key: Hashable, arguments: Arguments, positional: int) -> None:
        baseline, position = self._baseline(arguments, tuple((name,) for name in arguments)), graph_position()
        self._flight = InFlight(key, arguments, positional, baseline, position, self._launch(arguments, positional))

    def _run_whole(self, arguments: Arguments, reason: str) -> Arguments:
        self.dealt, self.busy = Counter(), {}
        self._checks.unsplittable.add("tokens")
        self._events.emit("tokens_not_split", block="the model", reason=reason)
        return arguments

    def _launch(
        self, arguments: Arguments, positional: int, guard: Scope = contextlib.nullcontext
    ) -> list[tuple[Replica, State]]:
        """Start the replicas. Returns each with the state of its arguments."""
        for replica in self.replicas:
            replica.follow(self._model_state(), self.primary.watches)
        received = [replica.receive(arguments)[0] for replica in self.replicas]
        working = [(replica, State(dict(copies))) for replica, copies in zip(self.replicas, received)]
        for replica, hooks, copies in zip(self.replicas, self._hooks[1:], received):
            replica.start(copies, positional, functools.partial(self._on_worker, hooks, guard))
        self._hooks[0].begin()
        self._clock_in()
        return working

    @contextlib.contextmanager
    def _on_worker(self, hooks: RankHooks, guard: Scope) -> Iterator[None]:
        hooks.begin()
        try:
            with guard():
                yield
            hooks.end(completed=True)
        except BaseException:
            hooks.end(completed=False)
            self._mailboxes.abort()
            raise

    def _on_shared_write(self) -> None:
        """No rank can finish without the others, so the call ends before the edit."""
        if self._flight and self.replicas:
            raise self._shared_write_error()

    def _shared_write_error(self) -> Exception:
        if self._flight is None:
            return Unsplittable(SHARED_WRITE)
        self._checks.remember(self._flight.key, Verdict(obstacle=SHARED_WRITE))
        return HookParallelError(f"The split of this call was stopped, because {SHARED_WRITE}. Make the call again.")

    def _why_stopped(self, rank: int) -> BaseException:
        """The caller's thread reports the fault of the worker that stopped it."""
        if rank == 0:
            self._raise_workers_fault()
        return Stopped()

    def _raise_workers_fault(self) -> None:
        errors = [(replica, replica.finish()[1]) for replica in self.replicas]
        if any(isinstance(error, SharedWrite) for _, error in errors):
            raise self._shared_write_error()
        raise_first(errors)

    def _land(self) -> None:
        ended = backend.now(self.device, timed=True)
        self._hooks[0].end(completed=True)
        self._mailboxes.abort(0)  # queued behind its last messages, for a rank that expects more
        self._raise_workers_fault()
        self._clock_out(self.replicas, ended)
        self.dealt = Counter({device: hooks.tokens for device, hooks in zip(self.devices, self._hooks)})

    def abandon(self) -> None:
        self._mailboxes.abort()
        super().abandon()
        self._hooks[0].end(completed=False)
        self._mailboxes.reset()
        self._flight = None

    def close(self) -> None:
        self._registered.remove()
        super().close()
