"""Lending a stage its weights: stand-ins fill the modules' slots for the call, and the resting weights return after."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...devices.transfer import same_bytes
from ...memory.flat import view_in
from ...memory.prefetch import CopyPlan, PrefetchBuffer, Prefetcher
from ...model import aliases, formats
from ...model.formats import addresses, total_version
from ...model.index import Region, Slot, Weight, attributes
from ...utils import trees
from ..context import Context
from .stand_ins import RingStandIns, StandIns

BeforeWrite = Callable[[Sequence[Tensor]], None]  # told of resting tensors that are about to be edited


class ParamGroup:
    """The weights of one stage that do not rest on its device.

    An interrupt can land between any two lines, so each step is recorded before it is taken, and ``release`` can be
    repeated.
    """

    def __init__(
        self,
        slots: Sequence[tuple[Slot, nn.Module]],
        device: torch.device,
        context: Context,
        is_replica: bool,
        before_write: BeforeWrite,
    ) -> None:
        self.device, self._context, self._is_replica, self._before_write = device, context, is_replica, before_write
        self.weights = list(dict.fromkeys(slot.weight for slot, _ in slots))
        index = {weight: position for position, weight in enumerate(self.weights)}
        self._slots = [_Bound.of(slot, module, index[slot.weight]) for slot, module in slots]
        self._inner_tensors = [
            inner_tensor for weight in self.weights for inner_tensor in formats.inner_tensors(weight.value)
        ]
        self._addresses = addresses(self._inner_tensors)
        self._version_sources = [tensor for weight in self.weights for tensor in weight.version_sources()]
        self._lent: StandIns | None = None
        self._lent_version = 0
        self._depth = 0

    def _stand_ins(self) -> StandIns:
        raise NotImplementedError

    def _return(self, edited: bool) -> None:
        """The stand-ins are no longer in use."""

    @property
    def was_edited(self) -> bool:
        return self._lent is not None and self._lent.were_edited

    def bind(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._lent_version = total_version(self._version_sources)
        self._lent = lent = self._stand_ins()
        unmoved = addresses(self._inner_tensors) == self._addresses
        for bound in self._slots:
            resting = bound.get()
            if unmoved and resting is bound.known:
                bound.lend(resting, lent.values[bound.index])
            elif formats.is_weight(resting) and formats.inner_tensors(resting)[0].device != self.device:
                # Replaced in the middle of a call, so what was prefetched is out of date.
                bound.lend(resting, formats.copied_to(resting, self.device, self._context.transfers))
                self._context.outdated = True

    def release(self, interrupted: bool = False) -> None:
        if self._depth > 1 and not interrupted:
            self._depth -= 1
            return
        lent, edited = self._lent, self.was_edited
        try:
            for bound in self._slots:
                if not bound.take_back():
                    self._keep_replacement(bound)
            # After an interrupt, the user may have edited a stand-in through .data, believing it to be the weight.
            unseen = interrupted and total_version(self._version_sources) == self._lent_version
            if edited and self._is_replica:
                self._edited_on_replica()
            elif lent and (edited or (unseen and not lent.watched)) and not self._is_replica:
                for weight, value in zip(self.weights, lent.values):
                    self._write_back(weight, value)
        finally:
            self._lent, self._depth = None, 0
            self._return(edited)

    def _edited_on_replica(self) -> None:
        """A replica's edits never reach the resting weights."""

    def _keep_replacement(self, bound: _Bound) -> None:
        """The block has put another value in a slot."""
        self._context.outdated |= not self._is_replica

    def _write_back(self, weight: Weight, value: Any) -> None:
        transfers = self._context.transfers
        pairs = [
            (formats.bare(new), formats.bare(old))
            for new, old in zip(*map(formats.inner_tensors, (value, weight.value)))
        ]
        if all((new.shape, new.dtype) == (old.shape, old.dtype) for new, old in pairs):
            for new, old in pairs:
                if not same_bytes(new, old):
                    self._before_write([old])
                    transfers.overwrite(new, old)
        else:
            self._before_write([old for _, old in pairs])
            self._context.outdated = True
            formats.become(
                weight.value, formats.with_memory(weight.value, [transfers.move(n, o.device) for n, o in pairs])
            )


