"""Running a block on a few of its tokens, with its attention left out, to see what it does."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....devices.backend import CPU
from ....devices.meter import Ledger
from ....model import formats
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments
from ....utils.trees import Path, is_below
from ...modes import HookMode
from ..verify import compare
from ..verify.state import State
from .attention import Kernel, Redirect
from .slices import BlockCuts, TokenAxis, cut_arguments, tensors_by_path, unexpanded

_SAMPLE_TOKENS = 8  # that a kernel is tried on
_BY_INDEXES = frozenset({"index", "index_put", "index_put_"})
_ALONG_AN_AXIS = ("gather", "index_select", "index_add", "index_copy", "index_fill", "scatter")


class Refused(Exception):
    """The message completes "its tokens were not split, because"."""


@dataclass
class Observation:
    """Tensors are on the CPU. Their names are like ("output", 0), ("argument", "x") and ("key", 2)."""

    tokens: int
    tensors: dict[Path, Tensor] = field(default_factory=dict)
    others: list[tuple[Path, Any]] = field(default_factory=list)  # what else the output holds
    attention_calls: int = 0
    edited: set[Path] = field(default_factory=set)
    returned: dict[Path, Path] = field(default_factory=dict)
    held: list[int] = field(default_factory=list)  # the bytes after each operation


@dataclass(frozen=True)
class Probe:
    """In place of attention the queries pass through, so that no token should reach another."""

    forward: Callable[[Arguments], Any]
    arguments: Arguments
    notes: Collection[Path]
    is_live: Callable[[], bool]
    is_quantized: bool

    def run(
        self,
        cuts: BlockCuts,
        tokens: Tensor,
        poisoned: Tensor | None = None,
        keep: tuple[Mapping[Path, TokenAxis], Tensor] | None = None,
    ) -> Observation:
        """``poisoned`` says which of the tokens are made NaN. With ``keep``, only those tokens' entries are noted."""
        everything = tensors_by_path(self.arguments)
        copy = cuts.edited if keep else everything.keys()
        given = cut_arguments(self.arguments, cuts.arguments, tokens, copy, fresh=True)
        inputs, state, seen = tensors_by_path(given), State(dict(given)), Observation(len(tokens))
        for path, where in cuts.arguments.items():
            if poisoned is not None and inputs[path].is_floating_point():
                _poison(where.own(inputs[path]), where.axis, poisoned)
        watch = _Watch(seen.held, self.is_quantized)

        def note(name: Path, tensor: Tensor) -> None:
            with watch.paused():
                if keep and name in keep[0]:
                    tensor = keep[0][name].take(tensor, keep[1])
                seen.tensors[name] = tensor.to(CPU, copy=True)

        def attend(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            if query.dim() != 4:
                raise Refused("its attention is not given (batch, heads, tokens, width)")
            index, seen.attention_calls = seen.attention_calls, seen.attention_calls + 1
            for name, tensor in {"query": query, "key": key, "value": value, "mask": unexpanded(mask)}.items():
                if tensor is not None:
                    note((name, index), tensor)
            with watch.paused():
                note(("kernel", index), kernel(_sample(query), _sample(key), _sample(value), None))
                if keep and redirect.is_hosts and ("query", index) in keep[0]:
                    _check_kernel(kernel, query, key, value, keep[0]["query", index], keep[1])
            if value.shape[3] == query.shape[3]:
                return query.clone()
            return query.mean(3, keepdim=True).expand(-1, -1, -1, value.shape[3]).contiguous()

        bounds, redirect = _Bounds(len(tokens), cuts.tokens, self.is_live), Redirect(attend, self.is_live)
        with watch:
            try:
                bounds.switch(True)
                redirect.switch(True)
                output = self.forward(given)
            finally:
                redirect.switch(False)
                bounds.switch(False)
        if stored := next((path for path in state.assigned() if not is_below(path, self.notes)), None):
            raise Refused(f"it stores something in its argument {trees.dotted(stored)}")
        seen.edited = {path for path, tensor in inputs.items() if watch.has_written(tensor)}
        for path in seen.edited:
            note(("argument", *path), inputs[path])
        for path, node in trees.walk(output):
            if isinstance(node, Tensor):
                note(("output", *path), node)
                if origin := next((each for each in cuts.arguments if inputs[each] is node), None):
                    seen.returned[path] = origin
            elif not trees.children(node):
                seen.others.append((path, node))
        return seen


def _poison(tensor: Tensor, axis: int, which: Tensor) -> None:
    tensor.masked_fill_(which.view(-1, *[1] * (tensor.dim() - axis - 1)).to(tensor.device), torch.nan)


def _sample(like: Tensor) -> Tensor:
    """A kernel's result for this shows its settings, such as a scale that follows the number of tokens."""
    shape = (*like.shape[:2], _SAMPLE_TOKENS, like.shape[3])
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device=CPU).to(like.device, like.dtype)


