"""Turning a layout's stages into what the hooks of one rank use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..devices import backend
from ..errors import HookParallelError
from ..memory.prefetch import CopyPlan
from ..memory.store import groups_of
from ..model import formats
from ..model.formats import addresses
from ..model.index import Slot, TensorIndex, is_plain_fp8
from ..placement.layout import HookPoint, Layout
from ..placement.solver.validate import FLASH_SINCE, FP8_SINCE
from ..utils.fqn import display_name
from .blocks.param_groups import BeforeWrite, OffloadedGroup, ReplicatedGroup, WeightCopies
from .blocks.transients import Derived, Recast, transients_of
from .blocks.upcast import Widened
from .context import Context


@dataclass(eq=False, slots=True)
class HookedModule:
    """A hooked module."""

    path: str
    module: nn.Module
    device: torch.device
    card: int | None  # the index that makes its device current
    is_block: bool
    encloses: bool
    layer: int | None
    streamed: OffloadedGroup | None = None
    copied: list[ReplicatedGroup] = field(default_factory=list)
    widened: Widened | None = None
    transients: list[Recast | Derived] = field(default_factory=list)
    safe_attention: bool = False
    quantized: list[Tensor] = field(default_factory=list)  # the tensors of resident quantized units
    addresses: list[int] = field(default_factory=list)
    calls: int = 0

    def check_units(self) -> None:
        """A scale on another card than its weight is a fault that takes the whole CUDA context with it."""
        if addresses(self.quantized) != self.addresses:
            with formats.unhooked():
                strays = {tensor.device for tensor in self.quantized} - {self.device}
            if strays:
                raise split_unit_error(self.path, {self.device, *strays})


def split_unit_error(path: str, places: set[torch.device]) -> HookParallelError:
    return HookParallelError(
        f"A quantized weight in {display_name(path)} was parted from its scales: they are on "
        f"{' and '.join(sorted(map(str, places)))}, and must be together. Something else moved one of them; "
        "call refresh() on the installation to put it back."
    )


def build_sites(
    rank: int,
    modules: Mapping[str, nn.Module],
    tensor_index: TensorIndex,
    layout: Layout,
    copies: WeightCopies,
    before_write: BeforeWrite,
    context: Context,
) -> dict[str, HookedModule]:
    """``modules`` are the rank's own, by path."""
    sites = {path: _site(path, modules[path], point) for path, point in layout.hook_points[rank].items()}
    copy_plans: dict[str, CopyPlan] = {}
    for regions in groups_of(tensor_index, layout):
        flat_buffer = context.weight_store.flat_buffer_of([region.tensor for region in regions])
        for reader, path in layout.readers[regions[0].key]:
            if reader == rank:
                copy_plans.setdefault(path, CopyPlan(path)).add(regions, flat_buffer)

    Slots = list[tuple[Slot, nn.Module]]
    streamed: dict[str, Slots] = defaultdict(list)
    copied: dict[tuple[str, torch.device], Slots] = defaultdict(list)
    widened: dict[str, Slots] = defaultdict(list)
    served: dict[str, Slots] = defaultdict(list)
    for path, unit, compute, _ in layout.uses[rank]:
        device, site = torch.device(compute), sites[path]
        slots = tensor_index.slots[unit.path]
        for slot in slots:
            regions, module = slot.weight.regions, modules[slot.owner]
            served[path].append((slot, module))
            if path in copy_plans and all(region in copy_plans[path].offsets for region in regions):
                streamed[path].append((slot, module))
            elif any(region.tensor.device != device for region in regions):
                copied[path, device].append((slot, module))
            elif unit.path in tensor_index.quantized and device == site.device:
                site.quantized += formats.inner_tensors(slot.weight.value)
        if context.options.widen_fp8 and _is_older(context, compute, FP8_SINCE) and is_plain_fp8(slots):
            widened[path] += [(slot, modules[slot.owner]) for slot in slots]
            context.events.emit("fp8_widened", once=compute, device=compute)

    for path, site in sites.items():
        site.addresses = addresses(site.quantized)
        site.transients = transients_of(served[path], rank > 0)
        if path in streamed:
            site.streamed = OffloadedGroup(_distinct(streamed[path]), site.device, context, rank > 0, before_write)
            site.streamed.copy_plan = copy_plans[path]
        if path in widened:
            site.widened = Widened(_distinct(widened[path]))
        if context.options.safe_attention and not site.encloses and _is_older(context, str(site.device), FLASH_SINCE):
            site.safe_attention = True
            context.events.emit("safe_attention", once=site.device, device=str(site.device))
    for (path, device), borrowed in copied.items():
        sites[path].copied.append(
            group := ReplicatedGroup(_distinct(borrowed), device, context, rank > 0, before_write)
        )
        group.copies = copies
        group.prepare()
    return sites


def _site(path: str, module: nn.Module, point: HookPoint) -> HookedModule:
    device = torch.device(point.device)
    indexes = (vars(inner).get("layer_idx") for inner in ([] if point.encloses else module.modules()))
    layer = next((index for index in indexes if isinstance(index, int)), None)
    card = device.index if backend.has_streams(device) else None
    return HookedModule(path, module, device, card, point.is_block, point.encloses, layer)


def _distinct(slots: list[tuple[Slot, nn.Module]]) -> list[tuple[Slot, nn.Module]]:
    """A module that one block holds under two names has its slots once."""
    return list({(module, slot.route): (slot, module) for slot, module in slots}.values())


def _is_older(context: Context, device: str, since: tuple[int, int]) -> bool:
    """A card that states no capability is taken to need what the user asked for."""
    capability = context.capabilities.get(device)
    return capability is None or capability < since
