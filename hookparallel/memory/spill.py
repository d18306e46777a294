"""Moving resident weights to RAM at short notice, and back."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

import torch

from ..devices import backend
from ..devices.meter import moving_weights
from ..model.index import Region, TensorIndex
from ..placement.layout import Layout
from .store import WeightStore


class Spill:
    """The weights of one plan that have left their card for lack of room, until another plan is applied."""

    def __init__(self, tensor_index: TensorIndex, layout: Layout, store: WeightStore) -> None:
        self.away: dict[str, torch.device] = {}  # by hooked module, the card that its weights have left
        self.most: Counter[torch.device] = Counter()  # the most bytes that were away from each card at once
        self.latest = ""  # the hooked module that began last
        self.on_leaving: dict[str, list[Callable[[], object]]] = defaultdict(list)
        self._tensor_index = tensor_index
        self._layout = layout
        self._store = store

    @functools.cached_property
    def _movable(self) -> dict[str, list[Region]]:
        """The regions that may leave, by hooked module. Not the first parameter, whose device is the model's."""
        first = next(self._tensor_index.modules[""].parameters(), None)
        found: dict[str, list[Region]] = defaultdict(list)
        for path, unit, _, store in self._layout.uses[0]:
            regions = [self._tensor_index.regions[part.key] for part in unit.parts if part.streams]
            is_first = any(weight.value is first for region in regions for weight in region.weights)
            if not (unit.tied or is_first or self._layout.hook_points[0][path].encloses):
                found[path] += [region for region in regions if region not in found[path] and store != "cpu"]
        return found

    def evict(
        self, device: torch.device, nbytes: int, busy: Collection[str], used: Collection[torch.UntypedStorage]
    ) -> int:
        """Move about so many bytes to RAM, but none that is ``used`` or a ``busy`` module's. Returns how many."""
        paths = list(self._movable)
        # Those that have run are not needed again in this call. Of the others, the last are needed latest.
        turn = paths.index(self.latest) if self.latest in self._movable else 0
        freed = 0
        self.most[device] += 0  # even an attempt calls for a new plan
        for path in [*reversed(paths[:turn]), *reversed(paths[turn:])]:
            regions = self._on(device, path)
            if path in busy or not regions or any(region.tensor.untyped_storage() in used for region in regions):
                continue
            size = sum(region.tensor.nbytes for region in regions)
            if freed >= nbytes or size > backend.memory(backend.CPU)[0] / 2:
                break
            self.away[path] = device
            self.most[device] = max(self.most[device], self._bytes_away(device) + size)
            for callback in self.on_leaving.pop(path, ()):
                callback()
            self._store.relocate(regions, backend.CPU)
            freed += size
        return freed

    def _on(self, device: torch.device, path: str) -> list[Region]:
        return [region for region in self._movable[path] if region.tensor.device == device]

    def _missing(self, path: str, device: torch.device) -> list[Region]:
        homes = self._layout.homes
        return [region for region in self._on(backend.CPU, path) if homes[region.key] == str(device)]

    def _bytes_away(self, device: torch.device) -> int:
        return sum(region.tensor.nbytes for path in self.away for region in self._missing(path, device))

    def bring_back(self, path: str) -> None:
        device = self.away[path]
        with moving_weights(device):
            backend.release_card_caches()  # see Note [Slabs]
            self._store.relocate(self._missing(path, device), device)
        del self.away[path]
