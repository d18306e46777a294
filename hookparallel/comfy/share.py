"""What a placed model holds on a card besides its load device, as ComfyUI's memory manager sees it."""

from __future__ import annotations

import uuid
import weakref
from collections import Counter
from typing import Any, Protocol

import torch
from torch import nn

from ..devices import backend


class Holder(Protocol):
    model: Any
    asks: Counter[str]

    def held(self, card: str) -> int: ...
    def offer(self, card: str, extra: float) -> None: ...
    def take_back(self, card: str, nbytes: float) -> int: ...


class Share:
    """ComfyUI counts a model on one device. So each further card gets one of these, loaded like a ModelPatcher."""

    parent = None
    offload_device = backend.CPU

    def __init__(self, holder: Holder, card: str) -> None:
        self.model = type("PlacedShare", (nn.Module,), {})()  # ComfyUI forgets the share when this is collected
        self.load_device, self.clone_base_uuid = torch.device(card), uuid.uuid4()
        self.share_of = id(holder.model)  # the same for every placement of one model
        self._holder = weakref.proxy(holder)
        self._card = card

    def model_size(self) -> int:
        return int(max(self._holder.asks[self._card], self.loaded_size()))

    def loaded_size(self) -> int:
        return int(self._holder.held(self._card))

    def current_loaded_device(self) -> torch.device:
        return self.load_device

    def partially_load(self, device_to: Any, extra_memory: float = 0, **kwargs: Any) -> int:
        """The model itself is loaded next, and then fills all its cards."""
        self._holder.offer(self._card, extra_memory)
        return 0

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **kwargs: Any) -> int:
        return int(self._holder.take_back(self._card, memory_to_free))

    def detach(self, unpatch_all: bool = True) -> nn.Module:
        if unpatch_all:
            self._holder.take_back(self._card, self.loaded_size())
        return self.model

    def is_clone(self, other: Any) -> bool:
        return other is self

    def is_dynamic(self) -> bool:
        return False

    def model_patches_models(self) -> list[Any]:
        return []

    def model_patches_to(self, device: Any) -> None:
        """It has no patches."""

    def model_dtype(self) -> None:
        """Nor weights of its own."""

    def lowvram_patch_counter(self) -> int:
        return 0
