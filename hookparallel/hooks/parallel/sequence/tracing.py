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
import itertools
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from ....devices import backend
from ....devices.backend import CPU
from ....errors import HookParallelError, summary
from ....utils.trees import Path
from ..verify import compare
from .cuts import AttentionCuts, BlockCuts, BlockMemory, TokenAxis, tensors_by_path
from .probe import Observation, Probe, Refused

_POISONED = (1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 1, 0, 1)  # in no regular pattern, which a stride might follow
_LEAST_PART = 16  # the large probe has at least this part of the tokens

Axes = dict[Path, TokenAxis]

MIXES = "it mixes tokens outside attention, or its attention does not go through scaled_dot_product_attention"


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
