"""What a split call knows about its plain tensors: their copies on other cards, and who may still read them.

Note [Unseen writes]
Other threads and compiled extensions write without the dispatcher. So memory that has a copy, or that a deferred
operation will read, carries torch's copy-on-write mark, which whoever asks for a writable address clears. Nothing is
ever copied for it. Copies of memory that has lost its mark are dropped. CUDA's allocator ignores ``record_stream`` on
marked memory, so the mark is cleared before that, and when the call ends. Weights go by Note [Lasting copies] instead.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..devices.transfer import TransferEngine, span
from ..errors import HookParallelError
from ..utils import torch_compat
from .partition import Geometry, Ranges
from .tensor import geometry_of, shard_of, take, view_of


class MirroredWeights(NamedTuple):
    """A stretch of the first card's memory that holds weights, and the same weights on other cards."""

    key: Hashable
    start: int  # in bytes
    stop: int
    form: tuple[Any, ...]  # its dtype, size and stride
    copies: dict[torch.device, Tensor]


class PlainStorage:
    """What a call knows about one plain storage: its copies, the weights in it, and who may still use it."""

    __slots__ = (
        "copies",
        "has_escaped",
        "is_activation",
        "is_marked",
        "is_read_later",
        "pieces",
        "storage",
        "turn",
        "weights",
    )

    def __init__(self, storage: weakref.ref[torch.UntypedStorage]) -> None:
        self.storage = storage
        self.copies: dict[torch.device, Tensor] = {}  # each over a storage with the same bytes
        self.pieces: dict[Hashable, Tensor] = {}  # copies of some of it
        self.weights: dict[int, MirroredWeights] = {}  # by where each starts
        self.turn = math.inf  # the stage of a pipeline in which it was last written, if that is known
        self.is_activation = False  # it descends from the call's arguments
        self.is_marked = self.is_read_later = False
        self.has_escaped = False  # someone has its address, and may write there at any time


