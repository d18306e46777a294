"""What runs around each call of a placed denoiser, through ComfyUI's own wrappers."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from ..placement.strategies.base import Strategy
from ..placement.strategies.replicate import SequenceParallel
from ..utils.arguments import as_call, by_name
from . import host
from .arguments import OPTIONS, SPLIT_HERE, WRAPPERS, exchanging, only_wraps, wraps_the_model
from .placed_model import PlacedModel, loaded_placement
from .wording import errors_for_nodes


def around_the_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
    placed = loaded_placement(executor.class_obj)
    if placed is None or not placed.is_loaded:
        return executor(*args, **kwargs)
    if len(args) > 5:
        options = dict(args[5])
        if _may_split_tokens(placed.engine.strategy):
            options["optimized_attention_override"] = exchanging(options.get("optimized_attention_override"))
        if wraps_the_model(options) and only_wraps(type(placed.network).forward):
            innermost = {**options["wrappers"][WRAPPERS], SPLIT_HERE: [functools.partial(_split_here, placed)]}
            options["wrappers"] = {**options["wrappers"], WRAPPERS: innermost}
        args = (*args[:5], options, *args[6:])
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


def _may_split_tokens(strategy: Strategy) -> bool:
    split = getattr(getattr(strategy, "placement", None), "split", None)
    return isinstance(strategy, SequenceParallel) or strategy.needs_speeds or getattr(split, "kind", None) == "tokens"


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


def _split_here(placed: PlacedModel, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The innermost wrapper. Those around it, such as a step cache, see the whole call once, and may skip it."""
    if not placed.engine.runtime.splitter:
        return executor(*args, **kwargs)
    arguments = by_name(placed.network, args, kwargs)
    options = arguments[OPTIONS]
    arguments[OPTIONS] = {**options, "wrappers": {**options["wrappers"], WRAPPERS: {}}}
    return placed.engine.runtime.root.call_split(*as_call(arguments, len(args)))
