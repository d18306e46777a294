"""Lending a stage its weights: stand-ins fill the modules' slots for the call, and the resting weights return after."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import trees
from ..weights import formats, packing
from ..weights.inventory import Leaf, Slot, Weight, attributes, is_fp8
from ..weights.residence import same_bytes
from ..weights.watch import addresses
from .context import Context
from .streaming import Buffer, Feed, Streamer


def _version(tensors: Sequence[Tensor]) -> int:
    return sum([tensor._version for tensor in tensors])


class StandIns:
    """Weights like the resting ones, over memory on the computing device."""

    def __init__(self, weights: Sequence[Weight], memory: dict[Leaf, Tensor]) -> None:
        # Blocks update buffers, and only a version counter shows that.
        self.values = [
            formats.with_memory(w.value, [memory[leaf] for leaf in w.leaves], versioned=w.slots[0].kind != "parameter")
            for w in weights
        ]
        self._carriers = [carrier for value in self.values for carrier in formats.carriers(value)]
        wrappers = [value for value in self.values if isinstance(value, Tensor) and formats.is_wrapper(value)]
        self._witnesses = [tensor for tensor in [*self._carriers, *wrappers] if not tensor.is_inference()]
        self._state = self._read_state()
        # A format that copies its scales when it is rebuilt would keep the ones that it first saw.
        self.reusable = self._state[0] == [memory[leaf].data_ptr() for weight in weights for leaf in weight.leaves]

    def _read_state(self) -> tuple[list[int], int]:
        return addresses(self._carriers), _version(self._witnesses)

    @property
    def were_edited(self) -> bool:
        return self._read_state() != self._state


class Loan:
    """The weights of one stage that do not rest on its device."""

    def __init__(
        self, slots: Sequence[tuple[Slot, nn.Module]], device: torch.device, context: Context, is_replica: bool
    ) -> None:
        self.device, self._context, self._is_replica = device, context, is_replica
        self.weights = list(dict.fromkeys(slot.weight for slot, _ in slots))
        index = {weight: position for position, weight in enumerate(self.weights)}
        self._slots = [_Bound(slot, module, index[slot.weight]) for slot, module in slots]
        self._carriers = [carrier for weight in self.weights for carrier in formats.carriers(weight.value)]
        self._addresses = addresses(self._carriers)
        self._witnesses = [tensor for weight in self.weights for tensor in weight.witnesses()]
        self._lent: StandIns | None = None
        self._lent_version = 0
        self._depth = 0

    def _stand_ins(self) -> StandIns:
        raise NotImplementedError

    def _return(self, edited: bool) -> None:
        """The stand-ins are no longer in use."""

    def bind(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._lent = lent = self._stand_ins()
        self._lent_version = _version(self._witnesses)
        unmoved = addresses(self._carriers) == self._addresses
        for bound in self._slots:
            resting = bound.get()
            if unmoved and resting is bound.slot.weight.value:
                bound.lend(resting, lent.values[bound.index])
            elif formats.is_weight(resting) and formats.carriers(resting)[0].device != self.device:
                # Replaced in the middle of a call, so what was prefetched is out of date.
                bound.lend(resting, formats.copied_to(resting, self.device, self._context.links))
                self._context.outdated = True

    def release(self, interrupted: bool = False) -> None:
        self._depth -= 1
        if self._depth:
            return
        lent, self._lent = self._lent, None
        replaced = [bound for bound in self._slots if not bound.take_back()]
        edited = lent is not None and lent.were_edited
        try:
            for bound in replaced:
                bound.put(self.detached(bound.get()))
                self._context.outdated |= not self._is_replica
            # After an interrupt, the user may have edited a stand-in through .data, believing it to be the weight.
            suspect = interrupted and _version(self._witnesses) == self._lent_version
            if lent and (edited or suspect) and not self._is_replica:
                for weight, value in zip(self.weights, lent.values):
                    self._write_back(weight, value)
        finally:
            self._return(edited)

    def detached(self, value: Any) -> Any:
        """The value, safe to keep after the loan has ended."""
        return value

    def _write_back(self, weight: Weight, value: Any) -> None:
        links = self._context.links
        pairs = list(zip(map(formats.bare, formats.carriers(value)), (leaf.tensor for leaf in weight.leaves)))
        if all((new.shape, new.dtype) == (old.shape, old.dtype) for new, old in pairs):
            for new, old in pairs:
                if not same_bytes(new, old):
                    links.overwrite(new, old)
        else:
            formats.become(weight.value, formats.with_memory(weight.value, [links.move(n, o.device) for n, o in pairs]))
            self._context.outdated = True


@dataclass(slots=True, eq=False)
class _Bound:
    slot: Slot
    module: nn.Module
    index: int
    resting: Any = None
    stand_in: Any = None

    def get(self) -> Any:
        route = self.slot.route
        if self.slot.kind == "attribute":
            return trees.get_at(vars(self.module), route)
        return self.module.__dict__[route[0]].get(route[1])

    def put(self, value: Any) -> None:
        route = self.slot.route
        if self.slot.kind != "attribute":
            self.module.__dict__[route[0]][route[1]] = value
        elif value is not None:
            self.slot.put(value, self.module)

    def lend(self, resting: Any, stand_in: Any) -> None:
        self.resting, self.stand_in = resting, stand_in
        self.put(stand_in)

    def take_back(self) -> bool:
        """False if the block put something else there, which is then kept."""
        untouched = self.stand_in is None or self.get() is self.stand_in
        if untouched and self.stand_in is not None:
            self.put(self.resting)
        self.resting = self.stand_in = None
        return untouched


class Streamed(Loan):
    """Weights that arrive in a buffer of the ring for each call."""

    feed: Feed
    streamer: Streamer

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._buffer: Buffer | None = None
        self._by_buffer: dict[Buffer, StandIns] = {}
        self._inspected = False

    def _stand_ins(self) -> StandIns:
        self._buffer = self.streamer.acquire(self.feed)
        return self._over(self._buffer)

    def prepare(self, turn: int) -> None:
        """Made between a CPU's activations, these small lasting objects would keep the heap from reusing them."""
        if all(formats.is_plain(weight.value) for weight in self.weights):
            self._over(self.streamer.ring[turn % len(self.streamer.ring)])

    def _over(self, buffer: Buffer) -> StandIns:
        if buffer in self._by_buffer:
            return self._by_buffer[buffer]
        memory = {leaf: packing.view(buffer.flat, offset, leaf.tensor) for leaf, offset in self.feed.offsets.items()}
        stand_ins = StandIns(self.weights, memory)
        if stand_ins.reusable:
            self._by_buffer[buffer] = stand_ins
        return stand_ins

    def _return(self, edited: bool) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer is None:
            return
        if edited:
            self._by_buffer.pop(buffer, None)
        if torch.is_autocast_enabled(self.device.type):
            torch.clear_autocast_cache()  # or it would keep a cast of every streamed weight
        self.streamer.release(buffer)

    def _borrows(self, tensor: Tensor) -> bool:
        if type(tensor) is Tensor:
            return tensor.layout is torch.strided and not tensor.is_nested and self.streamer.holds(tensor)
        return any(self.streamer.holds(formats.bare(carrier)) for carrier in formats.carriers(tensor))

    def detached(self, value: Any) -> Any:
        """A view of a streamed weight would change when its buffer is next filled."""
        if type(value) is Tensor and not self._borrows(value):
            return value
        move = self._context.links.move
        return trees.map_tensors(
            value, lambda t: formats.moved(t, lambda x: move(x, x.device)) if self._borrows(t) else t
        )

    def detach_kept_views(self, module: nn.Module, arguments: Any) -> None:
        """The same for views that a block wrote into its arguments or, on its first call, kept for itself."""
        for path, found in list(trees.walk(arguments)):
            if isinstance(found, Tensor) and len(path) > 1 and self._borrows(found):
                trees.put_at(arguments, path, self.detached(found))
        if self._inspected or self._lent is None or self._buffer is None:
            return
        self._inspected = True
        start = self._buffer.flat.data_ptr()
        leaves = {(start + at, leaf.tensor.shape, leaf.tensor.stride()): leaf for leaf, at in self.feed.offsets.items()}
        for inner in module.modules():
            for route, kept in list(attributes(inner)):
                if isinstance(kept, Tensor) and self._borrows(kept) and all(kept is not v for v in self._lent.values):
                    leaf = leaves.get((formats.address(kept), kept.shape, kept.stride()))
                    # Another name for a whole weight, as bitsandbytes makes, streams with it from the next call on.
                    whole = leaf is not None and leaf.tensor.dtype == kept.dtype and not self._is_replica
                    trees.put_at(vars(inner), route, leaf.tensor.detach() if leaf and whole else self.detached(kept))
                    self._context.outdated |= whole


