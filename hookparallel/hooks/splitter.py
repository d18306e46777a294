"""What splitting a batch and splitting tokens have in common."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import devices, trees
from ..devices import Moment
from ..placement.table import Split
from ..weights import formats
from . import compare
from .arguments import Arguments, as_call
from .context import Context
from .lane import Lane
from .mirror import preserving
from .replica import Replica, Stopped, worker_error

_MAX_VERDICTS = 256


class Splitter:
    """``scatter`` is the root's last pre-hook and ``gather`` its first post-hook. The model computes one share."""

    def __init__(
        self, split: Split, lead: Lane, replicas: list[Replica], dtypes: set[torch.dtype], context: Context
    ) -> None:
        self.split, self.lead, self.replicas, self.context = split, lead, replicas, context
        self.model, self.device = lead.root.module, lead.root.device
        self.devices = [self.device, *(replica.device for replica in replicas)]
        self.dealt: Counter[torch.device] = Counter()  # rows or tokens, in the last call
        self.busy: dict[torch.device, tuple[Moment, Moment]] = {}
        # Told when the model starts to compute some samples by itself, and (with None) when it has.
        self.observer: Callable[[int | None], object] = lambda samples: None
        self._dtypes = dtypes
        self._started: Moment | None = None

    def scatter(self, arguments: Arguments, positional: int) -> Arguments:
        raise NotImplementedError

    def gather(self, output: Any, error: BaseException | None) -> Any:
        raise NotImplementedError

    def abandon(self) -> None:
        for replica in self.replicas:
            replica.stop()
        for replica in self.replicas:
            replica.finish()

    def close(self) -> None:
        self.abandon()

    def _obstacle(self, arguments: Arguments) -> str | None:
        """Why this call must not be split, as far as that is known without a trial."""
        for module in (module for replica in self.replicas for module in replica.mirror.tethered):
            return (
                f"a tool has replaced the forward of a {type(module).__name__}, and its code would use the model's own "
                "weights on every card. Remove it, or use a pipeline or offload"
            )
        rows = self.context.options.rows
        return rows.obstacle(arguments) if rows else None

    def _remember(self, key: object, verdict: object) -> None:
        verdicts = self.context.verdicts
        if len(verdicts) >= _MAX_VERDICTS:
            del verdicts[next(iter(verdicts))]
        verdicts[key] = verdict

    def _tolerance(self, arguments: Arguments) -> float:
        return compare.tolerance({*self._dtypes, *(t.dtype for t in trees.tensors(arguments))}, self.devices)

    def _copied(self, arguments: Arguments) -> Arguments:
        move = self.context.links.move

        def clone(tensor: Tensor) -> Tensor:
            return (
                move(tensor, tensor.device)
                if type(tensor) is Tensor
                else formats.moved(tensor, lambda t: move(t, t.device))
            )

        return trees.map_tensors(arguments, clone, fresh=True)

    def _call_again(self, arguments: Arguments, positional: int) -> Any:
        """Run the model itself once more inside the present call, leaving its state as it was."""
        args, kwargs = as_call(arguments, positional)
        with preserving(self.model, self.context.links), self.lead.aligning(True):
            return self.model.forward(*args, **kwargs)

    def _clock_in(self) -> None:
        self._started = devices.now(self.device, timed=True)

    def _clock_out(self, working: list[Replica], ended: Moment) -> None:
        assert self._started is not None
        self.busy = {self.device: (self._started, ended)}
        self.busy.update({replica.device: replica.busy for replica in working if replica.busy})


def raise_first(results: list[tuple[Replica, BaseException | None]]) -> None:
    for replica, error in results:
        if error and not isinstance(error, Stopped):
            raise worker_error(replica.device, error)


@contextlib.contextmanager
def as_a_trial() -> Iterator[None]:
    """Nothing that a trial draws may change the random numbers of the real call."""
    with torch.random.fork_rng(devices=[], device_type="cpu"), torch.no_grad():
        yield