class Mirrors:
    """Keeps the other cards' copies of plain tensors, and drops those that a write makes stale."""

    def __init__(self, transfers: TransferEngine) -> None:
        # What the present operation has found marked. Its kernels may clear that.
        self.used: dict[PlainStorage, Tensor] = {}
        self.edited: set[Hashable] = set()  # the keys of weights
        self._transfers = transfers
        self._memories: dict[int, PlainStorage] = {}  # by the id of the storage
        self._read_later: dict[PlainStorage, tuple[Tensor, int]] = {}  # each with the last turn that reads it

    def of(self, tensor: Tensor) -> PlainStorage:
        """Return what is known, and still true, of the tensor's storage."""
        storage = tensor.untyped_storage()
        memory = self._memories.get(id(storage))
        if memory is None:
            # Its reference is the default of ``pop``, which runs no Python that an interrupt could land in.
            forget = functools.partial(self._memories.pop, id(storage))
            memory = self._memories[id(storage)] = PlainStorage(weakref.ref(storage, forget))
        elif memory.is_marked and memory not in self.used:
            if torch_compat.is_marked(tensor):
                self.used[memory] = tensor
            elif memory.is_read_later:
                raise _unseen_write()
            else:
                memory.copies = {}
                memory.pieces = {}
                memory.is_marked = False
        return memory

    def guard(self, tensor: Tensor, memory: PlainStorage) -> bool:
        """Mark the tensor, so that any write to it shows from now on. Returns False if that cannot be done."""
        if not (memory.is_marked or memory.has_escaped or memory.weights):
            memory.is_marked = torch_compat.mark(tensor)
            memory.has_escaped = not memory.is_marked
            self.used[memory] = tensor
        return memory.is_marked

    def mark_again(self) -> None:
        """Restore the marks after an operation, since a kernel that only reads may ask for a writable address."""
        for memory, tensor in self.used.items():
            if memory.is_marked and not torch_compat.is_marked(tensor):
                torch_compat.mark(tensor)
        self.used = {}

    def forget(self, tensor: Tensor, memory: PlainStorage) -> None:
        """Drop the copies of a tensor that is about to be written without them."""
        memory.copies = {}
        memory.pieces = {}
        memory.turn = math.inf
        start = _start(tensor)
        for weight in memory.weights.values():
            if weight.start < start + span(tensor) * tensor.itemsize and start < weight.stop:
                weight.copies.clear()
                self.edited.add(weight.key)
        self.unmark(memory)

    def unmark(self, memory: PlainStorage) -> None:
        if memory.is_marked and (storage := memory.storage()) is not None:
            torch_compat.unmark(storage)
        memory.is_marked = False

    def pair(
        self, weights: Iterable[tuple[Hashable, Tensor, dict[torch.device, Tensor]]]
    ) -> list[tuple[PlainStorage, MirroredWeights]]:
        """Say that these weights on the first card equal those on the others, until ``unpair``."""
        paired = []
        for key, tensor, copies in weights:
            memory = self.of(tensor)
            start = _start(tensor)
            if memory.is_marked or memory.pieces:
                self.forget(tensor, memory)
            weight = MirroredWeights(key, start, start + span(tensor) * tensor.itemsize, _form(tensor), copies)
            if memory.weights.setdefault(start, weight) is weight:
                paired.append((memory, weight))
        return paired

    def unpair(self, paired: Iterable[tuple[PlainStorage, MirroredWeights]]) -> None:
        for memory, weight in paired:
            memory.weights.pop(weight.start, None)

    def note_input(self, tensor: Tensor) -> PlainStorage | None:
        """Note an argument of the model or of a block as an activation. Returns None if it is no ordinary tensor."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested or shard_of(tensor):
            return None
        memory = self.of(tensor)
        memory.is_activation = True
        return memory

    def is_activation(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and not tensor.is_nested and self.of(tensor).is_activation

    def is_everywhere(self, tensor: Tensor, memory: PlainStorage) -> bool:
        weight = _weight_at(tensor, memory)
        return bool(weight.copies if weight else memory.copies)

    def on(self, card: torch.device, tensor: Tensor, memory: PlainStorage) -> Tensor:
        """Return the tensor on another card. Whatever must be copied for that is kept."""
        copy = self._known_copy(card, tensor, memory)
        if copy is None and _fills_its_storage(tensor) and self.guard(tensor, memory) and card not in memory.copies:
            flat = view_of(tensor, Geometry(torch.uint8, (tensor.untyped_storage().nbytes(),), (1,)))
            memory.copies[card] = self._transfers.move(flat, card)
            copy = self._known_copy(card, tensor, memory)
        return self.piece(card, tensor, memory, 0, None) if copy is None else copy

    def piece(
        self, card: torch.device, tensor: Tensor, memory: PlainStorage, axis: int, ranges: Ranges | None
    ) -> Tensor:
        """Return some ranges of one axis on any card. All but a mere view is kept, as every block may want it."""
        key = card, _form(tensor), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg(), axis, ranges
        piece = memory.pieces.get(key)
        if piece is None:
            whole = tensor if card == tensor.device else self._known_copy(card, tensor, memory)
            source = tensor if whole is None else whole
            piece = source if ranges is None else take(source, axis, ranges)
            if whole is None:
                piece = self._transfers.move(piece, card)
            if (whole is None or (ranges and len(ranges) > 1)) and self.guard(tensor, memory):
                memory.pieces[key] = piece
        return piece

    def _known_copy(self, card: torch.device, tensor: Tensor, memory: PlainStorage) -> Tensor | None:
        if tensor.is_conj() or tensor.is_neg():
            return None
        if not memory.weights:
            copy = memory.copies.get(card)
            shift = 0
        elif (weight := _weight_at(tensor, memory)) and (copy := weight.copies.get(card)) is not None:
            if weight.form == _form(tensor) and weight.form[2] == copy.stride():  # so it is all of the weight
                return copy
            shift = _start(copy) - weight.start
        else:
            return None
        if copy is None or shift % tensor.itemsize:
            return None
        offset = int(tensor.storage_offset()) + shift // tensor.itemsize
        return view_of(copy, (tensor.dtype, tensor.shape, tensor.stride(), offset))

    def lend(self, tensor: Tensor, home: torch.device, turn: int) -> Tensor:
        """Note that a deferred operation will read this plain tensor, or its copy.

        Returns what to record for it: another object, since a weight's may be pointed at other memory meanwhile.
        """
        memory = self.of(tensor)
        if not memory.weights and (tensor.device != home or not self.guard(tensor, memory)):
            return tensor.clone()
        memory.is_read_later = True
        alias = view_of(tensor, geometry_of(tensor))
        self._read_later[memory] = alias, turn
        return alias

    def is_read_later(self, tensor: Tensor) -> bool:
        memory = self._memories.get(id(tensor.untyped_storage())) if tensor.layout is torch.strided else None
        return memory is not None and memory.is_read_later and memory.is_marked

    def check_lent(self) -> None:
        """Raise if a lent tensor may have been written unseen. Call this before deferred operations run."""
        for alias, _ in self._read_later.values():
            self.of(alias)

    def end_loans(self, through: float) -> None:
        for memory, (_, turn) in self._read_later.items():
            memory.is_read_later = turn > through
        self._read_later = {memory: loan for memory, loan in self._read_later.items() if memory.is_read_later}

    def close(self) -> None:
        for memory in list(self._memories.values()):
            self.unmark(memory)
        self._memories.clear()
        self.used = {}
        self._read_later = {}


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _weight_at(tensor: Tensor, memory: PlainStorage) -> MirroredWeights | None:
    if not memory.weights:
        return None
    start = _start(tensor)
    if (weight := memory.weights.get(start)) and weight.form == _form(tensor):
        return weight
    stop = start + span(tensor) * tensor.itemsize
    return next((each for each in memory.weights.values() if each.start <= start and stop <= each.stop), None)


def _fills_its_storage(tensor: Tensor) -> bool:
    """Whether it roughly fills its storage, whose other views are then likely to follow, like a modulation's chunks."""
    return 0 < tensor.untyped_storage().nbytes() <= 16 * tensor.nbytes


def copy_of_result(made: Tensor, others: Mapping[torch.device, Any]) -> dict[torch.device, Tensor]:
    """Return the same operation's results on other cards if all lie in memory as the first card's does, else none."""
    geometry = geometry_of(made)
    return dict(others) if all(geometry_of(other) == geometry for other in others.values()) else {}


def _unseen_write() -> HookParallelError:
    return HookParallelError(
        "An extension or another thread may have written to a tensor that later slices or micro-batches had yet to "
        "read. Call the kernel through torch.library, which says what it writes, or use no slices or micro-batches."
    )
