"""Inference only: a forward with gradients enabled works, and a backward that would be wrong raises."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import HookParallelError
from ..utils import torch_compat, trees


def refuse_backward(output: Any, since: int) -> None:
    """Make each node on the way to ``output`` raise, so that an activation that a hook captured is covered too.

    The nodes drop what they saved, which may be views of a buffer that is about to hold other weights.
    """
    if not torch.is_grad_enabled():
        return
    nodes: list[Any] = [tensor.grad_fn for tensor in trees.tensors(output)]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or hasattr(node, "variable") or torch_compat.position_of(node) < since:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        node.register_prehook(refuse)
        torch_compat.drop_saved_tensors(node, refuse)


def refuse_gradients(stand_in: Tensor) -> None:
    """Make a gradient for this stand-in raise, since it would never reach the weight that it stands for."""
    if stand_in.requires_grad and not stand_in.is_inference():
        stand_in.register_post_accumulate_grad_hook(refuse)


def refuse(gradients: object) -> NoReturn:
    raise HookParallelError(
        "Backward through streamed, copied or split weights would be wrong. Call hp.uninstall(model) to train."
    )


class _Unrecorded(torch.autograd.Function):
    """An autograd node that passes a result through, and whose backward raises."""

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
