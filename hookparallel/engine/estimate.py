"""Telling before a call whether its activations will fit."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import torch
from torch import nn

from ..devices import backend
from ..devices.backend import OutOfMemory
from ..memory.profile import CallProfile
from ..model import shape_trace, traits
from ..model.call_size import CallSize
from ..model.shape_trace import Peaks
from ..utils import torch_compat
from ..utils.arguments import Arguments, as_call
from ..utils.sizes import readable
from .planner import Plan
from .runtime import Runtime

# Generous guesses, which only say whether a call is worth tracing.
_HIDDEN_STATES = 40  # alive at once in a transformer
_PATCH = 4  # a latent may have this many times the tokens that are guessed for it
_DECODING = 10_000  # times the bytes of a decoder's input

CLOSE = 0.8  # of the room; a traced peak above this may not fit
_FOR_SLICES = 0.5  # of the room: what slices may keep on a card while they wait
_ON_THE_CARD = 8  # at most so many times as many keys, values and hidden states can rest in RAM
_DOUBT = 0.9  # a call is refused only if even this part of its traced peak is too much


def guess_peak(module: nn.Module, size: CallSize, plan: Plan) -> int:
    model = plan.tensor_index.modules[""]
    spec = plan.spec
    if size.is_picture and (module is not model or not spec.attention or traits.can_tile(model)):
        return _DECODING * (size.float_bytes + size.cache_bytes)
    hidden_state = size.batch * size.tokens * spec.width * spec.itemsize * (_PATCH if size.is_picture else 1)
    return _HIDDEN_STATES * hidden_state if size.float_bytes else 0


def traced_peaks(
    runtime: Runtime, module: nn.Module, arguments: Arguments, size: CallSize, profile: CallProfile
) -> Peaks | None:
    """Trace a call's shapes, once for each size. Never under a host, whose patches would run too."""
    assert runtime.plan is not None
    if size not in profile.traces and not runtime.limits.is_hosted:
        profile.note_trace(size, _trace(module, arguments, runtime.plan))
    return profile.traces.get(size)


def _trace(module: nn.Module, arguments: Arguments, plan: Plan) -> Peaks | None:
    """Trace a call's shapes, and return its peaks. None if they cannot be traced."""
    kinds = {row.compute.partition(":")[0] for row in plan.placement.rows}
    if torch_compat.global_hooks() or any(map(torch.is_autocast_enabled, kinds)):
        return None
    blocks = [plan.tensor_index.modules[path] for path in plan.spec.blocks]
    with torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):
        return shape_trace.trace(module, blocks, *as_call(arguments, sum(map(str.isdigit, arguments))))
    return None


def room_for(peaks: Peaks) -> float:
    """Return the room that a whole call needs, with the allocator's gaps, which grow with the largest tensor."""
    return max(peaks.whole / CLOSE, peaks.whole + 2 * peaks.largest)


def budgets_for_slices(runtime: Runtime) -> dict[torch.device, float]:
    cards = {card for executor in runtime.executors for card in executor.computing if backend.has_streams(card)}
    return {card: _FOR_SLICES * runtime.room_on(card) for card in cards}


def require_room(model: nn.Module, peaks: Peaks, room: float, cards: Collection[str], is_sliced: bool) -> None:
    needed = peaks.sliced // _ON_THE_CARD if is_sliced else peaks.whole
    if _DOUBT * needed <= room:
        return
    advice = remedy(model, not is_sliced and peaks.sliced < room)
    raise OutOfMemory(
        f"This call needs at least {readable(needed)} for its activations{', even in slices' * is_sliced}, and "
        f"{' and '.join(cards)} can give it {readable(int(room))}, so it was not begun. {advice}. Weights that a "
        "fixed share or budget keeps on the card do not give way, so lowering that may help too."
    )


def remedy(model: nn.Module, slices_would_help: bool) -> str:
    """Return the advice for a call whose activations do not fit."""
    if traits.can_tile(model):
        return (
            "Call enable_tiling() on the model, or give that a smaller tile size. Tiles change the output a "
            "little, so they are never switched on for you"
        )
    if slices_would_help:
        return "Use Auto or SequenceParallel with slices='auto', which run blocks on slices of their tokens"
    return "Use a smaller input or batch, or free memory"
