"""Joining the results that replicas give for their rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....errors import HookParallelError
from ....utils import trees
from ....utils.trees import Path
from .. import compare


class Unjoinable(HookParallelError):
    """The shares' results do not make one result."""


def _shape(node: Any) -> tuple[int, ...]:
    if isinstance(node, Tensor):
        return node.shape
    return (len(node),) if isinstance(node, (list, tuple)) else ()


@dataclass
class Joiner:
    """Concatenates what has rows, and requires everything else to be equal in all shares."""

    counts: Sequence[int]  # the rows of each share
    allowed: float  # between the shares' values of what has no rows

    def join(self, parts: Sequence[Any], path: Path = ()) -> Any:
        first, name = parts[0], trees.dotted(("the result", *path))
        trees.check_depth(len(path))
        if any(type(part) is not type(first) for part in parts):
            raise Unjoinable(f"{name} has a different type in each share of the batch.")
        axis = self._axis(parts)
        if axis is not None:
            return torch.cat(list(parts), axis) if isinstance(first, Tensor) else type(first)(itertools.chain(*parts))
        children = trees.children(first)
        if not children and not all(self._is_same(first, part) for part in parts[1:]):
            raise Unjoinable(f"{name} has no rows, and differs between the shares. Remove per_row.")
        if any([key for key, _ in trees.children(part)] != [key for key, _ in children] for part in parts):
            raise Unjoinable(f"{name} has a different structure in each share of the batch.")
        joined = {key: self.join([trees.get(part, key) for part in parts], (*path, key)) for key, _ in children}
        changed = {key: joined[key] for key, child in children if joined[key] is not child}
        return trees.remade(first, changed) if changed else first

    def _axis(self, parts: Sequence[Any]) -> int | None:
        """Rows are where the shares' sizes say."""
        shapes = list(map(_shape, parts))
        if len(set(map(len, shapes))) > 1 or not (isinstance(parts[0], Tensor) or self._may_be_samples(parts[0])):
            return None
        return next((axis for axis, sizes in enumerate(zip(*shapes)) if list(sizes) == list(self.counts)), None)

    def _may_be_samples(self, first: Any) -> bool:
        """As opposed to a tuple of outputs that merely has as many members as each share has rows."""
        if len(set(self.counts)) > 1:
            return True
        return isinstance(first, list) and all(t.shape[:1] != (self.counts[0],) for t in trees.tensors(first))

    def _is_same(self, first: Any, other: Any) -> bool:
        """Whether the first share's value may stand for the batch."""
        if isinstance(first, (Tensor, float)):
            return compare.difference(first, other, self.allowed) is None
        is_empty = trees.kind_of(type(first)) is trees.OBJECT and not trees.vars_of(first)
        if first is other or callable(first) or is_empty or isinstance(first, torch.device):
            return True
        try:
            return (first == other) is True
        except Exception:
            return False
