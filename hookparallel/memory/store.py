"""Where one model's weights rest and came from, and which moves bring them to a plan's places or back."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.file import TensorInfo
from ..devices import backend
from ..devices.transfer import TransferEngine, same_bytes
from ..events import Events
from ..model import formats
from ..model.index import Region, TensorIndex, Weight, is_in_ram
from ..placement.layout import Layout
from ..placement.model_spec import ModelSpec
from ..placement.values import CPU, DISK
from .buffer import FlatBuffer
from .file_backing import FileBacking
from .moves import Loading, Move, Mover
from .origins import Origins
from .pinned import PinnedAllocator, PinnedPool


class WeightStore:
    """Knows where each of one model's weights rests and came from. Every lasting move goes through it."""

    def __init__(self, model: nn.Module, transfers: TransferEngine, pool: PinnedPool, events: Events) -> None:
        self.turns: dict[str, int] = {}  # in which order streamed blocks were seen to run. It outlasts a plan.
        self.transfers = transfers
        self.events = events
        self.pinned = PinnedAllocator(pool, events)
        self.backings = FileBacking()
        self.pins_weights = True
        self._model = model
        self._mover = Mover(transfers, self.pinned, self.backings, Origins(model))
        self._handed_out: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._before_load: tuple[TensorIndex, dict[Region, Tensor], Origins] | None = None

    @property
    def _origins(self) -> Origins:
        return self._mover.origins

    def index(self) -> TensorIndex:
        """Return an index of the model's tensors as they are now."""
        tensor_index = TensorIndex(self._model, self._leaves_alone)
        self._origins.record_once(tensor_index)
        return tensor_index

    def spec(self, tensor_index: TensorIndex, loading: Loading | None = None) -> ModelSpec:
        if loading:
            return spec_after_loading(tensor_index, loading)
        return tensor_index.spec(self._is_in_a_file, list(filter(self._origins.was_converted, tensor_index.regions)))

    def _is_in_a_file(self, region: Region) -> bool:
        return self._origins.info(region) is not None or self.backings.of(region.tensor) is not None

    def lend(self, mapped: Iterable[Tensor]) -> None:
        """Note that the weights belong to a host, which loads the model often, and which ones are mapped files."""
        self.backings.is_lent = True
        for tensor in mapped:
            if tensor.untyped_storage() not in self._mover.packed:
                self.backings.add_foreign(tensor)

    def find_mapped(self, tensor_index: TensorIndex) -> None:
        """Find the weights that the model's own loader left mapped from a file, so that they can rest there."""
        if not self.backings.is_lent:
            tensors = [region.tensor for region in tensor_index.regions]
            self.backings.find_foreign(each for each in tensors if each.untyped_storage() not in self._mover.packed)

    def is_the_hosts(self, tensor: Tensor) -> bool:
        """Whether a tensor rests in RAM in memory of its own, and not in a flat buffer."""
        return formats.bare(tensor).is_cpu and self._mover.packed.isdisjoint(formats.storages_of([tensor]))

    def handed_out(self, weight: Tensor) -> list[Tensor]:
        """Return the entries of a host's earlier ``state_dict`` that still show this weight's memory."""
        place = formats.addresses(formats.inner_tensors(weight))
        return [each for each in self._handed_out.values() if formats.addresses(formats.inner_tensors(each)) == place]

    def backed_bytes(self, tensor_index: TensorIndex) -> int:
        """Return the bytes of a host's weights that a file backs, and so need no RAM, and that are in none now."""
        tensors = [region.tensor for region in tensor_index.regions] if self.backings.is_lent else []
        backed = [tensor for tensor in tensors if self.backings.of(tensor) is not None]
        return sum(tensor.nbytes for tensor in backed if self._mover.store_of(tensor) != CPU)

    def _leaves_alone(self, attribute: Any) -> bool:
        """Whether a model that came from a card keeps this attribute in RAM on purpose, and not by our moving it."""
        return (
            self._origins.from_a_card
            and is_in_ram(attribute)
            and attribute.untyped_storage() not in self._mover.put_in_ram
        )

    def attribute_on(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return what a module on this device should hold for a tensor that the user has given it."""
        if tensor.device == device or self._leaves_alone(tensor):
            return tensor
        return formats.copied_to(tensor, device, self.transfers)

    def flat_buffer_of(self, tensors: Sequence[Tensor]) -> FlatBuffer | None:
        return self._mover.flat_buffer_of(tensors)

    def weight_bytes(self, tensor_index: TensorIndex) -> Counter[str]:
        held: Counter[str] = Counter()
        for region in tensor_index.regions:
            held[self._mover.store_of(region.tensor)] += region.tensor.nbytes
        return held

    def pageable_bytes(self, regions: Iterable[Region]) -> int:
        in_ram = [region.tensor for region in regions if self._mover.store_of(region.tensor) == CPU]
        return sum(tensor.nbytes for tensor in in_ram if not (self.pinned.used and tensor.is_pinned()))

    def unused_pinned_bytes(self) -> int:
        return max(
            0, self.pinned.used - sum(len(each.flat) for each in self._mover.flat_buffers.values() if each.pinned)
        )

    def set_pin_cap(self, cap: int) -> None:
        if cap > self.pinned.cap:  # what is pageable is packed again
            kept = self._mover.flat_buffers.items()
            self._mover.flat_buffers = {key: each for key, each in kept if each.pinned or not each.flat.is_cpu}
        self.pinned.cap = cap
        self.pinned.failed = False

    def check_files(self) -> None:
        self.backings.require_unchanged(lambda: [region.tensor for region in self.index().regions])

    def find_edits(self) -> None:
        self.backings.find_edits()

    def say_what_rests_where(self, tensor_index: TensorIndex, layout: Layout) -> None:
        if in_ram := [each for each in self._mover.flat_buffers.values() if each.flat.is_cpu]:
            pageable = sum(len(each.flat) for each in in_ram if not each.pinned)
            reason = self.pinned.why_not_more()
            self.events.emit("pinned", once=pageable, nbytes=self.pinned.used, pageable=pageable, reason=reason)
        self.warn_of_weights_kept_in_ram(tensor_index, layout)

    def warn_of_weights_kept_in_ram(self, tensor_index: TensorIndex, layout: Layout) -> None:
        for region in tensor_index.regions:
            is_due = layout.homes.get(region.key) == DISK and region.tensor.nbytes and self._origins.info(region)
            if is_due and self._mover.store_of(region.tensor) != DISK:
                self.events.emit("kept_in_ram", once=True, block=region.weights[0].name)

    def make_savable(self, state: dict[str, Any]) -> None:
        """Copy to RAM the entries that view one buffer of a card in different dtypes, which torch.save refuses."""
        on_cards = {each.flat.untyped_storage() for each in self._mover.flat_buffers.values() if not each.flat.is_cpu}
        users: dict[torch.UntypedStorage, list[tuple[str, torch.dtype]]] = defaultdict(list)
        for key, value in state.items():
            if on_cards and isinstance(value, Tensor):
                for tensor in formats.memory_of(value):
                    users[tensor.untyped_storage()].append((key, tensor.dtype))
        mixed = [users[storage] for storage in on_cards if len({dtype for _, dtype in users[storage]}) > 1]
        for key in {key for found in mixed for key, _ in found}:
            state[key] = formats.copied_to(state[key], backend.CPU, self.transfers)
        if self.backings.is_lent:
            self._handed_out.update({id(value): value for value in state.values() if type(value) is Tensor})

    def materialize(self, tensor_index: TensorIndex, layout: Layout, ram: float, loading: Loading) -> None:
        """Bring every tensor to its home, moving only what differs. ``ram`` bounds what pinning wastes.

        Those in ``loading`` are read straight to it. That can be undone until ``keep_loaded``.
        """
        if loading:
            self._begin_load(tensor_index, loading)
        if not layout.is_on_one_device:
            self._origins.move_derived_weights(tensor_index, backend.CPU)
        moves = [
            Move(layout.homes[regions[0].key], regions, packed=True) for regions in groups_of(tensor_index, layout)
        ]
        grouped = {region for move in moves for region in move.regions}
        homes = {region: layout.homes.get(region.key) for region in tensor_index.regions if region not in grouped}
        homes |= dict.fromkeys(tensor_index.parked_regions(), CPU)
        # Pinning a mapped weight turns file cache, which the system can drop, into RAM.
        pins = self.pins_weights and 2 * self.backed_bytes(tensor_index) < backend.memory(backend.CPU)[0]
        self._mover.allow_pinning(pins, waste=ram - layout.footprint[CPU])
        moves += _by_weight({region: home for region, home in homes.items() if home})
        self._mover.run(tensor_index, moves, loading)
        if layout.is_on_one_device:
            self._origins.move_derived_weights(tensor_index, None)
        for key in layout.copied:
            self._give_version(tensor_index.regions[key])

    def relocate(self, regions: Sequence[Region], device: torch.device) -> None:
        """Move some regions as they are, outside any plan."""
        self._mover.relocate(_by_weight(dict.fromkeys(regions, str(device))))

    def watch(self, regions: Iterable[Region]) -> None:
        """Watch these weights, so that even an edit through ``.data`` shows. See Note [Lasting copies]."""
        for region in regions:
            values = [weight.value for weight in region.weights]
            if all(map(formats.is_plain, values)) and not all(map(formats.is_watched, values)):
                self._mover.adopt([region], [region.tensor], watched=True)

    def is_on_disk(self, region: Region) -> bool:
        return self._mover.store_of(region.tensor) == DISK

    def _give_version(self, region: Region) -> None:
        """Turn an inference tensor into one with a version counter, or an edit would never reach its copies."""
        weight = region.weights[0]
        is_simple = len(region.weights) == len(weight.regions) == 1 and formats.is_plain(weight.value)
        if is_simple and weight.value.is_inference() and not weight.is_attribute:
            self._origins.note_inference(weight)
            self._set_mode(weight, inference=False)

    def _set_mode(self, weight: Weight, inference: bool) -> None:
        with contextlib.suppress(RuntimeError):  # something holds a weak reference to it
            torch.utils.swap_tensors(weight.value, formats.in_mode(weight.value, inference))
            weight.regions[0].tensor = formats.bare(weight.value)

    def _begin_load(self, tensor_index: TensorIndex, loading: Loading) -> None:
        if self._mover.has_moved:  # what is kept for undoing the load must not hold a card's memory
            self._restore(tensor_index, backend.CPU)
        # The index is held too, since dropping it would empty the weights that an undo needs.
        self._before_load = tensor_index, {region: region.tensor for region in loading}, self._mover.origins
        _adopt_dtypes(loading)
        self._mover.origins = self._origins.loaded(tensor_index, loading)

    def keep_loaded(self) -> None:
        self._before_load = None

    def undo_load(self) -> None:
        if self._before_load:
            _, tensors, self._mover.origins = self._before_load
            self._mover.adopt(list(tensors), list(tensors.values()))
            self._forget()
        self._before_load = None

    def restore(self, to: torch.device | None) -> None:
        """Bring every tensor back to where it came from, or to one device."""
        self._restore(self.index(), to)
        backend.release_caches()

    def _restore(self, tensor_index: TensorIndex, to: torch.device | None) -> None:
        self._abandon_changed_files(tensor_index)
        stores = {}
        parked = tensor_index.parked_regions()
        for region in tensor_index.regions:
            device = to or (backend.CPU if region in parked else self._origins.device(region, tensor_index))
            if not region.tensor.is_meta:
                stores[region] = DISK if device == backend.CPU and self._is_in_a_file(region) else str(device)
        self._mover.run(tensor_index, _by_weight(stores), {})
        for weight in tensor_index.weights:
            self._release(weight)
        self._origins.return_derived_weights(tensor_index, to)
        self._forget()

    def _forget(self) -> None:
        self._mover.flat_buffers = {}
        self.backings.keep_only(())

    def _abandon_changed_files(self, tensor_index: TensorIndex) -> None:
        """Put on meta the weights of changed files, whose mappings show other values now, or kill the process."""
        for file in [file for file in self.backings.files if not file.is_intact()]:
            found = ((region, self.backings.own(region.tensor)) for region in tensor_index.regions)
            lost = [region for region, mapped in found if mapped and mapped.info.file is file]
            self._mover.adopt(lost, [torch.empty_like(region.tensor, device="meta") for region in lost])
            self.backings.keep_only(tensor_index.regions)
            self.events.emit("weights_lost", count=len(lost), path=str(file.path))

    def _release(self, weight: Weight) -> None:
        """Undo what placing did to a weight that is back home: its watching, its mode, or its replacement."""
        if formats.is_watched(weight.value):
            self._mover.adopt(weight.regions, [region.tensor for region in weight.regions])
        if self._origins.was_inference(weight) and formats.is_plain(weight.value):
            self._set_mode(weight, inference=True)
        original = self._origins.replaced_attribute(weight) if weight.is_attribute else None
        if original is None:
            return
        pairs = list(zip(weight.over({}), formats.memory_of(original)))
        if all((new.device, new.shape, new.dtype) == (old.device, old.shape, old.dtype) for new, old in pairs):
            for new, old in pairs:
                if not same_bytes(new, old):
                    self.transfers.overwrite(new, old)
            for slot in weight.slots:
                slot.put(original)


def groups_of(tensor_index: TensorIndex, layout: Layout) -> list[list[Region]]:
    """Return the regions that rest side by side: those with one home that the same hooked modules stream."""
    groups: dict[object, list[Region]] = defaultdict(list)
    for region in tensor_index.regions:
        if readers := layout.readers.get(region.key):
            groups[layout.homes[region.key], frozenset(readers)].append(region)
    return [sorted(regions, key=lambda region: not region.tensor.nbytes) for regions in groups.values()]


def _by_weight(stores: Mapping[Region, str]) -> list[Move]:
    """Return one move for each weight and store, so that a weight and its scales move as one."""
    together: dict[tuple[str, Weight], list[Region]] = defaultdict(list)
    for region, store in stores.items():
        together[store, region.weights[0]].append(region)
    return [Move(store, regions) for (store, _), regions in together.items()]


def spec_after_loading(tensor_index: TensorIndex, loading: Loading) -> ModelSpec:
    replaced = _adopt_dtypes(loading)
    converted = {region for region, source in loading.items() if source.is_converted}
    spec = tensor_index.spec(lambda region: isinstance(loading.get(region), TensorInfo), converted)
    for region, tensor in replaced.items():
        region.tensor = tensor
    return spec


def _adopt_dtypes(loading: Loading) -> dict[Region, Tensor]:
    """Give regions the dtype that they are loaded in. Returns the tensors that this has replaced."""
    replaced = {region: region.tensor for region, info in loading.items() if region.tensor.dtype != info.dtype}
    for region in replaced:
        region.tensor = torch.empty(loading[region].shape, dtype=loading[region].dtype, device="meta")
    return replaced
