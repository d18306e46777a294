"""What runs around each call of a placed denoiser, through ComfyUI's own wrappers."""

from __future__ import annotations

import itertools
from typing import Any

from ..errors import REMEDIES
from . import host
from .placed_model import loaded_placement
from .remedies import advising


def around_the_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
    placed = loaded_placement(executor.class_obj)
    if placed is None or not placed.is_loaded:
        return executor(*args, **kwargs)
    try:
        with advising(placed.options.get("remedies", REMEDIES)):
            return executor(*args, **kwargs)
    finally:
        placed.engine.recover()  # Cancel is a BaseException, for which no hook runs
        placed.publish()
        try:
            if placed.is_unlisted:
                host.relist(executor.class_obj.current_patcher)
        finally:
            placed.is_unlisted = False


def around_the_conds(executor: Any, model: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
    found, placed = list(itertools.chain.from_iterable(filter(None, conds))), loaded_placement(model)
    if len(found) > 1 and placed and placed.is_loaded and not placed.is_in_a_call:
        placed.expect_a_pair()
    # A Control LoRA borrows the denoiser's weights wherever they rest, so its layers must fetch them.
    for cond in found:
        control = cond.get("control")
        while control is not None:
            if hasattr(control, "control_weights") and control.control_model is not None:
                for layer in control.control_model.modules():
                    if hasattr(layer, "comfy_cast_weights"):
                        layer.comfy_cast_weights = True
            control = control.previous_controlnet
    return executor(model, conds, *args, **kwargs)
