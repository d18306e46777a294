"""Telling before an allocation whether the driver would refuse it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..placement.machine import driver_room
from ..utils import trees
from . import backend

# torch's CUDA allocator serves requests up to the first size from pages of the second, and others from the third.
_SMALL, _SMALL_PAGE, _LARGE_PAGE = 1 << 20, 2 << 20, 20 << 20


def spare_memory(card: torch.device) -> int:
    """What torch may still take from the driver."""
    untaken, total = backend.untaken_memory(card)
    return untaken - driver_room(total)


def release_cache(card: torch.device) -> int:
    """Hand back what torch has cached. Returns the bytes that this card gained."""
    before = backend.reserved(card)
    backend.release_card_caches()
    return before - backend.reserved(card)


class Headroom:
    """Follows how much of one card is untaken during a call, with few queries.

    Waiting for the error is not enough. On Windows there is none: the card is paged out to RAM, and crawls.
    Elsewhere torch prints an alarm for each refusal.
    """

    def __init__(self, card: torch.device, margin: int) -> None:
        self.card = card
        self.margin = margin  # the bytes to keep untaken
        self._slack = -1  # so much more may be allocated before it is worth asking
        self._has_segments = card.type == "cuda" and torch.cuda.get_allocator_backend() == "native"

    def note(self, result: Any) -> None:
        """An operation has returned this."""
        for tensor in [result] if type(result) is Tensor else trees.tensors(result):
            self._slack -= self._request(tensor.numel() * tensor.element_size())

    def lack(self, nbytes: int) -> int:
        """How much must be freed before so many bytes are allocated."""
        request = self._request(nbytes)
        if request <= self._slack:
            return 0
        self._slack = backend.untaken_memory(self.card)[0] - self.margin
        if request <= self._slack or request <= self.margin // 2 or self._is_cached(nbytes):
            request = 0
        return max(0, request - self._slack)

    def _request(self, nbytes: int) -> int:
        """What the allocator would ask of the driver."""
        page = 1 if not self._has_segments else _SMALL_PAGE if nbytes <= _SMALL else _LARGE_PAGE
        return -(-nbytes // page) * page

    def _is_cached(self, nbytes: int) -> bool:
        """Whether torch's cache has a gap for it."""
        if not self._has_segments:  # CUDA's own pool joins its gaps, and of other allocators nothing is known
            return self.card.type == "cuda" and backend.cached(self.card) >= nbytes
        pool = self.card.index, torch.cuda.current_stream(self.card).cuda_stream, nbytes <= _SMALL
        return any(
            block["state"] == "inactive" and block["size"] >= nbytes
            for segment in torch.cuda.memory_snapshot()
            if (segment["device"], segment["stream"], segment["segment_type"] == "small") == pool
            for block in segment["blocks"]
        )
