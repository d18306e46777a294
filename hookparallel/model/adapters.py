"""Which of peft's adapters a user has parked in RAM, where they are to stay."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from . import formats


class Adapter(NamedTuple):
    module: nn.Module  # one part of it, such as a LoRA's first matrix
    base: nn.Module  # the layer that it adapts


def inactive(layer: nn.Module) -> list[Adapter]:
    """Those of one layer that its forward does not use."""
    base = layer._modules.get("base_layer")
    if base is None:
        return []
    tables = [layer._modules.get(name) for name in getattr(layer, "adapter_layer_names", ())]
    active = getattr(layer, "active_adapters", ())
    named = [item for table in tables if isinstance(table, nn.ModuleDict) for item in table.items()]
    return [Adapter(module, base) for name, module in named if name not in active]


def parked(model: nn.Module, adapters: Iterable[Adapter]) -> set[nn.Module]:
    """Those that are in RAM, and not merely because they stream from there with their layer."""
    found = set()
    for module, base in adapters:
        own, weight = next(module.parameters(), None), next(base.parameters(), None)
        if own is None or weight is None or not own.is_cpu:
            continue
        # One that was added after install has not streamed yet. But a PeftModel's call may name any adapter.
        is_new = formats.is_watched(weight) and not formats.is_watched(own) and not hasattr(model, "active_peft_config")
        was_sent = type(own) is formats.SentToRam and type(weight) is not formats.SentToRam
        if is_new or was_sent or not (weight.is_cpu or weight.is_meta):
            found.add(module)
    return found
