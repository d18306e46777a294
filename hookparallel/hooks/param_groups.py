"""Parameter groups: stand-ins fill the modules' slots while a block runs, and the resting weights return after it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..devices.transfer import TransferEngine, same_bytes
from ..errors import HookParallelError
from ..memory.buffer import CopyPlan, PrefetchBuffer
from ..memory.prefetch import Prefetcher
from ..model import aliases, formats
from ..model.formats import addresses, total_version
from ..model.index import Region, Slot, Weight, attributes
from ..sharding.gradients import refuse_gradients
from ..utils import torch_compat, trees
from ..utils.torch_compat import count_users

Key = tuple[Region, torch.device]


class StandIns:
    """A group's weights, remade over other memory. If ``watched``, plain ones show even edits through ``.data``."""

    def __init__(self, weights: Sequence[Weight], memory: Mapping[Region, Tensor], watched: bool) -> None:
        self.watched = watched
        self.memory = memory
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
        resting = [tensor for weight in weights for tensor in formats.memory_of(weight.value)]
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

    def leave_buffer(self) -> None:
        formats.point_at(self._inner_tensors, self._at_rest)

    @property
    def have_left_views(self) -> bool:
        """Whether a view still uses the buffer. Ask after ``leave_buffer``: until then another thread may make one."""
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


class Rank(NamedTuple):
    """What all the groups of one rank share."""

    transfers: TransferEngine
    is_replica: bool
    before_write: Callable[[Sequence[Tensor]], None]  # told of resting tensors that are about to be edited


class ParamGroup:
    """The weights of one hooked module that do not rest on its device. A subclass says where their stand-ins lie.

    An interrupt can land between any two lines, so each step is recorded before it is taken, and ``release`` can be
    repeated.
    """

    may_watch = True  # False under compiled code, which would compile again for a watched weight
    stays_bound = False  # between calls too, so that no hook need bind it
    is_outdated = False  # a call has replaced one of its weights

    def __init__(self, slots: list[BoundSlot], device: torch.device, rank: Rank) -> None:
        self.device = device
        self.weights = list(dict.fromkeys(slot.weight for slot in slots if slot.weight))
        self._slots = slots
        self._transfers, self._is_replica, self._before_write = rank
        self._inner_tensors = [tensor for weight in self.weights for tensor in formats.inner_tensors(weight.value)]
        self._addresses = addresses(self._inner_tensors)
        self._version_sources = [tensor for weight in self.weights for tensor in weight.version_sources()]
        self._bound: StandIns | None = None
        self._bound_version = 0  # of the resting weights
        self._depth = 0  # a block may call itself

    def _acquire(self, watches: bool) -> StandIns:
        raise NotImplementedError

    def _give_back(self, edited: bool) -> None:
        """Give back the memory of the stand-ins, which are no longer in use."""

    def lend(self) -> Mapping[Region, Tensor]:
        """Return the weights' memory on the group's device, to be read until ``take_back``. No slot is filled."""
        raise NotImplementedError

    def take_back(self) -> None:
        """End the loan that ``lend`` began. It is harmless to repeat."""

    @property
    def memory(self) -> Mapping[Region, Tensor]:
        """What the stand-ins lie over, while they are bound."""
        return self._bound.memory if self._bound else {}

    @property
    def was_edited(self) -> bool:
        return self._bound is not None and self._bound.were_edited

    def bind(self, watches: bool) -> None:
        """Put stand-ins into the slots, in place of the resting weights."""
        self._depth += 1
        if self._depth > 1:
            return
        self._bound_version = total_version(self._version_sources)
        self._bound = stand_ins = self._acquire(watches and self.may_watch)
        unmoved = addresses(self._inner_tensors) == self._addresses
        for slot in self._slots:
            resting = slot.get()
            if unmoved and slot.weight and resting is slot.weight.value:
                slot.swap_in(resting, stand_ins.values[slot.weight])
            elif formats.is_weight(resting) and formats.inner_tensors(resting)[0].device != self.device:
                # Replaced in the middle of a call, so what was prefetched is out of date.
                slot.swap_in(resting, formats.copied_to(resting, self.device, self._transfers))
                self.is_outdated = True

    def release(self, interrupted: bool = False) -> None:
        """Put the resting weights back into the slots, and carry any edits of the stand-ins over to them."""
        if self._depth > 1 and not interrupted:
            self._depth -= 1
            return
        edited = self.was_edited
        try:
            for slot in self._slots:
                if not slot.swap_out():
                    self._keep_replacement(slot)
            if not self._is_replica:
                self._keep_edits(edited, interrupted)
            elif edited:
                self._edited_on_replica()
        finally:
            self._bound = None
            self._depth = 0
            self._give_back(edited)

    def _keep_edits(self, edited: bool, interrupted: bool) -> None:
        # After an interrupt, the user may have edited a stand-in through .data, believing it to be the weight.
        unseen = interrupted and total_version(self._version_sources) == self._bound_version
        if self._bound and (edited or (unseen and not self._bound.watched)):
            for weight, value in self._bound.values.items():
                self._write_back(weight, value)

    def _edited_on_replica(self) -> None:
        """React to a replica's edit of its stand-ins, which never reaches the resting weights."""

    def _keep_replacement(self, slot: BoundSlot) -> None:
        """Keep another value that the block has put in a slot."""
        self.is_outdated |= not self._is_replica

    def _write_back(self, weight: Weight, stand_in: Any) -> None:
        edited = formats.memory_of(stand_in)
        resting = formats.memory_of(weight.value)
        if all((new.shape, new.dtype) == (old.shape, old.dtype) for new, old in zip(edited, resting)):
            for new, old in zip(edited, resting):
                if not same_bytes(new, old):
                    self._before_write([old])
                    self._transfers.overwrite(new, old)
            return
        self._before_write(resting)
        self.is_outdated = True
        moved = [self._transfers.move(new, old.device) for new, old in zip(edited, resting)]
        formats.become(weight.value, formats.with_memory(weight.value, moved))


