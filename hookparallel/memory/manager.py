"""The one memory manager of the process."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

import torch
import wrapt
from torch import nn

from ..devices.links import CardLinks
from .card import CardMemory
from .pinned import PinnedPool
from .probe import Speeds


@dataclass
class Measurements:
    """What probes have found out about the cards and their links."""

    links: CardLinks = field(default_factory=dict)
    speeds: Speeds = field(default_factory=dict)


class Tenant(Protocol):
    """A placed model, as the manager sees it."""

    model: nn.Module

    def held_bytes(self) -> Counter[str]:
        """By device: its weights, their second copies and its buffers."""

    def recover(self) -> None:
        """Clean up after an interrupted call."""

    def movable_bytes(self) -> Counter[str]:
        """By card, about how much it could free for another model now."""

    def take_back(self, card: str, nbytes: int, at_once: bool) -> int:
        """Free about so many bytes of a card. Returns how many."""

    def keep_free(self, card: str, nbytes: int) -> None:
        """Leave so much free in every later plan."""


class MemoryManager:
    """Knows every placed model, and holds what they share: pinned RAM, the cards' memory, and measurements.

    Measurements are kept for as long as any model is placed. After that the machine is measured afresh.
    """

    def __init__(self) -> None:
        self.pinned = PinnedPool()
        self._cards: dict[torch.device, CardMemory] = {}
        self._tenants: weakref.WeakKeyDictionary[Tenant, Measurements] = weakref.WeakKeyDictionary()

    def card(self, device: torch.device) -> CardMemory:
        return self._cards.get(device) or self._cards.setdefault(device, CardMemory(device))

    @property
    def cards(self) -> list[CardMemory]:
        return list(self._cards.values())

    def cached_bytes(self) -> Counter[str]:
        return +Counter({str(card.device): card.cached_bytes for card in self.cards})

    def empty_caches(self) -> None:
        for card in self.cards:
            card.give_way()

    def measurements(self) -> Measurements:
        if self._tenants:
            gc.collect()  # a dropped model is in a cycle with its hooks, and holds cards and pinned RAM until then
        return next(iter(self._tenants.values()), Measurements())

    @wrapt.synchronized
    def admit(self, tenant: Tenant, measurements: Measurements) -> None:
        self._tenants[tenant] = measurements

    @wrapt.synchronized
    def dismiss(self, tenant: Tenant) -> None:
        self._tenants.pop(tenant, None)

    @wrapt.synchronized
    def others(self, *models: nn.Module) -> list[Tenant]:
        return [tenant for tenant in self._tenants if tenant.model not in models]

    def held_by_others(self, model: nn.Module) -> Counter[str]:
        return sum((tenant.held_bytes() for tenant in self.others(model)), Counter())


MANAGER = MemoryManager()
