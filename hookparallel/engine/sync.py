"""Keeping a plan in step with what the user does to the model between calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from ..devices import backend
from ..devices.transfer import span
from ..events import Events
from ..hooks.blocks.unit_check import split_unit_error
from ..hooks.rank_weights import RankWeights
from ..hooks.root import Watching
from ..memory.store import WeightStore
from ..model import foreign_hooks, formats
from ..model.changes import Changes, ChangeTracker
from ..model.index import Region, Slot, TensorIndex, attributes
from ..utils import torch_compat, trees
from ..utils.fqn import ancestors
from .planner import Plan

_SPOTS = 32  # elements of a tensor in RAM, spread evenly
_WINDOW = 16  # elements at each end and in the middle of one on a card, where only neighbours are gathered at once
_WHOLE_NUMBERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Samples:
    """Some values of each of those weights, as they were at the last look.

    Note [Lasting copies]
    A copy serves for as long as the version of its weight is unchanged. The weight is watched at rest, so that an
    edit through ``.data`` changes its version too. For the edits that no version shows, such as those of a quantized
    weight or through numpy, these samples are compared before each call.
    """

    def __init__(self, regions: Iterable[Region]) -> None:
        self._views: dict[object, list[tuple[Region, Tensor]]] = defaultdict(list)  # by device and dtype
        for region in regions:
            for view in _sampled(region.tensor) if region.tensor.numel() else ():
                self._views[view.device, view.dtype].append((region, view))
        self._values = {kind: self._read(kind).cpu() for kind in self._views}  # no budget on a card covers them

    def _read(self, kind: object) -> Tensor:
        return torch.cat([view for _, view in self._views[kind]])

    def edited(self) -> set[Region]:
        """Return the regions whose samples have changed since the last look."""
        found: set[Region] = set()
        for kind, views in self._views.items():
            before = self._values[kind]
            with backend.unless_full():  # on a full card, the values themselves are compared in RAM
                checksum = _checksum(self._read(kind))  # comparing it waits for the card, once before a call
                if torch.equal(checksum, torch.full_like(checksum, int(_checksum(before)))):
                    continue
            now = self._values[kind] = torch.cat([view.cpu() for _, view in views])
            differences = (before != now).split([len(view) for _, view in views])
            found.update(region for (region, _), differs in zip(views, differences) if differs.any())
        return found


def _checksum(values: Tensor) -> Tensor:
    """Reduce the values to one number, so that little crosses the link. It depends on their order too."""
    return values.cumsum(0).sum()


def _sampled(tensor: Tensor) -> list[Tensor]:
    """Return views of some of a tensor's values, as whole numbers, since a NaN differs from itself."""
    flat = tensor.as_strided((span(tensor),), (1,)).view(_WHOLE_NUMBERS.get(tensor.itemsize, torch.int64))
    if tensor.is_cpu:
        return [flat[:: max(1, (len(flat) - 1) // (_SPOTS - 1))]]
    if len(flat) <= 3 * _WINDOW:
        return [flat]
    return [flat[:_WINDOW], flat[len(flat) // 2 :][:_WINDOW], flat[-_WINDOW:]]


class ModelSync:
    """Takes in the small changes itself, and says when one is so large that the plan must be applied again."""

    def __init__(
        self,
        plan: Plan,
        ranks: Sequence[RankWeights],
        store: WeightStore,
        lasting: Sequence[Region],
        on_change: Callable[[], None],
    ) -> None:
        """Note the model as it is now. ``lasting`` are the regions that have a lasting copy."""
        self._samples = Samples(region for region in lasting if not store.is_on_disk(region))
        self._lasting = [weight for region in lasting for weight in region.weights]
        self._on_change = on_change  # a setting of the model has changed
        self._placement = plan.placement
        self._tensor_index = plan.tensor_index
        self._ranks = ranks
        self._store = store
        self._paths = {module: path for path, module in reversed(self._tensor_index.modules.items())}
        self._tracker = ChangeTracker(self._tensor_index)
        copied = {id(value): value for weights in ranks for value in weights.values()}
        self._copied = [tensor for value in copied.values() for tensor in formats.inner_tensors(value)]
        self._geometries = formats.geometries(self._copied)
        self._inactive = self._find_inactive()
        self._watched = self._choose_watched()

    def _find_inactive(self) -> list[foreign_hooks.Adapter]:
        return [adapter for module in self._paths for adapter in foreign_hooks.inactive_adapters(module)]

    def _choose_watched(self) -> list[Tensor] | None:
        """Note which modules are compiled, and return the copied weights to watch in a call, if any are copied."""
        compiled = {path for module, path in self._paths.items() if torch_compat.is_compiled(module)}
        self.is_compiled = bool(compiled)
        inside = [
            w for w in self._lasting if compiled and any(not compiled.isdisjoint(ancestors(s.owner)) for s in w.slots)
        ]
        self._in_compiled_code = [weight.value for weight in inside if formats.is_watched(weight.value)]
        if not self._copied:
            return None
        return list({id(value): value for weights in self._ranks for value in weights.watch_all_but(compiled)}.values())

    def watching(self, is_compiled: bool) -> Watching:
        """Return the weights whose class changes for a call, which ``is_compiled`` as a whole or not."""
        if is_compiled:
            return Watching(None, [weight.value for weight in self._lasting if formats.is_watched(weight.value)])
        return Watching(self._watched, self._in_compiled_code)

    def catch_up(self) -> bool:
        """Take in what has changed since the last call. False if the weights must be placed again."""
        if self._copied and (self._ranks[0].is_outdated or formats.geometries(self._copied) != self._geometries):
            return False
        changes = self._tracker.changes()
        if changes:
            self._inactive = self._find_inactive()
        if foreign_hooks.parked_adapters(self._tensor_index.modules[""], self._inactive) != self._tensor_index.parked:
            return False
        if changes and (changes.weights or any(self._changes_a_weight(*each) for each in changes.fields.items())):
            return False
        if edited := self._samples.edited():
            layers = {slot.module for region in edited for weight in region.weights for slot in weight.slots}
            for weights in self._ranks:
                weights.invalidate_copies(layers)
        if changes is None:
            return True
        self._bring_attributes(changes)
        changed = [vars(module).get(name) for module, names in changes.fields.items() for name in names]
        if not all(isinstance(value, (list, Tensor)) for value in changed):  # those are state, such as a VAE's cache
            self._on_change()
        self._watched = self._choose_watched()
        self._tracker.accept()
        return True

    def accept(self) -> None:
        """Accept the model as it is now, since what a call did to its own state is no change by the user."""
        self._tracker.accept()

    def bring_new_attributes(self) -> None:
        """Move new tensor attributes to their module's card, in mid-call, when a hook may have set one."""
        if changes := self._tracker.changes():
            self._bring_attributes(changes)

    def _changes_a_weight(self, module: nn.Module, names: set[str]) -> bool:
        if "forward" in names and foreign_hooks.storage_dtype(module):
            return True
        has_tensors = any(route[0] in names for route, _ in attributes(module))
        return has_tensors and not self._tensor_index.quantized.isdisjoint(ancestors(self._paths[module]))

    def _bring_attributes(self, changes: Changes) -> None:
        known = {id(weight.value) for weight in self._tensor_index.weights}
        for module, names in changes.fields.items():
            for route, found in list(attributes(module)):
                if route[0] in names and isinstance(found, Tensor) and id(found) not in known:
                    device = torch.device(self._placement.where(self._paths[module])[0])
                    trees.put_at(vars(module), route, self._store.attribute_on(found, device))

    def warn_of_moved_weights(self, current: TensorIndex, events: Events, refuse_split_units: bool) -> None:
        """Say so if something else has moved weights, before they are put back."""
        moved: list[tuple[Slot, torch.device]] = []
        parked = current.parked | self._tensor_index.parked
        for weight in self._tensor_index.weights:
            places = zip(formats.devices_of(formats.inner_tensors(weight.value)), weight.regions)
            elsewhere = [device for device, region in places if device != region.tensor.device]
            if elsewhere and weight.slots[0].module not in parked:
                moved.append((weight.slots[0], elsewhere[0]))
        if not moved:
            return
        if refuse_split_units:
            for path in {slot.path for slot, _ in moved} & current.quantized:
                _require_whole(path, current.slots[path])
        first, device = moved[0]
        events.emit("weights_moved", count=len(moved), block=first.full_name, device=str(device))


def _require_whole(path: str, unit: list[Slot]) -> None:
    places = {region.tensor.device for slot in unit if slot.kind != "attribute" for region in slot.weight.regions}
    if len(places) > 1:
        raise split_unit_error(path, places)
