"""Everything that serves one placement of one state of the model: ranks, replicas and the splitter."""

from __future__ import annotations

import functools
import math
from collections import Counter

import torch
from torch import Tensor, nn

from ..devices import backend
from ..hooks.context import Context
from ..hooks.executor import Executor
from ..hooks.parallel.base import Splitter
from ..hooks.parallel.data import DataParallel
from ..hooks.parallel.sequence.split import ContextParallel
from ..hooks.parallel.worker import Replica
from ..hooks.reentrancy import ActiveForward
from ..model import formats, traits
from ..model.changes import Changes, ChangeTracker
from ..model.index import TensorIndex, attributes
from ..placement.layout import Layout
from ..placement.model_spec import ModelSpec
from ..placement.plan import Placement
from ..placement.values import CPU, DISK
from ..utils import trees
from ..utils.fqn import ancestors


class ReplicaDoesNotFit(torch.OutOfMemoryError):
    def __init__(self, executor: int) -> None:
        self.executor = executor


class Runtime:
    def __init__(
        self, tensor_index: TensorIndex, spec: ModelSpec, placement: Placement, layout: Layout, context: Context
    ) -> None:
        self.tensor_index, self.spec, self.placement, self.layout, self.context = (
            tensor_index,
            spec,
            placement,
            layout,
            context,
        )
        self.replicas: list[Replica] = []
        self.splitter: Splitter | None = None
        self._watch: ChangeTracker | None = None
        self._paths = {module: path for path, module in reversed(tensor_index.modules.items())}
        self._watched: list[Tensor] = []
        self._has_compiled_modules = False
        self._note_compiled_modules()
        spare_ram = dict(placement.budgets).get(CPU, math.inf) - layout.footprint[CPU]
        spare_ram -= max(
            0,
            context.weight_store.pinned_pool.used
            - sum(len(p.flat) for p in context.weight_store.flat_buffers.values() if p.pinned),
        )

        def build(index: int, modules: dict[str, nn.Module]) -> Executor:
            return Executor(
                index, modules, tensor_index, layout, placement.buffers, spare_ram / len(layout.hook_points), context
            )

        self.primary = build(0, tensor_index.modules)
        try:
            for index in range(1, len(layout.hook_points)):
                try:
                    self.replicas.append(
                        Replica(tensor_index, functools.partial(build, index), self.primary.root.device, context)
                    )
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
        given = split, self.primary, self.replicas, self.tensor_index, self.context
        self.splitter = DataParallel(*given) if split.kind == "batch" else ContextParallel(*given, group=group)

    @property
    def executors(self) -> list[Executor]:
        return [self.primary, *(replica.executor for replica in self.replicas)]

    def hooked_modules(self) -> dict[nn.Module, str]:
        """The stages, and the modules above them, any of which a user may call by itself."""
        paths = {above for site in self.primary.sites.values() for above in ancestors(site.path)} - self.spec.containers
        modules = self.tensor_index.modules
        return {modules[path]: path for path in reversed(modules) if path in paths}

    def start_watching(self) -> None:
        self._watch = ChangeTracker(self.tensor_index)
        copied = (weight.value for executor in self.executors for group in executor.groups for weight in group.weights)
        self._watched = list({id(value): value for value in copied if type(value) in (Tensor, nn.Parameter)}.values())

    def _note_compiled_modules(self) -> None:
        self._has_compiled_modules = any(map(traits.is_compiled, self.tensor_index.modules.values()))
        self.context.watches = not self._has_compiled_modules

    def begin(self, call: ActiveForward) -> None:
        """For the length of a call, a weight that has a second copy shows even edits through ``.data``."""
        if self._watched:
            self.context.watches = not (self._has_compiled_modules or call.is_compiled())
            if self.context.watches:
                formats.watch(self._watched)

    def end(self, completed: bool) -> None:
        try:
            self.primary.end(completed)
        finally:
            formats.unwatch(self._watched)
            if self.splitter:
                self.splitter.end()
            if self._watch:
                self._watch.accept()  # what a call did to the model's own state is no change by the user

    def recover(self) -> None:
        """Do what the hooks would have done at the end of an interrupted call."""
        try:
            if self.splitter:
                self.splitter.recover()
        finally:
            self.primary.recover()
            formats.unwatch(self._watched)

    def catch_up(self) -> bool:
        """Take in what the user changed since the last call. False if the weights must be placed again."""
        assert self._watch is not None
        changes = self._watch.changes()
        if changes is None:
            return True
        if changes.weights or any(self._changes_a_weight(module, names) for module, names in changes.fields.items()):
            return False
        self._bring_attributes(changes)
        self._refresh_layers(changes)
        self._note_compiled_modules()
        self._watch.accept()
        return True

    def _changes_a_weight(self, module: nn.Module, names: set[str]) -> bool:
        if "forward" in names and traits.storage_dtype(module):
            return True
        has_tensors = any(route[0] in names for route, _ in attributes(module))
        return has_tensors and not self.tensor_index.quantized.isdisjoint(ancestors(self._paths[module]))

    def bring_new_attributes(self) -> None:
        """In the middle of a call."""
        if changes := self._watch and self._watch.changes():
            with self.primary.aligning(False):
                self._bring_attributes(changes)

    def _refresh_layers(self, changes: Changes) -> None:
        """A LoRA is fused through .data, which shows only in the bookkeeping of the layer around the weight."""
        layers = {inner for module in changes.fields for inner in (module, *module.children())}
        for executor in self.executors:
            for key in list(executor.copies.memory):
                if any(slot.module in layers and slot.streams for weight in key[0].weights for slot in weight.slots):
                    executor.copies.distrust([key])

    def _bring_attributes(self, changes: Changes) -> None:
        known = {id(weight.value) for weight in self.tensor_index.weights}
        for module, names in changes.fields.items():
            device = torch.device(self.placement.where(self._paths[module])[0])
            for route, found in list(attributes(module)):
                is_new = route[0] in names and isinstance(found, Tensor) and id(found) not in known
                if is_new and found.device != device and not self.context.weight_store.leaves_alone(found):
                    trees.put_at(vars(module), route, formats.copied_to(found, device, self.context.transfers))

    def extra_bytes(self) -> tuple[Counter[str], Counter[str]]:
        """By device: streaming buffers, and second copies of weights."""
        buffers: Counter[str] = Counter()
        copies: Counter[str] = Counter()
        for executor in self.executors:
            for buffer in (buffer for prefetcher in executor.prefetchers for buffer in prefetcher.ring):
                for flat in (buffer.flat, buffer.staging):
                    if flat is not None:
                        buffers[str(flat.device)] += len(flat)
            for tensor in executor.copies.memory.values():
                copies[str(tensor.device)] += tensor.nbytes
        return buffers, copies

    def close(self) -> None:
        if self.splitter:
            self.splitter.close()
        # Side streams may still be using what is about to be freed.
        for name in self.placement.devices:
            if name != DISK:
                backend.synchronize(torch.device(name))
        for replica in self.replicas:
            replica.close()
        self.primary.close()
        self.tensor_index.release()
        self.replicas, self.splitter, self._watch = [], None, None
        formats.unwatch(self._watched)
        self._watched = []
