"""The experts that recent tokens used, kept in a card's spare room."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..devices import backend
from ..devices.meter import moving_weights, spare_memory
from .buffer import CopyPlan, allocate

_WORTH_GROWING = 1.25  # times its slots; a new slab begins empty


@dataclass
class _LayerCache:
    """The experts that are kept for one layer."""

    slots: Tensor  # a row of bytes for each expert that it can keep
    version: int  # of the weights that were copied
    kept: OrderedDict[int, int] = field(default_factory=OrderedDict)  # each expert's slot, the latest used last


class ExpertCache:
    """Each layer's most recently used experts. One list for all would lose each just before its next turn."""

    def __init__(self, device: torch.device, copy_plans: Sequence[CopyPlan]) -> None:
        self._device = device
        self._sizes = {plan: sum(each.nbytes for each in plan.by_expert[0]) for plan in copy_plans if plan.experts}
        self._layers: dict[CopyPlan, _LayerCache] = {}
        self._limit = 0.0

    @property
    def nbytes(self) -> int:
        return sum([layer.slots.numel() for layer in self._layers.values()])

    def keep_at_most(self, nbytes: float) -> None:
        """Set the limit, and free whole layers until it is met. No copy may be using their slots."""
        self._limit = max(0, nbytes)
        while self.nbytes > self._limit:
            self._layers.popitem()

    def forget(self, copy_plan: CopyPlan) -> None:
        if layer := self._layers.get(copy_plan):
            layer.version = -1

    def grow(self, copy_plan: CopyPlan) -> bool:
        """Give a layer its part of the limit, if the card can spare it. Returns whether it has new memory."""
        count = min(copy_plan.experts, int(self._limit // max(1, sum(self._sizes.values()))))
        present = len(self._layers[copy_plan].slots) if copy_plan in self._layers else 0
        nbytes = count * self._sizes[copy_plan]
        if count <= _WORTH_GROWING * present or self.nbytes + (count - present) * self._sizes[copy_plan] > self._limit:
            return False
        with backend.unless_full(), moving_weights(self._device):
            backend.release_card_caches()  # see Note [Slabs]
            if nbytes <= spare_memory(self._device):
                self._layers[copy_plan] = _LayerCache(
                    allocate(nbytes, self._device).view(count, -1), copy_plan.version()
                )
                return True
        self._limit = self.nbytes  # or every token would try again
        return False

    def slots_for(self, copy_plan: CopyPlan, chosen: Sequence[int]) -> Iterator[tuple[int, Tensor | None, bool]]:
        """Yield each chosen expert, its slot or None, and whether that holds it. If not, the caller fills it."""
        layer = self._layers.get(copy_plan)
        if layer is None:
            yield from ((expert, None, False) for expert in chosen)
            return
        if layer.version != copy_plan.version():  # see Note [Lasting copies]
            layer.kept = OrderedDict()
            layer.version = copy_plan.version()
        for expert in sorted(chosen, key=lambda expert: expert not in layer.kept):  # before a miss can evict them
            is_kept = expert in layer.kept
            if is_kept:
                slot = layer.kept.pop(expert)
            elif len(layer.kept) == len(layer.slots):
                slot = layer.kept.popitem(last=False)[1]
            else:
                slot = min(set(range(len(layer.slots))) - set(layer.kept.values()))
            yield expert, layer.slots[slot], is_kept
            layer.kept[expert] = slot  # not before, since the copy may fail
