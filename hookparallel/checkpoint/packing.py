"""Giving a model packed weights wherever its checkpoint has quantized ones, or ``quantize=`` asks for them."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..model import formats, kitchen, traits
from ..model.index import Slot, TensorIndex
from ..model.packed import STACKED, PackedWeight
from ..placement.plan import Diagnostic
from ..utils.fqn import ancestors
from .comfy_quant import Packed, quantized
from .file import Source, TensorInfo, is_wide_float
from .keys import Fitting, Reading
from .libraries import transformers
from .options import LoadOptions

_LEAST_SIDE = 32  # of a matrix that is worth quantizing


def pack(
    tensor_index: TensorIndex,
    reading: Reading,
    fitting: Fitting,
    options: LoadOptions,
    in_file: Mapping[str, Source],
    put: Callable[[Slot, Tensor], None],
) -> None:
    """Give ``put`` a packed weight, on meta, for each quantized slot, and the reading a source for each part."""
    sources = reading.sources
    groups = _tied_groups(tensor_index)
    if options.quantize:
        reading.notes += _quantize(tensor_index, groups, sources, fitting, options)
    is_for_text = transformers.is_model_class(type(tensor_index.modules[""]))
    kept = []
    unpacked = []
    for slots in groups:
        name = next((slot.full_name for slot in slots if slot.full_name in sources), None)
        source = sources.get(name or "")
        weight = slots[0].weight
        if isinstance(source, Packed) and _can_be_packed(slots[0]) and source.fits(weight.value.shape):
            format, parts = source.picked()
            if format.kind != "plain":
                kitchen.package()
            empty = {part: torch.empty(each.shape, dtype=each.dtype, device="meta") for part, each in parts.items()}
            dtype = source.dtype if fitting.has_dtypes else fitting.wanted(weight.regions[0], source.dtype)
            if is_for_text and not format.rotation:  # a few of their activations are huge, and would drown the rest
                format = dataclasses.replace(format, is_exact=True)
            value = nn.Parameter(PackedWeight.of(format, empty, weight.value.shape, dtype), requires_grad=False)
            for slot in slots:
                put(slot, value)
                sources.pop(slot.full_name, None)
            sources |= {f"{name}.{part}": each for part, each in parts.items()}
            kept.append(source)
        elif source and _is_unpacked(source, in_file):
            unpacked.append(name)
    if kept:
        reading.notes.append(Diagnostic("weights_packed", {"count": len(kept), "formats": summary_of(kept)}))
    if unpacked:
        reading.notes.append(Diagnostic("dequantized", {"count": len(unpacked), "block": unpacked[0]}))


def leave_experts_apart(tensor_index: TensorIndex, reading: Reading, put: Callable[[Slot, Tensor], None]) -> None:
    """Keep in parts the experts that a checkpoint has one by one. Once stacked, they could not rest on disk."""
    count = 0
    for slot, *tied in _tied_groups(tensor_index):
        source = reading.sources.get(slot.full_name)
        found = [part for row in getattr(source, "rows", ()) for part in row]
        if not (source and found and traits.count_experts(slot.module) and _can_be_packed(slot)) or tied:
            continue
        if source.shape == slot.weight.value.shape and all(
            type(part) is TensorInfo and part.dtype == source.dtype for part in found
        ):
            parts = dict(zip(["payload", *(f"part_{index}" for index in range(1, len(found)))], found))
            empty = {name: torch.empty(part.shape, dtype=part.dtype, device="meta") for name, part in parts.items()}
            put(slot, nn.Parameter(PackedWeight.of(STACKED, empty, source.shape, source.dtype), requires_grad=False))
            del reading.sources[slot.full_name]
            reading.sources |= {f"{slot.full_name}.{name}": part for name, part in parts.items()}
            count += 1
    if count:
        reading.notes.append(Diagnostic("experts_left_apart", {"count": count}))


def _is_unpacked(source: Source, in_file: Mapping[str, Source]) -> bool:
    """Whether it is a weight of ordinary floats that is made from a quantized one and its scales."""
    made_from = [in_file[key] for key in source.keys if key in in_file]
    has_payload = any(each.dtype.itemsize == 1 and len(each.shape) > 1 and each.packing is None for each in made_from)
    return is_wide_float(source.dtype) and has_payload and (len(made_from) > 1 or isinstance(source, Packed))


def summary_of(sources: Iterable[Packed]) -> str:
    names = Counter(
        "unscaled fp8" if each.format.kind == "plain" else "rotated " * bool(each.format.rotation) + each.format.kind
        for each in sources
    )
    return ", ".join(f"{count} {name}" for name, count in names.most_common())


def _tied_groups(tensor_index: TensorIndex) -> list[list[Slot]]:
    """Group the saved slots by the object that they hold now, since the checkpoint may have tied or untied some."""
    groups = defaultdict(list)
    for slots in tensor_index.slots.values():
        for slot in slots:
            if slot.is_saved:
                groups[id(slot.holder()[slot.name])].append(slot)
    return list(groups.values())


def _can_be_packed(slot: Slot) -> bool:
    weight = slot.weight
    is_alone = formats.is_plain(weight.value) and len(weight.regions[0].weights) == 1
    return slot.kind == "parameter" and is_alone and is_wide_float(weight.value.dtype)


def _quantize(
    tensor_index: TensorIndex,
    groups: list[list[Slot]],
    sources: dict[str, Source],
    fitting: Fitting,
    options: LoadOptions,
) -> Iterator[Diagnostic]:
    """Quantize the blocks' linear layers. Those before and after are small, and the result depends on them most."""
    if options.is_component and traits.can_tile(tensor_index.modules[""]):
        return
    blocks = set(tensor_index.spec(lambda region: False).blocks)
    chosen: Mapping[str, Source] = {
        slot.full_name: source
        for slot, *others in groups
        if not others and _is_large_linear(slot) and not blocks.isdisjoint(ancestors(slot.path))
        if (source := sources.get(slot.full_name)) and source.keys and source.shape == slot.weight.value.shape
        if is_wide_float(source.dtype) and not isinstance(source, Packed)
        if not fitting.stays_float32(slot.weight.regions[0]) or fitting.has_dtypes
    }
    sources |= {name: quantized(source, options.quantize) for name, source in chosen.items()}
    if chosen:
        yield Diagnostic("weights_quantized", {"count": len(chosen), "kind": options.quantize, "block": min(chosen)})
    elif not options.is_component:
        yield Diagnostic("nothing_quantized", {"kind": options.quantize})


def _is_large_linear(slot: Slot) -> bool:
    is_linear = isinstance(slot.module, nn.Linear) and slot.name == "weight" and _can_be_packed(slot)
    return is_linear and min(slot.weight.value.shape) >= _LEAST_SIDE
