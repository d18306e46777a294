"""Which arguments have one row per sample, and cutting them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..errors import HookParallelError
from ..utils import trees
from ..utils.arguments import Arguments
from ..utils.trees import is_below

Cuts = tuple[trees.Path, ...]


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
        """Other arguments, if the host must be told to enter its attention kernel for each part."""
        return None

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

    def cuts(self, arguments: Arguments, batch: int) -> Cuts:
        """Of the declared arguments, everything that is as long as the batch."""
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
        """With ``swaps``, nested containers are cut in place, so that what the model writes into them is kept."""
        shard = dict(arguments) if swaps is not None else trees.map_tensors(arguments, lambda t: t, fresh=True)
        for path, part in [(path, trees.get_at(arguments, path)[rows]) for path in cuts]:
            trees.put_at(shard, path, part, swaps if len(path) > 1 else None)
        self.describe(shard, rows, batch, swaps)
        return shard
