"""``place`` and ``report``: what node packs call."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from ..api import INSTALL_OPTIONS
from ..devices import backend
from ..engine.config import Config
from ..engine.planner import resolve_strategy
from ..engine.report import Report
from ..errors import HookParallelError, quoted
from ..events import Events
from ..placement.solver.cost_model import Workload
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.strategies.pipeline import Offload
from ..placement.values import ALL, CPU, DISK
from ..utils.sizes import parse_size
from . import host, loading
from .host import leave_dynamic_vram
from .patcher import KEY, around_the_conds, around_the_model, as_placed
from .placed_model import PLACED, PlacedModel
from .remedies import FOR_NODES, advising

_RELIED_ON = (
    "add_wrapper_with_key", "backup", "detach", "get_attachment", "set_attachments", "partially_load",
    "partially_unload", "patch_weight_to_device", "unpatch_model", "model_patches_models", "use_ejected", "patch_hooks",
    "get_additional_models_with_key", "weight_wrapper_patches", "force_cast_weights", "patches_uuid",
)  # fmt: skip

_OPTIONS = INSTALL_OPTIONS | {"reserve"}


def place(model_patcher: Any, placement: object, **options: Any) -> Any:
    """Make a clone that ComfyUI loads under a placement.

    Args:
        model_patcher: A MODEL, CLIP, VAE or CONTROL_NET, or any other ModelPatcher. It is left as it is.
        placement: As for ``install``.
        options: Those of ``install``, without ``weights`` and the options that go with it; and ``reserve``, a size to
            leave free on each card beyond what ComfyUI leaves.

    Returns:
        An object of the kind that was given.
    """
    if unknown := options.keys() - _OPTIONS:
        names = ", ".join(map(quoted, sorted(unknown)))
        raise HookParallelError(f"place() has no option {names}. It takes {', '.join(sorted(_OPTIONS))}.")
    return _place(model_patcher, placement, options)


def place_for_node(given: Any, placement: object, **options: Any) -> Any:
    """Do as ``place`` does, with advice in the words of our nodes."""
    with advising(FOR_NODES):
        return _place(given, placement, {**options, "remedies": FOR_NODES})


def _place(given: Any, placement: object, options: dict[str, Any]) -> Any:
    """Return a copy of a MODEL, CLIP, VAE, image encoder or CONTROL_NET whose patcher is placed."""
    if hasattr(given, "encode_from_tokens"):
        clip = given.clone()
        clip.patcher = _place_patcher(clip.patcher, placement, options, "Text encoder")
        clip.cond_stage_model = clip.patcher.model  # leaving dynamic VRAM gives it a module of its own
        return clip
    if hasattr(given, "first_stage_model") and hasattr(given, "patcher"):
        vae = copy.copy(given)
        vae.patcher = _place_patcher(vae.patcher, placement, options, "VAE")
        vae.first_stage_model = vae.patcher.model
        vae.device = vae.patcher.load_device
        return vae
    if hasattr(given, "encode_image") and hasattr(given, "patcher"):
        vision = copy.copy(given)
        vision.patcher = _place_patcher(vision.patcher, placement, options, "Image encoder")
        vision.model = vision.patcher.model
        vision.load_device = vision.patcher.load_device
        return vision
    if not hasattr(given, "get_control"):
        return _place_patcher(given, placement, options)
    if getattr(given, "control_model_wrapped", None) is None:
        raise HookParallelError(
            f"A {type(given).__name__} has no model that ComfyUI's memory manager loads, so it cannot be placed. "
            "Use it without this node."
        )
    control = given.copy()
    patcher = _place_patcher(given.control_model_wrapped, placement, options, "ControlNet")
    control.control_model_wrapped = patcher
    control.control_model = patcher.model
    control.load_device = patcher.load_device
    return control


def _place_patcher(patcher: Any, placement: object, options: dict[str, Any], name: str | None = None) -> Any:
    """Return a clone of the patcher with a ``PlacedModel`` attached, which equal requests share."""
    if missing := [name for name in _RELIED_ON if not hasattr(patcher, name)]:
        raise HookParallelError(
            f"This {type(patcher).__name__} lacks {', '.join(missing)}. Pass a MODEL, CLIP, VAE or CONTROL_NET; if "
            "it is one, this version of ComfyUI is not supported. hookparallel is tested with 0.33."
        )
    if patcher.get_additional_models_with_key("multigpu"):
        raise HookParallelError(
            "ComfyUI's MultiGPU CFG Split makes a full copy of the model on each card, and each would take this "
            "placement. Remove that node, and use the batch split mode instead."
        )
    options = dict(options)
    reserve = parse_size(options.pop("reserve", 0), "room to reserve")
    strategy = resolve_strategy(placement)
    if problem := why_unseen(strategy.device_names()):
        raise HookParallelError(problem)
    if getattr(patcher, "is_dynamic", bool)():
        clone = leave_dynamic_vram(patcher, Events(Config(**options).listener))
        if clone is None:
            return patcher.clone()
    else:
        clone = patcher.clone()
    is_denoiser = loading.network_of(clone.model) is not clone.model
    if isinstance(strategy, Auto):
        strategy = _led_by(strategy, str(clone.load_device)) if is_denoiser else _on_a_card_of_its_own(strategy, clone)
    loading.require_mapped_for_disk(clone.model, strategy)
    earlier = clone.get_attachment(KEY)
    home = earlier.home if earlier else str(clone.load_device)
    key = id(clone.model), _identity(strategy), reserve, _identity(options)
    placed = PLACED.get(key) or PLACED.setdefault(key, PlacedModel(clone, home, strategy, options, reserve))
    placed.name = name or placed.name
    clone.set_attachments(KEY, placed)
    if not is_denoiser and placed.lead:
        clone.load_device = torch.device(placed.lead)  # ComfyUI makes its inputs there, and leaves the room there
    if earlier is None:  # or it has them from the placement that this one replaces
        clone.add_wrapper_with_key("apply_model", KEY, around_the_model)
        clone.add_wrapper_with_key("calc_cond_batch", KEY, around_the_conds)
    return as_placed(clone)


def _identity(value: object) -> object:
    """Return a key that is equal for two requests that are the same."""
    if isinstance(value, Strategy):
        return type(value), _identity(vars(value))
    if isinstance(value, dict):
        return tuple(
            (key, id(each) if key in ("extras", "on_event", "remedies") else _identity(each))
            for key, each in value.items()
        )
    return value if isinstance(value, Hashable) and not isinstance(value, (Workload, tuple)) else repr(value)


def _led_by(strategy: Auto, card: str) -> Auto:
    """Return the strategy with this card first, since among equals Auto picks the first."""
    assert strategy.budgets is not None
    led = copy.copy(strategy)
    led.budgets = dict(sorted(strategy.budgets.items(), key=lambda item: item[0] != card))
    return led


def _on_a_card_of_its_own(strategy: Auto, patcher: Any) -> Strategy:
    """Choose an encoder's, VAE's or ControlNet's card. The denoiser keeps the first, unless Select Device chose."""
    budgets = strategy.budgets or {}
    card = str(patcher.load_device)
    totals = {name: backend.memory(torch.device(name))[1] for name in budgets if name not in (CPU, DISK)}
    if not totals or budgets.get(CPU) != ALL or any(budgets[name] != ALL for name in totals):
        return strategy
    least = max(patcher.model_size() + host.least_room(), totals.get(card, 0) / 3)
    others = [name for name in totals if name != card and totals[name] >= least]
    if card not in totals or (others and not hasattr(patcher.model, "_select_base_load_device")):
        card = max(others or totals, key=totals.__getitem__)
    return Offload(card, {card: ALL, CPU: ALL})


def report(model_patcher: Any) -> Report | None:
    """Report what really happened under the placement of a MODEL, CLIP, VAE or CONTROL_NET.

    Returns:
        The report, or None if it has no placement or was never loaded.
    """
    placed = placement_of(model_patcher)
    return placed.report() if placed else None


def patcher_of(given: Any) -> Any:
    return getattr(given, "patcher", None) or getattr(given, "control_model_wrapped", None) or given


def placement_of(given: Any) -> PlacedModel | None:
    return patcher_of(given).get_attachment(KEY)


def all_placed() -> list[PlacedModel]:
    """Return the placed models that something still holds, which in the server are those of the present workflow."""
    return list(PLACED.values())


def why_unseen(names: Iterable[object]) -> str | None:
    """Return what to tell the user if ComfyUI lacks one of these devices."""
    visible = [*backend.accelerators(), CPU, DISK]
    for name in names:
        if name not in visible:
            return (
                f"ComfyUI does not see {quoted(name)}, only {', '.join(visible[:-1])}. Choose one of those. If the "
                "machine has more cards, start ComfyUI with their numbers, like --cuda-device 0,1."
            )
    return None
