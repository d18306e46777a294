"""Arithmetic: pointwise operators, matrix products, and operators that work along some axes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..call import ShardedCall
from ..partition import Cut, in_turn
from ..steps import Signature, Step
from ..tensor import geometry_of, on_meta, shard_of, with_tensors
from .table import POINTWISE, rule_for

_UNTAGGED = (
    "_to_copy, to, clone, copy_, fill_, zero_, zeros_like, ones_like, full_like, empty_like, complex, polar, "
    "masked_fill, masked_fill_, gelu, gelu_, silu, silu_, leaky_relu, leaky_relu_, mish, softplus, floor_divide, "
    "hardtanh, hardtanh_, hardswish, hardsigmoid, elu, isposinf, isneginf"
)
_JOINS = {"sum": "sum", "mean": "sum", "amax": "amax", "amin": "amin", "max": "amax", "min": "amin"}


@rule_for(f"{POINTWISE}, {_UNTAGGED}", "hidden")
def pointwise(given: Signature) -> Step | None:
    first = given.args[0]
    if given.op.name == "to" and not (len(given.args) == 2 and given["dtype"] not in (None, first.dtype)):
        return None  # only a cast, which never returns its argument
    if given["device"] not in (None, getattr(first, "device", None)) or given["layout"] not in (None, torch.strided):
        return None
    return given.all_along(stride=_result_stride(given) if 1 in given.cut.partition.counts else None)


def _result_stride(given: Signature) -> tuple[int, ...] | None:
    """Return the whole result's stride, which a later view depends on, and a part with one index does not show."""
    kwargs = {name: value for name, value in given.kwargs.items() if name != "device"}
    with contextlib.suppress(Exception):
        return given.op.func(*with_tensors(given.args, lambda each: on_meta(geometry_of(each))), **kwargs).stride()
    return None


def _keeping(given: Signature, whole_axes: int) -> Step | None:
    """Return the step for an operator that works on its first argument's last axes, and keeps the number of axes."""
    return given.each({0: given.axis}) if given.lead == 0 and given.axis < -whole_axes else None


@rule_for("layer_norm, rms_norm", "hidden")
def norm(given: Signature) -> Step | None:
    return _keeping(given, len(given["normalized_shape"]))


@rule_for("batch_norm")
def batch_norm(given: Signature) -> Step | None:
    return None if given["training"] else _keeping(given, given.args[0].dim() - 1)


@rule_for("glu")
def glu(given: Signature) -> Step | None:
    return None if (given["dim"] - given.axis) % given.args[0].dim() == 0 else given.each({0: given.axis})


@rule_for("linear", "layer")
def linear(given: Signature) -> Step | None:
    weight = given["weight"]
    bias = given["bias"]
    op = given.op
    if given.lead or given.axis == -1 or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        return None

    def on_contiguous(rows: Tensor, *others: Any) -> Tensor:
        """Run on rows that are contiguous like the whole input, or torch would pick a kernel that rounds otherwise."""
        return op.call(rows.contiguous(), *others)

    return given.each({0: given.axis}, function=on_contiguous if given.args[0].is_contiguous() else None)


@rule_for("matmul, mm, bmm, _int_mm, _scaled_mm", "product")
@rule_for("addmm, baddbmm", "product", position=1)
def product(given: Signature) -> Step | None:
    """Split a product so that the left operand's rows meet all of the right one, as in written-out attention too."""
    left = int(given.op.name in ("addmm", "baddbmm"))
    if given.axis == -1 or min(given.args[left].dim(), given.args[left + 1].dim()) < 2:
        return None
    if given.axis < -2:
        return given.all_along()
    if given.lead != left:
        return None
    axes = dict.fromkeys(range(left + 1), -2)
    if given.op.name == "_scaled_mm":
        if given.args[2].itemsize == 1:  # scales for blocks are stored in tiles, not by row
            return None
        axes[2] = -2
    return given.each(axes)


@rule_for(
    "_softmax, _safe_softmax, _log_softmax, sum, mean, var, std, var_mean, amax, amin, max, min, argmax, argmin, all, "
    "any, linalg_vector_norm, logsumexp, cumsum, sort, topk, flip, roll"
)
def along_axes(given: Signature) -> Step | None:
    op = given.op
    count = given.args[0].dim()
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
    """Return the step that reduces each part where it is, and gathers only those results."""
    name = given.op.name
    cut = given.cut
    keepdim = bool(given["keepdim"])
    join = getattr(torch, _JOINS[name])
    dtype = given.args[0].dtype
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
