"""Looking up rows by an index. A split index gives a split result, such as a modulation for each token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..call import ShardedCall
from ..partition import Cut, Partition, by_owners
from ..steps import CannotSplit, Signature, Step
from ..tensor import shard_of
from .table import rule_for

_MOST_RUNS = 1024  # of indices that one part has; an index that jumps about is quicker to gather


@rule_for("embedding", "lookup", position=1, core=0)
def embedding(given: Signature) -> Step | None:
    return given.each({1: given.axis}, given.axis - 1) if given.lead == 1 else None


@rule_for("index_select", "lookup", position=2, core=0)
def index_select(given: Signature) -> Step | None:
    count = given.args[0].dim()
    dim = given["dim"]
    if not -count <= dim < count or given["index"].dim() != 1:
        return None
    dim = dim % count - count
    if given.lead:
        return given.each({2: -1}, dim)
    if dim != given.axis:
        return given.each({0: given.axis})
    op = given.op
    cut = given.cut

    def from_own_part(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        """Let each part pick what it has, so that nothing moves."""
        picked, positions = _located(call, args[2], cut.partition)
        rows = call.rows([args[0], dim, None], [(0, dim)], cut, home, op.name)
        rows = {part: [*rows[part][:2], positions[part]] for part in call.local_parts(picked)}
        return call.launch(_pick, rows, Cut(dim, picked), home)

    return from_own_part


def _pick(part: Tensor, dim: int, positions: Tensor) -> Tensor:
    return part.index_select(dim, positions.to(part.device))


@rule_for("index_copy")
def index_copy(given: Signature) -> Step | None:
    """Split a copy along the split axis, as when a model packs its streams into one sequence."""
    op = given.op
    target, dim, index, source = given.args[:4]
    cut = given.cut
    count = target.dim()
    if given.lead or not -count <= dim < count or dim % count - count != cut.axis or index.dim() != 1:
        return None
    size = [len(index) if axis == cut.axis else side for axis, side in enumerate(target.shape, -count)]
    if list(source.shape) != size or source.dtype != target.dtype or index.dtype != torch.int64:
        return None

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        bound_for, positions = _located(call, args[2], cut.partition)
        if any(len(each.unique()) < len(each) for each in positions.values()):
            raise CannotSplit
        new = call.runs(args[3], cut.axis, {part: bound_for.ranges[part] for part in bound_for.parts})
        rows = call.rows(args[:1], [(0, cut.axis)], cut, home, op.name)
        rows = {part: [row[0], cut.axis, positions.get(part), new.get(part)] for part, row in rows.items()}
        return call.launch(_put, rows, cut, home)

    return step


def _put(part: Tensor, dim: int, positions: Tensor | None, new: list[Tensor]) -> Tensor:
    return part.clone() if positions is None else part.index_copy(dim, positions.to(part.device), torch.cat(new, dim))


def _located(call: ShardedCall, index: Tensor, partition: Partition) -> tuple[Partition, dict[int, Tensor]]:
    """Return which part has each index, and by part the positions there. Reading the index waits for its card."""
    values = (call.gathered(shard) if (shard := shard_of(index)) else index).cpu().numpy()
    if len(call.mesh.homes) > 1 or not len(values) or values.min() < 0 or values.max() >= partition.length:
        raise CannotSplit
    owners, positions = (each[values] for each in partition.indexed())
    if np.count_nonzero(np.diff(owners)) > _MOST_RUNS:
        raise CannotSplit
    found = by_owners(owners, len(partition.ranges))
    return found, {part: torch.from_numpy(positions[owners == part]) for part in found.parts}


@rule_for("index", "lookup", position=1, core=0)
def index(given: Signature) -> Step | None:
    """Split ``table[indices]``, with one tensor of whole numbers."""
    indices = given["indices"]
    if given.lead != 1 or len(indices) != 1 or indices[0].dtype not in (torch.int32, torch.int64):
        return None
    return given.each({1: given.axis}, given.axis - (given.args[0].dim() - 1))
