"""Sharded tensors are for inference. A forward with gradients enabled works, and a backward raises."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import HookParallelError


def refuse(gradients: object) -> NoReturn:
    raise HookParallelError(
        "Backward through streamed, copied or split weights would be wrong. Call hp.uninstall(model) to train."
    )


class _Unrecorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: list[Tensor], anchor: Tensor) -> Tensor:
        return result[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        refuse(gradients)


def unrecorded(result: Tensor, anchor: Tensor) -> Tensor:
    """Put in the graph a result that autograd did not see being made from ``anchor``, which requires gradients."""
    with torch.enable_grad():
        return _Unrecorded.apply([result], anchor)
