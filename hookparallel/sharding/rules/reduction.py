"""Operators that work along some axes: reductions, scans and the like."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..call import ShardedCall
from ..partition import Cut, in_turn
from ..steps import Signature, Step
from ..tensor import shard_of
from .table import rule_for

_JOINS = {"sum": "sum", "mean": "sum", "amax": "amax", "amin": "amin", "max": "amax", "min": "amin"}


@rule_for(
    "_softmax, _safe_softmax, _log_softmax, sum, mean, var, std, var_mean, amax, amin, max, min, argmax, argmin, all, "
    "any, linalg_vector_norm, logsumexp, cumsum, sort, topk, flip, roll"
)
def along_axes(given: Signature) -> Step | None:
    op, count = given.op, given.args[0].dim()
    if "other" in op.positions:  # max and min of two tensors
        return None
    dims = given["dims" if "dims" in op.positions else "dim"]
    dims = [dims] if type(dims) is int else dims
    if dims and not all(-count <= dim < count for dim in dims):
        return None
    if dims and given.axis not in (dims := [dim % count - count for dim in dims]):
        dropped = sum(dim > given.axis for dim in dims) if given["keepdim"] is False else 0
        return given.each({0: given.axis}, given.axis + dropped)
    can_join = op.name in _JOINS and op.returns == 1 and given.args[0].is_floating_point() and not given["dtype"]
    return (
        _by_parts(given, dims or list(range(-count, 0)))
        if can_join and len(set(dims or ())) == len(dims or ())
        else None
    )


def _by_parts(given: Signature, dims: list[int]) -> Step:
    """Each part is reduced where it is, and only those results are gathered."""
    name, cut, keepdim = given.op.name, given.cut, bool(given["keepdim"])
    join, dtype = getattr(torch, _JOINS[name]), given.args[0].dtype
    options = {"dtype": torch.promote_types(dtype, torch.float32)} if _JOINS[name] == "sum" else {}
    count = torch.Size(given.args[0].shape[dim] for dim in dims).numel()
    one_each = Cut(cut.axis, in_turn([min(1, each) for each in cut.partition.counts]))

    def reduce(part: Tensor) -> Tensor:
        return join(part, dims, keepdim=True, **options)

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        shard = shard_of(call.launch(reduce, call.rows(args[:1], [(0, cut.axis)], cut, home, name), one_each, home))
        assert shard is not None
        result = join(call.gathered(shard), dims, keepdim=keepdim)
        return (result / count if name == "mean" else result).to(dtype)

    return step
