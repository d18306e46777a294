"""Making a backward pass raise where it would be wrong."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..sharding.gradients import refuse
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
    """They would never reach the weight that it stands for."""
    if stand_in.requires_grad and not stand_in.is_inference():
        stand_in.register_post_accumulate_grad_hook(refuse)
