"""A call's rows and its size, as everything that splits it, or plans memory or time, measures them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import HookParallelError
from ..utils import trees
from ..utils.arguments import Arguments
from ..utils.trees import is_below
from . import traits

Cuts = tuple[trees.Path, ...]
Shapes = tuple[tuple[int, ...], ...]


class BatchSpec:
    """What is known about a model's arguments. A host that knows more makes a subclass."""

    cuts_lists = True  # a list may hold one entry for each sample

    def __init__(self, declared: Sequence[str] | None = None) -> None:
        self.declared = declared

    def has_tools(self, arguments: Arguments) -> bool:
        """Whether the call brings code whose state cannot serve two replicas at once."""
        return False

    def is_ordinary(self, arguments: Arguments) -> bool:
        """Whether the call is one that the table of stock classes was written for."""
        return not trees.tensors([value for name, value in arguments.items() if name.endswith("attention_kwargs")])

    def brings_code(self, arguments: Arguments) -> bool:
        """Whether blocks will run foreign code, whose own tensors may be on any device."""
        return False

    def for_a_split(self, arguments: Arguments) -> Arguments | None:
        """Return other arguments if the host must be told to enter its attention kernel for each part, else None."""
        return None

    def describe(self, shard: Arguments, rows: slice, batch: int, swaps: trees.Swaps | None) -> None:
        """Rewrite, in a shard, the arguments that describe the batch."""

    def data(self, arguments: Arguments) -> Iterator[tuple[trees.Path, Any]]:
        """Yield the nodes of the arguments that may have rows, each with its path."""
        for path, node in trees.walk(arguments):
            name = trees.dotted(path) + "."
            if path and (self.declared is None or any(name.startswith(f"{known}.") for known in self.declared)):
                yield path, node

    def batch(self, arguments: Arguments) -> int:
        """Guess the batch size: the length that most arguments have, and among equals that of the first."""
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

    def cuts(self, arguments: Arguments, batch: int) -> Cuts:
        """Return the paths to cut by rows: of the declared arguments, everything that is as long as the batch."""
        cuts: list[trees.Path] = []
        for path, node in self.data(arguments):
            if is_below(path, cuts):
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
        return tuple(cuts)

    def shard(
        self, arguments: Arguments, cuts: Cuts, rows: slice, batch: int, swaps: trees.Swaps | None = None
    ) -> Arguments:
        """Return some rows' arguments. ``swaps`` cuts nested containers in place, to keep what the model writes."""
        shard = dict(arguments) if swaps is not None else trees.map_tensors(arguments, lambda t: t, fresh=True)
        for path, part in [(path, trees.get_at(arguments, path)[rows]) for path in cuts]:
            trees.put_at(shard, path, part, swaps if len(path) > 1 else None)
        self.describe(shard, rows, batch, swaps)
        return shard


class CallSize(NamedTuple):
    """How large a call is, as its arguments show."""

    shapes: Shapes  # of each input, and for each whole number and switch among them. A cache is left out.
    cache_bytes: int  # of a cache that the call is given, which grows with every token or frame
    batch: int
    tokens: int  # a guess, for one sample. Those in a KV cache are not computed again.
    float_bytes: int  # of its largest input of floats
    is_picture: bool  # an input has rows and columns
    has_latents: bool  # as a denoiser's calls have, and a language model's have not


def size_of_call(arguments: Mapping[Any, Any], rows: BatchSpec) -> CallSize:
    caches = [name for name, value in arguments.items() if traits.is_cache(value) or traits.names_a_cache(str(name))]
    cache_bytes = sum(tensor.nbytes for tensor in trees.tensors([arguments[name] for name in caches]))
    given = {name: value for name, value in arguments.items() if name not in caches}
    data = trees.tensors([value for name, value in given.items() if not traits.describes_tokens(str(name))])
    batch = max(rows.batch(given), 1)
    tokens = 0
    for tensor in data:
        if tensor.dim() > 1 and tensor.shape[0] == batch:
            is_sequence = tensor.dim() == 3 or (tensor.dim() == 2 and not tensor.is_floating_point())
            tokens += tensor.shape[1] if is_sequence else math.prod(tensor.shape[2:]) // 4  # patches of two by two
    inputs = data if cache_bytes else trees.tensors(given)  # a mask grows with the cache
    shapes = [tuple(tensor.shape) for tensor in inputs]
    shapes += [(value,) for value in given.values() if type(value) is int]
    # A switch gets a rank, so that calls which differ in one are never alike.
    shapes += [(1,) * value for value in [*given.values(), cache_bytes > 0] if type(value) is bool]
    floats = [tensor for tensor in inputs if tensor.is_floating_point()]
    float_bytes = max((tensor.nbytes for tensor in floats), default=0)
    rank = max((tensor.dim() for tensor in floats), default=0)
    return CallSize(tuple(shapes), cache_bytes, batch, max(tokens, 1), float_bytes, rank > 3, rank > 2 and not caches)


def size_of_example(example: Any) -> tuple[int, int]:
    """Return the batch and the tokens of a call's arguments as a user gives them: a dict, a tuple or one value."""
    if not isinstance(example, Mapping):
        example = dict(enumerate(example if isinstance(example, tuple) else [example]))
    size = size_of_call(example, BatchSpec())
    return size.batch, size.tokens


def growth(shapes: Shapes, known: Shapes) -> float:
    """Return how many times larger than ``known`` the most enlarged input is. A shrunken axis makes up for none."""
    if list(map(len, shapes)) != list(map(len, known)):
        return math.inf
    ratios = (math.prod(max(1, new / max(1, old)) for new, old in zip(*pair)) for pair in zip(shapes, known))
    return max(ratios, default=1)
