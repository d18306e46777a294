"""Weights like the resting ones, over memory on the computing device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...model import formats
from ...model.formats import addresses
from ...model.index import Region, Weight
from ...utils.torch_compat import count_users
from ..backward import refuse_gradients


class StandIns:
    """With ``watched``, the plain ones show every edit in their version, even one made through ``.data``."""

    def __init__(self, weights: Sequence[Weight], memory: Mapping[Region, Tensor], watched: bool) -> None:
        self.watched = watched
        self.values = {weight: _stand_in(weight, memory, watched) for weight in weights}
        self._inner_tensors = [tensor for value in self.values.values() for tensor in formats.inner_tensors(value)]
        wrappers = [value for value in self.values.values() if isinstance(value, Tensor) and formats.is_wrapper(value)]
        self._version_sources = [tensor for tensor in [*self._inner_tensors, *wrappers] if not tensor.is_inference()]
        self._state = self._read_state()
        # A format that copies its scales when it is rebuilt would keep the ones that it first saw.
        self.reusable = self._state[0] == [tensor.data_ptr() for weight in weights for tensor in weight.over(memory)]

    def _read_state(self) -> tuple[list[int], int]:
        return addresses(self._inner_tensors), formats.total_version(self._version_sources)

    @property
    def were_edited(self) -> bool:
        return self._read_state() != self._state


class RingStandIns(StandIns):
    """Stand-ins over a buffer that holds other weights once their block has run.

    Note [References that outlive a block]
    Between its block's calls a stand-in points at the resting weight, so whoever kept it sees true values. A view
    cannot be redirected like that, but it counts as a user of the storage, and the buffer is then left to it.
    """

    def __init__(self, weights: Sequence[Weight], memory: Mapping[Region, Tensor], watched: bool) -> None:
        super().__init__(weights, memory, watched)
        resting = [formats.bare(tensor) for weight in weights for tensor in formats.inner_tensors(weight.value)]
        self._in_buffer = list(map(formats.bare, self._inner_tensors))
        self._at_rest = []
        for inner_tensor, tensor in zip(self._inner_tensors, resting):
            with torch.inference_mode(inner_tensor.is_inference()):
                self._at_rest.append(formats.alias(tensor))
        self._storages = {tensor.untyped_storage() for tensor in memory.values()}
        self._own_users = sum(tensor.untyped_storage() in self._storages for tensor in self._in_buffer)
        self._users = 0

    def enter_buffer(self) -> None:
        formats.point_at(self._inner_tensors, self._in_buffer)
        self._users = self._count_users()

    @property
    def have_views(self) -> bool:
        """Whether more tensors use the buffer than when the stand-ins entered it."""
        return self._count_users() > self._users

    def leave_buffer(self) -> bool:
        """Returns whether a view still uses the buffer. That is read last, since another thread may be making one."""
        formats.point_at(self._inner_tensors, self._at_rest)
        return self._count_users() > self._users - self._own_users

    def _count_users(self) -> int:
        return sum([count_users(storage) for storage in self._storages])


def _stand_in(weight: Weight, memory: Mapping[Region, Tensor], watched: bool) -> Any:
    watched = watched and formats.is_plain(weight.value)
    # Blocks update buffers, and only a version counter shows that.
    versioned = watched or weight.slots[0].kind != "parameter"
    value = formats.with_memory(weight.value, weight.over(memory), versioned=versioned)
    if formats.is_plain(value):
        refuse_gradients(value)
        if len(weight.regions) == 1:
            value.__dict__ = weight.value.__dict__  # so that a flag that is set on either shows on both
    if watched:
        formats.watch([value])
    return value
