"""Counting what a split call shared, gathered and held."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from .tensor import Store


@dataclass
class Tally:
    """What became of one call."""

    split_work: int = 0  # in multiplications
    whole_work: int = 0
    gathers: Counter[str] = field(default_factory=Counter)  # by operation
    gathered_bytes: Counter[str] = field(default_factory=Counter)
    exchanged_bytes: int = 0  # the most keys and values that one attention needed on each card
    operations: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0  # that the sharded tensors would have taken whole. It is counted only in a call with slices.

    def hold(self, store: Store, nbytes: int) -> None:
        def _on_freed() -> None:
            self.live_bytes -= nbytes

        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(store, _on_freed).atexit = False

    def add_gather(self, name: str, tensor: Tensor) -> None:
        self.gathers[name] += 1
        self.gathered_bytes[name] += tensor.nbytes

    def add_work(self, work: int, is_split: bool) -> None:
        self.split_work += work * is_split
        self.whole_work += work * (not is_split)

    @property
    def split_share(self) -> float:
        return self.split_work / max(1, self.split_work + self.whole_work)
