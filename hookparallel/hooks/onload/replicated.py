"""Weights that have a lasting second copy: a tied weight on another card, or on a replica all that do not stream."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...devices.transfer import TransferEngine
from ...model.formats import total_version
from ...model.index import Region, Slot
from .param_groups import BoundSlot, ParamGroup, Rank, StandIns

Key = tuple[Region, torch.device]


@dataclass(slots=True)
class _Copy:
    tensor: Tensor
    version_sources: list[Tensor]
    version: int | None  # of the original, when it was copied; None if the copy cannot be trusted


class WeightCopies:
    """The copies of one rank. Two modules that share a weight share its copy."""

    def __init__(self, transfers: TransferEngine) -> None:
        self._transfers = transfers
        self._copies: dict[Key, _Copy] = {}

    def of(self, region: Region, device: torch.device) -> Tensor:
        if (region, device) not in self._copies:
            sources = [tensor for weight in region.weights for tensor in weight.version_sources()]
            tensor = self._transfers.move(region.tensor, device)
            self._copies[region, device] = _Copy(tensor, sources, total_version(sources))
        return self._copies[region, device].tensor

    def refresh(self, keys: Iterable[Key] | None = None) -> None:
        """Copy again whatever was edited."""
        for region, device in self._copies if keys is None else keys:
            copy = self._copies[region, device]
            version = total_version(copy.version_sources)
            if version != copy.version:
                copy.version = None
                self._transfers.overwrite(region.tensor, copy.tensor)
                copy.version = version

    def distrust(self, chosen: Callable[[Slot], bool]) -> None:
        for (region, _), copy in self._copies.items():
            if any(chosen(slot) for weight in region.weights for slot in weight.slots):
                copy.version = None

    def note_edit(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._copies[key].version = None

    def drop(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._copies.pop(key, None)

    def held_bytes(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for (_, device), copy in self._copies.items():
            held[str(device)] += copy.tensor.nbytes
        return held


class ReplicatedGroup(ParamGroup):
    """Its stand-ins lie over the rank's own copies, which are refreshed when the original's version changes."""

    def __init__(self, slots: list[BoundSlot], device: torch.device, rank: Rank, copies: WeightCopies) -> None:
        super().__init__(slots, device, rank)
        self._copies = copies
        self._keys = [(region, device) for weight in self.weights for region in weight.regions]
        self._kept: StandIns | None = None
        self._lasting = True
        self._make_copies()

    def _make_copies(self) -> dict[Region, Tensor]:
        return {region: self._copies.of(region, device) for region, device in self._keys}

    def keep_bound(self, watches: bool) -> None:
        self._lasting = True
        self.bind(watches)
        self.stays_bound = True

    def unbind(self, free: bool) -> None:
        self.stays_bound, self._lasting = False, not free
        self.release()

    def _acquire(self, watches: bool) -> StandIns:
        memory = self._make_copies()
        self._copies.refresh(self._keys)
        if self._kept is None or not self._kept.reusable or self._kept.watched != watches:
            self._kept = StandIns(self.weights, memory, watches)
        return self._kept

    def _give_back(self, edited: bool) -> None:
        if not self._lasting:
            self._kept = None
            self._copies.drop(self._keys)
        elif edited:
            self._copies.note_edit(self._keys)
            self._kept = None
