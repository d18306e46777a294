"""What a split call knows about its plain tensors: their copies on other cards, and who may still read them.

Note [Unseen writes]
Other threads and compiled extensions write without the dispatcher. So memory that has a copy, or that a deferred
operation will read, carries torch's copy-on-write mark, which whoever asks for a writable address clears. Nothing is
ever copied for it. Copies of memory that has lost its mark are dropped. CUDA's allocator ignores ``record_stream`` on
marked memory, so the mark is cleared before that, and when the call ends. Weights go by Note [Lasting copies] instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..devices.transfer import TransferEngine, span
from ..errors import HookParallelError
from ..utils import torch_compat
from .partition import Geometry, Ranges
from .tensor import geometry_of, take, view_of


class Weight(NamedTuple):
    """A stretch of the first card's memory that holds weights, and the same weights on other cards."""

    key: Hashable
    start: int  # in bytes
    stop: int
    copies: dict[torch.device, Tensor]


class Memory:
    """One plain storage."""

    __slots__ = ("copies", "has_escaped", "is_activation", "is_marked", "is_read_later", "pieces", "storage", "weights")

    def __init__(self, storage: weakref.ref[torch.UntypedStorage]) -> None:
        self.storage = storage
        self.copies: dict[torch.device, Tensor] = {}  # each over a storage with the same bytes
        self.pieces: dict[Hashable, Tensor] = {}  # copies of some of it
        self.weights: list[Weight] = []
        self.is_activation = False  # it descends from the call's arguments
        self.is_marked = self.is_read_later = False
        self.has_escaped = False  # someone has its address, and may write there at any time


