"""``widen_fp8``: plain fp8 weights on a card that has no fp8 units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...model.index import Slot, is_fp8
from ...utils import trees
from .param_groups import _Bound


class Widened:
    """Plain fp8 weights, cast for as long as their block runs on a card that has no fp8 units."""

    def __init__(self, slots: Sequence[tuple[Slot, nn.Module]]) -> None:
        self._slots = [_Bound.of(slot, module, 0) for slot, module in slots if is_fp8(slot.weight.value)]

    def bind(self, arguments: Any) -> None:
        wide = (t.dtype for t in trees.tensors(arguments) if t.is_floating_point() and not is_fp8(t))
        dtype = next(wide, torch.get_default_dtype())
        for bound in self._slots:
            bound.lend(narrow := bound.get(), nn.Parameter(narrow.to(dtype), requires_grad=False))

    def release(self) -> None:
        for bound in self._slots:
            bound.take_back()
