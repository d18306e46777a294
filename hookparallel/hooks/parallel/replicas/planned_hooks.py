"""The hooks that split tokens on one replica, by a written plan.

Between blocks the tensors keep their full size, with only this rank's tokens filled in. So whatever the model does
there token by token, such as adding a ControlNet's residuals, needs no declaration. A list's last block gathers.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ....errors import HookParallelError
from ....placement.plan import Split
from ....placement.token_plans import TokenBlocks
from ....sharding.rules.attention import Kernel
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments, as_call, by_name
from ....utils.sizes import apportion, ranges
from ...executor import Executor
from ...registration import Hooks
from .exchange import Exchange, Mailboxes, Pending, Redirect


@functools.lru_cache(maxsize=256)
def _counts(tokens: int, shares: tuple[float, ...]) -> list[int]:
    return apportion(tokens, shares, least=[1] * len(shares))


@dataclass
class _Early:
    """Values that were projected and sent before attention was called."""

    given: Tensor
    values: Tensor
    exchange: tuple[Pending, list[int]]
    used: bool = False


class PlannedHooks:
    """One rank's hooks: around each block they cut and fill in tokens, and inside it they redirect attention."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        executor: Executor,
        split: Split,
        mailboxes: Mailboxes,
        rank: int,
        hooks: Hooks,
    ) -> None:
        assert split.plan is not None
        self.active = False
        self.is_live = lambda: self.active and executor.is_live()
        self.tokens = 0
        self.split_every_list = False  # in its last call; if not, that call says nothing about the plan
        self._split = split
        self._mailboxes = mailboxes
        self._rank = rank
        self._executor = executor
        self._events = mailboxes.services.events
        self._redirect = Redirect(self._attend, self.is_live, sdpa=split.plan.kernel == "sdpa")
        self._hooks = hooks
        self._heads: dict[str, int] = {}
        self._reset()
        for run in split.plan.blocks:
            paths = [f"{run.path}.{name}" for name in modules[run.path]._modules]
            for path in paths:
                self._hook_block(modules, run, path, path == paths[-1])

    def _hook_block(self, modules: Mapping[str, nn.Module], run: TokenBlocks, path: str, last: bool) -> None:
        around = functools.partial(self._hooks.around, path=path, inner=True)
        around(
            modules[path],
            before=functools.partial(self._shard, run, path),
            after=functools.partial(self._unshard, run, last),
        )
        inner = f"{path}.{torch_compat.WRAPPED}"  # ComfyUI swaps in what torch.compile has made of each block
        scope = f"{inner if inner in modules else path}.{run.attention}".rstrip(".")
        around(modules[scope], before=self._enter_attention, after=functools.partial(self._leave_attention, scope))
        query, value = (modules.get(f"{scope}.{name}") for name in run.projections or ("", ""))
        if self._split.overlap and query is not None and value is not None:
            around(query, before=functools.partial(self._send_values, value), after=lambda *_: None)
            around(value, before=self._skip_projection, after=self._reuse_projection)

    def _reset(self) -> None:
        self._run: TokenBlocks | None = None  # the list whose tokens are still split
        self._exchange: Exchange | None = None
        self._names: list[str] = []
        self._early: _Early | None = None
        self._intercepted = 0
        self._attended = False
        self._sharded_blocks = 0
        self._executor.weights.defer_prefetching(False)

    def begin(self) -> None:
        self._reset()
        self._executor.weights.expect_exchanges()
        self.active = True
        self.tokens = 0
        self.split_every_list = True

    def end(self, completed: bool) -> None:
        """End this rank's call, on its own thread. Raises if a completed call never gathered its tokens."""
        unfinished = self._run
        blocks = self._sharded_blocks
        self.active = False
        self._redirect.switch(False)
        self._reset()
        if completed and unfinished:
            raise _never_gathered(unfinished)
        if completed and not blocks and self.split_every_list:
            self.split_every_list = False
            reason = "none of the planned blocks ran through its hooks"
            self._events.emit("tokens_not_split", block="the model", reason=reason)

    def _shard(self, run: TokenBlocks, path: str, block: nn.Module, args: Any, kwargs: Any) -> Any:
        """Cut a block's arguments down to this rank's tokens, and set up the block's exchange."""
        if not self.active:
            return None
        if self._run and self._run != run:
            raise _never_gathered(self._run)
        arguments = by_name(block, args, kwargs)
        names = [name for name in run.tokens if isinstance(arguments.get(name), Tensor)]
        refused = [name for name in run.refused if arguments.get(name) is not None]
        if refused or not names:
            found = (
                f"was given {refused[0]}, which cannot be split" if refused else f"has none of {', '.join(run.tokens)}"
            )
            raise HookParallelError(f"{path} {found}. Correct the token plan, or leave it out.")
        lengths = [arguments[name].shape[1] for name in names]
        shares = self._split.shares
        if min(lengths) < len(shares):
            self.split_every_list = False
            self._events.emit("tokens_not_split", block=run.path, reason="there are fewer of them than cards")
            return None
        segments = [_counts(length, shares) for length in lengths]
        self._exchange = Exchange(self._mailboxes, self._rank, segments, self._split.overlap)
        # See Note [Activations first]. A block that was cut finer streams each of its parts in turn.
        hooked = self._executor.hooked.get(block)
        self._executor.weights.defer_prefetching(hooked is not None and not hooked.encloses)
        self._run = run
        self._names = names
        self._attended = False
        self._sharded_blocks += 1
        self.tokens = self._exchange.counts[self._rank]
        self._cut_arguments(run, path, arguments, lengths)
        return as_call(arguments, len(args))

    def _cut_arguments(self, run: TokenBlocks, path: str, arguments: Arguments, lengths: list[int]) -> None:
        def cut(name: str, axis: int, tensor: Tensor) -> Tensor:
            size = tensor.shape[axis]
            if size == 1:
                return tensor
            if size != sum(lengths) and size not in lengths:
                raise HookParallelError(
                    f"{name} of {path} has {size} entries on axis {axis}, and the tokens are {lengths}. "
                    "The token plan does not fit this call."
                )
            parts = [self._own(part, axis) for part in tensor.split(lengths if size == sum(lengths) else [size], axis)]
            return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

        for name, dims in run.modulation.items():
            tensor = arguments.get(name)
            if tensor is not None and tensor.dim() == dims and tensor.shape[1] > 1:
                if tensor.shape[1] < sum(lengths):  # one entry for each frame
                    tensor = tensor.repeat_interleave(-(-sum(lengths) // tensor.shape[1]), 1)[:, : sum(lengths)]
                arguments[name] = cut(name, 1, tensor)
        for name, axis in run.tables.items():
            if name in arguments:
                arguments[name] = trees.map_tensors(arguments[name], functools.partial(cut, name, axis))
        for name in self._names:
            arguments[name] = self._own(arguments[name], 1)

    def _own(self, tensor: Tensor, axis: int) -> Tensor:
        own = ranges(_counts(tensor.shape[axis], self._split.shares))[self._rank]
        return tensor.narrow(axis, own.start, own.stop - own.start)

    def _unshard(self, run: TokenBlocks, last: bool, block: nn.Module, args: Any, output: Any) -> Any:
        """Bring a block's outputs back to full size: gathered after a list's last block, else padded with zeros."""
        exchange = self._exchange
        self._exchange = None
        if exchange is None or output is None:
            return None
        names = [name for name in run.outputs or run.tokens if name in self._names]
        parts = [output] if isinstance(output, Tensor) else list(output)[: len(names)]
        counts = [exchange.segments[self._names.index(name)] for name in names]
        if not self._attended or [part.shape[1] for part in parts] != [each[exchange.rank] for each in counts]:
            problem = f"did not return {', '.join(names)}" if self._attended else f"never called {run.attention}"
            raise HookParallelError(f"A block of {run.path} {problem}. The token plan does not fit this model.")
        if last:
            self._run = None
            self._executor.weights.defer_prefetching(False)
            whole = [torch.cat(wait(), 1) for wait in [exchange.gather(*pair, 1) for pair in zip(parts, counts)]]
        else:
            whole = [part.new_zeros((len(part), sum(each), *part.shape[2:])) for part, each in zip(parts, counts)]
            for full, part in zip(whole, parts):
                self._own(full, 1).copy_(part)
        return whole[0] if isinstance(output, Tensor) else trees.remade(output, dict(enumerate(whole)))

    def _enter_attention(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._exchange:
            self._intercepted = 0
            self._redirect.switch(True)

    def _leave_attention(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if not self._redirect.is_on:
            return
        self._early = None
        self._attended = True
        self._redirect.switch(False)
        if output is not None and not self._intercepted:
            raise HookParallelError(
                f"{path} returned without an attention call that could be exchanged, so each card would have seen only "
                "its own tokens. Its kernel bypasses scaled_dot_product_attention; select the native attention backend."
            )

    def _attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        assert self._exchange is not None and self._run is not None
        self._intercepted += 1
        early = self._early
        self._early = None
        if query.dim() == 4 and key.shape[1] == query.shape[1]:
            self._heads[self._run.path] = query.shape[1]
        if early and not (early.used and early.values.dtype == value.dtype):
            early.exchange[0]()
            early = None
        result = self._exchange.attend(kernel, query, key, value, mask, early.exchange if early else None)
        self._executor.weights.prefetch(self._executor.root.device)
        return result

    def _send_values(self, project: nn.Module, module: nn.Module, args: Sequence[Tensor], kwargs: Any) -> None:
        """Project and send the values first, as they need no norm or rotation. Queries and keys are made meanwhile."""
        exchange = self._exchange
        if not (exchange and self._run and args and self._redirect.is_on) or self._intercepted or self._early:
            return
        counts = next(
            (c for c in (exchange.counts, exchange.segments[-1]) if c[exchange.rank] == args[0].shape[1]), None
        )
        if counts and (heads := self._heads.get(self._run.path)):
            values = project(args[0])
            sending = exchange.gather(values.unflatten(-1, (heads, -1)).transpose(1, 2), counts, 2)
            self._early = _Early(args[0], values, (sending, counts))

    def _skip_projection(self, module: nn.Module, args: Sequence[Tensor], kwargs: Any) -> Any:
        """Shrink a projection that has already been made to one token, since a hook cannot skip a forward."""
        if self._early is None or not args or args[0] is not self._early.given:
            return None
        self._early.used = True
        return (args[0][:, :1], *args[1:]), kwargs

    def _reuse_projection(self, module: nn.Module, args: Any, output: Any) -> Tensor | None:
        return self._early.values if self._early and self._early.used else None


def _never_gathered(run: TokenBlocks) -> HookParallelError:
    return HookParallelError(
        f"The last block of {run.path} was skipped, so its tokens were never gathered. "
        "Turn off the cache or patch that skips it, or leave out the token plan."
    )
