"""Looking up rows by an index. A split index gives a split result, such as a modulation for each token."""

from __future__ import annotations

import torch

from ..steps import Signature, Step
from .table import rule_for


@rule_for("embedding", "lookup", position=1, core=0)
def embedding(given: Signature) -> Step | None:
    return given.each({1: given.axis}, given.axis - 1) if given.lead == 1 else None


@rule_for("index_select", "lookup", position=2, core=0)
def index_select(given: Signature) -> Step | None:
    count, dim = given.args[0].dim(), given["dim"]
    if not -count <= dim < count or given["index"].dim() != 1:
        return None
    dim = dim % count - count
    if given.lead:
        return given.each({2: -1}, dim)
    return None if dim == given.axis else given.each({0: given.axis})


@rule_for("index", "lookup", position=1, core=0)
def index(given: Signature) -> Step | None:
    """``table[indices]``, with one tensor of whole numbers."""
    indices = given["indices"]
    if given.lead != 1 or len(indices) != 1 or indices[0].dtype not in (torch.int32, torch.int64):
        return None
    return given.each({1: given.axis}, given.axis - (given.args[0].dim() - 1))