@dataclass(slots=True, eq=False)
class BoundSlot:
    """A slot, in the module of one rank."""

    module: nn.Module
    route: trees.Path
    is_attribute: bool
    weight: Weight | None  # what it held when the weights were placed
    resting: Any = None
    stand_in: Any = None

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

    def swap_in(self, resting: Any, stand_in: Any) -> None:
        self.resting = resting
        self.stand_in = stand_in
        self.put(stand_in)

    def swap_out(self) -> bool:
        """Put the resting value back. Returns False if the block put something else there, which is then kept."""
        if self.stand_in is None:
            return True
        found = self.get()
        untouched = found is self.stand_in or found is self.resting or _is_same_view(found, self.stand_in)
        if untouched:
            self.put(self.resting)
        self.resting = self.stand_in = None
        return untouched


def bound_slots(slots: Iterable[Slot], modules: Mapping[str, nn.Module]) -> list[BoundSlot]:
    """Bind slots to one rank's modules. A module that one block holds under two names has its slots once."""
    distinct = {(modules[slot.owner], slot.route): slot for slot in slots}
    return [BoundSlot(*place, slot.kind == "attribute", slot.weight) for place, slot in distinct.items()]


def _is_same_view(first: Any, second: Any) -> bool:
    """Whether both show the same memory in the same way, as when a block assigns ``self.weight.t()`` in every call."""
    if not (formats.is_plain(first) and formats.is_plain(second)):
        return False
    return first.untyped_storage() is second.untyped_storage() and aliases.window_of(first, second) is None


@dataclass(slots=True)
class _Copy:
    """A lasting copy of one region, with what tells whether it is still current."""

    tensor: Tensor
    version_sources: list[Tensor]
    version: int | None  # of the original, when it was copied; None if the copy cannot be trusted


