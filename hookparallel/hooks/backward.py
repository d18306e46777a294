"""Making a backward pass raise where it would be wrong."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import HookParallelError
from ..utils import trees


def graph_position() -> int:
    """The autograd nodes that this thread makes from now on have this number or a higher one."""
    return torch.autograd._get_sequence_nr()


def refuse_backward(output: Any, since: int) -> None:
    """Make each node on the way to ``output`` raise, so that an activation that a hook captured is covered too.

    The nodes drop what they saved, which may be views of a buffer that is about to hold other weights.
    """
    nodes: list[Any] = [tensor.grad_fn for tensor in trees.tensors(output)]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or hasattr(node, "variable") or node._sequence_nr() < since:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        node.register_prehook(_refuse)
        for name in _saved_names(node.__class__):
            with contextlib.suppress(RuntimeError):  # nothing was saved, or it is hooked already
                saved = getattr(node, name)
                for tensor in saved if isinstance(saved, tuple) else [saved]:
                    tensor.register_hooks(lambda tensor: None, _refuse)


def refuse_gradients(stand_in: Tensor) -> None:
    """They would never reach the weight that it stands for."""
    if stand_in.requires_grad and not stand_in.is_inference():
        stand_in.register_post_accumulate_grad_hook(_refuse)


@functools.lru_cache(maxsize=1024)
def _saved_names(node_class: Any) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def _refuse(gradients: object) -> NoReturn:
    raise HookParallelError(
        "Backward through streamed, copied or split weights would be wrong. Call hp.uninstall(model) to train."
    )
