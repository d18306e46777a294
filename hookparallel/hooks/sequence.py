"""Splitting one sample's tokens over replicas in this process, or over the ranks of a process group."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from .. import devices, trees
from ..devices import CPU
from ..errors import HookParallelError, summary
from . import compare
from .arguments import Arguments
from .exchange import Local, Ranks, Switchboard, Transport
from .lane import refusing_backward
from .mirror import preserving
from .replica import Stopped
from .rows import Rows, signature
from .sharding import Sharder
from .splitter import Splitter, as_a_trial, raise_first


class TokenSplit(Splitter):
    """Every lane is given the whole call, and its blocks compute only its own tokens."""

    def __init__(self, *args: Any, group: Any) -> None:
        super().__init__(*args)
        self._board = Switchboard(self.devices, self.split.timeout, self.context)
        self._board.on_stop = self._why_stopped
        self._ranks = None if group is None else Ranks(group, self.split.timeout, self.context)
        transports: list[Transport] = [Local(self._board, rank) for rank in range(len(self.devices))]
        lanes = [(dict(self.model.named_modules(remove_duplicate=False)), self.lead)]
        lanes += [(replica.modules, replica.lane) for replica in self.replicas]
        self._sharders = [Sharder(*lane, self.split, self._ranks or via) for lane, via in zip(lanes, transports)]
        self._flying = False

    def scatter(self, arguments: Arguments, positional: int) -> Arguments:
        obstacle = self._obstacle(arguments)
        key = "tokens", signature(arguments, shapes=False), frozenset(self.context.settings.items())
        if not obstacle and key not in self.context.verdicts:
            with as_a_trial():
                self._remember(key, self._check(arguments, positional))
        if obstacle := obstacle or self.context.verdicts[key]:
            self.context.unsplittable.add("tokens")
            self.context.events.emit("tokens_not_split", block="the model", reason=obstacle)
        else:
            self._launch(arguments, positional)
        return arguments

    def _check(self, arguments: Arguments, positional: int) -> str | None:
        """A missed exchange or a badly cut table gives a plausible wrong picture, so the first use is compared."""
        self.observer(Rows().batch(arguments))
        try:
            whole = trees.map_tensors(self._call_again(self._copied(arguments), positional), lambda t: t.to(CPU))
        except torch.OutOfMemoryError:
            self.context.events.emit("split_unchecked", reason=f"the unsplit call does not fit {self.device}")
            whole = None
        self.observer(None)
        try:
            problem = self._try_split(arguments, positional, whole) if whole is not None or self._ranks else None
        except HookParallelError as error:
            if not self.context.tolerant:
                raise
            return summary(error)
        if problem and not self.context.tolerant:
            raise HookParallelError(
                f"The token split does not match the unsplit model: {problem}. The token plan misses an attention or a "
                "table, or a patch mixes tokens between blocks. Correct the plan, or use another mode."
            )
        if whole is not None and not problem:
            self.context.events.emit("split_checked", what="the tokens", arguments="as the token plan says")
        return problem

    def _try_split(self, arguments: Arguments, positional: int, whole: Any) -> str | None:
        with contextlib.ExitStack() as stack:
            for replica in self.replicas:
                stack.enter_context(preserving(replica.modules[""], self.context.links))
            try:
                self._launch(arguments, positional)
                output = self._call_again(self._copied(arguments), positional)
            except BaseException:
                self.abandon()
                raise
            self.gather(output, None)
        problem = None if whole is None else compare.difference(whole, output, self._tolerance(arguments))
        if self._ranks:  # all ranks must reach one verdict, or some would go on alone
            flag = torch.tensor([problem is not None], device=self.device)
            flags = self._ranks.start([flag] * len(self.split.shares), [(1,)] * len(self.split.shares))()
            return problem or ("it differs on another rank" if torch.cat(flags).any() else None)
        return problem

    def _launch(self, arguments: Arguments, positional: int) -> None:
        self._flying = True
        received = [replica.receive(arguments, self.device)[0] for replica in self.replicas]
        for replica, sharder, copies in zip(self.replicas, self._sharders[1:], received):
            replica.start(copies, positional, functools.partial(self._on_worker, sharder))
        self._sharders[0].begin()
        self._clock_in()

    @contextlib.contextmanager
    def _on_worker(self, sharder: Sharder) -> Iterator[None]:
        sharder.begin()
        try:
            yield
            sharder.end(completed=True)
        except BaseException:
            sharder.end(completed=False)
            self._board.abort()
            raise

    def _why_stopped(self, lane: int) -> BaseException:
        """The caller's thread reports the fault of the worker that stopped it."""
        if lane == 0:
            raise_first([(replica, replica.finish()[1]) for replica in self.replicas])
        return Stopped()

    def gather(self, output: Any, error: BaseException | None) -> Any:
        if not self._flying:
            return output
        try:
            if error is None:
                ended = devices.now(self.device, timed=True)
                self._sharders[0].end(completed=True)
                self._board.abort(0)  # queued behind its last messages, for a lane that expects more
                raise_first([(replica, replica.finish()[1]) for replica in self.replicas])
                self._clock_out(self.replicas, ended)
                self.dealt.clear()
                self.dealt.update({device: sharder.tokens for device, sharder in zip(self.devices, self._sharders)})
        finally:
            self.abandon()
        return refusing_backward(output) if torch.is_grad_enabled() else output

    def abandon(self) -> None:
        self._board.abort()
        super().abandon()
        self._sharders[0].end(completed=False)
        self._board.reset()
        self._flying = False

    def close(self) -> None:
        super().close()
        for sharder in self._sharders:
            sharder.close()