@dataclass(slots=True, eq=False)
class _Bound:
    """A slot, in the module of one rank."""

    module: nn.Module
    route: trees.Path
    is_attribute: bool
    known: Any  # what it held when the weights were placed
    index: int  # of its stand-in
    resting: Any = None
    stand_in: Any = None

    @staticmethod
    def of(slot: Slot, module: nn.Module, index: int) -> _Bound:
        return _Bound(module, slot.route, slot.kind == "attribute", slot.weight.value, index)

    def get(self) -> Any:
        route = self.route
        if self.is_attribute:
            return trees.get_at(vars(self.module), route)
        return self.module.__dict__[route[0]].get(route[1])

    def put(self, value: Any) -> None:
        route = self.route
        if self.is_attribute:
            trees.put_at(vars(self.module), route, value)
        else:
            self.module.__dict__[route[0]][route[1]] = value

    def lend(self, resting: Any, stand_in: Any) -> None:
        self.resting, self.stand_in = resting, stand_in
        self.put(stand_in)

    def take_back(self) -> bool:
        """False if the block put something else there, which is then kept."""
        if self.stand_in is None:
            return True
        found = self.get()
        untouched = found is self.stand_in or found is self.resting or _is_same_view(found, self.stand_in)
        if untouched:
            self.put(self.resting)
        self.resting = self.stand_in = None
        return untouched


def _is_same_view(first: Any, second: Any) -> bool:
    """As when a block assigns ``self.transposed = self.weight.t()`` in every call."""
    if not (formats.is_plain(first) and formats.is_plain(second)):
        return False
    return first.untyped_storage() is second.untyped_storage() and aliases.window_of(first, second) is None


class OffloadedGroup(ParamGroup):
    """Weights that arrive in a buffer of the ring for each call."""

    copy_plan: CopyPlan
    prefetcher: Prefetcher

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._held: tuple[PrefetchBuffer, RingStandIns] | None = None

    def _stand_ins(self) -> StandIns:
        buffer = self.prefetcher.acquire(self.copy_plan)
        self._held = buffer, self._over(buffer)
        self._held[1].enter_buffer()
        return self._held[1]

    def prepare(self, turn: int) -> None:
        """Made between a CPU's activations, these small lasting objects would keep the heap from reusing them."""
        if all(formats.is_plain(weight.value) for weight in self.weights):
            self._over(self.prefetcher.ring[turn % len(self.prefetcher.ring)])

    def _over(self, buffer: PrefetchBuffer) -> RingStandIns:
        stand_ins = buffer.stand_ins.get(self.copy_plan)
        if stand_ins is None or not stand_ins.reusable or stand_ins.watched != self._context.watches:
            memory = {region: view_in(buffer.flat, at, region.tensor) for region, at in self.copy_plan.offsets.items()}
            stand_ins = buffer.stand_ins[self.copy_plan] = RingStandIns(self.weights, memory, self._context.watches)
        return stand_ins

    def _return(self, edited: bool) -> None:
        if self._held is None:
            return
        buffer, stand_ins = self._held
        if torch.is_autocast_enabled(self.device.type):
            torch.clear_autocast_cache()  # or it would keep a cast of every streamed weight
        if edited:
            buffer.stand_ins.pop(self.copy_plan, None)
            buffer.copy_plan = None
        if stand_ins.leave_buffer():
            self.prefetcher.give_up(buffer)
        self._held = None
        self.prefetcher.release(buffer)

    def _edited_on_replica(self) -> None:
        """The edit would be lost when the buffer is next filled, so the rank must not go on."""
        self._before_write([region.tensor for region in self.copy_plan.offsets])

    def _borrows(self, tensor: Tensor) -> bool:
        if type(tensor) is Tensor:
            return tensor.layout is torch.strided and not tensor.is_nested and self.prefetcher.holds(tensor)
        return any(self.prefetcher.holds(formats.bare(inner_tensor)) for inner_tensor in formats.inner_tensors(tensor))

    def _is_stand_in(self, tensor: Tensor) -> bool:
        return self._held is not None and any(tensor is value for value in self._held[1].values)

    def _detached(self, tensor: Tensor) -> Tensor:
        """The tensor, over memory of its own if it was in the ring."""
        if not self._borrows(tensor):
            return tensor
        copy = formats.copied_to(tensor, self.device, self._context.transfers)
        return formats.become(tensor, copy) if type(tensor) is Tensor and not self._is_stand_in(tensor) else copy

    def _keep_replacement(self, bound: _Bound) -> None:
        if isinstance(value := bound.get(), Tensor):
            bound.put(self._detached(value))
        super()._keep_replacement(bound)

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
        slots = {bound.route for bound in self._slots if bound.module is module and bound.stand_in is not None}
        for route, kept in list(attributes(module)):
            if route in slots or type(kept) is not Tensor or not self._borrows(kept) or self._is_stand_in(kept):
                continue
            at = kept.data_ptr() - buffer.flat.data_ptr()
            places = [(region, at - start) for region, start in self.copy_plan.offsets.items()]
            found = next(((region, offset) for region, offset in places if 0 <= offset < region.tensor.nbytes), None)
            if found is None or self._is_replica:
                self._detached(kept)
                continue
            resting = aliases.Window(found[1], kept.shape, kept.stride(), kept.dtype).onto(found[0].tensor)
            self._context.outdated = True
            self._slots.append(_Bound(module, route, True, known=self, index=0))  # until then, it is copied when used
            trees.put_at(vars(module), route, resting)