class Copies:
    """The second copies that one lane keeps: of tied weights, or on a replica of all that do not stream."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.memory: dict[tuple[Leaf, torch.device], Tensor] = {}
        self._versions: dict[tuple[Leaf, torch.device], tuple[list[Tensor], int]] = {}

    def of(self, leaf: Leaf, device: torch.device) -> Tensor:
        key = leaf, device
        if key not in self.memory:
            self.memory[key] = self._context.links.move(leaf.tensor, device)
            witnesses = [tensor for weight in leaf.weights for tensor in weight.witnesses()]
            self._versions[key] = witnesses, _version(witnesses)
        return self.memory[key]

    def freshen(self, keys: Sequence[tuple[Leaf, torch.device]] | None = None, force: bool = False) -> None:
        for key in list(self.memory) if keys is None else keys:
            witnesses, version = self._versions[key]
            if force or _version(witnesses) != version:
                self._versions[key] = witnesses, -1
                self._context.links.overwrite(key[0].tensor, self.memory[key])
                self._versions[key] = witnesses, _version(witnesses)

    def accept(self, keys: Sequence[tuple[Leaf, torch.device]]) -> None:
        """Take the resting tensors' edits as already made, as a replica makes its own to its state."""
        for key in keys:
            self._versions[key] = self._versions[key][0], _version(self._versions[key][0])

    def drop(self, keys: Sequence[tuple[Leaf, torch.device]]) -> None:
        for key in keys:
            self.memory.pop(key, None)
            self._versions.pop(key, None)


