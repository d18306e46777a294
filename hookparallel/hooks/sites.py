"""Turning a layout's stages into what the hooks of one lane use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..devices import backend
from ..errors import HookParallelError
from ..memory.prefetch import Feed
from ..memory.store import groups_of
from ..model import formats
from ..model.formats import addresses
from ..model.index import Inventory, Slot, is_plain_fp8
from ..placement.layout import Layout, Stage
from ..placement.solver.validate import FLASH_SINCE, FP8_SINCE
from ..utils.fqn import title
from .blocks.param_groups import BeforeWrite, Copied, Copies, Streamed
from .blocks.transients import Derived, Recast, transients_of
from .blocks.upcast import Widened
from .context import Context


@dataclass(eq=False, slots=True)
class Site:
    """A hooked module."""

    path: str
    module: nn.Module
    device: torch.device
    card: int | None  # the index that makes its device current
    is_block: bool
    encloses: bool
    layer: int | None
    streamed: Streamed | None = None
    copied: list[Copied] = field(default_factory=list)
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
        f"A quantized weight in {title(path)} was parted from its scales: they are on "
        f"{' and '.join(sorted(map(str, places)))}, and must be together. Something else moved one of them; "
        "call refresh() on the installation to put it back."
    )


def build_sites(
    lane: int,
    modules: Mapping[str, nn.Module],
    inventory: Inventory,
    layout: Layout,
    copies: Copies,
    before_write: BeforeWrite,
    context: Context,
) -> dict[str, Site]:
    """``modules`` are the lane's own, by path."""
    sites = {path: _site(path, modules[path], stage) for path, stage in layout.stages[lane].items()}
    feeds: dict[str, Feed] = {}
    for leaves in groups_of(inventory, layout):
        piece = context.residence.piece_of([leaf.tensor for leaf in leaves])
        for reader, path in layout.readers[leaves[0].key]:
            if reader == lane:
                feeds.setdefault(path, Feed(path)).add(leaves, piece)

    Slots = list[tuple[Slot, nn.Module]]
    streamed: dict[str, Slots] = defaultdict(list)
    copied: dict[tuple[str, torch.device], Slots] = defaultdict(list)
    widened: dict[str, Slots] = defaultdict(list)
    served: dict[str, Slots] = defaultdict(list)
    for path, unit, compute, _ in layout.uses[lane]:
        device, site = torch.device(compute), sites[path]
        slots = inventory.slots[unit.path]
        for slot in slots:
            leaves, module = slot.weight.leaves, modules[slot.owner]
            served[path].append((slot, module))
            if path in feeds and all(leaf in feeds[path].offsets for leaf in leaves):
                streamed[path].append((slot, module))
            elif any(leaf.tensor.device != device for leaf in leaves):
                copied[path, device].append((slot, module))
            elif unit.path in inventory.quantized and device == site.device:
                site.quantized += formats.carriers(slot.weight.value)
        if context.options.widen_fp8 and _is_older(context, compute, FP8_SINCE) and is_plain_fp8(slots):
            widened[path] += [(slot, modules[slot.owner]) for slot in slots]
            context.events.emit("fp8_widened", once=compute, device=compute)

    for path, site in sites.items():
        site.addresses = addresses(site.quantized)
        site.transients = transients_of(served[path], lane > 0)
        if path in streamed:
            site.streamed = Streamed(_distinct(streamed[path]), site.device, context, lane > 0, before_write)
            site.streamed.feed = feeds[path]
        if path in widened:
            site.widened = Widened(_distinct(widened[path]))
        if context.options.safe_attention and not site.encloses and _is_older(context, str(site.device), FLASH_SINCE):
            site.safe_attention = True
            context.events.emit("safe_attention", once=site.device, device=str(site.device))
    for (path, device), borrowed in copied.items():
        sites[path].copied.append(loan := Copied(_distinct(borrowed), device, context, lane > 0, before_write))
        loan.copies = copies
        loan.prepare()
    return sites


def _site(path: str, module: nn.Module, stage: Stage) -> Site:
    device = torch.device(stage.device)
    indexes = (vars(inner).get("layer_idx") for inner in ([] if stage.encloses else module.modules()))
    layer = next((index for index in indexes if isinstance(index, int)), None)
    card = device.index if backend.has_streams(device) else None
    return Site(path, module, device, card, stage.is_block, stage.encloses, layer)


def _distinct(slots: list[tuple[Slot, nn.Module]]) -> list[tuple[Slot, nn.Module]]:
    """A module that one block holds under two names has its slots once."""
    return list({(module, slot.route): (slot, module) for slot, module in slots}.values())


def _is_older(context: Context, device: str, since: tuple[int, int]) -> bool:
    """A card that states no capability is taken to need what the user asked for."""
    capability = context.capabilities.get(device)
    return capability is None or capability < since
