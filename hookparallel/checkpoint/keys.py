"""Matching a checkpoint's keys to a model's tensors."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from ..errors import HookParallelError, quoted
from ..events import Events
from ..model import formats, traits
from ..model.index import Region, Slot, TensorIndex
from .file import TensorInfo
from .source import Checkpoint


def match_keys(
    tensor_index: TensorIndex, checkpoint: Checkpoint, prefix: str | None, events: Events
) -> dict[Region, TensorInfo]:
    """Where each region's bytes are. A tied weight needs only one of its names."""
    names: dict[Region, list[str]] = {region: [] for region in tensor_index.regions}
    required, known = set(), set()
    for slots in tensor_index.slots.values():
        for slot in slots:
            saved = slot.kind != "attribute" and slot.name not in slot.module._non_persistent_buffers_set
            for region, keys in zip(slot.weight.regions, _keys(slot)):
                known.update(keys)
                if slot.weight.window is None:
                    names[region] += keys
                if region.tensor.is_meta or (
                    saved and (region is slot.weight.regions[0] or formats.is_wrapper(slot.weight.value))
                ):
                    required.add(region)
    if unnamed := next((region for region in required if not names[region]), None):
        raise _overlap_error(unnamed)
    prefix = _find_prefix(known, checkpoint) if prefix is None else prefix and prefix.rstrip(".") + "."
    infos = {key.removeprefix(prefix): found for key, found in checkpoint.infos.items() if key.startswith(prefix)}
    where = quoted(str(checkpoint.path))

    matched = {region: infos[key] for region, keys in names.items() for key in reversed(keys) if key in infos}
    if missing := [prefix + keys[0] for region, keys in names.items() if region in required and region not in matched]:
        raise HookParallelError(
            f"{where} lacks {_some(missing)}. Check that it is this model's checkpoint, or pass prefix=. "
            "A buffer that is never saved must not be on meta: build the model with accelerate.init_empty_weights()."
        )
    model = tensor_index.modules[""]
    if surplus := [prefix + key for key in infos if key not in known and not traits.is_ignored_key(model, key)]:
        raise HookParallelError(
            f"{where} has {_some(surplus)}, which the model lacks. Check that it is this model's checkpoint, and that "
            "quantized layers were built with their scales."
        )
    return _checked(matched, where, events)


def _overlap_error(region: Region) -> HookParallelError:
    names = _some([weight.name for weight in region.weights])
    return HookParallelError(
        f"{names} share memory, and the checkpoint has no tensor that covers it in the model's dtype. "
        "Load the weights with load_state_dict, then install without weights=."
    )


def _some(keys: list[str]) -> str:
    return ", ".join(map(quoted, keys[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def _keys(slot: Slot) -> Iterator[list[str]]:
    """The names that each of a weight's tensors may have in a file."""
    key, value = slot.full_name, slot.weight.value
    own = value.state_dict(key) if formats.is_wrapper(value) and hasattr(type(value), "state_dict") else {}
    for inner, inner_tensor in formats.named_inner_tensors(value):
        saved_as = [name for name, tensor in own.items() if tensor.untyped_storage() is inner_tensor.untyped_storage()]
        torchao = f"{slot.owner}._{slot.name}_{inner}".lstrip(".")
        yield [*saved_as, f"{key}.{inner}", torchao] if inner else [key]


def _find_prefix(known: set[str], checkpoint: Checkpoint) -> str:
    votes = Counter(key[:start] for key in checkpoint.infos for start in _starts(key) if key[start:] in known)
    best = [prefix for prefix, count in votes.most_common(2) if count == max(votes.values())]
    if len(best) > 1 and votes[""] < votes[best[0]]:
        raise HookParallelError(
            f"{quoted(str(checkpoint.path))} holds this model under both {quoted(best[0])} and {quoted(best[1])}. "
            "Choose with prefix=."
        )
    return best[0] if best and votes[""] < votes[best[0]] else ""


def _starts(key: str) -> Iterable[int]:
    return [0, *(index + 1 for index, character in enumerate(key[:200]) if character == ".")]


def _checked(matched: dict[Region, TensorInfo], where: str, events: Events) -> dict[Region, TensorInfo]:
    differing = []
    for region, info in matched.items():
        shape, dtype = tuple(region.tensor.shape), region.tensor.dtype
        if shape != info.shape:
            raise HookParallelError(
                f"{quoted(info.key)} has the shape {info.shape} in {where}, and the model needs {shape}. "
                "Check the model's configuration."
            )
        if dtype == info.dtype:
            continue
        if any(weight.window for weight in region.weights):
            raise _overlap_error(region)
        if dtype.is_floating_point and info.dtype.is_floating_point and formats.is_plain(region.weights[0].value):
            differing.append((info, dtype))
        elif dtype.itemsize == info.dtype.itemsize == 1 and not info.dtype.is_signed:
            matched[region] = dataclasses.replace(info, dtype=dtype)  # fp8 scales are often saved as their bytes
        else:
            raise HookParallelError(
                f"{quoted(info.key)} is {info.dtype} in {where}, and the model needs {dtype}. "
                "Build the layer in the checkpoint's format."
            )
    if differing:
        first, declared = differing[0]
        events.emit(
            "dtype_differs", count=len(differing), block=first.key, found=str(first.dtype), declared=str(declared)
        )
    return matched
