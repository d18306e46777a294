"""What runs around each call of a placed denoiser, through ComfyUI's own wrappers."""

from __future__ import annotations

import itertools
from typing import Any

from ..placement.strategies.base import Strategy
from ..placement.strategies.chain import Chain
from ..placement.strategies.replicate import Replicate, SequenceParallel
from . import host
from .attention import OVERRIDE, AttentionOverride
from .placed_model import loaded_placement
from .wording import errors_for_nodes


def around_the_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
    placed = loaded_placement(executor.class_obj)
    if placed is None or not placed.is_loaded:
        return executor(*args, **kwargs)
    if len(args) > 5 and _may_split(placed.engine.strategy):
        args = (*args[:5], {**args[5], OVERRIDE: AttentionOverride(args[5].get(OVERRIDE))}, *args[6:])
    try:
        with errors_for_nodes("reword" in placed.options):
            return executor(*args, **kwargs)
    finally:
        placed.engine.recover()  # Cancel is a BaseException, for which no hook runs
        placed.publish()
        try:
            if placed.is_unlisted:
                host.relist(executor.class_obj.current_patcher)
        finally:
            placed.is_unlisted = False


def _may_split(strategy: Strategy) -> bool:
    split = getattr(getattr(strategy, "placement", None), "split", None)
    return isinstance(strategy, (SequenceParallel, Replicate, Chain)) or strategy.needs_speeds or split is not None


def around_the_controls(executor: Any, model: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
    """A Control LoRA borrows the denoiser's weights wherever they rest, so its layers must fetch them."""
    for cond in itertools.chain.from_iterable(filter(None, conds)):
        control = cond.get("control")
        while control is not None:
            if hasattr(control, "control_weights") and control.control_model is not None:
                for layer in control.control_model.modules():
                    if hasattr(layer, "comfy_cast_weights"):
                        layer.comfy_cast_weights = True
            control = control.previous_controlnet
    return executor(model, conds, *args, **kwargs)
