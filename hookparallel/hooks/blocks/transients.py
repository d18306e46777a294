"""Undoing what other libraries' hooks leave on a card after a layer's forward."""

from __future__ import annotations

from collections import defaultdict

from torch import nn

from ...model import foreign_hooks, formats
from ...model.index import Slot
from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


def _layers_of(hooked: HookedModule, plan: RankPlan) -> dict[nn.Module, list[Slot]]:
    layers = defaultdict(list)
    for _, slots in hooked.units:
        for slot in slots:
            layers[plan.modules[slot.owner]].append(slot)
    return layers


class Recast(BlockHook):
    """Points weights back at their old memory after layerwise casting.

    That widens each weight and narrows it again: the same values in new memory, which is no edit.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        layers = [layer for layer in _layers_of(hooked, plan) if foreign_hooks.storage_dtype(layer)]
        return [cls(layers)] if layers else []

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        before = call.saved[self] = []
        for layer in self._layers:
            dtype = foreign_hooks.storage_dtype(layer)
            for weight in layer.parameters():
                if formats.is_plain(weight) and weight.dtype == dtype:
                    memory = formats.bare(weight)
                    before.append((weight, memory, formats.version(memory)))

    def release(self, call: BlockCall, state: ForwardState) -> None:
        for weight, memory, version in call.saved.get(self, ()):
            if formats.version(memory) == version:
                formats.point_at([weight], [memory])
        call.saved.pop(self, None)


class Derived(BlockHook):
    """Keeps the weight that weight_norm computes in RAM between calls, since it is as large as its parameters."""

    def __init__(self, layer: nn.Module, name: str, sources: list[Slot], is_replica: bool) -> None:
        self._fields = vars(layer)
        self._name = name
        self._is_replica = is_replica
        self._version_sources = [tensor for slot in sources for tensor in slot.weight.version_sources()]
        self._version: int | None = None  # of the parameters, when the resting weight was computed from them

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        if not plan.weights.is_replica and plan.layout.is_on_one_device:
            return []
        return [
            cls(layer, name, slots, plan.weights.is_replica)
            for layer, slots in _layers_of(hooked, plan).items()
            for name in foreign_hooks.derived_weights(layer)
        ]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        call.saved[self] = self._fields.get(self._name)

    def release(self, call: BlockCall, state: ForwardState) -> None:
        resting = call.saved.get(self)
        computed = self._fields.get(self._name)
        if resting is None or computed is None or computed is resting:
            return
        version = formats.total_version(self._version_sources)
        if version != self._version and not (self._is_replica or resting.is_meta):
            resting = computed.detach().cpu()
            self._version = version
        self._fields[self._name] = call.saved[self] = resting
