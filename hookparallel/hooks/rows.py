"""Which arguments have one row per sample, cutting them, and joining the results."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..errors import HookParallelError
from .arguments import Arguments

Cuts = tuple[trees.Path, ...]
MAX_TRIALS = 24


class Unjoinable(HookParallelError):
    """The shards' results do not make one result."""


class Rows:
    """What is known about a model's arguments. A host that knows more makes a subclass."""

    cuts_lists = True  # a list may hold one entry for each sample

    def __init__(self, declared: Sequence[str] | None = None) -> None:
        self.declared = declared

    def obstacle(self, arguments: Arguments) -> str | None:
        """Why this call must not be split."""
        return None

    def brings_code(self, arguments: Arguments) -> bool:
        """Whether blocks will run foreign code, whose own tensors may be on any device."""
        return False

    def is_uniform(self, path: trees.Path) -> bool:
        """Whether this argument's rows are equal in every call, so that a model may rely on that."""
        return False

    def describe(self, shard: Arguments, rows: slice, batch: int, swaps: trees.Swaps | None) -> None:
        """Rewrite, in a shard, the arguments that describe the batch."""

    def data(self, arguments: Arguments) -> Iterator[tuple[trees.Path, Any]]:
        """The nodes that may have rows."""
        for path, node in trees.walk(arguments):
            name = trees.dotted(path) + "."
            if path and (self.declared is None or any(name.startswith(f"{known}.") for known in self.declared)):
                yield path, node

    def batch(self, arguments: Arguments) -> int:
        """The length that most arguments have, and among equals that of the first."""
        votes: Counter[int] = Counter()
        voted: set[str] = set()
        for path, node in self.data(arguments):
            is_tensor = isinstance(node, Tensor) and node.dim() > 0
            if path[0] not in voted and (is_tensor or (len(path) == 1 and isinstance(node, list) and node)):
                # A list may hold the samples, or several batched tensors, so its length counts for less.
                votes[len(node)] += 3 if is_tensor and len(path) == 1 else 2
                voted.update(path[:1] if is_tensor else ())
        if self.declared and len(votes) > 1:
            votes.pop(1, None)  # a single row is broadcast
        first = next((node for _, node in self.data(arguments) if isinstance(node, Tensor) and node.dim()), None)
        if first is not None and len(first) in votes:
            votes[len(first)] += 4 if any(first is value for value in arguments.values()) else 1
        return max(votes, key=votes.__getitem__, default=1)

    def candidates(self, arguments: Arguments, batch: int) -> Iterator[Cuts]:
        """Ways to cut, likeliest first: everything as long as the batch, then all but one such thing, and so on."""
        cuts: list[trees.Path] = []
        for path, node in self.data(arguments):
            if any(path[: len(cut)] == cut for cut in cuts):
                continue
            if isinstance(node, Tensor) and node.dim():
                if node.shape[0] == batch:
                    cuts.append(path)
                elif self.declared and node.shape[0] != 1:
                    raise HookParallelError(
                        f"{trees.dotted(path)} is declared per row, but has {node.shape[0]} rows in a batch of "
                        f"{batch}. Correct per_row."
                    )
            elif (
                self.cuts_lists
                and isinstance(node, (list, tuple))
                and len(node) == batch
                and not hasattr(node, "_fields")
            ):
                batched = any(tensor.shape[:1] == (batch,) for tensor in trees.tensors(node))
                if not batched:
                    cuts.append(path)
        spare = cuts[:0:-1]
        # A list or a vector is likelier to be a table than a larger tensor is.
        spare.sort(key=lambda path: getattr(trees.get_at(arguments, path), "ndim", 0))
        left_out = itertools.chain.from_iterable(
            itertools.combinations(spare, count) for count in range(len(spare) + 1)
        )
        return itertools.islice((tuple(cut for cut in cuts if cut not in out) for out in left_out), MAX_TRIALS)

    def shard(
        self, arguments: Arguments, cuts: Cuts, rows: slice, batch: int, swaps: trees.Swaps | None = None
    ) -> Arguments:
        """With ``swaps``, nested containers are cut in place, so that what the model writes into them is kept."""
        shard = dict(arguments) if swaps is not None else trees.map_tensors(arguments, lambda t: t, fresh=True)
        for path, part in [(path, trees.get_at(arguments, path)[rows]) for path in cuts]:
            trees.put_at(shard, path, part, swaps if len(path) > 1 else None)
        self.describe(shard, rows, batch, swaps)
        return shard


