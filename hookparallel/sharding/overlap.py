"""Holding back work that keys and values do not depend on, so that the cards have it to do while those travel.

Note [Held-back layers]
A linear layer is deferred, and so is what reads its result. The next exchange runs it all, after it has sent. A layer
that was needed sooner, or that no exchange followed, is not held back again. That leaves the queries, and any branch
beside the attention.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor

from .tape import now
from .tensor import Store, shard_of


class HeldBack:
    """Chooses the layers to hold back in one call.

    ``needed_sooner`` has a layer's step and its number since the last exchange. It lasts from call to call.
    """

    def __init__(self, needed_sooner: set[Hashable]) -> None:
        self.is_worthwhile = False  # the last exchange took the link a noticeable time
        self.is_exchanging = False
        self.stores: weakref.WeakSet[Store] = weakref.WeakSet()
        self._needed_sooner = needed_sooner
        self._layers = 0

    def layer(self, step: Hashable, function: Callable[..., Any]) -> Callable[..., Any] | None:
        """Return the function to defer for a linear layer, or None if it is to run at once."""
        self._layers += 1
        key = step, self._layers
        if key in self._needed_sooner:
            return None

        def run(*args: Any) -> Any:
            if not self.is_exchanging:
                self._needed_sooner.add(key)
            return function(*args)

        return run

    def has_any(self, tensors: Iterable[Tensor]) -> bool:
        return any(shard.store in self.stores for shard in map(shard_of, tensors) if shard)

    def restart(self) -> None:
        """Count the layers from zero again, at an exchange and when a block begins."""
        self._layers = 0

    def settle(self) -> None:
        """Replace the held-back parts by their values, after all that was deferred has run."""
        for store in self.stores:
            for parts in store.buffers.values():
                parts.update({part: now(value) for part, value in parts.items()})
        self.stores.clear()
