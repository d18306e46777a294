"""Taking over a thread's attention calls, to run self-attention over split tokens by an exchange between the ranks.

In Ulysses, each rank trades its tokens of all heads for all tokens of its own heads. Two ranks instead swap their keys
and values. That moves as many bytes, in one exchange rather than two, and no rank needs whole heads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....errors import HookParallelError
from ....placement.token_plans import head_groups
from ....utils.shares import apportion, ranges
from ...modes import HookMode
from .comm import Comm, Pending

# (query, key, value, mask) -> result. All but the mask are (batch, heads, tokens, width).
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
Attend = Callable[[Kernel, Tensor, Tensor, Tensor, Tensor | None], Tensor]

_thread = threading.local()

Early = tuple[Pending, list[int]]  # an exchange of the last tokens' values that is under way, and each rank's count


def exchanging_attention() -> Attend | None:
    """For a host's attention override: what to call instead of its kernel, if this thread's attention is redirected."""
    redirect = getattr(_thread, "redirect", None)
    return redirect.from_host if redirect and redirect.is_live() else None


class Redirect(HookMode):
    """While it is on, ``attend`` stands for a host's override and, with ``sdpa``, for torch's attention too."""

    def __init__(self, attend: Attend, is_live: Callable[[], bool], sdpa: bool = True) -> None:
        super().__init__(is_live)
        self._attend, self._sdpa = attend, sdpa
        self.is_hosts = False  # the kernel that ``attend`` is being given

    @property
    def is_on(self) -> bool:
        return getattr(_thread, "redirect", None) is self

    def switch(self, on: bool) -> None:
        if on or self.is_on:
            _thread.redirect = self if on else None
        super().switch(on and self._sdpa)

    def from_host(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        self.switch(False)  # the host's kernel may well be torch's
        try:
            self.is_hosts = True
            return self._attend(kernel, query, key, value, mask)
        finally:
            self.is_hosts = False
            self.switch(True)

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is not functional.scaled_dot_product_attention or not (self.is_on and self.is_live()):
            return function(*args, **kwargs)
        given = {**dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args)), **kwargs}
        if given.get("is_causal") or given.get("dropout_p"):
            raise HookParallelError("Causal attention and attention with dropout cannot be split. Use another mode.")
        scale, grouped = given.get("scale"), given.get("enable_gqa", False)

        def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            return function(query, key, value, mask, scale=scale, enable_gqa=grouped and key.shape[1] < query.shape[1])

        return self._attend(kernel, given["query"], given["key"], given["value"], given.get("attn_mask"))


@dataclass
class Exchange:
    """The exchanges of one call of one block, on one rank."""

    comm: Comm
    shares: Sequence[float]
    segments: list[list[int]]  # for each run of tokens that attention joins, each rank's count
    overlap: bool

    def __post_init__(self) -> None:
        self.rank = self.comm.rank
        self.counts = [sum(counts) for counts in zip(*self.segments)]

    def spread(self, tensor: Tensor, counts: Sequence[int]) -> Pending:
        """Send each rank what it needs of this rank's keys or values. ``counts`` are the tokens that each sends."""
        raise NotImplementedError

    def attend(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, early: Early | None
    ) -> Tensor:
        if query.dim() != 4 or {query.shape[2], key.shape[2]} != {self.counts[self.rank]}:
            raise HookParallelError(
                f"Attention got queries {tuple(query.shape)} and keys {tuple(key.shape)}, where self-attention over "
                f"{self.counts[self.rank]} tokens was expected. This attention cannot be split; use another mode."
            )
        return self._attend(kernel, query, key, value, None if mask is None else self._key_mask(mask), early)

    def _attend(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, early: Early | None
    ) -> Tensor:
        raise NotImplementedError

    def gather(self, tensor: Tensor, counts: Sequence[int], axis: int) -> Pending:
        shapes = [(*tensor.shape[:axis], count, *tensor.shape[axis + 1 :]) for count in counts]
        return self.comm.start([tensor] * len(counts), shapes)

    def _in_order(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        """The tokens as the unsplit model has them, so that a mask over them applies as it is."""
        split = [piece.split([counts[peer] for counts in self.segments], axis) for peer, piece in enumerate(pieces)]
        return torch.cat([part for segment in zip(*split) for part in segment], axis)

    def _key_mask(self, mask: Tensor) -> Tensor:
        mask = mask[(None,) * (4 - mask.dim())]
        if mask.shape[2] > 1 and mask.stride(2):
            raise HookParallelError(
                f"The attention mask {tuple(mask.shape)} differs from query to query, and only a mask over keys can be "
                "split. Use another mode for this call."
            )
        mask = mask[:, :, :1]
        if mask.shape[3] == self.counts[self.rank]:
            mask = self._in_order(self.gather(mask, self.counts, 3)(), 3)
        return mask


def of_heads(mask: Tensor | None, heads: slice) -> Tensor | None:
    return mask[:, heads] if mask is not None and mask.shape[1] > 1 else mask


class KeyValueSwap(Exchange):
    """They travel in groups of heads, and attention runs on one group while the next is under way."""

    def spread(self, tensor: Tensor, counts: Sequence[int]) -> Pending:
        return self.gather(tensor, counts, 2)

    def _attend(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, early: Early | None
    ) -> Tensor:
        late = [count - sent for count, sent in zip(self.counts, early[1])] if early else self.counts
        sizes = [(keys * key.shape[3], values * value.shape[3]) for keys, values in zip(self.counts, late)]
        lengths, (batch, heads) = list(map(sum, sizes)), key.shape[:2]
        seconds = batch * heads * max(lengths) * key.itemsize / self.comm.speed
        groups = ranges(apportion(heads, [1] * head_groups(seconds, heads)))
        unsent = value[:, :, : late[self.rank]]
        messages = (torch.cat([key[:, some].flatten(2), unsent[:, some].flatten(2)], 2) for some in groups)
        exchanges = [self.gather(message, lengths, 2) for message in messages]
        sent_early, results, repeats = early[0]() if early else None, [], query.shape[1] // heads
        for some in groups:
            keys, values = [key[:, some]] * 2, [value[:, some]] * 2
            other = 1 - self.rank
            flat_keys, flat_values = exchanges.pop(0)()[other].split(sizes[other], 2)
            keys[other] = flat_keys.unflatten(2, (self.counts[other], key.shape[3])).to(key.dtype)
            values[other] = flat_values.unflatten(2, (late[other], value.shape[3])).to(value.dtype)
            if sent_early:
                values[other] = torch.cat([values[other], sent_early[other][:, some]], 2)
            whole = [self._in_order(pieces, 2) for pieces in (keys, values)]
            if repeats > 1:
                whole = [tensor.repeat_interleave(repeats, dim=1) for tensor in whole]
            own = slice(some.start * repeats, some.stop * repeats)
            results.append(kernel(query[:, own], whole[0], whole[1], of_heads(mask, own)).to(query.dtype))
        return torch.cat(results, 1) if len(results) > 1 else results[0]


class Ulysses(Exchange):
    def _heads(self, count: int) -> list[slice]:
        return ranges(apportion(count, self.shares, least=()))

    def spread(self, tensor: Tensor, counts: Sequence[int]) -> Pending:
        heads = self._heads(tensor.shape[1])
        own = heads[self.rank].stop - heads[self.rank].start
        shapes = [(tensor.shape[0], own, count, tensor.shape[3]) for count in counts]
        return self.comm.start([tensor[:, some] for some in heads], shapes)

    def _attend(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, early: Early | None
    ) -> Tensor:
        if key.shape[1] != query.shape[1]:
            key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for t in (key, value))
        heads = self._heads(query.shape[1])
        mask = of_heads(mask, heads[self.rank])
        late = [count - sent for count, sent in zip(self.counts, early[1])] if early else self.counts
        sending_keys = self.spread(key, self.counts)
        sending_values = self.spread(value[:, :, : late[self.rank]], late) if any(late) else None
        sending_queries = self.spread(query, self.counts)
        keys = self._in_order(sending_keys(), 2)
        parts = [pending() for pending in (sending_values, early and early[0]) if pending]
        values = self._in_order([torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0] for pieces in zip(*parts)], 2)

        def run(queries: Tensor) -> Tensor:
            if not queries.numel():  # a rank may have no head
                return query.new_empty((*queries.shape[:3], value.shape[3]))
            return kernel(queries, keys, values, mask).to(query.dtype)

        shapes = [(query.shape[0], some.stop - some.start, query.shape[2], value.shape[3]) for some in heads]
        if not self.overlap:
            results = run(torch.cat(sending_queries(), 2)).split(self.counts, 2)
            return torch.cat(self.comm.start(results, shapes)(), 1)
        # This rank's own queries need no exchange: half of them hide the others' arrival, and half the results' return.
        first, second = query[:, heads[self.rank]].tensor_split(2, dim=2)
        own = run(first)
        returning = self.comm.start(
            [own if peer == self.rank else run(q) for peer, q in enumerate(sending_queries())], shapes
        )
        own = torch.cat([own, run(second)], 2)
        return torch.cat([own if peer == self.rank else part for peer, part in enumerate(returning())], 1)
