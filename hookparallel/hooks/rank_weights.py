"""All the weights that one rank needs from other devices."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..devices.backend import CPU
from ..memory.buffer import CopyPlan
from ..memory.card_cache import CardCache
from ..memory.prefetch import Prefetcher
from ..memory.store import WeightStore, groups_of
from ..model import foreign_hooks, formats, traits
from ..model.index import Slot, TensorIndex
from ..placement.layout import Layout
from ..utils.fqn import ancestors
from .param_groups import OffloadedGroup, ParamGroup, Rank, ReplicatedGroup, WeightCopies, bound_slots
from .registration import Services


class RankWeights:
    """A parameter group for each hooked module that needs one, and a prefetcher for each device that streams."""

    def __init__(
        self,
        rank: int,
        modules: Mapping[str, nn.Module],
        tensor_index: TensorIndex,
        layout: Layout,
        spare_ram: float,
        services: Services,
        cache: CardCache | None,
    ) -> None:
        store = self._store = services.store
        self.is_replica = rank > 0
        self.on_shared_write: Callable[[], None] = lambda: None  # a weight that some rank streams is about to be edited
        self.shares_its_card = cache is not None
        self._copies = WeightCopies(services.transfers)
        self._shared = {
            region.tensor.untyped_storage() for region in tensor_index.regions if layout.readers.get(region.key)
        }
        copy_plans = _copy_plans(rank, tensor_index, layout, store)
        streamed, copied = _sort_slots(rank, tensor_index, layout, copy_plans)
        self.prefetchers: dict[torch.device, Prefetcher] = {}
        for device in dict.fromkeys(device for _, device in streamed):
            own = [copy_plans[path] for path, other in streamed if other == device]
            self.prefetchers[device] = Prefetcher(
                device, own, layout.buffers, spare_ram, store, services.timeline, cache
            )
            if cache:
                cache.join(self.prefetchers[device], layout.footprint[str(device)] - layout.rings[str(device)])
        common = Rank(services.transfers, self.is_replica, self.before_write)
        self._by_path: dict[str, list[ParamGroup]] = defaultdict(list)
        self._replicated: list[ReplicatedGroup] = []
        self._offloaded: list[OffloadedGroup] = []
        for (path, device), slots in copied.items():
            self._replicated.append(ReplicatedGroup(bound_slots(slots, modules), device, common, self._copies))
            self._by_path[path].append(self._replicated[-1])
        for (path, device), slots in streamed.items():
            group = OffloadedGroup(bound_slots(slots, modules), common, copy_plans[path], self.prefetchers[device])
            self._offloaded.append(group)
            self._by_path[path].append(group)
        self._streaming = [modules[above] for above in {above for path, _ in streamed for above in ancestors(path)}]
        self._unprepared = [group for group in self._offloaded if group.device == CPU]

    def groups_of(self, path: str) -> list[ParamGroup]:
        return self._by_path.get(path, [])

    def expect_exchanges(self) -> None:
        for prefetcher in self.prefetchers.values():
            prefetcher.has_exchanges = True

    def defer_prefetching(self, defer: bool) -> None:
        """Hold prefetches back until activations have been sent, or stop doing so. See Note [Activations first]."""
        for prefetcher in self.prefetchers.values():
            prefetcher.is_deferred = defer

    def prefetch(self, device: torch.device, most: float = math.inf) -> None:
        if prefetcher := self.prefetchers.get(device):
            prefetcher.prefetch(most)

    def is_held_up(self, path: str) -> bool:
        return any(isinstance(group, OffloadedGroup) and group.is_held_up for group in self.groups_of(path))

    def streams(self, path: str) -> bool:
        return any(isinstance(group, OffloadedGroup) for group in self.groups_of(path))

    @property
    def _groups(self) -> list[ParamGroup]:
        return [*self._replicated, *self._offloaded]

    def values(self, only_streamed: bool = False) -> list[Any]:
        """Return the model's own objects for the groups' weights."""
        groups = self._offloaded if only_streamed else self._groups
        return [weight.value for group in groups for weight in group.weights]

    def watch_all_but(self, compiled: Collection[str]) -> list[Tensor]:
        """Leave the weights below these modules unwatched. Returns the others, to be watched during each call."""
        for group in self._groups:
            owners = {slot.owner for weight in group.weights for slot in weight.slots}
            group.may_watch = not compiled or not any(
                above in compiled for owner in owners for above in ancestors(owner)
            )
        values = [weight.value for group in self._groups if group.may_watch for weight in group.weights]
        return [value for value in values if type(value) in (Tensor, nn.Parameter)]

    @property
    def is_outdated(self) -> bool:
        """Whether a call replaced a weight, so that the weights must be placed again."""
        return any(group.is_outdated for group in self._groups)

    def before_write(self, tensors: Sequence[Tensor]) -> None:
        """Prepare for an edit of these tensors, so that no copy is reading them."""
        self._store.backings.require_writable(tensors)
        if self._shared and not self._shared.isdisjoint(formats.storages_of(tensors)):
            self.on_shared_write()
            for prefetcher in self.prefetchers.values():
                prefetcher.drain()

    def begin(self, entry: str, watches: bool) -> None:
        while self._unprepared:
            self._unprepared.pop().prepare(watches)
        for prefetcher in self.prefetchers.values():
            prefetcher.begin(entry)

    def end(self, learn: bool) -> None:
        """End the call's prefetching. A step whose blocks were skipped teaches nothing about the order of the next."""
        learn = learn and not any(map(foreign_hooks.is_skipped, self._streaming))
        for prefetcher in self.prefetchers.values():
            prefetcher.end(learn)

    def stop_prefetching(self) -> None:
        for prefetcher in self.prefetchers.values():
            prefetcher.stop_prefetching()

    def forget_readers(self) -> None:
        """Release every group, on record or not, since an interrupt may have come inside a hook."""
        for group in self._groups:
            if not group.stays_bound:
                group.release(interrupted=True)
        for group in self._offloaded:
            group.take_back()
            group.hand_on()
        for prefetcher in self.prefetchers.values():
            prefetcher.end(learn=False, interrupted=True)

    def bind_copies(self, watches: bool) -> None:
        """Put a replica's copies into their slots, where they stay between calls."""
        for group in self._replicated:
            group.keep_bound(watches)

    def unbind_copies(self, free: bool = False) -> None:
        """Take the copies out of their slots. With ``free``, each lasts only for its block, until ``bind_copies``."""
        for group in self._replicated:
            group.unbind(free)

    @property
    def copies_were_edited(self) -> bool:
        return any(group.was_edited for group in self._replicated)

    def refresh_copies(self) -> None:
        """Copy again what was edited, and the buffers and attributes whose edits might not show."""
        self._copies.invalidate(lambda slot: not (slot.streams or formats.goes_by_version(slot.weight.value)))
        self._copies.refresh()

    def invalidate_copies(self, layers: Collection[nn.Module] | None = None) -> None:
        """Copy the weights of these layers, or of all, again before their next use."""
        self._copies.invalidate(lambda slot: layers is None or slot.module in layers)
        for group in self._offloaded:
            group.invalidate(layers)

    def buffer_bytes(self) -> Counter[str]:
        return sum((prefetcher.held_bytes() for prefetcher in self.prefetchers.values()), Counter())

    def pageable_bytes(self) -> int:
        """Return the bytes of the weights that stream to a card from RAM that is not pinned."""
        regions = {region for group in self._offloaded if group.device != CPU for region in group.copy_plan.offsets}
        return self._store.pageable_bytes(regions)

    def give_way(self, card: torch.device, nbytes: int, busy: Collection[str]) -> int:
        """Drop about so many bytes of a second card's copies, but none of a ``busy`` module. Returns how many."""
        freed = 0
        for path in reversed(self._by_path):
            for group in self._by_path[path]:
                if freed < nbytes and path not in busy and group.device == card and isinstance(group, ReplicatedGroup):
                    freed += group.give_way()
        return freed

    def copy_bytes(self) -> Counter[str]:
        return self._copies.held_bytes()

    def wait_seconds(self) -> dict[str, float]:
        return {str(device): prefetcher.wait_seconds() for device, prefetcher in self.prefetchers.items()}

    def close(self) -> None:
        self.unbind_copies(free=True)
        for prefetcher in self.prefetchers.values():
            prefetcher.close()
        self.prefetchers = {}
        self._by_path = {}
        self._shared = set()
        self._replicated = []
        self._offloaded = []
        self._unprepared = []


