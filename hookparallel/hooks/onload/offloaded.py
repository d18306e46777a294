"""Weights that stream: they arrive in a buffer of the prefetcher's ring for each call of their block."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import HookParallelError
from ...memory.buffer import CopyPlan, PrefetchBuffer
from ...memory.prefetch import Prefetcher
from ...model import aliases, formats
from ...model.index import Region, attributes
from ...utils import torch_compat, trees
from .param_groups import BoundSlot, ParamGroup, Rank, RingStandIns, StandIns


class OffloadedGroup(ParamGroup):
    """``bind`` waits for the group's prefetch, and ``release`` hands the buffer on to the next."""

    def __init__(self, slots: list[BoundSlot], rank: Rank, copy_plan: CopyPlan, prefetcher: Prefetcher) -> None:
        super().__init__(slots, prefetcher.device, rank)
        self.copy_plan, self._prefetcher = copy_plan, prefetcher
        self._held: tuple[PrefetchBuffer, RingStandIns] | None = None
        self.is_read_later = False  # by deferred operations, so its buffer is kept until ``hand_on``
        self._unreleased: list[tuple[PrefetchBuffer, RingStandIns | None]] = []
        self.chosen: list[int] | None = None  # the only experts that its module is about to read
        self._lent: PrefetchBuffer | None = None
        self._is_plain = all(formats.is_plain(weight.value) for weight in self.weights)

    def _past_modes(self) -> contextlib.AbstractContextManager[object]:
        """Making stand-ins allocates nothing, and takes several times as long under a dispatch mode."""
        return torch_compat.without_subclass_dispatch() if self._is_plain else contextlib.nullcontext()

    def _acquire(self, watches: bool) -> StandIns:
        buffer = self._prefetcher.acquire(self.copy_plan, self.chosen)
        with self._past_modes():
            self._held = buffer, self._stand_ins_in(buffer, watches)
            self._held[1].enter_buffer()
        return self._held[1]

    def prepare(self, watches: bool) -> None:
        """Made between a CPU's activations, these small lasting objects would keep the heap from reusing them."""
        if self._is_plain:
            self._stand_ins_in(self._prefetcher.likely_buffer(self.copy_plan), watches and self.may_watch)

    def _stand_ins_in(self, buffer: PrefetchBuffer, watches: bool) -> RingStandIns:
        stand_ins = buffer.stand_ins.get(self.copy_plan)
        if stand_ins is None or not stand_ins.reusable or stand_ins.watched != watches:
            stand_ins = buffer.stand_ins[self.copy_plan] = RingStandIns(self.weights, self._memory_in(buffer), watches)
        return stand_ins

    def _give_back(self, edited: bool) -> None:
        if self._held is None:
            return
        buffer, stand_ins = self._held
        if torch.is_autocast_enabled(self.device.type):
            torch.clear_autocast_cache()  # or it would keep a cast of every streamed weight
        if edited:
            buffer.stand_ins.pop(self.copy_plan, None)
            buffer.copy_plan = None
        stand_ins.leave_buffer()
        self._held = None
        self._unreleased.append((buffer, stand_ins))
        del buffer, stand_ins  # so that evicting the buffer frees it
        if not self.is_read_later:
            self.hand_on()

    @property
    def is_held_up(self) -> bool:
        """By buffers that are read later."""
        return self._prefetcher.is_held_up

    def hand_on(self) -> None:
        """Nothing reads its buffers any more."""
        while self._unreleased:
            buffer, stand_ins = self._unreleased.pop()
            if stand_ins and stand_ins.have_left_views:
                self._prefetcher.give_up(buffer)
            self._prefetcher.release(buffer, self.copy_plan)
            del buffer, stand_ins
        self.is_read_later = False
        if not self._prefetcher.is_deferred:
            self._prefetcher.prefetch()

    def lend(self) -> Mapping[Region, Tensor]:
        buffer = self._lent = self._lent or self._prefetcher.acquire(self.copy_plan)
        if self not in buffer.stand_ins:
            with torch_compat.without_subclass_dispatch():
                buffer.stand_ins[self] = self._memory_in(buffer)
        return buffer.stand_ins[self]

    def take_back(self) -> None:
        if self._lent:
            self._unreleased.append((self._lent, None))
            self._lent = None
            if not self.is_read_later:
                self.hand_on()

    def _memory_in(self, buffer: PrefetchBuffer) -> dict[Region, Tensor]:
        return {region: buffer.view(at, region.tensor) for region, at in self.copy_plan.offsets.items()}

    def distrust(self, layers: Collection[nn.Module] | None) -> None:
        if layers is None or any(slot.module in layers for weight in self.weights for slot in weight.slots):
            self._prefetcher.drop(self.copy_plan)
            self._prefetcher.experts.forget(self.copy_plan)

    def _keep_edits(self, edited: bool, interrupted: bool) -> None:
        if self.chosen is None:
            super()._keep_edits(edited, interrupted)
        elif edited:  # the other experts' places hold anything at all
            raise HookParallelError(
                f"The experts of {self.copy_plan.path} were edited after an interrupt, while only some of them were in "
                "place, so the edit was not kept. Make it again."
            )

    def _edited_on_replica(self) -> None:
        """The edit would be lost when the buffer is next filled, so the rank must not go on."""
        self._before_write([region.tensor for region in self.copy_plan.offsets])

    def _borrows(self, tensor: Tensor) -> bool:
        if torch_compat.is_sharded(tensor):
            return False
        if type(tensor) is Tensor:
            return tensor.layout is torch.strided and not tensor.is_nested and self._prefetcher.holds(tensor)
        return any(self._prefetcher.holds(formats.bare(inner_tensor)) for inner_tensor in formats.inner_tensors(tensor))

    def _is_stand_in(self, tensor: Tensor) -> bool:
        return self._held is not None and any(tensor is value for value in self._held[1].values.values())

    def _detached(self, tensor: Tensor) -> Tensor:
        """The tensor, over memory of its own if it was in the ring."""
        if not self._borrows(tensor):
            return tensor
        copy = formats.copied_to(tensor, self.device, self._transfers)
        return formats.become(tensor, copy) if type(tensor) is Tensor and not self._is_stand_in(tensor) else copy

    def _keep_replacement(self, slot: BoundSlot) -> None:
        if isinstance(value := slot.get(), Tensor):
            slot.put(self._detached(value))
        super()._keep_replacement(slot)

    def detach_views(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        """Take the views that can be found out of the buffer, which then need not be given up. Returns the output."""
        if type(output) is not Tensor or self._borrows(output):
            output = trees.map_tensors(output, self._detached)
        for path, found in list(trees.walk(arguments)):
            if isinstance(found, Tensor) and len(path) > 1 and (detached := self._detached(found)) is not found:
                trees.put_at(arguments, path, detached)
        if self._held and self._held[1].have_views:
            for inner in module.modules():
                self._move_kept_views(inner, self._held[0])
        return output

    def _move_kept_views(self, module: nn.Module, buffer: PrefetchBuffer) -> None:
        """A view that the block keeps becomes one of the resting weight, and streams with it from the next call on."""
        slots = {slot.route for slot in self._slots if slot.module is module and slot.stand_in is not None}
        for route, kept in list(attributes(module)):
            if route in slots or type(kept) is not Tensor or not self._borrows(kept) or self._is_stand_in(kept):
                continue
            at = buffer.offset_of(kept)
            places = [(region, at - start) for region, start in self.copy_plan.offsets.items() if at is not None]
            found = next(((region, offset) for region, offset in places if 0 <= offset < region.tensor.nbytes), None)
            if found is None or self._is_replica:
                self._detached(kept)
                continue
            resting = aliases.Window(found[1], kept.shape, kept.stride(), kept.dtype).onto(found[0].tensor)
            self.is_outdated = True
            self._slots.append(BoundSlot(module, route, True, None))  # until then, it is copied when used
            trees.put_at(vars(module), route, resting)
