"""Bringing a model from whatever state it is in to a placement, or back. Each step can be repeated after a failure."""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn

from ..checkpoint.keys import match_keys
from ..checkpoint.safetensors import Checkpoint, Extent
from ..devices import backend
from ..errors import HookParallelError, quoted
from ..hooks.context import Context
from ..hooks.sites import split_unit_error
from ..memory.origins import Origins
from ..model import formats
from ..model.index import Inventory, Leaf
from ..placement.layout import Layout
from ..placement.model_spec import Outline
from ..placement.plan import Placement
from ..placement.solver.validate import within_budgets
from ..placement.values import CPU, DISK
from .planner import adopt_dtypes, refuse_other_offloaders, require_sources
from .runtime import ReplicaDoesNotFit, Runtime


class Placer:
    def __init__(self, model: nn.Module, context: Context) -> None:
        self.model, self.context = model, context
        self.checkpoint: Checkpoint | None = None
        self.runtime: Runtime | None = None
        self._before_load: tuple[Inventory, dict[Leaf, torch.Tensor], Origins, Checkpoint | None] | None = None
        self.block_calls: Counter[str] = Counter()  # by device, under earlier runtimes
        self.ran: set[str] = set()  # the blocks that ran under those

    def inventory(self) -> Inventory:
        return self.context.residence.inventory(self.model)

    def outline(self, inventory: Inventory, loading: Mapping[Leaf, Extent] | None = None) -> Outline:
        find = loading.get if loading else self.context.residence.origins.extent

        return inventory.outline(lambda leaf: find(leaf) is not None)

    def held(self, inventory: Inventory) -> Counter[str]:
        """The bytes that the model takes now, which any other placement of it may use."""
        held: Counter[str] = Counter()
        for leaf in inventory.leaves:
            held[self.context.residence.store_of(leaf.tensor)] += leaf.tensor.nbytes
        return sum(self.runtime.extra_bytes(), held) if self.runtime else held

    def stop(self) -> None:
        runtime, self.runtime = self.runtime, None
        if runtime:
            self.block_calls += block_calls(runtime)
            self.ran.update(site.path for site in runtime.lead.sites.values() if site.calls)
            runtime.close()

    def load(self, placement: Placement, checkpoint: Checkpoint, prefix: str | None) -> None:
        """Read each tensor from the file straight to its place."""
        residence = self.context.residence
        if residence.pieces or residence.mapped or self.checkpoint:
            self.restore(backend.CPU)  # what is kept for undoing the load must not hold a card's memory
        inventory = self.inventory()
        loading = match_keys(inventory, checkpoint, prefix, self.context.events)
        self._before_load = inventory, {leaf: leaf.tensor for leaf in loading}, residence.origins, self.checkpoint
        adopt_dtypes(loading)
        residence.origins, self.checkpoint = residence.origins.loaded(inventory, loading), checkpoint
        self._settle(placement, inventory, loading)

    def keep_loaded(self) -> None:
        self._before_load = None

    def unload(self) -> None:
        """Undo a load that was not kept."""
        if self._before_load:
            residence = self.context.residence
            _, tensors, residence.origins, self.checkpoint = self._before_load
            residence.revert(tensors)
        self._before_load = None

    def _settle(
        self, placement: Placement, inventory: Inventory, loading: Mapping[Leaf, Extent]
    ) -> tuple[Outline, Placement, Layout]:
        outline = self.outline(inventory)
        used = [torch.device(name) for name in placement.devices if name != DISK]
        staged = self.context.links.verify(used, outline.nbytes)
        placement = within_budgets(outline, placement, staged)
        layout = Layout(outline, placement, staged)
        self.context.residence.settle(inventory, layout, dict(placement.budgets).get(CPU, math.inf), loading)
        return outline, placement, layout

    def apply(self, placement: Placement) -> Runtime:
        context = self.context
        self.stop()
        context.outdated = True
        inventory = self.inventory()
        refuse_other_offloaders(inventory)
        refuse_shared_weights(inventory)
        require_sources(inventory, placement, {}, self.checkpoint is not None)
        outline, placement, layout = self._settle(placement, inventory, {})
        try:
            self.runtime = Runtime(inventory, outline, placement, layout, context)
        except ReplicaDoesNotFit as failure:
            lane = failure.lane
        else:
            _placers.add(self)
            self._say_what_rests_where(inventory, layout)
            context.outdated = False
            return self.runtime
        split = placement.split
        assert split is not None
        context.events.emit(
            "replica_dropped", device=split.replicas[lane - 1][0].compute, reason="it ran out of memory"
        )
        shares, replicas = [*split.shares], [*split.replicas]
        del shares[lane], replicas[lane - 1]
        return self.apply(
            dataclasses.replace(placement, split=dataclasses.replace(split, shares=(*shares,), replicas=(*replicas,)))
        )

    def _say_what_rests_where(self, inventory: Inventory, layout: Layout) -> None:
        residence, events = self.context.residence, self.context.events
        in_ram = [piece for piece in residence.pieces.values() if piece.flat.is_cpu]
        if in_ram:
            pageable = sum(len(piece.flat) for piece in in_ram if not piece.pinned)
            reason = "pinning failed" if residence.pins.failed else f"the cap is {residence.pins.cap} bytes"
            events.emit("pinned", once=pageable, nbytes=residence.pins.used, pageable=pageable, reason=reason)
        self.check_disk(inventory, layout)

    def check_disk(self, inventory: Inventory, layout: Layout) -> None:
        for leaf in inventory.leaves:
            if (
                layout.homes.get(leaf.key) == DISK
                and self.context.residence.origins.extent(leaf)
                and leaf.tensor.nbytes
                and self.context.residence.store_of(leaf.tensor) != DISK
            ):
                self.context.events.emit("kept_in_ram", once=True, block=leaf.weights[0].slots[0].full_name)

    def check_for_strays(self, refuse_split_units: bool) -> None:
        """Say so if something else has moved weights, before they are put back."""
        if self.runtime is None:
            return
        inventory, strays = self.runtime.inventory, []
        for weight in inventory.weights:
            with formats.unhooked():
                now = [carrier.device for carrier in formats.carriers(weight.value)]
            strays += [
                (weight.slots[0], device) for device, leaf in zip(now, weight.leaves) if device != leaf.tensor.device
            ][:1]
        if not strays:
            return
        current = self.inventory()
        for path in {slot.path for slot, _ in strays} & current.quantized if refuse_split_units else ():
            slots = [slot for slot in current.slots[path] if slot.kind != "attribute"]
            if len(places := {leaf.tensor.device for slot in slots for leaf in slot.weight.leaves}) > 1:
                raise split_unit_error(path, places)
        first, device = strays[0]
        self.context.events.emit("weights_moved", count=len(strays), block=first.full_name, device=str(device))

    def restore(self, to: torch.device | None) -> None:
        self.stop()
        self.context.outdated = True
        inventory = self.inventory()
        self.context.residence.abandon_changed_files(inventory)
        self.context.residence.restore(inventory, to)
        backend.release_caches()


_placers: weakref.WeakSet[Placer] = weakref.WeakSet()


def refuse_shared_weights(inventory: Inventory) -> None:
    """Each installation would move such a weight away from where the other needs it."""
    own = {id(weight.value): weight for weight in inventory.weights if not weight.is_attribute}
    for other in list(_placers):
        if other.runtime is None or other.model is inventory.modules[""]:
            continue
        for tensor in itertools.chain(other.model.parameters(), other.model.buffers()):
            if id(tensor) in own:
                raise HookParallelError(
                    f"{quoted(own[id(tensor)].slots[0].full_name)} also belongs to a {type(other.model).__name__} that "
                    "is placed already. Uninstall that one, or put both in an nn.ModuleDict and install that."
                )


def block_calls(runtime: Runtime) -> Counter[str]:
    calls: Counter[str] = Counter()
    for site in (site for lane in runtime.lanes for site in lane.sites.values() if site.is_block):
        calls[str(site.device)] += site.calls
    return calls
