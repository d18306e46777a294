"""The one memory manager of the process, and the one owner of each card's memory."""

from __future__ import annotations

import gc
import math
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

import torch
import wrapt
from torch import nn

from ..devices import backend
from ..devices.links import CardLinks
from ..devices.meter import release_cache, spare_memory
from ..model.call_size import CallSize
from ..placement.plan import CardPool
from .card_cache import CardCache
from .pinned import PinnedPool
from .probe import Speeds
from .profile import CallProfile, Need


class CardMemory:
    """Divides what is free between the calls' activations and the caches of weights. It counts reserved bytes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failures = 0  # operations that ran out of memory, and were run again
        self._caches: weakref.WeakValueDictionary[object, CardCache] = weakref.WeakValueDictionary()
        self._latest: object = None  # the call that shaped torch's cache

    def cache(self, pool: CardPool, link: float) -> CardCache:
        """Return the cache for a pool. All the models whose budget is what is free share one."""
        key = None if pool.limit is None else pool
        return self._caches.setdefault(key, CardCache(self.device, pool.limit or math.inf, link))

    @property
    def caches(self) -> list[CardCache]:
        return list(self._caches.values())

    @property
    def cached_bytes(self) -> int:
        """The bytes that its caches hold. They give way to anything, so a plan may count them as free."""
        return sum(cache.arena.nbytes for cache in self.caches)

    @property
    def refusals(self) -> int:
        return backend.retries(self.device) + self.failures

    def begin(self, profile: CallProfile, size: CallSize, need: Need) -> int:
        """Make room for a call. Returns what its activations can take before the driver refuses any."""
        wants_more = False
        for cache in self.caches:
            with cache.lock:
                wants_more |= cache.begin(profile, need)
        # What torch has cached is in pieces that suit the last call. Only a like one can count on them.
        is_repeat = need.is_sure and self._latest == (profile, size.shapes)
        self._latest = (profile, size.shapes)
        spare = spare_memory(self.device)
        if spare < 0 or not (is_repeat or (need.is_sure and spare >= need.on(self.device) and not wants_more)):
            release_cache(self.device)
        reusable = backend.cached(self.device) if is_repeat else 0
        for cache in self.caches:
            with cache.lock:
                cache.resize(profile.owner, reusable)
        return spare_memory(self.device) + (backend.cached(self.device) if is_repeat else 0)

    def end(self, profile: CallProfile) -> None:
        for cache in self.caches:
            with cache.lock:
                cache.end(profile.owner)

    def give_way(self, nbytes: float = math.inf) -> int:
        """Free at least so many bytes of cached weights, if there are any. Returns how many."""
        freed = 0
        for cache in self.caches:
            freed += cache.give_way(nbytes - freed) if freed < nbytes else 0
        return freed


@dataclass
class Measurements:
    """What probes have found out about the cards and their links."""

    links: CardLinks = field(default_factory=dict)
    speeds: Speeds = field(default_factory=dict)


class Tenant(Protocol):
    """A placed model, as the manager sees it."""

    model: nn.Module

    def held_bytes(self) -> Counter[str]:
        """Return the bytes of its weights, their second copies and its buffers, by device."""

    def recover(self) -> None:
        """Clean up after an interrupted call."""

    def movable_bytes(self) -> Counter[str]:
        """Return about how much it could free for another model now, by card."""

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
