"""Matching a checkpoint to a model: each tensor's key, whatever lies between them, and its dtype and shape."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import HookParallelError, quoted
from ..model import formats, traits
from ..model.aliases import Window
from ..model.index import Region, Slot, TensorIndex, Weight
from ..placement.plan import Diagnostic
from .file import Cast, Computed, Source, TensorInfo, held, is_wide_float
from .source import unpacked

_MOST_NAMED = 1000  # keys in one event
Rename = Mapping[str, str] | Callable[[str], str | None]


@dataclass
class Reading:
    """One way to read a checkpoint: its sources under the model's names, and what the model's library adds."""

    sources: dict[str, Source]
    constants: dict[str, Tensor] = field(default_factory=dict)  # what is never saved, as the model's library builds it
    made_up: dict[str, Source] = field(default_factory=dict)  # what the library gives to keys that are missing
    has_dtypes: bool = False  # the library has chosen them
    ties: dict[str, str] = field(default_factory=dict)  # the parameters that it ties, each to the first of its group
    attributes: dict[str, Any] = field(default_factory=dict)  # what it notes on a model as it loads
    surplus: list[str] = field(default_factory=list)  # more keys that it has no place for, as it names them
    notes: list[Diagnostic] = field(default_factory=list)
    hint: str = ""  # why keys may be missing


class ModelKeys:
    """The names by which a file may hold each of a model's regions. A tied weight needs only one of its names."""

    def __init__(self, tensor_index: TensorIndex) -> None:
        self.known: set[str] = set()
        self._model = tensor_index.modules[""]
        self._names: dict[Region, list[str]] = {region: [] for region in tensor_index.regions}
        self._required: set[Region] = set()
        for slots in tensor_index.slots.values():
            for slot in slots:
                for region, keys in zip(slot.weight.regions, keys_of(slot)):
                    self.known.update(keys)
                    if _can_fill(slot, region):
                        self._names[region] += keys
                    is_payload = region is slot.weight.regions[0] or formats.is_wrapper(slot.weight.value)
                    if region.tensor.is_meta or (slot.is_saved and is_payload):
                        self._required.add(region)
        if unnamed := next((region for region in self._required if not self._names[region]), None):
            raise overlap_error(unnamed)

    def missing(self, reading: Reading) -> list[str]:
        given = reading.sources.keys() | reading.constants.keys()
        return [keys[0] for region, keys in self._names.items() if region in self._required and given.isdisjoint(keys)]

    def fill_in(self, reading: Reading, most: float) -> None:
        """Give missing keys their library's initial values, if they are under the part ``most`` of all the keys."""
        missing = set(self.missing(reading))
        if not 0 < len(missing) < most * len(self._required):
            return
        filled = {
            key: source
            for region, keys in self._names.items()
            for key in keys
            if keys[0] in missing and (source := reading.made_up.get(key)) and source.shape == region.tensor.shape
        }
        reading.sources |= filled
        reading.notes += _naming("keys_missing", sorted(filled))

    def match(self, reading: Reading, where: str) -> dict[Region, Source]:
        if missing := self.missing(reading):
            raise self._missing_error(missing, reading, where)
        matched = {}
        for region, keys in self._names.items():
            if key := next((key for key in keys if key in reading.sources), None):
                matched[region] = reading.sources[key]
                continue
            constant = next((reading.constants[key] for key in keys if key in reading.constants), None)
            if constant is not None and (region.tensor.is_meta or region.tensor.dtype != constant.dtype):
                matched[region] = held(constant)
        return _apart(matched)

    def _missing_error(self, missing: list[str], reading: Reading, where: str) -> HookParallelError:
        spare = [key for key in reading.sources if key not in self.known] or list(reading.sources)
        nearest = difflib.get_close_matches(missing[0], [key[:300] for key in spare[:20_000]], 1, 0)
        return HookParallelError(
            f"{where} lacks {some(missing)}"
            + (f"; the nearest name in it is {quoted(nearest[0])}" if nearest else "")
            + (f"; {reading.hint.rstrip('.')}" if reading.hint else "")
            + ". Check that it is this model's checkpoint, or pass rename= or prefix=. To leave a weight at its "
            "initial values, load the model yourself and install it without weights=. A buffer that is never saved "
            "must not be on meta: build the model with accelerate.init_empty_weights()."
        )

    def unused(self, reading: Reading, in_file: Mapping[str, Source], where: str) -> list[Diagnostic]:
        """Report the keys that the model has no place for, or raise if its weights mean nothing without them."""
        used = {key for name, source in reading.sources.items() if name in self.known for key in source.keys}
        used &= in_file.keys()
        if scales := [key for key in in_file if key not in used and _scales_one_of(key, used, in_file)]:
            raise HookParallelError(
                f"{where} has the quantization scales {some(scales)}, which the model lacks, and its weights are wrong "
                "without them. The file does not say their format, or it is none of ComfyUI's. Use a file that ComfyUI "
                "loads, or build the model with the quantized layers that this one was saved from."
            )
        surplus = [key for key in (*reading.sources, *reading.surplus) if key not in self.known]
        unexpected = [key for key in surplus if not traits.is_ignored_key(self._model, key)]
        said = {key for name in unexpected if name in reading.sources for key in reading.sources[name].keys}
        ignored = sorted(in_file.keys() - used - said - self.known) if used else []
        return _naming("keys_unused", unexpected) + _naming("keys_ignored", ignored)


