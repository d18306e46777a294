"""Finding out how a block's tokens can be cut, and making sure that it is right.

Note [Tracing a block]
A block can run on any part of its tokens if, attention aside, it treats each token by itself. So it is probed on a few
tokens with its attention left out, and everything that it returns, edits or hands to attention is looked at:

1. Whatever axis shrinks with the number of tokens is a token axis.
2. Some tokens are made NaN. That must reach their own entries and no others. No tolerance is involved, so even the
   faintest convolution or pooled statistic shows.
3. Some of the tokens by themselves must give the same entries. That shows a table that was not cut, or cut wrongly.
4. The same again, against as many tokens as fit the card, which is all of them if it can be. One block of a kind does.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....devices import backend
from ....devices.backend import CPU
from ....errors import HookParallelError, summary
from ....model import traits
from ....placement.token_plans import TokenBlocks
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments
from ....utils.trees import Path, is_below
from ..base import Ranks
from ..verify import compare
from ..verify.state import BlockState, display, signature
from ..verify.trial import Trial, Unsplittable
from .probe import Observation, Probe, Refused
from .slices import AttentionCuts, BlockCuts, BlockMemory, TokenAxis, tensors_by_path

_MOST_LENGTHS = 3
_MOST_GUESSES = 48  # for each length

_POISONED = (1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 1, 0, 1)  # in no regular pattern, which a stride might follow
_LEAST_PART = 16  # the large probe has at least this part of the tokens

Axes = dict[Path, TokenAxis]

MIXES = "it mixes tokens outside attention, or its attention does not go through scaled_dot_product_attention"

_MOST_KINDS = 8  # of calls whose findings are kept
_ONE_BLOCK = 0.5  # of the rounding that is allowed for a whole model

Finding = BlockCuts | str  # or why the block must run whole
Findings = dict[Hashable, dict[Hashable, Finding]]  # by the kind of call, and then by the block and its arguments


@dataclass(frozen=True)
class Hints:
    """What a plan, a model or a host says about a block's arguments."""

    axes: Mapping[str, int]  # by name, the token axis
    per_frame: Collection[Path]  # on axis 1, these have an entry for each of some equal runs of tokens
    notes: Collection[Path]  # the block may write there what it alone reads


def guesses(tensors: Mapping[Path, Tensor], hints: Hints) -> Iterator[BlockCuts]:
    """The ways in which a block's arguments might hold tokens, likeliest first. Tracing decides between them.

    One run of tokens is cut, the longest if it can be. Others, such as a prompt or a sound track, stay whole.
    """
    tensors = {path: tensor for path, tensor in tensors.items() if not is_below(path, hints.notes)}
    streams = {
        path: tensor
        for path, tensor in sorted(tensors.items(), key=lambda item: -item[1].numel())
        if tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() and path not in hints.per_frame
    }
    longest = {path: max(tensor.shape[:-1]) for path, tensor in streams.items()}
    # A block's first argument is nearly always one of its streams, where a larger one may be a table or a context.
    first = next((path for path in tensors if path in streams), None)
    if first is None:
        return
    like = [path for path, tensor in streams.items() if tensor.shape[-1] == streams[first].shape[-1]]
    lengths: dict[int, Path] = {}
    for path in [*like, *streams]:
        lengths.setdefault(longest[path], path)
        if streams[path].dim() == 3:
            lengths.setdefault(streams[path].shape[1], path)
    others = {tensor.shape[1] for tensor in streams.values() if tensor.dim() > 2} | set(longest.values())
    others |= {a + b for a, b in itertools.combinations(others, 2)}
    for tokens in [length for length in lengths if length > 1][:_MOST_LENGTHS]:
        choices: dict[tuple[object, ...], list[Path]] = defaultdict(list)  # a table's cosines and sines go together
        for path, tensor in tensors.items():
            options = _options(path, tensor, tokens, others, streams[lengths[tokens]], hints)
            choices[path[0], tensor.shape, tuple(options)].append(path)
        menus: list[tuple[TokenAxis | None, ...]] = [key[-1] for key in choices]  # type: ignore[misc]
        for chosen in itertools.islice(_by_likelihood(menus), _MOST_GUESSES):
            axes = {path: where for paths, where in zip(choices.values(), chosen) if where for path in paths}
            if not streams.keys().isdisjoint(axes):
                yield BlockCuts(tokens, axes)