def signature(arguments: Arguments, shapes: bool = True) -> tuple[Any, ...]:
    """What may send a call down another path. A timestep must not, so a number counts only as 0, 1 or another."""

    def feature(path: trees.Path, node: Any) -> object:
        if isinstance(node, Tensor):
            return node.shape if shapes else node.dim(), node.dtype
        if isinstance(node, (int, float)):
            return node == 0, node == 1
        return node if isinstance(node, str) and len(path) == 1 else type(node).__name__

    return tuple((path, feature(path, node)) for path, node in trees.walk(arguments))


def layout_of(whole: Any, parts: Sequence[Any], path: trees.Path = ()) -> dict[trees.Path, int]:
    """The axis along which each part of a result has its rows, found by comparing with the unsplit result."""
    if isinstance(whole, Tensor):
        shapes = [getattr(part, "shape", ()) for part in parts]
        axes = [
            axis for axis, size in enumerate(whole.shape) if any(shape[axis : axis + 1] != (size,) for shape in shapes)
        ]
        return {path: axes[0]} if axes else {}
    if isinstance(whole, (list, tuple)) and any(
        not isinstance(p, (list, tuple)) or len(p) != len(whole) for p in parts
    ):
        return {path: 0}
    found = {}
    for key, child in trees.children(whole):
        found.update(layout_of(child, [trees.get(part, key) for part in parts], (*path, key)))
    return found


def join(parts: Sequence[Any], counts: Sequence[int], axes: dict[trees.Path, int] | None, path: trees.Path = ()) -> Any:
    """One result from the shards'. Without ``axes``, rows are where the shards' sizes say."""
    first, name = parts[0], trees.dotted(("the result", *path))
    trees.check_depth(len(path))
    if any(type(part) is not type(first) for part in parts):
        raise Unjoinable(f"{name} has a different type in each share of the batch.")
    if isinstance(first, Tensor):
        axis = _axis_by_size(parts, counts) if axes is None else axes.get(path)
        if axis is not None:
            return torch.cat(list(parts), axis)
        if axes is None and not all(part.shape == first.shape and torch.allclose(part, first, 1e-2) for part in parts):
            raise Unjoinable(
                f"{name} has no rows, and differs between the shares. Remove per_row to have splits checked."
            )
        return first
    if isinstance(first, (list, tuple)):
        by_length = axes is None and [len(part) for part in parts] == list(counts) and _are_samples(parts, counts)
        if by_length or (axes is not None and path in axes):
            return type(first)(itertools.chain(*parts))
    children = trees.children(first)
    if not children and not all(_interchangeable(first, part, checked=axes is not None) for part in parts):
        raise Unjoinable(f"{name}, of type {type(first).__name__}, differs between the shares and cannot be joined.")
    if any([key for key, _ in trees.children(part)] != [key for key, _ in children] for part in parts):
        raise Unjoinable(f"{name} has a different structure in each share of the batch.")
    joined = {key: join([trees.get(part, key) for part in parts], counts, axes, (*path, key)) for key, _ in children}
    changed = {key: joined[key] for key, child in children if joined[key] is not child}
    return trees.remade(first, changed) if changed else first


def _interchangeable(first: Any, other: Any, checked: bool) -> bool:
    """Whether the first share's value, which holds no tensor that can be found, may stand for the batch."""
    is_empty = trees.kind_of(type(first)) is trees.OBJECT and not trees.vars_of(first)
    if (
        first is other
        or callable(first)
        or is_empty
        or isinstance(first, torch.device)
        or (checked and isinstance(first, float))
    ):
        return True
    try:
        return (first == other) is True
    except Exception:
        return False


def _are_samples(parts: Sequence[Sequence[Any]], counts: Sequence[int]) -> bool:
    """As opposed to a tuple of outputs that merely has as many members as each share has rows."""
    inner = trees.tensors(parts[0])
    return len(set(counts)) > 1 or (isinstance(parts[0], list) and all(t.shape[:1] != (counts[0],) for t in inner))


def _axis_by_size(parts: Sequence[Tensor], counts: Sequence[int]) -> int | None:
    if any(part.dim() != parts[0].dim() for part in parts):
        return None
    return next((axis for axis in range(parts[0].dim()) if [part.shape[axis] for part in parts] == list(counts)), None)
