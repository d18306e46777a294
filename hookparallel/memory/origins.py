"""Where a model's tensors came from, so that they can go back."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..checkpoint.file import Source, TensorInfo
from ..devices import backend
from ..model import foreign_hooks
from ..model.index import Region, Slot, TensorIndex, Weight, is_on_a_card
from ..utils import trees
from ..utils.fqn import ancestors


@dataclass
class _Origin:
    """Where one weight came from, and what it was like there."""

    devices: list[torch.device]  # for each of the weight's tensors
    infos: list[TensorInfo | None]
    attribute: weakref.ref[Any] | None = None  # the object that a copy stands in for, while others hold it
    stand_in: weakref.ref[Any] | None = None
    was_inference: bool = False
    was_converted: bool = False


class Origins:
    """Where each of a model's weights came from: its device, and its place in a checkpoint.

    They are kept by module and slot, since paths change when a LoRA wraps a layer, and objects when one is replaced.
    """

    def __init__(self, model: nn.Module) -> None:
        self._by_module: weakref.WeakKeyDictionary[nn.Module, dict[trees.Path, _Origin]] = weakref.WeakKeyDictionary()
        self._usual: weakref.WeakKeyDictionary[nn.Module, torch.device] = weakref.WeakKeyDictionary()
        self.from_a_card = is_on_a_card(model)
        self._derived: weakref.WeakKeyDictionary[nn.Module, dict[str, torch.device]] = weakref.WeakKeyDictionary()
        self._is_recorded = False

    def record_once(self, tensor_index: TensorIndex) -> None:
        if self._is_recorded:
            return
        self._is_recorded = True
        if all(region.tensor.is_meta for region in tensor_index.regions):
            return  # all will come from a checkpoint
        tallies: dict[str, Counter[torch.device]] = {}
        for path, slots in tensor_index.slots.items():
            for slot in slots:
                found = [_real(region.tensor.device) for region in slot.weight.regions]
                self._by_module.setdefault(slot.module, {})[slot.route] = _Origin(found, [None] * len(found))
            if held := [slot.weight.regions[0].tensor for slot in slots if slot.kind != "attribute"]:
                for above in ancestors(path):
                    tallies.setdefault(above, Counter())[_real(held[0].device)] += held[0].nbytes
        self._usual.update({tensor_index.modules[path]: tally.most_common(1)[0][0] for path, tally in tallies.items()})

    def _find(self, weight: Weight) -> _Origin | None:
        found = (self._by_module.get(slot.module, {}).get(slot.route) for slot in weight.slots)
        return next((origin for origin in found if origin and len(origin.devices) == len(weight.regions)), None)

    def device(self, region: Region, tensor_index: TensorIndex) -> torch.device:
        """Return the device that a region came from or, if it was added after install, its nearest relatives did."""
        weight = region.weights[0]
        if origin := self._find(weight):
            return origin.devices[weight.regions.index(region)]
        relatives = (tensor_index.modules[path] for path in ancestors(weight.slots[0].path))
        return next((self._usual[module] for module in relatives if module in self._usual), backend.CPU)

    def info(self, region: Region) -> TensorInfo | None:
        weight = region.weights[0]
        origin = self._find(weight)
        return origin.infos[weight.regions.index(region)] if origin else None

    def was_converted(self, region: Region) -> bool:
        origin = self._find(region.weights[0])
        return origin is not None and origin.was_converted

    def loaded(self, tensor_index: TensorIndex, sources: Mapping[Region, Source]) -> Origins:
        """Return the origins after loading a checkpoint, whose weights come from the CPU."""
        after = Origins(tensor_index.modules[""])
        after.from_a_card = False
        after._is_recorded = True
        for weight in tensor_index.weights:
            loaded = [sources.get(region) for region in weight.regions]
            found = [source if isinstance(source, TensorInfo) else None for source in loaded]
            before = self._find(weight) or _Origin([], [])
            for slot in weight.slots:
                origin = _Origin([backend.CPU] * len(found), found, before.attribute, before.stand_in)
                origin.was_converted = any(source and source.is_converted for source in loaded)
                after._by_module.setdefault(slot.module, {})[slot.route] = origin
        return after

    def note_inference(self, weight: Weight) -> None:
        if origin := self._find(weight):
            origin.was_inference = True

    def was_inference(self, weight: Weight) -> bool:
        origin = self._find(weight)
        return origin is not None and origin.was_inference

    def move_derived_weights(self, tensor_index: TensorIndex, to: torch.device | None) -> None:
        """Move the weights that each forward computes anew to a device, or with None to their layers' parameters."""
        for module, name in _derived_weights(tensor_index):
            tensor = vars(module)[name]
            self._derived.setdefault(module, {}).setdefault(name, tensor.device)
            _move_attribute(module, name, to)

    def return_derived_weights(self, tensor_index: TensorIndex, to: torch.device | None) -> None:
        for module, name in _derived_weights(tensor_index):
            _move_attribute(module, name, to or self._derived.get(module, {}).get(name))

    def replace_attribute(self, slot: Slot, old: Any, new: Any) -> None:
        if origin := self._by_module.get(slot.module, {}).get(slot.route):
            if origin.stand_in is None or origin.stand_in() is not old:
                origin.attribute = weakref.ref(old)
            origin.stand_in = weakref.ref(new)

    def replaced_attribute(self, weight: Weight) -> Any:
        origin = self._find(weight)
        if origin and origin.attribute and origin.stand_in and origin.stand_in() is weight.value:
            return origin.attribute()
        return None


def _real(device: torch.device) -> torch.device:
    return backend.CPU if device.type == "meta" else device


def _derived_weights(tensor_index: TensorIndex) -> Iterator[tuple[nn.Module, str]]:
    for module in tensor_index.modules.values():
        for name in foreign_hooks.derived_weights(module):
            if name in vars(module) and not vars(module)[name].is_meta:
                yield module, name


def _move_attribute(module: nn.Module, name: str, to: torch.device | None) -> None:
    tensor = vars(module)[name]
    device = to or next(module.parameters()).device
    if tensor.device != device:
        vars(module)[name] = tensor.detach().cpu().to(device)  # through RAM, since the link may not be tested
