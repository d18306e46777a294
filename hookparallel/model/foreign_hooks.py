"""What other libraries' hooks and adapters do to a module, as far as placing it must know."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..utils import hf_compat
from . import formats


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get(hf_compat.HOOKS), "hooks", {})


def storage_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype that diffusers' layerwise casting widens the module's weights from, and narrows them to."""
    return getattr(diffusers_hooks(module).get("layerwise_casting"), "storage_dtype", None)


def compute_dtype(module: nn.Module) -> torch.dtype | None:
    return getattr(diffusers_hooks(module).get("layerwise_casting"), "compute_dtype", None)


def step_cache(module: nn.Module) -> str | None:
    """Return the name of a diffusers hook that carries activations from one step to the next."""
    hooks = diffusers_hooks(module).items()
    return next((name for name, hook in hooks if getattr(hook, hf_compat.IS_STATEFUL, False)), None)


def is_skipped(block: nn.Module) -> bool:
    """Whether diffusers' FirstBlockCache or MagCache has decided that the block does not compute in this step."""
    hooks = diffusers_hooks(block)
    for name in hf_compat.SKIPPING_HOOKS if hooks else ():
        with contextlib.suppress(KeyError, ValueError):  # no such hook, or no context is set
            return not hooks[name].state_manager.get_state().should_compute
    return False


def derived_weights(module: nn.Module) -> list[str]:
    """Return the attributes that a pre-hook of torch's computes from the module's parameters before every forward."""
    names = []
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, (WeightNorm, SpectralNorm)):
            names.append(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.append(hook._tensor_name)
    return names


def offloader(module: nn.Module) -> tuple[str, str] | None:
    """Return the name of another tool that moves the module's weights, and how to remove it; or None."""
    if vars(module).get(hf_compat.ACCELERATE_HOOK) is not None:
        return "accelerate", "pipe.remove_all_hooks(), or accelerate.hooks.remove_hook_from_module(model, recurse=True)"
    if any("offload" in name for name in diffusers_hooks(module)):
        return "diffusers' group offloading", "loading the model again without it"
    return None


class Adapter(NamedTuple):
    """A module of an adapter, with the layer that it belongs to."""

    module: nn.Module  # one part of it, such as a LoRA's first matrix
    base: nn.Module  # the layer that it adapts


def inactive_adapters(layer: nn.Module) -> list[Adapter]:
    """Return the adapters of one layer that its forward does not use."""
    base = layer._modules.get("base_layer")
    if base is None:
        return []
    tables = [layer._modules.get(name) for name in getattr(layer, "adapter_layer_names", ())]
    active = getattr(layer, "active_adapters", ())
    named = [item for table in tables if isinstance(table, nn.ModuleDict) for item in table.items()]
    return [Adapter(module, base) for name, module in named if name not in active]


def parked_adapters(model: nn.Module, adapters: Iterable[Adapter]) -> set[nn.Module]:
    """Return the adapters that are in RAM, and not merely because they stream from there with their layer."""
    found = set()
    for module, base in adapters:
        own = next(module.parameters(), None)
        weight = next(base.parameters(), None)
        if own is None or weight is None or not own.is_cpu:
            continue
        # One that was added after install has not streamed yet. But a PeftModel's call may name any adapter.
        is_new = formats.is_watched(weight) and not formats.is_watched(own) and not hasattr(model, "active_peft_config")
        was_sent = type(own) is formats.SentToRam and type(weight) is not formats.SentToRam
        if is_new or was_sent or not (weight.is_cpu or weight.is_meta):
            found.add(module)
    return found