def _can_fill(slot: Slot, region: Region) -> bool:
    """Whether a slot's key may give all of a region's values. That of a view which is never saved cannot."""
    if slot.is_saved:
        return slot.weight.window is None or covers(slot.weight, region)
    is_a_view = any(other.is_saved for weight in region.weights for other in weight.slots)
    return slot.weight.window is None and not is_a_view


def _naming(event: str, keys: list[str]) -> list[Diagnostic]:
    return [Diagnostic(event, {"count": len(keys), "first": some(keys), "keys": keys[:_MOST_NAMED]})] if keys else []


def _scales_one_of(key: str, used: Collection[str], in_file: Mapping[str, Source]) -> bool:
    layer, _, name = key.rpartition(".")
    weight = f"{layer}.weight".lstrip(".")
    return weight in used and in_file[weight].dtype.itemsize == 1 and traits.names_a_weight_scale(name)


def _apart(matched: Mapping[Region, Source]) -> dict[Region, Source]:
    """Make a copy of each source that overlaps another, or the two mapped weights would show each other's edits."""
    infos = [(region, source) for region, source in matched.items() if isinstance(source, TensorInfo) and source.nbytes]
    ends: dict[object, int] = {}
    result = dict(matched)
    for region, info in sorted(infos, key=lambda pair: pair[1].offset):
        if info.offset < ends.get(info.file, 0):
            result[region] = Computed(info.keys, info.shape, info.dtype, info.packing, info.values)
        else:
            ends[info.file] = info.offset + info.nbytes
    return result


def keys_of(slot: Slot) -> Iterator[list[str]]:
    """Yield the names that each of a weight's tensors may have in a file."""
    key = slot.full_name
    value = slot.weight.value
    own = value.state_dict(key) if formats.is_wrapper(value) and hasattr(type(value), "state_dict") else {}
    for inner, inner_tensor in formats.named_inner_tensors(value):
        saved_as = [name for name, tensor in own.items() if tensor.untyped_storage() is inner_tensor.untyped_storage()]
        torchao = f"{slot.owner}._{slot.name}_{inner}".lstrip(".")
        yield [*saved_as, f"{key}.{inner}", torchao] if inner else [key]


