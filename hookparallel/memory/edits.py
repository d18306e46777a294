"""Seeing edits of the weights that have a lasting copy: on a replica, across a tie, or kept on a card."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..devices import backend
from ..devices.transfer import span
from ..model.index import Region

_SPOTS = 32  # elements of a tensor in RAM, spread evenly
_WINDOW = 16  # elements at each end and in the middle of one on a card, where only neighbours are gathered at once
_WHOLE_NUMBERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Samples:
    """Some values of each of those weights, as they were at the last look.

    Note [Lasting copies]
    A copy serves for as long as the version of its weight is unchanged. The weight is watched at rest, so that an
    edit through ``.data`` changes its version too. For the edits that no version shows, such as those of a quantized
    weight or through numpy, these samples are compared before each call.
    """

    def __init__(self, regions: Iterable[Region]) -> None:
        self._views: dict[object, list[tuple[Region, Tensor]]] = defaultdict(list)  # by device and dtype
        for region in regions:
            for view in _sampled(region.tensor) if region.tensor.numel() else ():
                self._views[view.device, view.dtype].append((region, view))
        self._values = {kind: self._read(kind).cpu() for kind in self._views}  # no budget on a card covers them

    def _read(self, kind: object) -> Tensor:
        return torch.cat([view for _, view in self._views[kind]])

    def edited(self) -> set[Region]:
        """Since the last look."""
        found: set[Region] = set()
        for kind, views in self._views.items():
            before = self._values[kind]
            with backend.unless_full():  # on a full card, the values themselves are compared in RAM
                checksum = _checksum(self._read(kind))  # comparing it waits for the card, once before a call
                if torch.equal(checksum, torch.full_like(checksum, int(_checksum(before)))):
                    continue
            now = self._values[kind] = torch.cat([view.cpu() for _, view in views])
            differences = (before != now).split([len(view) for _, view in views])
            found.update(region for (region, _), differs in zip(views, differences) if differs.any())
        return found


def _checksum(values: Tensor) -> Tensor:
    """One number, so that little crosses the link. It depends on the values' order too."""
    return values.cumsum(0).sum()


def _sampled(tensor: Tensor) -> list[Tensor]:
    """Views as whole numbers, since a NaN differs from itself."""
    flat = tensor.as_strided((span(tensor),), (1,)).view(_WHOLE_NUMBERS.get(tensor.itemsize, torch.int64))
    if tensor.is_cpu:
        return [flat[:: max(1, (len(flat) - 1) // (_SPOTS - 1))]]
    if len(flat) <= 3 * _WINDOW:
        return [flat]
    return [flat[:_WINDOW], flat[len(flat) // 2 :][:_WINDOW], flat[-_WINDOW:]]