class Copied(Loan):
    """Weights that have a lasting copy on the stage's device."""

    copies: Copies
    lasting = True  # off for a moment when memory is short: the copies are then made for each call

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.keys = [(leaf, self.device) for weight in self.weights for leaf in weight.leaves]
        self._kept: StandIns | None = None

    def prepare(self) -> dict[Leaf, Tensor]:
        return {leaf: self.copies.of(leaf, device) for leaf, device in self.keys}

    def forget(self) -> None:
        self._kept = None
        self.copies.drop(self.keys)

    def _stand_ins(self) -> StandIns:
        if self._kept is None or not self._kept.reusable:
            memory = self.prepare()
            self.copies.freshen(self.keys)
            self._kept = StandIns(self.weights, memory)
        self.copies.freshen(self.keys)
        return self._kept

    def _return(self, edited: bool) -> None:
        if not self.lasting:
            self.forget()
        elif edited:
            self._kept = None


class Widened:
    """Plain fp8 weights, cast for as long as their block runs on a card that has no fp8 units."""

    def __init__(self, slots: Sequence[tuple[Slot, nn.Module]]) -> None:
        self._slots = [_Bound(slot, module, 0) for slot, module in slots if is_fp8(slot.weight.value)]

    def bind(self, arguments: Any) -> None:
        wide = (t.dtype for t in trees.tensors(arguments) if t.is_floating_point() and not is_fp8(t))
        dtype = next(wide, torch.get_default_dtype())
        for bound in self._slots:
            bound.lend(narrow := bound.get(), nn.Parameter(narrow.to(dtype), requires_grad=False))

    def release(self) -> None:
        for bound in self._slots:
            bound.take_back()