class WeightCopies:
    """The second copies that one rank keeps: of tied weights, or on a replica of all that do not stream."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.memory: dict[tuple[Region, torch.device], Tensor] = {}
        self._versions: dict[tuple[Region, torch.device], tuple[list[Tensor], int]] = {}

    def of(self, region: Region, device: torch.device) -> Tensor:
        key = region, device
        if key not in self.memory:
            self.memory[key] = self._context.transfers.move(region.tensor, device)
            version_sources = [tensor for weight in region.weights for tensor in weight.version_sources()]
            self._versions[key] = version_sources, total_version(version_sources)
        return self.memory[key]

    def freshen(self, keys: Sequence[tuple[Region, torch.device]] | None = None, force: bool = False) -> None:
        for key in list(self.memory) if keys is None else keys:
            version_sources, version = self._versions[key]
            if force or total_version(version_sources) != version:
                self._versions[key] = version_sources, -1
                self._context.transfers.overwrite(key[0].tensor, self.memory[key])
                self._versions[key] = version_sources, total_version(version_sources)

    def distrust(self, keys: Sequence[tuple[Region, torch.device]]) -> None:
        """These copies were edited, and are made again before their next use."""
        for key in keys:
            self._versions[key] = self._versions[key][0], -1

    def drop(self, keys: Sequence[tuple[Region, torch.device]]) -> None:
        for key in keys:
            self.memory.pop(key, None)
            self._versions.pop(key, None)


class ReplicatedGroup(ParamGroup):
    """Weights that have a lasting copy on the hooked module's device."""

    copies: WeightCopies
    lasting = True  # off for a moment when memory is short: the copies are then made for each call

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.keys = [(region, self.device) for weight in self.weights for region in weight.regions]
        self._kept: StandIns | None = None

    def prepare(self) -> dict[Region, Tensor]:
        return {region: self.copies.of(region, device) for region, device in self.keys}

    def forget(self) -> None:
        self._kept = None
        self.copies.drop(self.keys)

    def _stand_ins(self) -> StandIns:
        if self._kept is None or not self._kept.reusable or self._kept.watched != self._context.watches:
            memory = self.prepare()
            self.copies.freshen(self.keys)
            self._kept = StandIns(self.weights, memory, self._context.watches)
        self.copies.freshen(self.keys)
        return self._kept

    def _return(self, edited: bool) -> None:
        if not self.lasting:
            self.forget()
        elif edited:
            self.copies.distrust(self.keys)
            self._kept = None
