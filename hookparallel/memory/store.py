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

from ..checkpoint.safetensors import CheckpointFile, TensorInfo
from ..devices import backend
from ..devices.transfer import TransferEngine, bytes_of, same_bytes
from ..events import Events
from ..model import formats
from ..model.index import Region, TensorIndex, Weight, is_in_ram
from ..placement.layout import Layout
from ..placement.values import CPU, DISK
from .flat import FlatBuffer, allocate, offsets_of, strides_of, view_in
from .origins import Origins
from .pinned import PinnedPool

_CHUNK = 16 << 20  # of RAM, for reading to a GPU and for comparing


@dataclass(eq=False)
class Mapped:
    """A tensor that rests in a checkpoint. While it is unedited, a read of the file gives the same bytes."""

    info: TensorInfo
    tensor: Tensor
    versions: list[tuple[Tensor, int]]
    edited: bool = False

    @property
    def is_clean(self) -> bool:
        return not self.edited and all(tensor._version == version for tensor, version in self.versions)


@dataclass(frozen=True)
class _Job:
    store: str
    regions: list[Region]
    packed: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [region.tensor for region in self.regions]


class WeightStore:
    def __init__(self, origins: Origins, transfers: TransferEngine, pinned_pool: PinnedPool, events: Events) -> None:
        self.origins, self.transfers, self.pinned_pool, self.events = origins, transfers, pinned_pool, events
        self.flat_buffers: dict[tuple[torch.device, int], FlatBuffer] = {}  # by the address of their first tensor
        self.mapped: dict[int, Mapped] = {}  # by address
        self._loading: Mapping[Region, TensorInfo] = {}
        self._mappings: dict[CheckpointFile, mmap.mmap] = {}
        self._shards: set[CheckpointFile] = set()  # those that weights rest in
        self._waste = 0.0
        self._packed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # each keeps a whole buffer alive
        self._put_in_ram: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def tensor_index(self, model: nn.Module) -> TensorIndex:
        return TensorIndex(model, self.leaves_alone)

    def leaves_alone(self, attribute: object) -> bool:
        """A model that came from a card keeps tensors in RAM on purpose, apart from those that were put there here."""
        if not (self.origins.from_a_card and is_in_ram(attribute)):
            return False
        assert isinstance(attribute, Tensor)
        return attribute.untyped_storage() not in self._put_in_ram

    def flat_buffer_of(self, tensors: Sequence[Tensor]) -> FlatBuffer | None:
        flat_buffer = self.flat_buffers.get((tensors[0].device, tensors[0].data_ptr()))
        return flat_buffer if flat_buffer and flat_buffer.holds(tensors) else None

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

    def continue_from(self, other: WeightStore) -> None:
        """Take over weights that another installation placed."""
        self.origins, self.flat_buffers, self.mapped = other.origins, other.flat_buffers, other.mapped
        self._packed, self._put_in_ram, self._shards = other._packed, other._put_in_ram, other._shards
        self.pinned_pool.continue_from(other.pinned_pool)

    def forget(self) -> None:
        self.flat_buffers, self.mapped, self._shards = {}, {}, set()

    def materialize(
        self, tensor_index: TensorIndex, layout: Layout, ram: float, loading: Mapping[Region, TensorInfo]
    ) -> None:
        """Bring every tensor to its home, moving only what differs. ``ram`` bounds what pinning wastes."""
        self.origins.rest_derived_weights(tensor_index)
        jobs = [_Job(layout.homes[regions[0].key], regions, packed=True) for regions in groups_of(tensor_index, layout)]
        grouped = {region for job in jobs for region in job.regions}
        singles: dict[tuple[str, Weight], list[Region]] = defaultdict(list)
        for region in tensor_index.regions:
            if region not in grouped and region.key in layout.homes:
                singles[layout.homes[region.key], region.weights[0]].append(region)
        self._waste = ram - layout.footprint[CPU]
        self._run(tensor_index, jobs + [_Job(store, regions) for (store, _), regions in singles.items()], loading)

    def restore(self, tensor_index: TensorIndex, to: torch.device | None) -> None:
        """Bring every tensor back to where it came from, or to one device."""
        jobs: dict[tuple[str, Weight], list[Region]] = defaultdict(list)
        for region in tensor_index.regions:
            device = to or self.origins.device(region, tensor_index)
            saved = device == backend.CPU and self.origins.info(region)
            if not region.tensor.is_meta:
                jobs[DISK if saved else str(device), region.weights[0]].append(region)
        self._run(tensor_index, [_Job(store, regions) for (store, _), regions in jobs.items()], {})
        for weight in tensor_index.weights:
            self._release(weight)
        self.origins.return_derived_weights(to)
        self.forget()

    def abandon_changed_files(self, tensor_index: TensorIndex) -> None:
        """Their mappings show other values now, or kill the process when touched."""
        for shard in (shard for shard in self._shards if not shard.is_intact()):
            lost = [
                region
                for region in tensor_index.regions
                if (m := self.mapping_of(region.tensor)) and m.info.file is shard
            ]
            self._adopt(lost, [torch.empty_like(region.tensor, device="meta") for region in lost])
            self.mapped = {address: m for address, m in self.mapped.items() if m.info.file is not shard}
            self.events.emit("weights_lost", count=len(lost), path=str(shard.path))

    def revert(self, regions: Mapping[Region, Tensor]) -> None:
        """Undo a load, given the tensors from before it."""
        self._adopt(list(regions), list(regions.values()))
        self.forget()

    def find_edits(self) -> None:
        """Compare with the file, for edits that no version counter shows."""
        for mapped in self.mapped.values():
            mapped.edited = mapped.edited or not self._equals(mapped.tensor, mapped.info)

    def _run(self, tensor_index: TensorIndex, jobs: list[_Job], loading: Mapping[Region, TensorInfo]) -> None:
        self._loading = loading
        kept = {job.regions[0]: flat_buffer for job in jobs if job.packed and (flat_buffer := self._reusable(job))}
        # A slab is freed only as a whole, so pieces move out of one that others have left.
        left = {
            flat_buffer.flat.untyped_storage() for flat_buffer in set(self.flat_buffers.values()) - set(kept.values())
        }
        kept = {
            region: flat_buffer
            for region, flat_buffer in kept.items()
            if flat_buffer.flat.untyped_storage() not in left
        }
        del left
        self.flat_buffers = {
            (flat_buffer.flat.device, flat_buffer.flat.data_ptr()): flat_buffer for flat_buffer in kept.values()
        }
        due = [job for job in jobs if job.regions[0] not in kept and not self._is_settled(job)]
        to_pin = deque(offsets_of(job.tensors)[1] for job in due if job.packed and job.store == CPU)
        try:
            with _progress(sum(region.tensor.nbytes for region in loading)) as advance:
                for job in _within_memory(due):
                    self._move(job, to_pin)
                    advance(sum(region.tensor.nbytes for region in job.regions if region in loading))
        finally:
            self._loading, self._mappings = {}, {}
            self.pinned_pool.finish()
            live = {region.tensor.data_ptr() for region in tensor_index.regions if region.tensor.is_cpu}
            self.mapped = {address: mapped for address, mapped in self.mapped.items() if address in live}
            self._shards = {mapped.info.file for mapped in self.mapped.values()}

    def _reusable(self, job: _Job) -> FlatBuffer | None:
        flat_buffer = self.flat_buffer_of(job.tensors)
        stays = (
            flat_buffer
            and str(flat_buffer.flat.device) == job.store
            and not any(region in self._loading for region in job.regions)
        )
        return flat_buffer if flat_buffer and stays and (self.pinned_pool.cap or not flat_buffer.pinned) else None

    def _is_settled(self, job: _Job) -> bool:
        if job.packed and job.store != DISK:
            return False
        return all(
            region not in self._loading
            and (DISK if self.mapping_of(region.tensor) else str(region.tensor.device)) == job.store
            and region.tensor.untyped_storage() not in self._packed
            for region in job.regions
        )

    def _move(self, job: _Job, to_pin: deque[int]) -> None:
        if job.store == DISK:
            self._map(job)
            return
        device = torch.device(job.store)
        flat_buffer = None
        if job.packed:
            offsets, nbytes = offsets_of(job.tensors)
            flat = None
            if job.store == CPU:
                flat, unused = self.pinned_pool.take(to_pin, self._waste)
                self._waste -= unused
                to_pin.popleft()
            flat_buffer = FlatBuffer(allocate(nbytes, device) if flat is None else flat, offsets, flat is not None)
            fresh = [view_in(flat_buffer.flat, offset, region.tensor) for region, offset in zip(job.regions, offsets)]
            self._packed.update(tensor.untyped_storage() for tensor in fresh)
        else:
            fresh = [_empty_like(region.tensor, device) for region in job.regions]
        for region, tensor in zip(job.regions, fresh):
            self._fill(region, tensor)
        self._adopt(job.regions, fresh)
        if flat_buffer:
            self.flat_buffers[device, flat_buffer.flat.data_ptr()] = flat_buffer

    def _fill(self, region: Region, target: Tensor) -> None:
        mapped = self.mapping_of(region.tensor)
        info = self._loading.get(region) or (mapped.info if mapped and mapped.is_clean else None)
        if info is None:
            self.transfers.overwrite(region.tensor, target)
        elif target.is_cpu and target.is_contiguous():
            info.file.read_into(info.offset, target)
        elif target.is_contiguous():
            for start, chunk in _chunks(info):
                self.transfers.overwrite(chunk, bytes_of(target)[start : start + len(chunk)])
        else:
            whole = torch.empty(info.shape, dtype=info.dtype, device=backend.CPU)
            info.file.read_into(info.offset, whole)
            self.transfers.overwrite(whole, target)
        if info:
            self.transfers.count(DISK, backend.CPU, info.nbytes)

    def _map(self, job: _Job) -> None:
        """Whatever still equals the file is mapped from it, and the rest goes to RAM."""
        fresh, infos = [], {}
        for region in job.regions:
            mapped = None if region in self._loading else self.mapping_of(region.tensor)
            info = self._loading.get(region) or self.origins.info(region)
            if mapped:
                fresh.append(region.tensor)
                infos[region] = mapped.info, not mapped.is_clean
            elif info and info.nbytes and (region in self._loading or self._equals(region.tensor, info)):
                if info.file not in self._mappings:
                    self._mappings[info.file] = info.file.map()
                fresh.append(info.mapped(self._mappings[info.file]))
                infos[region] = info, False
            elif (
                region.tensor.is_cpu
                and region not in self._loading
                and region.tensor.untyped_storage() not in self._packed
            ):
                fresh.append(region.tensor)
            else:
                fresh.append(_empty_like(region.tensor, backend.CPU))
                self._fill(region, fresh[-1])
        self._adopt(job.regions, fresh, watched=job.packed and bool(infos))
        for region, (info, edited) in infos.items():
            versions = [(t, t._version) for w in region.weights for t in _editable(w, region) if not t.is_inference()]
            unwatched = any(formats.is_plain(w.value) and not formats.is_watched(w.value) for w in region.weights)
            self.mapped[region.tensor.data_ptr()] = Mapped(info, region.tensor, versions, edited or unwatched)

    def _equals(self, tensor: Tensor, info: TensorInfo) -> bool:
        if (tuple(tensor.shape), tensor.dtype) != (info.shape, info.dtype) or not info.file.is_intact():
            return False
        flat = bytes_of(tensor.contiguous())
        return all(torch.equal(flat[start : start + len(chunk)].cpu(), chunk) for start, chunk in _chunks(info))

    def _adopt(self, regions: Sequence[Region], tensors: Sequence[Tensor], watched: bool = False) -> None:
        """Point the weights over these leaves at new memory."""
        fresh = dict(zip(regions, tensors))
        weights = list(dict.fromkeys(weight for region in regions for weight in region.weights))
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
            for region, inner_tensor in zip(weight.regions, formats.inner_tensors(weight.value)):
                if weight is region.weights[0]:
                    region.tensor = formats.bare(inner_tensor) if weight.window is None else fresh[region]

    def _release(self, weight: Weight) -> None:
        """Leave no trace on a weight that is back in its place."""
        if formats.is_watched(weight.value):
            self._adopt(weight.regions, [region.tensor for region in weight.regions])
        original = self.origins.replaced_attribute(weight) if weight.is_attribute else None
        if original is None:
            return
        pairs = list(zip(weight.over({}), map(formats.bare, formats.inner_tensors(original))))
        if all((new.device, new.shape, new.dtype) == (old.device, old.shape, old.dtype) for new, old in pairs):
            for new, old in pairs:
                if not same_bytes(new, old):
                    self.transfers.overwrite(new, old)
            for slot in weight.slots:
                slot.put(original)


