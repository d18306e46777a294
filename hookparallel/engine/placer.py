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
from ..checkpoint.safetensors import Checkpoint, TensorInfo
from ..devices import backend
from ..errors import HookParallelError, quoted
from ..hooks.context import Context
from ..hooks.sites import split_unit_error
from ..memory.origins import Origins
from ..model import formats
from ..model.index import Region, TensorIndex
from ..placement.layout import Layout
from ..placement.model_spec import ModelSpec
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
        self._before_load: tuple[TensorIndex, dict[Region, torch.Tensor], Origins, Checkpoint | None] | None = None
        self.block_calls: Counter[str] = Counter()  # by device, under earlier runtimes
        self.ran: set[str] = set()  # the blocks that ran under those

    def tensor_index(self) -> TensorIndex:
        return self.context.weight_store.tensor_index(self.model)

    def spec(self, tensor_index: TensorIndex, loading: Mapping[Region, TensorInfo] | None = None) -> ModelSpec:
        find = loading.get if loading else self.context.weight_store.origins.info

        return tensor_index.spec(lambda region: find(region) is not None)

    def held(self, tensor_index: TensorIndex) -> Counter[str]:
        """The bytes that the model takes now, which any other placement of it may use."""
        held: Counter[str] = Counter()
        for region in tensor_index.regions:
            held[self.context.weight_store.store_of(region.tensor)] += region.tensor.nbytes
        return sum(self.runtime.extra_bytes(), held) if self.runtime else held

    def stop(self) -> None:
        runtime, self.runtime = self.runtime, None
        if runtime:
            self.block_calls += block_calls(runtime)
            self.ran.update(site.path for site in runtime.primary.sites.values() if site.calls)
            runtime.close()

    def load(self, placement: Placement, checkpoint: Checkpoint, prefix: str | None) -> None:
        """Read each tensor from the file straight to its place."""
        weight_store = self.context.weight_store
        if weight_store.flat_buffers or weight_store.mapped or self.checkpoint:
            self.restore(backend.CPU)  # what is kept for undoing the load must not hold a card's memory
        tensor_index = self.tensor_index()
        loading = match_keys(tensor_index, checkpoint, prefix, self.context.events)
        self._before_load = (
            tensor_index,
            {region: region.tensor for region in loading},
            weight_store.origins,
            self.checkpoint,
        )
        adopt_dtypes(loading)
        weight_store.origins, self.checkpoint = weight_store.origins.loaded(tensor_index, loading), checkpoint
        self._settle(placement, tensor_index, loading)

    def keep_loaded(self) -> None:
        self._before_load = None

    def unload(self) -> None:
        """Undo a load that was not kept."""
        if self._before_load:
            weight_store = self.context.weight_store
            _, tensors, weight_store.origins, self.checkpoint = self._before_load
            weight_store.revert(tensors)
        self._before_load = None

    def _settle(
        self, placement: Placement, tensor_index: TensorIndex, loading: Mapping[Region, TensorInfo]
    ) -> tuple[ModelSpec, Placement, Layout]:
        spec = self.spec(tensor_index)
        used = [torch.device(name) for name in placement.devices if name != DISK]
        staged = self.context.transfers.verify(used, spec.nbytes)
        placement = within_budgets(spec, placement, staged)
        layout = Layout(spec, placement, staged)
        self.context.weight_store.materialize(tensor_index, layout, dict(placement.budgets).get(CPU, math.inf), loading)
        return spec, placement, layout

    def apply(self, placement: Placement) -> Runtime:
        context = self.context
        self.stop()
        context.outdated = True
        tensor_index = self.tensor_index()
        refuse_other_offloaders(tensor_index)
        refuse_shared_weights(tensor_index)
        require_sources(tensor_index, placement, {}, self.checkpoint is not None)
        spec, placement, layout = self._settle(placement, tensor_index, {})
        try:
            self.runtime = Runtime(tensor_index, spec, placement, layout, context)
        except ReplicaDoesNotFit as failure:
            rank = failure.executor
        else:
            _placers.add(self)
            self._say_what_rests_where(tensor_index, layout)
            context.outdated = False
            return self.runtime
        split = placement.split
        assert split is not None
        context.events.emit(
            "replica_dropped", device=split.replicas[rank - 1][0].compute, reason="it ran out of memory"
        )
        shares, replicas = [*split.shares], [*split.replicas]
        del shares[rank], replicas[rank - 1]
        return self.apply(
            dataclasses.replace(placement, split=dataclasses.replace(split, shares=(*shares,), replicas=(*replicas,)))
        )

    def _say_what_rests_where(self, tensor_index: TensorIndex, layout: Layout) -> None:
        weight_store, events = self.context.weight_store, self.context.events
        in_ram = [flat_buffer for flat_buffer in weight_store.flat_buffers.values() if flat_buffer.flat.is_cpu]
        if in_ram:
            pageable = sum(len(flat_buffer.flat) for flat_buffer in in_ram if not flat_buffer.pinned)
            reason = (
                "pinning failed"
                if weight_store.pinned_pool.failed
                else f"the cap is {weight_store.pinned_pool.cap} bytes"
            )
            events.emit("pinned", once=pageable, nbytes=weight_store.pinned_pool.used, pageable=pageable, reason=reason)
        self.check_disk(tensor_index, layout)

    def check_disk(self, tensor_index: TensorIndex, layout: Layout) -> None:
        for region in tensor_index.regions:
            if (
                layout.homes.get(region.key) == DISK
                and self.context.weight_store.origins.info(region)
                and region.tensor.nbytes
                and self.context.weight_store.store_of(region.tensor) != DISK
            ):
                self.context.events.emit("kept_in_ram", once=True, block=region.weights[0].slots[0].full_name)

    def check_for_strays(self, refuse_split_units: bool) -> None:
        """Say so if something else has moved weights, before they are put back."""
        if self.runtime is None:
            return
        tensor_index, strays = self.runtime.tensor_index, []
        for weight in tensor_index.weights:
            with formats.unhooked():
                now = [inner_tensor.device for inner_tensor in formats.inner_tensors(weight.value)]
            strays += [
                (weight.slots[0], device)
                for device, region in zip(now, weight.regions)
                if device != region.tensor.device
            ][:1]
        if not strays:
            return
        current = self.tensor_index()
        for path in {slot.path for slot, _ in strays} & current.quantized if refuse_split_units else ():
            slots = [slot for slot in current.slots[path] if slot.kind != "attribute"]
            if len(places := {region.tensor.device for slot in slots for region in slot.weight.regions}) > 1:
                raise split_unit_error(path, places)
        first, device = strays[0]
        self.context.events.emit("weights_moved", count=len(strays), block=first.full_name, device=str(device))

    def restore(self, to: torch.device | None) -> None:
        self.stop()
        self.context.outdated = True
        tensor_index = self.tensor_index()
        self.context.weight_store.abandon_changed_files(tensor_index)
        self.context.weight_store.restore(tensor_index, to)
        backend.release_caches()


_placers: weakref.WeakSet[Placer] = weakref.WeakSet()


def refuse_shared_weights(tensor_index: TensorIndex) -> None:
    """Each installation would move such a weight away from where the other needs it."""
    own = {id(weight.value): weight for weight in tensor_index.weights if not weight.is_attribute}
    for other in list(_placers):
        if other.runtime is None or other.model is tensor_index.modules[""]:
            continue
        for tensor in itertools.chain(other.model.parameters(), other.model.buffers()):
            if id(tensor) in own:
                raise HookParallelError(
                    f"{quoted(own[id(tensor)].slots[0].full_name)} also belongs to a {type(other.model).__name__} that "
                    "is placed already. Uninstall that one, or put both in an nn.ModuleDict and install that."
                )


def block_calls(runtime: Runtime) -> Counter[str]:
    calls: Counter[str] = Counter()
    for site in (site for rank in runtime.executors for site in rank.sites.values() if site.is_block):
        calls[str(site.device)] += site.calls
    return calls