class Mirrors:
    def __init__(self, transfers: TransferEngine) -> None:
        self.used: dict[Memory, Tensor] = {}  # what the present operation has found marked. Its kernels may clear that.
        self.edited: set[Hashable] = set()  # the keys of weights
        self._transfers = transfers
        self._memories: dict[int, Memory] = {}  # by the id of the storage
        self._read_later: dict[Memory, Tensor] = {}

    def of(self, tensor: Tensor) -> Memory:
        """What is known, and still true, of the tensor's storage."""
        storage = tensor.untyped_storage()
        memory = self._memories.get(id(storage))
        if memory is None:
            key, memories = id(storage), self._memories
            memory = memories[key] = Memory(weakref.ref(storage, lambda _: memories.pop(key, None)))
        elif memory.is_marked and memory not in self.used:
            if torch_compat.is_marked(tensor):
                self.used[memory] = tensor
            elif memory.is_read_later:
                raise _unseen_write()
            else:
                memory.copies, memory.pieces, memory.is_marked = {}, {}, False
        return memory

    def guard(self, tensor: Tensor, memory: Memory) -> bool:
        """Have any write to it show from now on. False if that cannot be done."""
        if not (memory.is_marked or memory.has_escaped or memory.weights):
            memory.is_marked = torch_compat.mark(tensor)
            memory.has_escaped = not memory.is_marked
            self.used[memory] = tensor
        return memory.is_marked

    def mark_again(self) -> None:
        """After an operation. A kernel that only reads may ask for a writable address all the same."""
        for memory, tensor in self.used.items():
            if memory.is_marked and not torch_compat.is_marked(tensor):
                torch_compat.mark(tensor)
        self.used = {}

    def forget(self, tensor: Tensor, memory: Memory) -> None:
        """It is about to be written, and its copies are not."""
        memory.copies, memory.pieces = {}, {}
        start = _start(tensor)
        for weight in memory.weights:
            if weight.start < start + span(tensor) * tensor.itemsize and start < weight.stop:
                weight.copies.clear()
                self.edited.add(weight.key)
        self.unmark(memory)

    def unmark(self, memory: Memory) -> None:
        if memory.is_marked and (storage := memory.storage()) is not None:
            torch_compat.unmark(storage)
        memory.is_marked = False

    def pair(
        self, weights: Iterable[tuple[Hashable, Tensor, dict[torch.device, Tensor]]]
    ) -> list[tuple[Memory, Weight]]:
        """Say that these weights on the first card equal those on the others, until ``unpair``."""
        paired = []
        for key, tensor, copies in weights:
            if tensor.layout is torch.strided and tensor.numel():
                memory, start = self.of(tensor), _start(tensor)
                memory.copies, memory.pieces = {}, {}
                self.unmark(memory)
                memory.weights.append(weight := Weight(key, start, start + span(tensor) * tensor.itemsize, copies))
                paired.append((memory, weight))
        return paired

    def unpair(self, paired: Iterable[tuple[Memory, Weight]]) -> None:
        for memory, weight in paired:
            memory.weights = [each for each in memory.weights if each is not weight]

    def is_activation(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and not tensor.is_nested and self.of(tensor).is_activation

    def is_everywhere(self, tensor: Tensor, memory: Memory) -> bool:
        weight = _weight_at(tensor, memory)
        return bool(weight.copies if weight else memory.copies)

    def on(self, card: torch.device, tensor: Tensor, axis: int = 0, ranges: Ranges | None = None) -> Tensor:
        """The tensor on another card, or those ranges of one axis. Whatever must be copied for that is kept."""
        memory = self.of(tensor)
        whole = self._known_copy(card, tensor, memory)
        if whole is None and ranges is None and _fills_its_storage(tensor) and self.guard(tensor, memory):
            flat = view_of(tensor, Geometry(torch.uint8, (tensor.untyped_storage().nbytes(),), (1,)))
            memory.copies[card] = self._transfers.move(flat, card)
            whole = self._known_copy(card, tensor, memory)
        if whole is not None:
            return whole if ranges is None else take(whole, axis, ranges)
        key = card, geometry_of(tensor), tensor.is_conj(), tensor.is_neg(), axis, ranges
        piece = memory.pieces.get(key)
        if piece is None:
            piece = self._transfers.move(tensor if ranges is None else take(tensor, axis, ranges), card)
            if self.guard(tensor, memory):
                memory.pieces[key] = piece
        return piece

    def _known_copy(self, card: torch.device, tensor: Tensor, memory: Memory) -> Tensor | None:
        if tensor.is_conj() or tensor.is_neg():
            return None
        if not memory.weights:
            copy, shift = memory.copies.get(card), 0
        elif (weight := _weight_at(tensor, memory)) and (copy := weight.copies.get(card)) is not None:
            shift = _start(copy) - weight.start
        else:
            return None
        if copy is None or shift % tensor.itemsize:
            return None
        size, stride, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset()) + shift // tensor.itemsize
        if (size, stride, offset, tensor.dtype) == (copy.shape, copy.stride(), copy.storage_offset(), copy.dtype):
            return copy
        return view_of(copy, Geometry(tensor.dtype, size, stride, offset))

    def lend(self, tensor: Tensor, home: torch.device) -> Tensor:
        """Call this for a plain tensor that a deferred operation will read, or whose copy it will.

        Returns what to record for it: another object, since a weight's may be pointed at other memory meanwhile.
        """
        memory = self.of(tensor)
        if not memory.weights and (tensor.device != home or not self.guard(tensor, memory)):
            return tensor.clone()
        memory.is_read_later = True
        alias = self._read_later[memory] = view_of(tensor, geometry_of(tensor))
        return alias

    def is_read_later(self, tensor: Tensor) -> bool:
        memory = self._memories.get(id(tensor.untyped_storage())) if tensor.layout is torch.strided else None
        return memory is not None and memory.is_read_later and memory.is_marked

    def check_lent(self) -> None:
        """Before deferred operations run."""
        for alias in self._read_later.values():
            self.of(alias)

    def end_loans(self) -> None:
        for memory in self._read_later:
            memory.is_read_later = False
        self._read_later = {}

    def close(self) -> None:
        for memory in list(self._memories.values()):
            self.unmark(memory)
        self._memories.clear()
        self.used, self._read_later = {}, {}


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _weight_at(tensor: Tensor, memory: Memory) -> Weight | None:
    if memory.weights:
        start = _start(tensor)
        for weight in memory.weights:
            if weight.start <= start < weight.stop and start + span(tensor) * tensor.itemsize <= weight.stop:
                return weight
    return None


def _fills_its_storage(tensor: Tensor) -> bool:
    """About. Other views of a small storage are likely to follow, such as the chunks of a block's modulation."""
    return 0 < tensor.untyped_storage().nbytes() <= 16 * tensor.nbytes


def copy_of_result(made: Tensor, others: Mapping[torch.device, Any]) -> dict[torch.device, Tensor]:
    """The same operation's results on other cards, if all lie in memory as the first card's does."""
    geometry = geometry_of(made)
    return dict(others) if all(geometry_of(other) == geometry for other in others.values()) else {}


def _unseen_write() -> HookParallelError:
    return HookParallelError(
        "An extension or another thread may have written to a tensor that later slices or micro-batches had yet to "
        "read. Call the kernel through torch.library, which says what it writes, or use no slices or micro-batches."
    )
