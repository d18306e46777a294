"""The library's remedies name Python's arguments. For a placement that a node made, they must name its inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from ..errors import REMEDIES, HookParallelError

_LESS_ROOM = "Close other programs that use the card, or lower reserve_gb and --reserve-vram."
FOR_NODES = {
    **REMEDIES,
    "raise_budget": _LESS_ROOM,
    "add_store": _LESS_ROOM,
    "add_memory": _LESS_ROOM,
    "pass_weights": "These weights are not in a file any more. Use cpu in place of disk.",
    "lower_share": "Give it a smaller percentage, and the rest to another device.",
    "uninstall_others": "Give it a smaller percentage, or unload other placed models.",
    "lower_or_free": "Lower that device's percentage, or free its memory.",
    "lower_budget": "Raise reserve_gb, or it may run out of memory or spill into shared memory.",
    "lower_or_shrink": "Raise reserve_gb, use a smaller latent, or close other programs that use the card.",
    "raise_share": "Raise its percentage.",
    "use_donor": "Choose a split to use it.",
    "stream_replica": "Place Model's batch split can stream the overflow.",
    "split_tokens": "Raise cfg or the batch size, or choose token split or automatic.",
    "stay_compiled": "Remove the nodes that patch the model, or the compile node.",
    "pin_less": "Switch off pin_memory, or free RAM.",
    "do_not_move": "Remove the node that moves the model.",
    "call_again": "Run the workflow again.",
    "correct_allocation": "Correct expert_mode_allocations.",
    "lacks_fp8": "Place it on a newer card.",
    "lacks_attention": "Place it on a newer card.",
}


@contextlib.contextmanager
def advising(remedies: Mapping[str, str]) -> Iterator[None]:
    """Have the errors that are raised inside take their remedies from this table."""
    try:
        yield
    except HookParallelError as error:
        error.remedies = remedies
        raise