def some(keys: Collection[str]) -> str:
    return ", ".join(map(quoted, list(keys)[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def renamed(sources: Mapping[str, Source], rename: Rename | None) -> dict[str, Source]:
    if rename is None:
        return dict(sources)
    function = _replacing(rename) if isinstance(rename, Mapping) else rename
    if not callable(function):
        raise HookParallelError(f"rename is {quoted(rename)}. Give a function, or a dict like {{'old.': 'new.'}}.")
    old_keys: dict[str, str] = {}
    for key in sources:
        new = function(key)
        if new is None:
            continue
        if not isinstance(new, str):
            raise HookParallelError(f"rename turns {quoted(key)} into {quoted(new)}. Return a key, or None to drop it.")
        if old_keys.setdefault(new, key) != key:
            raise HookParallelError(
                f"rename turns both {quoted(old_keys[new])} and {quoted(key)} into {quoted(new)}. Keep them apart."
            )
    return {new: sources[key] for new, key in old_keys.items()}


def _replacing(pairs: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that replaces parts of a key.

    It replaces all at once, so that two names can be swapped; and never inside a word, so "old." spares "threshold.".
    """
    if not all(isinstance(text, str) for pair in pairs.items() for text in pair):
        raise HookParallelError(f"rename is {quoted(pairs)}. Its keys and values must be text.")
    olds = sorted(filter(None, pairs), key=len, reverse=True)
    parts = [r"(?<![^\W_])" * old[0].isalnum() + re.escape(old) + r"(?!\d)" * old[-1].isdigit() for old in olds]
    pattern = re.compile("|".join(parts) or "(?!)")
    return lambda key: pairs.get("", "") + pattern.sub(lambda match: pairs[match[0]], key)


def below(sources: Mapping[str, Source], prefix: str) -> dict[str, Source]:
    start = prefix and prefix.rstrip(".") + "."
    return {key.removeprefix(start): source for key, source in sources.items() if key.startswith(start)}


def find_prefix(known: Collection[str], keys: Iterable[str], where: str) -> str:
    votes = Counter(key.removesuffix(rest) for key in keys for rest in suffixes(key) if rest in known)
    best = [prefix for prefix, count in votes.most_common(2) if count == max(votes.values())]
    if len(best) > 1 and votes[""] < votes[best[0]]:
        raise HookParallelError(
            f"{where} holds this model under both {quoted(best[0])} and {quoted(best[1])}. Choose with prefix=."
        )
    return best[0] if best and votes[""] < votes[best[0]] else ""


def suffixes(key: str) -> list[str]:
    """Return the key, and what follows each of its dots."""
    return [key, *(key[index + 1 :] for index, character in enumerate(key[:200]) if character == ".")]


def overlap_error(region: Region) -> HookParallelError:
    return HookParallelError(
        f"{some([weight.name for weight in region.weights])} share memory, and the checkpoint has no tensor that "
        "covers it in the model's dtype. Load the weights with load_state_dict, then install without weights=."
    )


def covers(weight: Weight, region: Region) -> bool:
    """Whether a weight is all of a region's memory, though perhaps in another shape, as beside a flat view of it."""
    value = weight.value
    whole = region.tensor
    is_alike = (value.dtype, value.numel()) == (whole.dtype, whole.numel())
    return is_alike and value.is_contiguous() and whole.is_contiguous()


class Fitting:
    """Fits sources to the model's tensors, and notes what that took."""

    def __init__(self, tensor_index: TensorIndex, dtype: torch.dtype | None, has_dtypes: bool, where: str) -> None:
        """Take the user's ``dtype``. With ``has_dtypes``, the model's library has applied it already."""
        self._dtype = dtype
        self.has_dtypes = has_dtypes
        self._where = where
        self._quantized = tensor_index.quantized
        self._kept_in_float32 = traits.kept_in_float32(tensor_index.modules[""])
        self._noted: dict[str, list[tuple[Region, Source]]] = defaultdict(list)

    def fit(self, region: Region, source: Source) -> Source:
        """Return the source in the region's shape, and in the dtype that it is loaded in."""
        value = region.weights[0].value
        shape = tuple(region.tensor.shape)
        declared = region.tensor.dtype
        is_float = formats.is_plain(value) and declared.is_floating_point
        is_free = is_float and is_wide_float(declared) and not self._is_a_scale(region)
        if isinstance(source, Cast) and not is_free:
            source = source.original  # the library did not know that this layer is quantized
        if source.packing is not None and is_float:
            source = unpacked(source).cast(self.wanted(region, declared))
            self._noted["dequantized"].append((region, source))
        if any(each.window and covers(each, region) and each.value.shape == source.shape for each in region.weights):
            source = source.view(Window(0, region.tensor.shape, region.tensor.stride(), source.dtype))
        name = quoted(source.keys[0] if len(source.keys) == 1 else region.weights[0].name)
        if shape != source.shape:
            raise HookParallelError(
                f"{name} has the shape {source.shape} in {self._where}, and the model needs {shape}. "
                "Check the model's configuration."
            )
        if source.packing is not None and traits.gguf_type(value) not in (None, source.packing):
            raise HookParallelError(
                f"{name} is quantized otherwise in {self._where} than in the model. Build the model for this file."
            )
        if is_free and source.dtype.is_floating_point and not self.has_dtypes:
            source = source.cast(self.wanted(region, source.dtype))
        if declared == source.dtype:
            return source
        if any(weight.window for weight in region.weights):
            raise overlap_error(region)
        if is_float and source.dtype.is_floating_point:
            if self._dtype is None and not self.stays_float32(region):
                self._noted["dtype_differs"].append((region, source))
            return source
        if declared.itemsize == source.dtype.itemsize == 1 and not source.dtype.is_signed:
            return dataclasses.replace(source, dtype=declared)  # fp8 scales are often saved as their bytes
        raise HookParallelError(
            f"{name} is {source.dtype} in {self._where}, and the model needs {declared}. "
            "Build the layer in the checkpoint's format."
        )

    def wanted(self, region: Region, stored: torch.dtype) -> torch.dtype:
        """Choose the dtype to load in: ``dtype=``, or else the file's, narrowed to that of a 16-bit model.

        float32 is torch's default, so a model that declares it may have asked for nothing.
        """
        declared = region.tensor.dtype
        if self._dtype is None and not declared.itemsize == 2 < stored.itemsize:
            return stored
        return torch.float32 if self.stays_float32(region) else self._dtype or declared

    def stays_float32(self, region: Region) -> bool:
        return bool(self._kept_in_float32) and not self._kept_in_float32.isdisjoint(region.weights[0].name.split("."))

    def _is_a_scale(self, region: Region) -> bool:
        slot = region.weights[0].slots[0]
        return slot.path in self._quantized and traits.names_a_scale(slot.name)

    def notes(self, fitted: Mapping[Region, Source]) -> Iterator[Diagnostic]:
        if found := self._noted["dtype_differs"]:
            region, source = found[0]
            fields = {"block": region.weights[0].name, "found": str(source.dtype), "declared": str(region.tensor.dtype)}
            yield Diagnostic("dtype_differs", {"count": len(found), **fields})
        if found := self._noted["dequantized"]:
            yield Diagnostic("dequantized", {"count": len(found), "block": found[0][0].weights[0].name})
        converted = {r: source for r, source in fitted.items() if source.is_converted}
        if converted:
            region, source = next(iter(converted.items()))
            how = f"cast to {source.dtype}" if isinstance(source, Cast) else f"made from {some(source.keys)}"
            yield Diagnostic(
                "weights_converted", {"count": len(converted), "block": region.weights[0].name, "how": how}
            )
