"""Making the moves that bring weights to their places, in an order that stays within memory."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..checkpoint.file import CheckpointFile, Mappings, Source, TensorInfo
from ..devices import backend
from ..devices.transfer import TransferEngine, bytes_of
from ..model import formats
from ..model.index import Region, TensorIndex
from ..model.packed import is_stacked
from ..placement.values import CPU, DISK
from .buffer import FlatBuffer, allocate, offsets_of, strides_of, view_in
from .file_backing import FileBacking, equals
from .origins import Origins
from .pinned import PinnedAllocator

Loading = Mapping[Region, Source]  # where in a checkpoint each region's values are
_MOST_UNREAD = 256 << 20  # bytes that wait to be read together, so that the progress bar stays true


@dataclass(frozen=True)
class Move:
    """Some regions that go to one store together."""

    store: str
    regions: list[Region]
    packed: bool = False  # into one flat buffer

    @property
    def tensors(self) -> list[Tensor]:
        return [region.tensor for region in self.regions]


class Mover:
    """Gives regions new memory. The model's own objects follow, so resting weights are always real tensors."""

    def __init__(
        self, transfers: TransferEngine, pinned: PinnedAllocator, backings: FileBacking, origins: Origins
    ) -> None:
        self.origins = origins
        self.flat_buffers: dict[tuple[torch.device, int], FlatBuffer] = {}  # by the address of their first tensor
        self.packed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # each keeps a whole buffer alive
        self.put_in_ram: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.has_moved = False
        self._transfers = transfers
        self._pinned = pinned
        self._backings = backings
        self._pins = True
        self._waste = 0.0  # the RAM that pinning may still leave unused
        # While weights move:
        self._loading: Loading = {}
        self._unread: dict[CheckpointFile, list[tuple[int, Tensor]]] = defaultdict(list)
        self._unread_bytes = 0
        self._mappings = Mappings()

    def flat_buffer_of(self, tensors: Sequence[Tensor]) -> FlatBuffer | None:
        flat_buffer = self.flat_buffers.get((tensors[0].device, tensors[0].data_ptr()))
        return flat_buffer if flat_buffer and flat_buffer.holds(tensors) else None

    def store_of(self, tensor: Tensor) -> str:
        return DISK if self._backings.readable(tensor) or self._backings.is_mapped(tensor) else str(tensor.device)

    def allow_pinning(self, pins: bool, waste: float) -> None:
        """Say whether the next moves pin their flat buffers, and how much RAM that may leave unused."""
        self._pins = pins
        self._waste = waste

    def relocate(self, moves: list[Move]) -> None:
        """Make some moves of single weights at once, and leave all other weights as they are."""
        for move in moves:
            for tensor in move.tensors:
                self.flat_buffers.pop((tensor.device, tensor.data_ptr()), None)
            if self._backings.is_lent and move.store == CPU:
                self._map(move)
            else:
                self._move(move, deque())

    def run(self, tensor_index: TensorIndex, moves: list[Move], loading: Loading) -> None:
        """Make the moves that are not yet made, in an order that stays within memory."""
        self._loading = loading
        self.has_moved = True
        kept = self._keep_flat_buffers(moves)
        due = [move for move in moves if move.regions[0] not in kept and not self._is_settled(move)]
        due = list(_within_memory(due))
        to_pin = deque(offsets_of(move.tensors)[1] for move in due if move.packed and move.store == CPU)
        try:
            with _progress(sum(info.nbytes for info in loading.values())) as advance:
                for move in due:
                    self._move(move, to_pin)
                    if self._unread_bytes > _MOST_UNREAD or move is due[-1]:
                        self._read_waiting()
                    advance(sum(loading[region].nbytes for region in move.regions if region in loading))
        finally:
            self._loading = {}
            self._unread.clear()
            self._mappings = Mappings()  # later weights get new ones, since these may come to hold edits
            self._pinned.finish()
            self._backings.keep_only(tensor_index.regions)

    def _read_waiting(self) -> None:
        """Fill the tensors that wait for their values. Together they are enough for several threads."""
        while self._unread:
            file, targets = self._unread.popitem()
            file.read_all(targets)
        self._unread_bytes = 0

    def _keep_flat_buffers(self, moves: list[Move]) -> set[Region]:
        """Forget all flat buffers but those that the moves would make anyway. Returns the first region of each."""
        kept = {}
        for move in moves:
            found = self.flat_buffer_of(move.tensors) if move.packed else None
            if found and str(found.flat.device) == move.store and self._loading.keys().isdisjoint(move.regions):
                kept[move.regions[0]] = found
        # A slab is freed only as a whole, so flat buffers move out of one that others have left.
        left = {each.flat.untyped_storage() for each in set(self.flat_buffers.values()) - set(kept.values())}
        left |= self._pinned.beyond_cap()
        kept = {region: each for region, each in kept.items() if each.flat.untyped_storage() not in left}
        self.flat_buffers = {(each.flat.device, each.flat.data_ptr()): each for each in kept.values()}
        return set(kept)

    def _is_settled(self, move: Move) -> bool:
        if move.packed and move.store != DISK:
            return False
        return all(
            region not in self._loading
            and self._can_stay(region.tensor, move.store)
            and region.tensor.untyped_storage() not in self.packed
            for region in move.regions
        )

    def _can_stay(self, tensor: Tensor, store: str) -> bool:
        if store == CPU and not self._backings.is_lent and self._backings.is_writable(tensor):
            return True  # the CPU computes on the mapping, as it did before
        return (DISK if self._backings.own(tensor) else self.store_of(tensor)) == store

    def _move(self, move: Move, to_pin: deque[int]) -> None:
        """Give a move's regions new memory in its store, fill that, and point their weights at it."""
        if move.store == DISK:
            self._map(move)
            return
        device = torch.device(move.store)
        flat_buffer = None
        if move.packed:
            offsets, nbytes = offsets_of(move.tensors)
            flat = None
            if move.store == CPU:
                flat, unused = self._pinned.take(to_pin, self._waste) if self._pins else (None, 0)
                self._waste -= unused
                to_pin.popleft()
                if flat is None and self._backings.is_lent:  # a host's weights are packed only to be pinned
                    self._map(move)
                    return
            flat_buffer = FlatBuffer(allocate(nbytes, device) if flat is None else flat, offsets, flat is not None)
            fresh = [view_in(flat_buffer.flat, offset, region.tensor) for region, offset in zip(move.regions, offsets)]
            self.packed.update(tensor.untyped_storage() for tensor in fresh)
        elif is_stacked(move.regions[0].weights[0].value):  # side by side on a card, its parts need no joining
            whole = allocate(sum(tensor.nbytes for tensor in move.tensors), device)
            starts = itertools.accumulate([tensor.nbytes for tensor in move.tensors], initial=0)
            fresh = [view_in(whole, start, tensor) for tensor, start in zip(move.tensors, starts)]
        else:
            fresh = [_empty_like(region.tensor, device) for region in move.regions]
        for region, tensor in zip(move.regions, fresh):
            self._fill(region, tensor)
            if region not in self._loading:
                self._backings.note_copy(region.tensor, tensor)
        # A format may read its scales when it is rebuilt, and only a load can be undone if a read fails later.
        are_plain = all(formats.is_plain(weight.value) for region in move.regions for weight in region.weights)
        if not (are_plain and all(region in self._loading for region in move.regions)):
            self._read_waiting()
        self.adopt(move.regions, fresh)
        if flat_buffer:
            self.flat_buffers[device, flat_buffer.flat.data_ptr()] = flat_buffer

    def _fill(self, region: Region, target: Tensor) -> None:
        """Give a target the region's values. A plain read into RAM is left for ``_read_waiting``."""
        source = self._loading.get(region) or self._backings.readable(region.tensor)
        if source is None:
            saves_a_download = target.is_cpu and self._backings.is_lent
            backing = self._backings.unedited(region.tensor) if saves_a_download else None
            self._transfers.overwrite(region.tensor if backing is None else backing, target)
        elif isinstance(source, TensorInfo) and target.is_cpu and target.is_contiguous():
            self._unread[source.file].append((source.offset, target))
            self._unread_bytes += target.nbytes
        elif target.is_contiguous():
            for start, chunk in source.chunks():
                self._transfers.overwrite(chunk, bytes_of(target)[start : start + len(chunk)])
        else:
            self._transfers.overwrite(source.values(), target)
        if source:
            self._transfers.count(DISK, backend.CPU, source.nbytes)

    def _map(self, move: Move) -> None:
        """Map from the file whatever still equals it, and move the rest to RAM."""
        fresh = []
        infos = {}
        for region in move.regions:
            tensor = region.tensor
            is_loading = region in self._loading
            mapped = None if is_loading else self._backings.own(tensor)
            info = self._loading.get(region) or self.origins.info(region)
            if mapped:
                fresh.append(tensor)
                infos[region] = mapped.info, not mapped.is_clean
            elif isinstance(info, TensorInfo) and info.nbytes and (is_loading or equals(tensor, info)):
                fresh.append(self._mappings.tensor(info))
                infos[region] = info, False
            elif not is_loading and (backing := self._backings.unedited(tensor)) is not None:
                fresh.append(backing)
            elif tensor.is_cpu and not is_loading and tensor.untyped_storage() not in self.packed:
                fresh.append(tensor)
            else:
                fresh.append(_empty_like(tensor, backend.CPU))
                self._fill(region, fresh[-1])
        if infos or any(tensor is not region.tensor for region, tensor in zip(move.regions, fresh)):
            self.adopt(move.regions, fresh, watched=move.packed and bool(infos))
        for region, (info, edited) in infos.items():
            self._backings.add_own(region, info, edited)

    def adopt(self, regions: Sequence[Region], tensors: Sequence[Tensor], watched: bool = False) -> None:
        """Point the weights over these regions at new memory."""
        fresh = dict(zip(regions, tensors))
        weights = list(dict.fromkeys(weight for region in regions for weight in region.weights))
        # All are built before any changes, so that a failure leaves no weight apart from its scales.
        rebuilt = [formats.with_memory(weight.value, weight.over(fresh), versioned=watched) for weight in weights]
        self.put_in_ram.update(tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
        for weight, new in zip(weights, rebuilt):
            old = weight.value
            if weight.is_attribute:
                weight.value = new
                for slot in weight.slots:
                    self.origins.replace_attribute(slot, old, new)
            else:
                weight.value = formats.become(old, new, watched=watched)
            if weight.value is not old:
                for slot in weight.slots:
                    slot.put(weight.value)
            for region, inner_tensor in zip(weight.regions, formats.inner_tensors(weight.value)):
                if weight is region.weights[0]:
                    region.tensor = formats.bare(inner_tensor) if weight.window is None else fresh[region]


def _empty_like(tensor: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty_strided(tensor.shape, strides_of(tensor), dtype=tensor.dtype, device=device)


def _within_memory(moves: list[Move]) -> Iterator[Move]:
    """Order the moves so as to fill the device furthest below its final load. Two that swap weights take turns.

    A move to disk frees memory, so it comes first.
    """
    queues: dict[str, deque[Move]] = defaultdict(deque)
    shortfall: Counter[str] = Counter()

    def count(move: Move, sign: int) -> None:
        for region in move.regions:
            shortfall[move.store] += sign * region.tensor.nbytes
            shortfall[str(region.tensor.device)] -= sign * region.tensor.nbytes

    # A card's flat buffer is freed only as a whole, so the moves out of one follow each other.
    sources = {id(move): {t.untyped_storage().data_ptr() for t in move.tensors if not t.is_cpu} - {0} for move in moves}
    leaving: dict[int, list[Move]] = defaultdict(list)
    for move in moves:
        queues[move.store].append(move)
        count(move, 1)
        for source in sources[id(move)]:
            leaving[source].append(move)
    next_up: deque[Move] = deque()
    while waiting := [store for store in queues if queues[store]]:
        neediest = max(waiting, key=lambda store: (store == DISK, shortfall[store]))
        move = (next_up or queues[neediest]).popleft()
        if id(move) in sources:
            for source in sources.pop(id(move)):
                next_up.extend(leaving.pop(source, ()))
            count(move, -1)
            yield move


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    if not (total and sys.stderr and sys.stderr.isatty()):
        yield lambda nbytes: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task("Loading weights", total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
