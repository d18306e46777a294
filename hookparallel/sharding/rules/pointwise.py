"""Operators that treat each element, or each index of the leading axes, by itself."""

from __future__ import annotations

import contextlib

import torch

from ..steps import Signature, Step
from ..tensor import geometry_of, on_meta, with_tensors
from .table import POINTWISE, rule_for

_UNTAGGED = (
    "_to_copy, to, clone, copy_, fill_, zero_, zeros_like, ones_like, full_like, empty_like, complex, polar, "
    "masked_fill, masked_fill_, gelu, gelu_, silu, silu_, leaky_relu, leaky_relu_, mish, softplus, floor_divide, "
    "hardtanh, hardtanh_, hardswish, hardsigmoid, elu, isposinf, isneginf"
)


@rule_for(f"{POINTWISE}, {_UNTAGGED}", "hidden")
def pointwise(given: Signature) -> Step | None:
    first = given.args[0]
    if given.op.name == "to" and not (len(given.args) == 2 and given["dtype"] not in (None, first.dtype)):
        return None  # only a cast, which never returns its argument
    if given["device"] not in (None, getattr(first, "device", None)) or given["layout"] not in (None, torch.strided):
        return None
    return given.all_along(stride=_result_stride(given) if 1 in given.cut.partition.counts else None)


def _result_stride(given: Signature) -> tuple[int, ...] | None:
    """A part with one index does not show where its axis lies among the others, which a later view depends on."""
    kwargs = {name: value for name, value in given.kwargs.items() if name != "device"}
    with contextlib.suppress(Exception):
        return given.op.func(*with_tensors(given.args, lambda each: on_meta(geometry_of(each))), **kwargs).stride()
    return None


def _keeping(given: Signature, whole_axes: int) -> Step | None:
    """For an operator that works on the last axes of its first argument, and keeps the number of axes."""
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