class WeightCopies:
    """The lasting copies of one rank's weights. Two modules that share a weight share its copy."""

    def __init__(self, transfers: TransferEngine) -> None:
        self._transfers = transfers
        self._copies: dict[Key, _Copy] = {}

    def of(self, region: Region, device: torch.device) -> Tensor:
        if (region, device) not in self._copies:
            sources = [tensor for weight in region.weights for tensor in weight.version_sources()]
            tensor = self._transfers.move(region.tensor, device)
            self._copies[region, device] = _Copy(tensor, sources, total_version(sources))
        return self._copies[region, device].tensor

    def refresh(self, keys: Iterable[Key] | None = None) -> None:
        """Copy again whatever was edited."""
        for region, device in self._copies if keys is None else keys:
            copy = self._copies[region, device]
            version = total_version(copy.version_sources)
            if version != copy.version:
                copy.version = None
                self._transfers.overwrite(region.tensor, copy.tensor)
                copy.version = version

    def invalidate(self, chosen: Callable[[Slot], bool]) -> None:
        for (region, _), copy in self._copies.items():
            if any(chosen(slot) for weight in region.weights for slot in weight.slots):
                copy.version = None

    def note_edit(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._copies[key].version = None

    def drop(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._copies.pop(key, None)

    def held_bytes(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for (_, device), copy in self._copies.items():
            held[str(device)] += copy.tensor.nbytes
        return held


class ReplicatedGroup(ParamGroup):
    """Weights with a lasting second copy: a tied weight on another card, or on a replica all that do not stream.

    Its stand-ins lie over the rank's own copies, which are refreshed when the original's version changes.
    """

    def __init__(self, slots: list[BoundSlot], device: torch.device, rank: Rank, copies: WeightCopies) -> None:
        super().__init__(slots, device, rank)
        self._copies = copies
        self._keys = [(region, device) for weight in self.weights for region in weight.regions]
        self._kept: StandIns | None = None
        self._lasting = True
        self._make_copies()

    def _make_copies(self) -> dict[Region, Tensor]:
        return {region: self._copies.of(region, device) for region, device in self._keys}

    def lend(self) -> Mapping[Region, Tensor]:
        memory = self._make_copies()
        self._copies.refresh(self._keys)
        return memory

    def take_back(self) -> None:
        if not self._lasting:
            self._copies.drop(self._keys)

    def give_way(self) -> int:
        """Free the copies, and from now on make them only while their block runs. Returns the bytes freed."""
        nbytes = sum(region.tensor.nbytes for region, _ in self._keys) * self._lasting
        self.unbind(free=True)
        return nbytes

    def keep_bound(self, watches: bool) -> None:
        self._lasting = True
        self.bind(watches)
        self.stays_bound = True

    def unbind(self, free: bool) -> None:
        self.stays_bound = False
        self._lasting = not free
        self.release()

    def _acquire(self, watches: bool) -> StandIns:
        memory = self.lend()
        if self._kept is None or not self._kept.reusable or self._kept.watched != watches:
            self._kept = StandIns(self.weights, memory, watches)
        return self._kept

    def _give_back(self, edited: bool) -> None:
        if not self._lasting:
            self._kept = None
            self._copies.drop(self._keys)
        elif edited:
            self._copies.note_edit(self._keys)
            self._kept = None


class OffloadedGroup(ParamGroup):
    """Weights that stream. ``bind`` waits for their prefetch, and ``release`` hands the buffer on to the next group."""

    def __init__(self, slots: list[BoundSlot], rank: Rank, copy_plan: CopyPlan, prefetcher: Prefetcher) -> None:
        super().__init__(slots, prefetcher.device, rank)
        self.copy_plan = copy_plan
        self._prefetcher = prefetcher
        self._held: tuple[PrefetchBuffer, RingStandIns] | None = None
        self.is_read_later = False  # by deferred operations, so its buffer is kept until ``hand_on``
        self._unreleased: list[tuple[PrefetchBuffer, RingStandIns | None]] = []
        self.chosen: list[int] | None = None  # the only experts that its module is about to read
        self._lent: PrefetchBuffer | None = None
        self._is_plain = all(formats.is_plain(weight.value) for weight in self.weights)

    def _past_modes(self) -> contextlib.AbstractContextManager[object]:
        """Skip dispatch modes, under which making stand-ins takes several times as long though it allocates nothing."""
        return torch_compat.without_subclass_dispatch() if self._is_plain else contextlib.nullcontext()

    def _acquire(self, watches: bool) -> StandIns:
        buffer = self._prefetcher.acquire(self.copy_plan, self.chosen)
        with self._past_modes():
            self._held = buffer, self._stand_ins_in(buffer, watches)
            self._held[1].enter_buffer()
        return self._held[1]

    def prepare(self, watches: bool) -> None:
        """Make the stand-ins ahead of the first call.

        Made between a CPU's activations, these small lasting objects would keep the heap from reusing them.
        """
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
        """Whether buffers that are read later leave too few free for the next blocks."""
        return self._prefetcher.is_held_up

    def hand_on(self) -> None:
        """Release the group's buffers to the prefetcher, now that nothing reads them any more."""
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

    def invalidate(self, layers: Collection[nn.Module] | None) -> None:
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
        """Stop the rank, since its edit would be lost when the buffer is next filled."""
        self._before_write([region.tensor for region in self.copy_plan.offsets])

    def _borrows(self, tensor: Tensor) -> bool:
        if torch_compat.is_sharded(tensor):
            return False
        if type(tensor) is Tensor:
            return tensor.layout is torch.strided and not tensor.is_nested and self._prefetcher.holds(tensor)
        return any(map(self._prefetcher.holds, formats.memory_of(tensor)))

    def _is_stand_in(self, tensor: Tensor) -> bool:
        return self._held is not None and any(tensor is value for value in self._held[1].values.values())

    def _detached(self, tensor: Tensor) -> Tensor:
        """Return the tensor, over memory of its own if it was in the ring."""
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
        """Point each view that the module keeps at the resting weight, so that it streams from the next call on."""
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
