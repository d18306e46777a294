"""Everything that serves one placement of one state of the model: lanes, replicas and the splitter."""

from __future__ import annotations

import functools
import math
from collections import Counter

import torch
from torch import Tensor, nn

from .. import devices, trees
from ..placement.layout import Layout
from ..placement.outline import Outline, lineage
from ..placement.table import Placement
from ..placement.values import CPU, DISK
from ..weights import formats
from ..weights.inventory import MODULE_FIELDS, Inventory
from ..weights.watch import HOOK_TABLES, Watch
from .batch import BatchSplit
from .context import Context
from .lane import Lane
from .replica import Replica
from .rows import signature
from .sequence import TokenSplit
from .splitter import Splitter


class ReplicaDoesNotFit(torch.OutOfMemoryError):
    def __init__(self, lane: int) -> None:
        self.lane = lane


class Runtime:
    def __init__(
        self, inventory: Inventory, outline: Outline, placement: Placement, layout: Layout, context: Context
    ) -> None:
        self.inventory, self.outline, self.placement, self.layout, self.context = (
            inventory,
            outline,
            placement,
            layout,
            context,
        )
        self.replicas: list[Replica] = []
        self.splitter: Splitter | None = None
        self._watch: Watch | None = None
        spare_ram = dict(placement.budgets).get(CPU, math.inf) - layout.footprint[CPU]
        spare_ram -= max(
            0, context.residence.pins.used - sum(len(p.flat) for p in context.residence.pieces.values() if p.pinned)
        )

        def build(index: int, modules: dict[str, nn.Module]) -> Lane:
            return Lane(index, modules, inventory, layout, placement.buffers, spare_ram / len(layout.stages), context)

        self.lead = build(0, inventory.modules)
        try:
            for index in range(1, len(layout.stages)):
                try:
                    self.replicas.append(Replica(inventory, functools.partial(build, index), context))
                except torch.OutOfMemoryError:
                    raise ReplicaDoesNotFit(index) from None
            self._add_splitter()
        except BaseException:
            self.close()
            raise

    def _add_splitter(self) -> None:
        split, group = self.placement.split, self.placement.group
        if split is None or (not self.replicas and group is None):
            return
        dtypes = {weight.value.dtype for weight in self.inventory.weights if isinstance(weight.value, Tensor)}
        given = split, self.lead, self.replicas, dtypes, self.context
        self.splitter = BatchSplit(*given) if split.kind == "batch" else TokenSplit(*given, group=group)

    @property
    def lanes(self) -> list[Lane]:
        return [self.lead, *(replica.lane for replica in self.replicas)]

    def hooked_modules(self) -> dict[nn.Module, str]:
        """The stages, and the modules above them, any of which a user may call by itself."""
        paths = {above for site in self.lead.sites.values() for above in lineage(site.path)} - self.outline.containers
        modules = self.inventory.modules
        return {modules[path]: path for path in reversed(modules) if path in paths}

    def start_watching(self) -> None:
        self._watch = Watch(self.inventory, replicated=bool(self.replicas))

    def catch_up(self) -> bool:
        """Take in what the user changed since the last call. False if the weights must be placed again."""
        assert self._watch is not None
        changes = self._watch.take()
        if changes is None:
            return True
        paths = {module: path for path, module in reversed(self.inventory.modules.items())}
        held = [(module, name) for module, names in changes.fields.items() for name in names - MODULE_FIELDS]
        with_tensors = [(module, name) for module, name in held if trees.tensors(vars(module).get(name))]
        if changes.weights or any(not self.inventory.quantized.isdisjoint(lineage(paths[m])) for m, _ in with_tensors):
            return False
        for module, name in with_tensors:
            self._bring_attribute(module, name, torch.device(self.placement.where(paths[module])[0]))
        for replica in self.replicas:
            replica.follow(changes)
        for module, names in changes.fields.items() if self.splitter else ():
            for name in names:
                value = vars(module).get(name)
                setting = len(vars(module)[name]) if name in HOOK_TABLES else signature({name: value}, shapes=False)
                self.context.settings[paths[module], name] = setting
        self._watch.accept()
        return True

    def _bring_attribute(self, module: nn.Module, name: str, device: torch.device) -> None:
        known = {id(weight.value) for weight in self.inventory.weights}
        for path, found in list(trees.walk(vars(module)[name])):
            if isinstance(found, Tensor) and found.device != device and id(found) not in known:
                trees.put_at(vars(module), (name, *path), formats.copied_to(found, device, self.context.links))

    def settle_up(self) -> None:
        """What a call did to the model's own state is no change by the user."""
        assert self._watch is not None
        self._watch.accept()

    def extra_bytes(self) -> tuple[Counter[str], Counter[str]]:
        """By device: streaming buffers, and second copies of weights."""
        buffers: Counter[str] = Counter()
        copies: Counter[str] = Counter()
        for lane in self.lanes:
            for buffer in (buffer for streamer in lane.streamers for buffer in streamer.ring):
                for flat in (buffer.flat, buffer.staging):
                    if flat is not None:
                        buffers[str(flat.device)] += len(flat)
            for tensor in lane.copies.memory.values():
                copies[str(tensor.device)] += tensor.nbytes
        return buffers, copies

    def close(self) -> None:
        if self.splitter:
            self.splitter.close()
        # Side streams may still be using what is about to be freed.
        for name in self.placement.devices:
            if name != DISK:
                devices.synchronize(torch.device(name))
        for replica in self.replicas:
            replica.close()
        self.lead.close()
        self.inventory.release()
        self.replicas, self.splitter, self._watch = [], None, None
