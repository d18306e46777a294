"""Undoing what other libraries' hooks leave on a card after a layer's forward."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from ...model import formats, traits
from ...model.index import Slot


class Recast:
    """Layerwise casting widens each weight and narrows it again: the same values in new memory, which is no edit."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._before: list[tuple[Tensor, Tensor, int | None]] = []

    def note(self) -> None:
        for module in self._modules:
            dtype = traits.storage_dtype(module)
            for weight in module.parameters():
                if formats.is_plain(weight) and weight.dtype == dtype:
                    memory = formats.bare(weight)
                    self._before.append((weight, memory, formats.version(memory)))

    def undo(self) -> None:
        for weight, memory, version in self._before:
            if formats.version(memory) == version:
                formats.point_at([weight], [memory])
        self._before = []


class Derived:
    """weight_norm keeps the weight that it computes, as large as its parameters. Between calls that rests in RAM."""

    def __init__(self, module: nn.Module, name: str, sources: Sequence[Slot], is_replica: bool) -> None:
        self._fields, self._name, self._is_replica = vars(module), name, is_replica
        self._version_sources = [tensor for slot in sources for tensor in slot.weight.version_sources()]
        self._version: int | None = None  # of the parameters, when the resting weight was computed from them
        self._resting: Tensor | None = None

    def note(self) -> None:
        self._resting = self._fields.get(self._name)

    def undo(self) -> None:
        resting, computed = self._resting, self._fields.get(self._name)
        if resting is not None and computed is not None and computed is not resting:
            version = formats.total_version(self._version_sources)
            if version != self._version and not (self._is_replica or resting.is_meta):
                resting, self._version = computed.detach().cpu(), version
            self._fields[self._name] = resting
        self._resting = None


def transients_of(slots: Sequence[tuple[Slot, nn.Module]], is_replica: bool) -> list[Recast | Derived]:
    """For the modules that hold these slots."""
    modules = dict.fromkeys(module for _, module in slots)
    found: list[Recast | Derived] = []
    if recast := [module for module in modules if traits.storage_dtype(module)]:
        found.append(Recast(recast))
    for module in modules:
        for name in traits.derived_weights(module):
            found.append(Derived(module, name, [slot for slot, owner in slots if owner is module], is_replica))
    return found