def groups_of(tensor_index: TensorIndex, layout: Layout) -> list[list[Region]]:
    """The leaves that rest side by side: those with one home that the same stages stream."""
    groups: dict[object, list[Region]] = defaultdict(list)
    for region in tensor_index.regions:
        if readers := layout.readers.get(region.key):
            groups[layout.homes[region.key], frozenset(readers)].append(region)
    return [sorted(regions, key=lambda region: not region.tensor.nbytes) for regions in groups.values()]


def _empty_like(tensor: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty_strided(tensor.shape, strides_of(tensor), dtype=tensor.dtype, device=device)


def _editable(weight: Weight, region: Region) -> list[Tensor]:
    own = [
        inner_tensor
        for other, inner_tensor in zip(weight.regions, formats.inner_tensors(weight.value))
        if other is region
    ]
    return [*own, weight.value] if isinstance(weight.value, Tensor) else own


def _chunks(info: TensorInfo) -> Iterator[tuple[int, Tensor]]:
    buffer = allocate(min(_CHUNK, info.nbytes), backend.CPU)
    for start in range(0, info.nbytes, _CHUNK):
        chunk = buffer[: info.nbytes - start]
        info.file.read_into(info.offset + start, chunk)
        yield start, chunk


def _within_memory(jobs: list[_Job]) -> Iterator[_Job]:
    """Always fill the device that is furthest below its final load, so that two which swap weights take turns."""
    queues: dict[str, deque[_Job]] = defaultdict(deque)
    shortfall: Counter[str] = Counter()

    def count(job: _Job, sign: int) -> None:
        for region in job.regions:
            shortfall[job.store] += sign * region.tensor.nbytes
            shortfall[str(region.tensor.device)] -= sign * region.tensor.nbytes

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
