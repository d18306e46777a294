"""Moving weights to where they rest. The model's own objects follow, so resting weights are always real tensors."""

from __future__ import annotations

import contextlib
import mmap
import sys
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..checkpoint.safetensors import Extent, Shard
from ..devices import backend
from ..devices.transfer import Links, bytes_of, same_bytes
from ..events import Events
from ..model import formats
from ..model.index import Inventory, Leaf, Weight, is_in_ram
from ..placement.layout import Layout
from ..placement.values import CPU, DISK
from .flat import Piece, allocate, offsets_of, strides_of, view_in
from .origins import Origins
from .pinned import Pins

_CHUNK = 16 << 20  # of RAM, for reading to a GPU and for comparing


@dataclass(eq=False)
class Mapped:
    """A tensor that rests in a checkpoint. While it is unedited, a read of its extent gives the same bytes."""

    extent: Extent
    tensor: Tensor
    versions: list[tuple[Tensor, int]]
    edited: bool = False

    @property
    def is_clean(self) -> bool:
        return not self.edited and all(tensor._version == version for tensor, version in self.versions)


@dataclass(frozen=True)
class _Job:
    store: str
    leaves: list[Leaf]
    packed: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf.tensor for leaf in self.leaves]


class Residence:
    def __init__(self, origins: Origins, links: Links, pins: Pins, events: Events) -> None:
        self.origins, self.links, self.pins, self.events = origins, links, pins, events
        self.pieces: dict[tuple[torch.device, int], Piece] = {}  # by the address of their first tensor
        self.mapped: dict[int, Mapped] = {}  # by address
        self._loading: Mapping[Leaf, Extent] = {}
        self._mappings: dict[Shard, mmap.mmap] = {}
        self._shards: set[Shard] = set()  # those that weights rest in
        self._waste = 0.0
        self._packed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # each keeps a whole buffer alive
        self._put_in_ram: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def inventory(self, model: nn.Module) -> Inventory:
        return Inventory(model, self.leaves_alone)

    def leaves_alone(self, attribute: object) -> bool:
        """A model that came from a card keeps tensors in RAM on purpose, apart from those that were put there here."""
        if not (self.origins.from_a_card and is_in_ram(attribute)):
            return False
        assert isinstance(attribute, Tensor)
        return attribute.untyped_storage() not in self._put_in_ram

    def piece_of(self, tensors: Sequence[Tensor]) -> Piece | None:
        piece = self.pieces.get((tensors[0].device, tensors[0].data_ptr()))
        return piece if piece and piece.holds(tensors) else None

    def mapping_of(self, tensor: Tensor) -> Mapped | None:
        found = self.mapped.get(tensor.data_ptr()) if tensor.is_cpu else None
        return (
            found if found and (found.tensor.dtype, found.tensor.stride()) == (tensor.dtype, tensor.stride()) else None
        )

    def store_of(self, tensor: Tensor) -> str:
        mapped = self.mapping_of(tensor)
        return DISK if mapped and mapped.is_clean else str(tensor.device)

    def check_files(self) -> None:
        for shard in self._shards:
            shard.check()

    def continue_from(self, other: Residence) -> None:
        """Take over weights that another installation placed."""
        self.origins, self.pieces, self.mapped = other.origins, other.pieces, other.mapped
        self._packed, self._put_in_ram, self._shards = other._packed, other._put_in_ram, other._shards
        self.pins.continue_from(other.pins)

    def forget(self) -> None:
        self.pieces, self.mapped, self._shards = {}, {}, set()

    def settle(self, inventory: Inventory, layout: Layout, ram: float, loading: Mapping[Leaf, Extent]) -> None:
        """Bring every tensor to its home, moving only what differs. ``ram`` bounds what pinning wastes."""
        self.origins.rest_derived_weights(inventory)
        jobs = [_Job(layout.homes[leaves[0].key], leaves, packed=True) for leaves in groups_of(inventory, layout)]
        grouped = {leaf for job in jobs for leaf in job.leaves}
        singles: dict[tuple[str, Weight], list[Leaf]] = defaultdict(list)
        for leaf in inventory.leaves:
            if leaf not in grouped and leaf.key in layout.homes:
                singles[layout.homes[leaf.key], leaf.weights[0]].append(leaf)
        self._waste = ram - layout.footprint[CPU]
        self._run(inventory, jobs + [_Job(store, leaves) for (store, _), leaves in singles.items()], loading)

    def restore(self, inventory: Inventory, to: torch.device | None) -> None:
        """Bring every tensor back to where it came from, or to one device."""
        jobs: dict[tuple[str, Weight], list[Leaf]] = defaultdict(list)
        for leaf in inventory.leaves:
            device = to or self.origins.device(leaf, inventory)
            saved = device == backend.CPU and self.origins.extent(leaf)
            if not leaf.tensor.is_meta:
                jobs[DISK if saved else str(device), leaf.weights[0]].append(leaf)
        self._run(inventory, [_Job(store, leaves) for (store, _), leaves in jobs.items()], {})
        for weight in inventory.weights:
            self._release(weight)
        self.origins.return_derived_weights(to)
        self.forget()

    def abandon_changed_files(self, inventory: Inventory) -> None:
        """Their mappings show other values now, or kill the process when touched."""
        for shard in (shard for shard in self._shards if not shard.is_intact()):
            lost = [
                leaf for leaf in inventory.leaves if (m := self.mapping_of(leaf.tensor)) and m.extent.shard is shard
            ]
            self._adopt(lost, [torch.empty_like(leaf.tensor, device="meta") for leaf in lost])
            self.mapped = {address: m for address, m in self.mapped.items() if m.extent.shard is not shard}
            self.events.emit("weights_lost", count=len(lost), path=str(shard.path))

    def revert(self, leaves: Mapping[Leaf, Tensor]) -> None:
        """Undo a load, given the tensors from before it."""
        self._adopt(list(leaves), list(leaves.values()))
        self.forget()

    def find_edits(self) -> None:
        """Compare with the file, for edits that no version counter shows."""
        for mapped in self.mapped.values():
            mapped.edited = mapped.edited or not self._equals(mapped.tensor, mapped.extent)

    def _run(self, inventory: Inventory, jobs: list[_Job], loading: Mapping[Leaf, Extent]) -> None:
        self._loading = loading
        kept = {job.leaves[0]: piece for job in jobs if job.packed and (piece := self._reusable(job))}
        # A slab is freed only as a whole, so pieces move out of one that others have left.
        left = {piece.flat.untyped_storage() for piece in set(self.pieces.values()) - set(kept.values())}
        kept = {leaf: piece for leaf, piece in kept.items() if piece.flat.untyped_storage() not in left}
        del left
        self.pieces = {(piece.flat.device, piece.flat.data_ptr()): piece for piece in kept.values()}
        due = [job for job in jobs if job.leaves[0] not in kept and not self._is_settled(job)]
        to_pin = deque(offsets_of(job.tensors)[1] for job in due if job.packed and job.store == CPU)
        try:
            with _progress(sum(leaf.tensor.nbytes for leaf in loading)) as advance:
                for job in _within_memory(due):
                    self._move(job, to_pin)
                    advance(sum(leaf.tensor.nbytes for leaf in job.leaves if leaf in loading))
        finally:
            self._loading, self._mappings = {}, {}
            self.pins.finish()
            live = {leaf.tensor.data_ptr() for leaf in inventory.leaves if leaf.tensor.is_cpu}
            self.mapped = {address: mapped for address, mapped in self.mapped.items() if address in live}
            self._shards = {mapped.extent.shard for mapped in self.mapped.values()}

    def _reusable(self, job: _Job) -> Piece | None:
        piece = self.piece_of(job.tensors)
        stays = piece and str(piece.flat.device) == job.store and not any(leaf in self._loading for leaf in job.leaves)
        return piece if piece and stays and (self.pins.cap or not piece.pinned) else None

    def _is_settled(self, job: _Job) -> bool:
        if job.packed and job.store != DISK:
            return False
        return all(
            leaf not in self._loading
            and (DISK if self.mapping_of(leaf.tensor) else str(leaf.tensor.device)) == job.store
            and leaf.tensor.untyped_storage() not in self._packed
            for leaf in job.leaves
        )

    def _move(self, job: _Job, to_pin: deque[int]) -> None:
        if job.store == DISK:
            self._map(job)
            return
        device = torch.device(job.store)
        piece = None
        if job.packed:
            offsets, nbytes = offsets_of(job.tensors)
            flat = None
            if job.store == CPU:
                flat, unused = self.pins.take(to_pin, self._waste)
                self._waste -= unused
                to_pin.popleft()
            piece = Piece(allocate(nbytes, device) if flat is None else flat, offsets, flat is not None)
            fresh = [view_in(piece.flat, offset, leaf.tensor) for leaf, offset in zip(job.leaves, offsets)]
            self._packed.update(tensor.untyped_storage() for tensor in fresh)
        else:
            fresh = [_empty_like(leaf.tensor, device) for leaf in job.leaves]
        for leaf, tensor in zip(job.leaves, fresh):
            self._fill(leaf, tensor)
        self._adopt(job.leaves, fresh)
        if piece:
            self.pieces[device, piece.flat.data_ptr()] = piece

    def _fill(self, leaf: Leaf, target: Tensor) -> None:
        mapped = self.mapping_of(leaf.tensor)
        extent = self._loading.get(leaf) or (mapped.extent if mapped and mapped.is_clean else None)
        if extent is None:
            self.links.overwrite(leaf.tensor, target)
        elif target.is_cpu and target.is_contiguous():
            extent.shard.read_into(extent.offset, target)
        elif target.is_contiguous():
            for start, chunk in _chunks(extent):
                self.links.overwrite(chunk, bytes_of(target)[start : start + len(chunk)])
        else:
            whole = torch.empty(extent.shape, dtype=extent.dtype, device=backend.CPU)
            extent.shard.read_into(extent.offset, whole)
            self.links.overwrite(whole, target)
        if extent:
            self.links.count(DISK, backend.CPU, extent.nbytes)

    def _map(self, job: _Job) -> None:
        """Whatever still equals the file is mapped from it, and the rest goes to RAM."""
        fresh, extents = [], {}
        for leaf in job.leaves:
            mapped = None if leaf in self._loading else self.mapping_of(leaf.tensor)
            extent = self._loading.get(leaf) or self.origins.extent(leaf)
            if mapped:
                fresh.append(leaf.tensor)
                extents[leaf] = mapped.extent, not mapped.is_clean
            elif extent and extent.nbytes and (leaf in self._loading or self._equals(leaf.tensor, extent)):
                if extent.shard not in self._mappings:
                    self._mappings[extent.shard] = extent.shard.map()
                fresh.append(extent.mapped(self._mappings[extent.shard]))
                extents[leaf] = extent, False
            elif leaf.tensor.is_cpu and leaf not in self._loading and leaf.tensor.untyped_storage() not in self._packed:
                fresh.append(leaf.tensor)
            else:
                fresh.append(_empty_like(leaf.tensor, backend.CPU))
                self._fill(leaf, fresh[-1])
        self._adopt(job.leaves, fresh, watched=job.packed and bool(extents))
        for leaf, (extent, edited) in extents.items():
            versions = [(t, t._version) for w in leaf.weights for t in _editable(w, leaf) if not t.is_inference()]
            unwatched = any(formats.is_plain(w.value) and not formats.is_watched(w.value) for w in leaf.weights)
            self.mapped[leaf.tensor.data_ptr()] = Mapped(extent, leaf.tensor, versions, edited or unwatched)

    def _equals(self, tensor: Tensor, extent: Extent) -> bool:
        if (tuple(tensor.shape), tensor.dtype) != (extent.shape, extent.dtype) or not extent.shard.is_intact():
            return False
        flat = bytes_of(tensor.contiguous())
        return all(torch.equal(flat[start : start + len(chunk)].cpu(), chunk) for start, chunk in _chunks(extent))

    def _adopt(self, leaves: Sequence[Leaf], tensors: Sequence[Tensor], watched: bool = False) -> None:
        """Point the weights over these leaves at new memory."""
        fresh = dict(zip(leaves, tensors))
        weights = list(dict.fromkeys(weight for leaf in leaves for weight in leaf.weights))
        # All are built before any changes, so that a failure leaves no weight apart from its scales.
        rebuilt = [formats.with_memory(weight.value, weight.over(fresh), versioned=watched) for weight in weights]
        self._put_in_ram.update(tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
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
            for leaf, carrier in zip(weight.leaves, formats.carriers(weight.value)):
                if weight is leaf.weights[0]:
                    leaf.tensor = formats.bare(carrier) if weight.window is None else fresh[leaf]

    def _release(self, weight: Weight) -> None:
        """Leave no trace on a weight that is back in its place."""
        if formats.is_watched(weight.value):
            self._adopt(weight.leaves, [leaf.tensor for leaf in weight.leaves])
        original = self.origins.replaced_attribute(weight) if weight.is_attribute else None
        if original is None:
            return
        pairs = list(zip(weight.over({}), map(formats.bare, formats.carriers(original))))
        if all((new.device, new.shape, new.dtype) == (old.device, old.shape, old.dtype) for new, old in pairs):
            for new, old in pairs:
                if not same_bytes(new, old):
                    self.links.overwrite(new, old)
            for slot in weight.slots:
                slot.put(original)


def groups_of(inventory: Inventory, layout: Layout) -> list[list[Leaf]]:
    """The leaves that rest side by side: those with one home that the same stages stream."""
    groups: dict[object, list[Leaf]] = defaultdict(list)
    for leaf in inventory.leaves:
        if readers := layout.readers.get(leaf.key):
            groups[layout.homes[leaf.key], frozenset(readers)].append(leaf)
    return [sorted(leaves, key=lambda leaf: not leaf.tensor.nbytes) for leaves in groups.values()]


def _empty_like(tensor: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty_strided(tensor.shape, strides_of(tensor), dtype=tensor.dtype, device=device)


def _editable(weight: Weight, leaf: Leaf) -> list[Tensor]:
    own = [carrier for other, carrier in zip(weight.leaves, formats.carriers(weight.value)) if other is leaf]
    return [*own, weight.value] if isinstance(weight.value, Tensor) else own


def _chunks(extent: Extent) -> Iterator[tuple[int, Tensor]]:
    buffer = allocate(min(_CHUNK, extent.nbytes), backend.CPU)
    for start in range(0, extent.nbytes, _CHUNK):
        chunk = buffer[: extent.nbytes - start]
        extent.shard.read_into(extent.offset + start, chunk)
        yield start, chunk


def _within_memory(jobs: list[_Job]) -> Iterator[_Job]:
    """Always fill the device that is furthest below its final load, so that two which swap weights take turns."""
    queues: dict[str, deque[_Job]] = defaultdict(deque)
    shortfall: Counter[str] = Counter()

    def count(job: _Job, sign: int) -> None:
        for leaf in job.leaves:
            shortfall[job.store] += sign * leaf.tensor.nbytes
            shortfall[str(leaf.tensor.device)] -= sign * leaf.tensor.nbytes

    for job in jobs:
        queues[job.store].append(job)
        count(job, 1)
    while waiting := [store for store in queues if queues[store]]:
        job = queues[max(waiting, key=lambda store: (store == DISK, shortfall[store]))].popleft()
        count(job, -1)
        yield job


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