def _copy_plans(rank: int, tensor_index: TensorIndex, layout: Layout, store: WeightStore) -> dict[str, CopyPlan]:
    plans: dict[str, CopyPlan] = {}
    for regions in groups_of(tensor_index, layout):
        packed = store.flat_buffer_of([region.tensor for region in regions])
        for reader, path in layout.readers[regions[0].key]:
            if reader == rank:
                experts = traits.count_experts(tensor_index.modules[path])
                plans.setdefault(path, CopyPlan(path, experts)).add(regions, packed)
    return plans


_Slots = dict[tuple[str, torch.device], list[Slot]]  # by hooked module, and the device that computes with them


def _sort_slots(
    rank: int, tensor_index: TensorIndex, layout: Layout, copy_plans: Mapping[str, CopyPlan]
) -> tuple[_Slots, _Slots]:
    """Sort a rank's slots into those whose weights stream, and those whose weights get a lasting copy."""
    streamed: _Slots = defaultdict(list)
    copied: _Slots = defaultdict(list)
    for path, unit, compute, _ in layout.uses[rank]:
        device = torch.device(compute)
        for slot in tensor_index.slots[unit.path]:
            regions = slot.weight.regions
            if path in copy_plans and all(region in copy_plans[path].offsets for region in regions):
                streamed[path, device].append(slot)
            elif any(region.tensor.device != device for region in regions):
                copied[path, device].append(slot)
    return streamed, copied
