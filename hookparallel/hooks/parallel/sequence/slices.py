"""Where a block's tokens are, running one of its calls on slices of them, and putting all ranks' slices together.

Note [Slices]
Attention needs the keys and values of all tokens. So a first pass runs each slice only as far as its attention, and
collects them; a second runs each slice in full. A block with several such attention calls has a pass for each, and
keeps the results of the earlier ones. On several cards, each has some of every round of slices, and they exchange what
they collect. A card with one slice needs no first pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ....errors import HookParallelError
from ....placement.token_plans import head_groups
from ....utils import trees
from ....utils.arguments import Arguments
from ....utils.shares import apportion, ranges
from ....utils.trees import Path
from ...modes import HookMode
from .attention import Kernel, of_heads
from .comm import Comm, Pending

Tokens = slice | Tensor  # a run of them, or their indexes

_SAFETY = 1.15  # for the memory that kernels take inside

Round = Sequence[slice]  # the tokens of one slice on each rank

_PROPERTIES = "shape", "dtype", "device", "ndim", "nbytes", "layout", "is_cpu", "is_meta", "requires_grad", "_version"
_READ_NO_VALUES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.untyped_storage}
_READ_NO_VALUES.update(getattr(Tensor, name).__get__ for name in _PROPERTIES)


@dataclass(frozen=True)
class TokenAxis:
    """An axis with an entry for each token. Other entries, such as a prompt's, may stand before and after those."""

    axis: int
    before: int = 0
    after: int = 0
    repeats: int = 1  # the tokens that share each entry, as those of one frame do

    def count(self, tensor: Tensor) -> int:
        return tensor.shape[self.axis] - self.before - self.after

    def own(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(self.axis, self.before, self.count(tensor))

    def others(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        first, _, last = tensor.split([self.before, self.count(tensor), self.after], self.axis)
        return first, last

    def take(self, tensor: Tensor, tokens: Tokens) -> Tensor:
        """With all the other entries."""
        if isinstance(tokens, slice) and self.repeats > 1:
            tokens = torch.arange(tokens.start, tokens.stop, device=tensor.device)
        if isinstance(tokens, slice):
            taken = tensor.narrow(self.axis, self.before + tokens.start, tokens.stop - tokens.start)
        else:
            taken = tensor.index_select(self.axis, (tokens // self.repeats + self.before).to(tensor.device))
        if not (self.before or self.after):
            return taken
        first, last = self.others(tensor)
        return torch.cat([first, taken, last], self.axis)

    def in_piece(self, piece: Tensor, tokens: int) -> TokenAxis:
        """How many other entries there are may follow a mask's values, as when a prompt's padding is dropped."""
        others = piece.shape[self.axis] - tokens
        if others == self.before + self.after:
            return self
        if others < 0 or bool(self.before) == bool(self.after):
            raise ChangedCourse
        return replace(self, before=others) if self.before else replace(self, after=others)


class ChangedCourse(HookParallelError):
    def __init__(self) -> None:
        super().__init__(
            "A block whose tokens were split did something else than when it was traced, so the call was stopped. "
            "Its course depends on its input's values or length. Use another mode."
        )


@dataclass(frozen=True)
class AttentionCuts:
    """One attention call of a block. None stands for a tensor without the tokens, such as cross-attention's keys."""

    queries: TokenAxis | None
    keys: TokenAxis | None  # and values
    masks_own_keys: bool = False  # its mask has a column for each key that it is given
    masks_all_queries: bool = False  # its mask has a row for each query of the uncut call


@dataclass(frozen=True)
class BlockMemory:
    """In bytes, beyond the block's arguments."""

    steps: tuple[tuple[float, float], ...]  # after each operation, what is held: a fixed part, and one for each token
    gathered: float  # for each token: the keys and values of all slices
    result: float  # for each token, unless it is written over an argument
    given: float  # for each token: the arguments that are cut

    def whole(self, tokens: int) -> int:
        return int(_SAFETY * max((fixed + each * tokens for fixed, each in self.steps), default=0))

    def sliced(self, tokens: int, own: int, slices: int) -> int:
        """For a rank that computes ``own`` of the tokens."""
        size = -(-own // slices)
        computing = self.whole(size) + self.given * size + self.gathered * tokens + self.result * own
        return int(max(computing, self.result * (tokens + own + size)))


@dataclass(frozen=True)
class BlockCuts:
    """What tracing has found out about one block, for calls of one shape."""

    tokens: int
    arguments: Mapping[Path, TokenAxis]
    edited: frozenset[Path] = frozenset()  # the arguments that it writes to
    attention: tuple[AttentionCuts, ...] = ()
    outputs: Mapping[Path, TokenAxis] = field(default_factory=dict)
    returned: Mapping[Path, Path] = field(default_factory=dict)  # the outputs that are arguments themselves
    memory: BlockMemory = BlockMemory((), 0, 0, 0)


def cut_arguments(
    arguments: Arguments, axes: Mapping[Path, TokenAxis], tokens: Tokens, copy: Collection[Path], fresh: bool = False
) -> Arguments:
    """The tensors in ``copy`` share no memory with the originals, and with ``fresh`` no container is shared."""
    made: dict[tuple[int, TokenAxis | None], Tensor] = {}

    def cut(path: Path, node: Any) -> Any:
        if not isinstance(node, Tensor) or not (path in axes or path in copy):
            return node
        where = axes.get(path)
        if (id(node), where) not in made:
            part = where.take(node, tokens) if where else node
            made[id(node), where] = part.clone() if path in copy else part.contiguous()
        return made[id(node), where]

    return trees.rebuild(arguments, cut, fresh=fresh)


def tensors_by_path(node: Any) -> dict[Path, Tensor]:
    return {path: found for path, found in trees.walk(node) if isinstance(found, Tensor)}


def unexpanded(mask: Tensor | None) -> Tensor | None:
    """With length 1 on each axis along which it only repeats itself."""
    return None if mask is None else mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


class Whole:
    """A tensor of all the tokens, put together from the slices of all ranks."""

    def __init__(self, where: TokenAxis, tokens: int, comm: Comm | None, target: Tensor | None = None) -> None:
        self._where, self._tokens, self._comm, self._tensor = where, tokens, comm, target
        self._arriving: tuple[Pending, Round] | None = None

    def add(self, piece: Tensor, spans: Round, is_last: bool) -> None:
        own, axis = spans[self._comm.rank if self._comm else 0], self._where.axis
        where = self._where = self._where.in_piece(piece, own.stop - own.start)
        shape = [*piece.shape[:axis], where.before + self._tokens + where.after, *piece.shape[axis + 1 :]]
        if self._tensor is None:
            self._tensor = piece.new_empty(shape)
        if list(self._tensor.shape) != shape:
            raise ChangedCourse
        self.done()
        if self._comm:
            shapes = [(*shape[:axis], span.stop - span.start, *shape[axis + 1 :]) for span in spans]
            self._arriving = self._comm.start([where.own(piece).contiguous()] * len(spans), shapes), spans
        self._put(where.own(piece), own.start + where.before)
        if is_last:  # every slice computes the other entries alike, and an argument's must stay until all have read it
            for other, start in zip(where.others(piece), (0, where.before + self._tokens)):
                self._put(other, start)

    def _put(self, piece: Tensor, start: int) -> None:
        assert self._tensor is not None
        if piece.numel():
            self._tensor.narrow(self._where.axis, start, piece.shape[self._where.axis]).copy_(piece)

    def so_far(self) -> Tensor:
        """What has not arrived is NaN, so that code which gets round ``Arriving`` cannot go wrong quietly."""
        assert self._tensor is not None and self._arriving and self._comm
        for rank, span in enumerate(self._arriving[1]):
            if rank != self._comm.rank and self._tensor.is_floating_point():
                start, where = self._where.before + span.start, self._where
                self._tensor.narrow(where.axis, start, span.stop - span.start).fill_(torch.nan)
        return self._tensor

    def has(self, where: TokenAxis | None, spans: Round) -> bool:
        """Whether this rank's part of that round is what it has already."""
        return self._arriving is not None and (where, spans) == (self._where, self._arriving[1])

    def done(self) -> Tensor:
        assert self._tensor is not None
        if self._arriving and self._comm:
            (wait, spans), self._arriving = self._arriving, None
            for rank, (piece, span) in enumerate(zip(wait(), spans)):
                if rank != self._comm.rank:
                    self._put(piece, span.start + self._where.before)
        return self._tensor


class Arriving(HookMode):
    """A block's results whose other ranks' tokens are still under way. They are waited for when anything reads them.

    The next block needs only this rank's tokens, so as a rule they arrive while it computes.
    """

    def __init__(self, is_live: Callable[[], bool]) -> None:
        super().__init__(is_live)
        self._wholes: dict[int, Whole] = {}  # by the id of the tensor

    def add(self, whole: Whole) -> Tensor:
        tensor = whole.so_far()
        self._wholes[id(tensor)] = whole
        return tensor

    def watch(self) -> None:
        self.switch(bool(self._wholes))

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._wholes and function not in _READ_NO_VALUES and self.is_live():
            for tensor in trees.tensors([args, kwargs]):
                if id(tensor) in self._wholes:
                    self._wholes.pop(id(tensor)).done()
        return function(*args, **kwargs)

    def hand_to(self, arguments: Arguments, cuts: BlockCuts, spans: Round) -> None:
        """A block is about to run on these tokens. Wait for all that it could read beyond them, and stop watching."""
        self.switch(False)
        given = [(id(tensor), cuts.arguments.get(path)) for path, tensor in tensors_by_path(arguments).items()]
        for key, whole in list(self._wholes.items()):
            axes = [where for each, where in given if each == key]
            if not (axes and all(whole.has(where, spans) for where in axes)):
                self._wholes.pop(key).done()

    def finish(self, wait: bool = True) -> None:
        self.switch(False)
        wholes, self._wholes = self._wholes, {}
        for whole in wholes.values() if wait else ():
            whole.done()


def rounds_of(counts: Sequence[int], slices: int) -> list[Round]:
    """``counts`` are the ranks' tokens."""
    slices = max(1, min(slices, min(counts) // 2))  # an axis of length 1 would broadcast
    edges = [
        [own.start + count * step // slices for step in range(slices + 1)] for own, count in zip(ranges(counts), counts)
    ]
    return [[slice(*each[step : step + 2]) for each in edges] for step in range(slices)]


class _Collected(Exception):
    """Ends a slice's pass at the attention whose keys it was for."""


class _Attention:
    """The keys and values of one attention call. In groups of heads, one is computed while the next is under way."""

    def __init__(self, cuts: AttentionCuts, tokens: int, comm: Comm | None, overlap: bool) -> None:
        self._cuts, self._tokens, self._comm, self._overlap = cuts, tokens, comm, overlap
        self._groups: list[tuple[slice, Whole, Whole]] = []
        self._mask: Whole | None = None

    def collect(self, key: Tensor, value: Tensor, mask: Tensor | None, spans: Round, is_last: bool) -> None:
        where, heads = self._cuts.keys, key.shape[1]
        assert where is not None
        if not self._groups:
            nbytes = 2 * key.nbytes // key.shape[2] * max(span.stop - span.start for span in spans)
            count = head_groups(nbytes / self._comm.speed, heads) if self._comm and self._overlap else 1
            self._groups = [
                (some, Whole(where, self._tokens, self._comm), Whole(where, self._tokens, self._comm))
                for some in ranges(apportion(heads, [1] * count))
            ]
        if mask is not None and self._cuts.masks_own_keys:
            columns = TokenAxis(mask.dim() - 1, where.before, where.after)
            self._mask = self._mask or Whole(columns, self._tokens, self._comm)
            self._mask.add(mask, spans, is_last)
        for some, keys, values in self._groups:
            keys.add(key[:, some], spans, is_last)
            values.add(value[:, some], spans, is_last)

    def attend(self, kernel: Kernel, query: Tensor, mask: Tensor | None) -> Tensor:
        mask = self._mask.done() if self._mask else mask
        if len(self._groups) == 1:
            return kernel(query, self._groups[0][1].done(), self._groups[0][2].done(), mask)
        mask, results = mask if mask is None else mask[(None,) * (4 - mask.dim())], []
        repeats = query.shape[1] // self._groups[-1][0].stop
        for some, keys, values in self._groups:
            own = slice(some.start * repeats, some.stop * repeats)
            results.append(kernel(query[:, own], keys.done(), values.done(), of_heads(mask, own)))
        return torch.cat(results, 1)


class SlicedCall:
    """A hook cannot skip a forward. So ``start`` runs all but the last slice, and the block's own call runs that."""

    def __init__(
        self, arguments: Arguments, cuts: BlockCuts, rounds: list[Round], comm: Comm | None, overlap: bool
    ) -> None:
        self._arguments, self._cuts, self._rounds, self._comm = arguments, cuts, rounds, comm
        self._rank = comm.rank if comm else 0
        self._gathering = {
            index: _Attention(attention, cuts.tokens, comm, overlap and len(rounds) == 1)
            for index, attention in enumerate(cuts.attention)
            if attention.keys
        }
        self._results: dict[tuple[int, int], Tensor] = {}  # of attention, by its index and the round
        self._originals = tensors_by_path(arguments)
        edited = {id(self._originals[path]): path for path in cuts.arguments if path in cuts.edited}
        self._written = {
            path: Whole(cuts.arguments[path], cuts.tokens, comm, self._originals[path]) for path in edited.values()
        }
        self._pieces: dict[Path, list[Tensor]] = {path: [] for path in cuts.outputs if path not in cuts.returned}
        self._collecting: int | None = None  # the attention call at which this pass ends
        self._round = self._calls = 0
        self._given: Arguments = {}

    def start(self, forward: Callable[[Arguments], Any]) -> Arguments:
        """Returns the arguments of the last slice."""
        last = len(self._rounds) - 1
        for collecting in list(self._gathering) if last else ():
            self._collecting = collecting
            for index in range(last + 1):
                with contextlib.suppress(_Collected):
                    forward(self._slice(index))
                    raise ChangedCourse
            self._gathering = {i: each for i, each in self._gathering.items() if i >= collecting}
        self._collecting = None
        for index in range(last):
            self._keep(forward(self._slice(index)))
        return self._slice(last)

    def _slice(self, index: int) -> Arguments:
        is_last = self._collecting is None and index == len(self._rounds) - 1
        cuts, self._round, self._calls, self._given = self._cuts, index, 0, {}
        copy = cuts.edited & cuts.arguments.keys() if is_last else cuts.edited
        self._given = cut_arguments(self._arguments, cuts.arguments, self._rounds[index][self._rank], copy)
        return self._given

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        index, spans, self._calls = self._calls, self._rounds[self._round], self._calls + 1
        if index >= len(self._cuts.attention):
            raise ChangedCourse
        if (index, self._round) in self._results:
            return self._results[index, self._round].clone()  # the block may edit what it is given
        cuts, mask = self._cuts.attention[index], unexpanded(mask)
        if mask is not None and cuts.queries and cuts.masks_all_queries:
            rows = TokenAxis(mask.dim() - 2, cuts.queries.before, cuts.queries.after)
            mask = rows.take(mask, spans[self._rank])
        if not cuts.keys:
            return kernel(query, key, value, mask)
        attention = self._gathering[index]
        if index == self._collecting or len(self._rounds) == 1:
            attention.collect(key, value, mask, spans, self._round == len(self._rounds) - 1)
        if index == self._collecting:
            raise _Collected
        result = attention.attend(kernel, query, mask)
        if self._collecting is not None:
            self._results[index, self._round] = result.clone()
        return result

    def _keep(self, output: Any) -> None:
        found = tensors_by_path(output)
        if self._calls != len(self._cuts.attention) or not found.keys() >= self._cuts.outputs.keys():
            raise ChangedCourse
        for path, pieces in self._pieces.items():
            pieces.append(found[path])
        for path, whole in self._written.items():
            whole.add(trees.get_at(self._given, path), self._rounds[self._round], self._round == len(self._rounds) - 1)

    def finish(self, output: Any, conclude: Callable[[Whole], Tensor]) -> Any:
        """Given the last slice's output, returns that of all the tokens. ``conclude`` gives each new tensor."""
        self._keep(output)
        self._gathering, self._results = {}, {}  # first, so that the keys and the whole output are never held together
        for whole in self._written.values():
            whole.done()  # at once: the model may read an edited argument through another view of it
        joined = {path: self._originals[origin] for path, origin in self._cuts.returned.items()}
        for path, pieces in self._pieces.items():
            whole = Whole(self._cuts.outputs[path], self._cuts.tokens, self._comm)
            for spans in self._rounds:
                whole.add(pieces.pop(0), spans, is_last=not pieces)
            joined[path] = conclude(whole)
        return trees.rebuild(output, joined.get)
