"""Splitting one sample's tokens over replicas, by a written plan."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....devices import backend
from ....errors import HookParallelError, Stopped
from ....model import foreign_hooks
from ....sharding.gradients import refuse_backward
from ....utils import trees
from ....utils.arguments import Arguments
from ....utils.torch_compat import graph_position
from ...registration import Hooks
from ..base import Ranks, shapes_of
from . import vouching
from .exchange import Mailboxes
from .planned_hooks import PlannedHooks
from .replica import Replica
from .splitter import ReplicaSplitter


class _Reference(NamedTuple):
    """The unsplit result of a call."""

    kind: Hashable
    output: Any
    tolerance: float


class TokenSplitter(ReplicaSplitter):
    """Splits tokens by a written plan. Every rank gets the whole call, and its blocks compute only its own tokens."""

    def __init__(self, ranks: Ranks, replicas: list[Replica], compares: bool) -> None:
        """Hook every rank. With ``compares``, the first call of each kind is compared with the unsplit result."""
        super().__init__(ranks, replicas)
        self._compares = compares
        self._tensor_index = ranks.tensor_index
        self._mailboxes = Mailboxes(self.devices, self.split.timeout, ranks.services, self._why_stopped)
        self._registered = Hooks(ranks.services.owner)
        self._hooks = [
            PlannedHooks(modules, executor, self.split, self._mailboxes, rank, self._registered)
            for rank, (modules, executor) in enumerate(
                zip([ranks.tensor_index.modules, *(replica.modules for replica in replicas)], ranks.executors)
            )
        ]
        self._position: int | None = None  # in the autograd graph, while a call is split
        self._reference: _Reference | None = None

    def _launch(self, arguments: Arguments, positional: int) -> Arguments:
        kind = tuple((path, node.dim(), node.dtype) for path, node in trees.walk(arguments) if isinstance(node, Tensor))
        if self._compares and kind not in self._record.checked:
            self._reference = self._run_unsplit(kind, arguments, positional)
        arguments = self.batch_spec.for_a_split(arguments) or arguments
        self._position = graph_position()
        for replica in self.replicas:
            replica.follow(self._model_state(), self.primary.watches)
        received = [replica.receive(arguments)[0] for replica in self.replicas]
        self._mailboxes.begin(takes_turns=self._takes_turns(shapes_of(arguments)))
        for rank, (replica, copies) in enumerate(zip(self.replicas, received), 1):
            replica.start(copies, positional, functools.partial(self._on_worker, rank))
        self._hooks[0].begin()
        self._clock_in()
        return arguments

    def _run_unsplit(self, kind: Hashable, arguments: Arguments, positional: int) -> _Reference | None:
        """Run the call unsplit for comparison, since a missed exchange gives a plausible wrong picture.

        It runs on a replica, which leaves the model as it was. Returns None if it does not fit there.
        """
        replica = self.replicas[0]
        replica.follow(self._model_state(), self.primary.watches)
        replica.start(replica.receive(arguments)[0], positional)
        output, error = replica.finish()
        if backend.is_out_of_memory(error):
            self._events.emit("split_unchecked", reason=f"the unsplit call does not fit {replica.device}")
            return None
        self._raise_first([(replica, error)])
        weights = [weight.value for weight in self._tensor_index.weights if isinstance(weight.value, Tensor)]
        cast = filter(None, map(foreign_hooks.compute_dtype, self._tensor_index.modules.values()))
        allowed = vouching.tolerance(
            {*cast, *(each.dtype for each in trees.tensors([weights, arguments]))}, self.devices
        )
        least = vouching.QUANTIZED if self._tensor_index.needs() - {"bf16", "plain fp8"} else 0.0
        return _Reference(kind, replica.send(output), max(allowed, least))

    @contextlib.contextmanager
    def _on_worker(self, rank: int) -> Iterator[None]:
        try:
            self._mailboxes.take_turn(rank)
            self._hooks[rank].begin()
            yield
            self._hooks[rank].end(completed=True)
        except BaseException:
            self._hooks[rank].end(completed=False)
            self._mailboxes.abort()
            raise
        finally:
            self._mailboxes.end_turn(rank)

    def _on_shared_write(self) -> None:
        """End the call before the edit, since no rank can finish without the others."""
        raise self._shared_write_error()

    def _why_stopped(self, rank: int) -> BaseException:
        """Return the error for a stopped rank. The caller's thread raises the fault of the worker that stopped it."""
        if rank == 0:
            self._raise_workers_fault()
        return Stopped()

    def _raise_workers_fault(self) -> None:
        self._mailboxes.end_turn(0)
        self._raise_first([(replica, replica.finish()[1]) for replica in self.replicas])

    def gather(self, output: Any, error: BaseException | None) -> Any:
        try:
            if self._position is not None and not error:
                self._finish_gathers(output)
                refuse_backward(output, self._position)
        finally:
            self.abandon()
        return output

    def _finish_gathers(self, output: Any) -> None:
        """Wait for the replicas, and compare the output with the unsplit result if there is one."""
        ended = backend.now(self.device, timed=True)
        self._hooks[0].end(completed=True)
        self._mailboxes.abort(0)  # queued behind its last messages, for a rank that expects more
        self._raise_workers_fault()
        self._clock_out(self.replicas, ended)
        self.dealt = Counter({device: hooks.tokens for device, hooks in zip(self.devices, self._hooks)})
        if (reference := self._reference) is None:
            return
        if wrong := vouching.difference(reference.output, output, reference.tolerance):
            raise HookParallelError(
                f"The token split does not match the unsplit model: {wrong}. The token plan misses an attention or a "
                "table, or a patch mixes tokens between blocks. Correct the plan, or leave it out."
            )
        # Equal tokens, as in a warm-up call, would hide a plan that mixes them up.
        if self._hooks[0].split_every_list and any(map(_has_distinct_tokens, trees.tensors(output))):
            self._record.checked.add(reference.kind)
            self._events.emit("split_checked", what="the tokens", arguments="as the token plan says")

    def abandon(self) -> None:
        self._mailboxes.abort()
        super().abandon()
        self._hooks[0].end(completed=False)
        self._mailboxes.reset()
        self._position = self._reference = None

    def close(self) -> None:
        self._registered.remove()
        super().close()


def _has_distinct_tokens(tensor: Tensor) -> bool:
    return tensor.dim() < 3 or not torch.allclose(tensor, tensor[:, :1].expand_as(tensor))