def _options(
    path: Path, tensor: Tensor, tokens: int, others: Collection[int], stream: Tensor, hints: Hints
) -> list[TokenAxis | None]:
    if path in hints.per_frame and 1 < tensor.shape[1] < tokens:
        return [TokenAxis(1, repeats=-(-tokens // tensor.shape[1]))]
    likely: list[TokenAxis] = []
    unlikely: list[TokenAxis] = []
    hinted = hints.axes.get(path[0], 1) % max(1, tensor.dim())
    for axis in sorted(range(tensor.dim()), key=lambda axis: axis != hinted):
        size, extra = tensor.shape[axis], tensor.shape[axis] - tokens
        is_last = axis == tensor.dim() - 1
        is_width = is_last and tensor.is_floating_point() and (size == stream.shape[-1] or tokens in tensor.shape[:-1])
        is_batch = axis == 0 and stream.dim() > 2 and size == stream.shape[0] and tokens in stream.shape[1:-1]
        found = unlikely if is_width or is_batch else likely
        if not extra:
            found.append(TokenAxis(axis))
        elif extra in others:
            found += [TokenAxis(axis, before=extra), TokenAxis(axis, after=extra)]
    likely.sort(key=lambda where: where.before + where.after > 0)
    return [*likely, None, *unlikely]


def _by_likelihood(menus: list[tuple[TokenAxis | None, ...]]) -> Iterator[list[TokenAxis | None]]:
    """The first of each menu, then with one other choice, then with two, and so on."""
    unsure = [index for index, menu in enumerate(menus) if len(menu) > 1][::-1]
    for count in range(len(unsure) + 1):
        for changed in itertools.combinations(unsure, count):
            for others in itertools.product(*(menus[index][1:] for index in changed)):
                chosen = dict(zip(changed, others))
                yield [chosen.get(index, menu[0]) for index, menu in enumerate(menus)]


class Inconclusive(Refused):
    """For these values, and perhaps not for the next."""


def trace(probe: Probe, guesses: Iterable[BlockCuts], allowed: float, room: Callable[[BlockCuts], int]) -> BlockCuts:
    """The first guess that holds. ``room`` gives the bytes for the large probe, or 0 to leave it out."""
    refusals: list[Refused] = []
    errors: list[Refused] = []
    for guess in guesses:
        try:
            cuts, axes = _on_a_few(probe, guess, allowed)
            if nbytes := room(cuts):
                with backend.unless_full():
                    _on_many(probe, cuts, axes, allowed, nbytes)
            return cuts
        except (Inconclusive, torch.OutOfMemoryError):
            raise
        except Refused as reason:
            refusals.append(Refused(str(reason)))
        except HookParallelError as error:
            refusals.append(Refused(str(error).partition(". ")[0].lower()))
        except Exception as error:
            errors.append(Refused(f"on a part of its tokens it fails with {summary(error)}"))
    raise next(iter([*refusals, *errors]), Refused("none of its arguments has tokens"))


def _spread(count: int, among: int) -> Tensor:
    """Indexes at even distances, from the first to the last."""
    return torch.arange(count, device=CPU) * (among - 1) // max(1, count - 1)


def _on_a_few(probe: Probe, guess: BlockCuts, allowed: float) -> tuple[BlockCuts, Axes]:
    tokens = _spread(min(guess.tokens, len(_POISONED)), guess.tokens)
    poisoned = torch.tensor(_POISONED[: len(tokens)] if len(tokens) > 3 else (1, 0, 0)[: len(tokens)], device=CPU) > 0
    some = (~poisoned).nonzero().flatten()
    plain, fewer = probe.run(guess, tokens), probe.run(guess, tokens[some])
    if any(bool(tensor.isnan().any()) for tensor in plain.tensors.values()):
        raise Inconclusive("it gives NaN for this input, which says nothing about its tokens")
    changed = _changed_axes(plain, fewer)
    if not any(name[0] == "output" for name in changed):
        raise Refused("it returns no tokens")
    dirty = probe.run(guess, tokens, poisoned)
    axes = _locate(changed, plain, dirty, allowed)
    for which, seen in ((poisoned, dirty), (~poisoned, probe.run(guess, tokens, ~poisoned))):
        clean = (~which).nonzero().flatten()
        if not _agree(_kept(plain, axes, clean), _kept(seen, axes, clean), axes, allowed):
            raise Refused(MIXES)
    _require_same(_kept(plain, axes, some), fewer, axes, allowed)
    outputs = {name[1:]: where for name, where in axes.items() if name[0] == "output"}
    if any(axes.get(("argument", *path)) != guess.arguments.get(path) for path in plain.edited):
        raise Refused(MIXES)
    attention = tuple(_attention(index, plain, axes, guess.tokens) for index in range(plain.attention_calls))
    cuts = BlockCuts(guess.tokens, guess.arguments, frozenset(plain.edited), attention, outputs, plain.returned)
    return dataclasses.replace(cuts, memory=_memory(probe, cuts, plain, fewer, axes)), axes


def _on_many(probe: Probe, cuts: BlockCuts, axes: Axes, allowed: float, room: int) -> None:
    memory, count = cuts.memory, cuts.tokens
    while memory.whole(count) + 2 * memory.given * count > room and count > cuts.tokens / _LEAST_PART:
        count = count * 3 // 4
    if count > len(_POISONED):
        tokens, some = _spread(count, cuts.tokens), _spread(len(_POISONED), count)
        _require_same(probe.run(cuts, tokens, keep=(axes, some)), probe.run(cuts, tokens[some]), axes, allowed)


def _changed_axes(more: Observation, fewer: Observation) -> dict[Path, int]:
    if more.tensors.keys() != fewer.tensors.keys():
        raise Refused("its course depends on the number of tokens")
    found = {}
    for name, tensor in more.tensors.items():
        sizes = itertools.zip_longest(tensor.shape, fewer.tensors[name].shape, fillvalue=0)
        steps = {axis: larger - smaller for axis, (larger, smaller) in enumerate(sizes) if larger != smaller}
        if name[0] == "mask" and len(steps) > 1:
            raise Refused("it makes an attention mask that differs from query to query")
        if steps and list(steps.values()) != [more.tokens - fewer.tokens]:
            raise Refused("it merges or repeats tokens")
        if steps:
            found[name] = next(iter(steps))
    return found


def _locate(changed: Mapping[Path, int], plain: Observation, dirty: Observation, allowed: float) -> Axes:
    """The first token is among the poisoned, so the first entry that is affected is its own."""
    axes: Axes = {}
    for name, axis in sorted(changed.items(), key=lambda item: item[0][0] == "mask"):
        tensor = plain.tensors[name]
        others, before = tensor.shape[axis] - plain.tokens, 0
        if name[0] == "mask":
            like = axes.get(("key" if axis == tensor.dim() - 1 else "query", name[1]))
            if like is None or like.before + like.after != others or axis < tensor.dim() - 2:
                raise Refused("its attention mask does not follow its tokens")
            before = like.before
        elif others:
            affected = _differing(tensor, dirty.tensors.get(name), axis, allowed).nonzero().flatten()
            before = int(affected[0]) if len(affected) else -1
            if not 0 <= before <= others:
                raise Refused(MIXES)
        axes[name] = TokenAxis(axis, before, others - before)
    return axes


def _differing(first: Tensor, second: Tensor | None, axis: int, allowed: float) -> Tensor:
    """For each entry of the axis. Each is measured by its own size, so that one wrong token among many shows."""
    if second is None or first.shape != second.shape:
        return torch.ones(first.shape[axis], dtype=torch.bool, device=CPU)
    one, other = (tensor.movedim(axis, 0).reshape(first.shape[axis], -1) for tensor in (first, second))
    if not (one.is_floating_point() or one.is_complex()):
        return (one != other).any(1)
    one, other = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in (one, other))
    error = torch.where(one == other, 0, one - other).norm(dim=1)  # a mask's infinities are equal
    return ~(error <= allowed * one.nan_to_num(0, 0, 0).norm(dim=1))


def _kept(seen: Observation, axes: Axes, some: Tensor) -> Observation:
    tensors = {name: axes[name].take(t, some) if name in axes else t for name, t in seen.tensors.items()}
    return dataclasses.replace(seen, tensors=tensors)


def _agree(first: Observation, second: Observation, axes: Axes, allowed: float) -> bool:
    if first.tensors.keys() != second.tensors.keys() or compare.difference(first.others, second.others, allowed):
        return False
    for name, tensor in first.tensors.items():
        other = second.tensors[name]
        if name in axes and _differing(tensor, other, axes[name].axis, allowed).any():
            return False
        if name not in axes and compare.difference(tensor, other, allowed):
            return False
    return True


def _require_same(expected: Observation, found: Observation, axes: Axes, allowed: float) -> None:
    if not _agree(expected, found, axes, allowed):
        raise Refused("what it does to a token depends on the token's place, or on the number of tokens")


def _attention(index: int, seen: Observation, axes: Axes, tokens: int) -> AttentionCuts:
    queries, keys, values, mask_axis = (axes.get((name, index)) for name in ("query", "key", "value", "mask"))
    if keys != values or any(where and where.axis != 2 for where in (queries, keys)):
        raise Refused("its attention does not run along the tokens")
    mask = seen.tensors.get(("mask", index))
    if mask is None:
        return AttentionCuts(queries, keys)
    rows, columns = (1, 1, *mask.shape)[-2:]
    cuts_columns = mask_axis is not None and mask_axis.axis == mask.dim() - 1
    all_rows = queries is not None and rows > 1 and (mask_axis is None or cuts_columns)
    if (queries and all_rows and (cuts_columns or rows != queries.before + tokens + queries.after)) or (
        keys and not cuts_columns and columns not in (1, keys.before + tokens + keys.after)
    ):
        raise Refused("its attention mask does not follow its tokens")
    return AttentionCuts(queries, keys, cuts_columns, all_rows)


def _memory(probe: Probe, cuts: BlockCuts, more: Observation, fewer: Observation, axes: Axes) -> BlockMemory:
    def each_token(tensor: Tensor, where: TokenAxis) -> float:
        return tensor.nbytes / tensor.shape[where.axis]

    def of(kind: str, paths: Iterable[Path]) -> float:
        return sum(each_token(more.tensors[(kind, *path)], axes[(kind, *path)]) for path in paths)

    # The peak of a few tokens may be at another operation than that of many, so each has a line of its own.
    same_course = len(more.held) == len(fewer.held)
    pairs = zip(more.held, fewer.held) if same_course else [(max(more.held, default=0), max(fewer.held, default=0))]
    slopes = {(larger, max(0, larger - smaller) / (more.tokens - fewer.tokens)) for larger, smaller in pairs}
    steps = tuple((max(0.0, larger - slope * more.tokens), slope) for larger, slope in slopes)
    gathering = [(index,) for index, attention in enumerate(cuts.attention) if attention.keys]
    # While the next attention's keys are gathered, the results of the earlier ones are kept.
    kept = of("query", [path for path in gathering[:-1] if ("query", *path) in axes])
    gathered = max((of("key", [path]) + of("value", [path]) for path in gathering), default=0)
    arguments = tensors_by_path(probe.arguments)
    given = sum(each_token(arguments[path], where) for path, where in cuts.arguments.items())
    result = of("output", cuts.outputs.keys() - cuts.returned.keys())
    return BlockMemory(steps, gathered * min(2, len(gathering)) + kept, result, given)


class BlockRun(NamedTuple):
    """A block that is about to run."""

    path: str
    block: nn.Module
    arguments: Arguments
    forward: Callable[[Arguments], Any]


class BlockTracer:
    """Traces each block of a model once for each kind of call, and leaves no trace. See Note [Tracing a block]."""

    def __init__(self, ranks: Ranks, written: Mapping[str, TokenBlocks]) -> None:
        self.model = ranks.primary.root.module
        self.written = written  # by block, what a plan says
        self.spec = ranks.batch_spec
        self.streamed = ranks.streamed
        self.findings: Findings = ranks.checks.findings
        self.transfers = ranks.services.transfers
        # Of the present call:
        self.traced: list[BlockCuts] = []  # what is new
        self.is_conclusive = True
        self._known: dict[Hashable, Finding] = {}
        self._alike: dict[Hashable, Finding] = {}  # the last finding for each kind of block
        self._allowed = 0.0

    def begin(self, key: Hashable, allowed: float) -> None:
        self._known, self._alike, self.traced, self._allowed = self.findings.pop(key, {}), {}, [], allowed
        self.findings[key], self.is_conclusive = self._known, True
        if len(self.findings) > _MOST_KINDS:
            del self.findings[next(iter(self.findings))]

    def per_token(self, path: str, arguments: Arguments) -> tuple[Arguments, set[Path]]:
        """The arguments to cut, and which of them have an entry for each frame."""
        arguments, per_frame = self.spec.per_frame(arguments)
        for name, dims in self.written[path].modulation.items() if path in self.written else ():
            if isinstance(tensor := arguments.get(name), Tensor) and tensor.dim() == dims:
                per_frame.add((name,))
        return arguments, per_frame

    def find(self, run: BlockRun, is_live: Callable[[], bool], free: Callable[[], int]) -> Finding:
        path, block, arguments, forward = run
        arguments, per_frame = self.per_token(path, arguments)
        given = signature(arguments), tuple(tensor.shape for tensor in trees.tensors(arguments))
        if (path, given) in self._known:
            return self._known[path, given]
        kind: Any = type(block), tuple(name for name, _ in block.named_parameters()), given[1]
        alike = self._alike.get(kind)
        probe = Probe(forward, arguments, self.spec.notes, is_live, self._allowed >= compare.QUANTIZED)
        candidates = guesses(tensors_by_path(arguments), Hints(self._hints(path), per_frame, self.spec.notes))

        def room(cuts: BlockCuts) -> int:
            return 0 if isinstance(alike, BlockCuts) and alike.arguments == cuts.arguments else max(1, free())

        if isinstance(alike, BlockCuts):
            candidates = itertools.chain([BlockCuts(alike.tokens, alike.arguments)], candidates)
        elif alike:  # every guess has failed for a block like it
            candidates = itertools.islice(candidates, 1)
        try:
            self._require_unrefused(path, arguments)
            search = functools.partial(trace, probe, candidates, _ONE_BLOCK * self._allowed, room)
            finding: Finding = self._without_effects(path, block, arguments, search)
        except Inconclusive as reason:
            self.is_conclusive = False
            return str(reason)
        except (Refused, Unsplittable) as reason:
            finding = str(reason)
        if isinstance(finding, BlockCuts):
            self.traced.append(finding)
        self._known[path, given] = self._alike[kind] = finding
        return finding

    def _hints(self, path: str) -> dict[str, int]:
        if run := self.written.get(path):
            return {**dict.fromkeys(run.tokens, 1), **run.tables}
        return traits.declared_token_axes(self.model)

    def _require_unrefused(self, path: str, arguments: Arguments) -> None:
        for name in self.written[path].refused if path in self.written else ():
            if arguments.get(name) is not None:
                raise Refused(f"it was given {name}, which cannot be split")
        if any(traits.is_cache(value) for value in arguments.values()):
            raise Refused("it is given a cache")
        if torch_compat.has_global_forward_hooks():
            raise Inconclusive("a global forward hook would see only one of its slices")

    def _without_effects(
        self, path: str, block: nn.Module, arguments: Arguments, search: Callable[[], BlockCuts]
    ) -> BlockCuts:
        state, found = BlockState(block, path, self.streamed), []
        devices = list({tensor.device for tensor in trees.tensors(arguments)}) or [torch.device("cpu")]
        trial = Trial(state, devices, self.transfers)

        def call() -> None:
            with trial.guard(must_fit=False):
                found.append(search())

        if changed := trial.run(state, devices[0], {}, call).state:
            # It may be setting itself up, which the real call will then do for good.
            raise Inconclusive(f"it sets {display(next(iter(changed)))}, and each slice would do so again")
        return found[0]
