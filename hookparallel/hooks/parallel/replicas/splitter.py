"""What replicas need, whether they share rows or tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

from ....devices import backend
from ....devices.backend import StreamEvent
from ....errors import HookParallelError, Stopped
from ....model.changes import ModelState
from ....utils import torch_compat
from ....utils.arguments import Arguments
from ...registration import make_innermost
from ..base import Ranks, Splitter
from .replica import Replica, SharedWrite, worker_error


class ReplicaSplitter(Splitter):
    """Splits a call between the model itself and its replicas, which take their state from it before every call."""

    def __init__(self, ranks: Ranks, replicas: list[Replica]) -> None:
        super().__init__(ranks)
        self.replicas = replicas
        self._state: ModelState | None = None
        self._settings: Any = None  # torch's, when this call began
        self._started: StreamEvent | None = None
        self._sizes: set[Hashable] = set()

    def suits_the_model(self) -> bool:
        """Whether the model keeps nothing in a ``threading.local``, which no other thread would see."""
        return not any(map(vars, self._model_state().thread_locals))

    def scatter(self, arguments: Arguments, positional: int) -> Arguments | None:
        if not make_innermost(self.model):  # a pre-hook that is new on the root would see only the model's share
            self.dealt = Counter()
            self.busy = {}
            self._events.emit("split_deferred", once=True)
            return None
        self._settings = torch_compat.shared_settings()
        self.primary.weights.on_shared_write = self._on_shared_write
        return self._launch(arguments, positional)

    def _launch(self, arguments: Arguments, positional: int) -> Arguments | None:
        raise NotImplementedError

    def _on_shared_write(self) -> None:
        """React when the model is about to edit a weight that replicas may be streaming."""
        raise NotImplementedError

    def _takes_turns(self, size: Hashable) -> bool:
        """Whether the ranks must run one at a time, as in the first call of a size.

        Kernels are compiled and tuned in that call, and Triton's tuner is not safe for threads.
        """
        is_new = size not in self._sizes
        self._sizes.add(size)
        return is_new

    def _model_state(self) -> ModelState:
        if self._state is None or not self._state.is_current():
            self._state = ModelState(self.model)
        return self._state

    def _shared_write_error(self) -> HookParallelError:
        self._record.refuses_replicas = True
        return HookParallelError(
            "The split of this call was stopped, because the model edits a weight that the replicas stream from one "
            "copy. Later calls run without replicas.",
            "call_again",
        )

    def _raise_first(self, errors: list[tuple[Replica, BaseException | None]]) -> None:
        if any(isinstance(error, SharedWrite) for _, error in errors):
            raise self._shared_write_error()
        for replica, error in errors:
            if error and not isinstance(error, Stopped):
                raise worker_error(replica.device, error)

    def _clock_in(self) -> None:
        self._started = backend.now(self.device, timed=True)

    def _clock_out(self, working: list[Replica], ended: StreamEvent) -> None:
        assert self._started is not None
        self.busy = {self.device: (self._started, ended)}
        self.busy.update({replica.device: replica.busy for replica in working if replica.busy})

    def _stop_replicas(self) -> None:
        for replica in self.replicas:
            replica.stop()
        for replica in self.replicas:
            replica.finish()

    def abandon(self) -> None:
        self._stop_replicas()
        self.primary.weights.on_shared_write = lambda: None
        if settings := self._settings:  # ranks that leave ``sdpa_kernel`` or a mode out of step would leave it on
            torch_compat.restore_shared_settings(*settings)
        self._settings = None
        if self._state and not self._state.is_current():  # it would keep the model's old caches alive
            self._state = None
            for replica in self.replicas:
                replica.forget_source()

    def recover(self) -> None:
        self.abandon()
        for replica in self.replicas:
            replica.recover()

    def close(self) -> None:
        self._state = None
        for replica in self.replicas:
            replica.close()