def _check_kernel(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, where: TokenAxis, some: Tensor) -> None:
    """A host's patches may have put anything there, such as a sparse attention that knows the frames."""
    whole = where.take(kernel(query, key, value, None), some)
    if compare.difference(whole, kernel(where.take(query, some), key, value, None), compare.QUANTIZED):
        raise Refused("its attention kernel goes by the place of each query")


class _Watch(torch_compat.ThreadDispatchMode):
    """Notes what is written to and what is held."""

    supports_higher_order_operators = True

    def __init__(self, held: list[int], is_quantized: bool) -> None:
        super().__init__()
        self._held, self._is_quantized = held, is_quantized
        self._ledger, self._is_paused = Ledger(), False
        self._written: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def has_written(self, tensor: Tensor) -> bool:
        return any(storage in self._written for storage in formats.storages_of([tensor]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        with formats.unhooked():
            if self._is_paused:
                return func(*args, **kwargs)
            _check_indexes(name, args)
            if self._is_quantized and name in ("amax", "max") and args[0].is_floating_point():
                args = (args[0].nan_to_num(), *args[1:])  # a scale that all tokens share only changes the rounding
            result = func(*args, **kwargs)
        self._written.update(formats.storages_of(trees.tensors(torch_compat.written_arguments(func, args, kwargs))))
        self._ledger.add(formats.storages_of(trees.tensors(result)), formats.storages_of(trees.tensors(args)))
        self._held.append(self._ledger.held)
        return result


def _check_indexes(name: str, args: Any) -> None:
    """An index past the end of a cut tensor would be an assertion on a card, which ruins the whole process."""
    bounds: list[tuple[Any, int]] = []
    if name in _BY_INDEXES:
        axis = 0
        for index in args[1]:
            bounds.append((index, args[0].shape[axis]))
            axis += index.dim() if index is not None and index.dtype is torch.bool else 1
    elif name.startswith(_ALONG_AN_AXIS) and args[0].dim():
        bounds.append((args[2], args[0].shape[args[1]]))
    elif name == "embedding":
        bounds.append((args[1], len(args[0])))
    for index, size in bounds:
        if index is not None and index.dtype is not torch.bool and bool(((index >= size) | (index < -size)).any()):
            raise Refused("it picks tokens by their places")


class _Bounds(HookMode):
    """Python forgives ``x[:, :1000]`` on a few tokens, which would hide that the first thousand are special."""

    def __init__(self, given: int, tokens: int, is_live: Callable[[], bool]) -> None:
        super().__init__(is_live)
        self._given, self._missing = given, tokens - given

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in (Tensor.__getitem__, Tensor.__setitem__) and self.entered and self.is_live():
            index = [each for each in (args[1] if isinstance(args[1], tuple) else [args[1]]) if each is not None]
            gap = next((place for place, each in enumerate(index) if each is ...), len(index))
            shape = args[0].shape
            for each, size in [*zip(index[:gap], shape), *zip(index[:gap:-1], shape[::-1])]:
                ends = [abs(int(end)) for end in (each.start, each.stop) if end] if isinstance(each, slice) else []
                if any(self._given <= size < end < size + self._missing for end in ends):
                    raise Refused("it treats a range of its tokens differently")
        return function(*args, **kwargs)
