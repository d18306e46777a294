"""The library's advice names Python arguments. For a placement that a node made, it must name the node's inputs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from ..errors import HookParallelError

_LESS_ROOM = "Close other programs that use the card, or lower reserve_gb and --reserve-vram."
_ADVICE = {
    r"the budgets before it hold the whole model.*": "the model fits without it. Choose a split to use it.",
    r"Use Auto or SequenceParallel for one sample": "Raise cfg or the batch size, or choose token split or automatic",
    r"Give it a budget, to stream the overflow": "Place Model's batch split can stream the overflow",
    r"Use a shorter or smaller input or a smaller batch, or free memory": "Use fewer frames or a smaller latent",
    r"They stay compiled where replicas can be used.*": "Remove the nodes that patch the model, or the compile node.",
    r", or pass (widen_fp8|safe_attention)=True[^.]*": "",
    r"Lower the cap with pin=": "Switch off pin_memory",
    r"Lower its budget, use a smaller input": "Raise reserve_gb, use a smaller latent",
    r"Lower its budget": "Raise reserve_gb",
    r"Lower that device's budget or share": "Lower that device's percentage",
    r"Give it a smaller share or budget": "Give it a smaller percentage",
    r"Raise the share": "Raise its percentage",
    r"or uninstall other placed models": "or unload other placed models",
    r"Do not call \.to\(\) on a placed model; uninstall it first": "Remove the node that moves the model",
    r"(Raise it, or add a budget|Raise that budget|Raise one, or add|Free memory, or add 'cpu').*": _LESS_ROOM,
    r"The overflow can only rest on 'disk'.*": "These weights are not in a file any more. Use cpu in place of disk.",
    r", but its budget is": ", but ComfyUI leaves it",
    r"The budgets \(": "The amounts that ComfyUI leaves (",
    r"its budget has room": "it has room",
    r"Call it again|Make the call again": "Run the workflow again",
    r"In the allocation string": "In expert_mode_allocations",
}


def for_nodes(message: str) -> str:
    for pattern, advice in _ADVICE.items():
        message = re.sub(pattern, advice, message)
    return message


@contextlib.contextmanager
def errors_for_nodes(applies: bool = True) -> Iterator[None]:
    try:
        yield
    except HookParallelError as error:
        if applies:
            error.args = (for_nodes(str(error)),)
        raise
