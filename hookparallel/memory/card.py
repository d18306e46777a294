"""The one owner of a card's memory, as far as that is not fixed by a plan."""

from __future__ import annotations

import math
import weakref

import torch

from ..devices import backend
from ..devices.headroom import release_cache, spare_memory
from ..model.call_size import CallSize
from ..placement.rows import CardPool
from .card_cache import CardCache
from .profile import CallProfile, Need


class CardMemory:
    """Divides what is free between the calls' activations and the caches of weights. It counts reserved bytes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failures = 0  # operations that ran out of memory, and were run again
        self._caches: weakref.WeakValueDictionary[object, CardCache] = weakref.WeakValueDictionary()
        self._latest: object = None  # the call that shaped torch's cache

    def cache(self, pool: CardPool, link: float) -> CardCache:
        """All the models whose budget is what is free share one cache."""
        key = None if pool.limit is None else pool
        return self._caches.setdefault(key, CardCache(self.device, pool.limit or math.inf, link))

    @property
    def caches(self) -> list[CardCache]:
        return list(self._caches.values())

    @property
    def cached_bytes(self) -> int:
        """They give way to anything, so a plan may count them as free."""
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
        self._latest, spare = (profile, size.shapes), spare_memory(self.device)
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
