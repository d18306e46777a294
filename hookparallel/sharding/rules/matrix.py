"""Linear layers and matrix products."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..steps import Signature, Step
from .table import rule_for


@rule_for("linear", "layer")
def linear(given: Signature) -> Step | None:
    weight, bias, op = given["weight"], given["bias"], given.op
    if given.lead or given.axis == -1 or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        return None

    def on_contiguous(rows: Tensor, *others: Any) -> Tensor:
        """Like the whole input, or torch would pick a kernel that rounds otherwise."""
        return op.call(rows.contiguous(), *others)

    return given.each({0: given.axis}, function=on_contiguous if given.args[0].is_contiguous() else None)


@rule_for("matmul, mm, bmm, _int_mm, _scaled_mm", "product")
@rule_for("addmm, baddbmm", "product", position=1)
def product(given: Signature) -> Step | None:
    """Rows of the left operand meet all of the right one. This also splits attention that is written out."""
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
