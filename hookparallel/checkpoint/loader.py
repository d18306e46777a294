"""One load of a checkpoint into one model, and the dtype and the shape in which each tensor is loaded."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..devices.transfer import same_bytes
from ..errors import HookParallelError, quoted, summary
from ..model import formats, traits
from ..model.aliases import Window
from ..model.index import Region, Slot, TensorIndex, Weight, is_in_ram
from ..placement.rows import Diagnostic
from .file import Cast, Source, cast, held, view_of
from .keys import ModelKeys, Reading, Rename, below, covers, find_prefix, overlap_error, renamed, some
from .libraries import diffusers, transformers
from .source import Checkpoint, GGUFFile, unpacked

_ABSENT = object()


class Loader:
    """``prepare`` may change the model's slots, which ``undo`` takes back. ``match`` then says where each value is."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: object = None,
        rename: Rename | None = None,
        prefix: str | None = None,
        reading: Reading | None = None,
        is_built: bool = False,
    ) -> None:
        """``is_built`` says that the model's library built it for this load, perhaps with a ``reading``."""
        self.checkpoint = checkpoint
        self._dtype = parse_dtype(dtype)
        self._rename, self._prefix, self._reading, self._is_built = rename, prefix, reading, is_built
        self._where = quoted(str(checkpoint.path))
        self._is_prepared = False
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []  # in the model, with what was there
        self._keys: tuple[TensorIndex, ModelKeys] | None = None

    @staticmethod
    def of(
        model: nn.Module, weights: Any, dtype: object, variant: str | None, rename: Any, prefix: str | None
    ) -> Loader:
        """For ``weights=`` and its options. In a folder, the model's own library is the first to look."""
        if not isinstance(weights, (str, os.PathLike)):
            raise HookParallelError(f"weights= takes the path of a checkpoint's file or folder; got {quoted(weights)}.")
        for name, text in (("variant", variant), ("prefix", prefix)):
            if not isinstance(text, str | None):
                raise HookParallelError(f"{name} is {quoted(text)}. Give text, or leave it out.")
        path, files = os.path.expanduser(weights), None
        for library in (transformers, diffusers):
            if library.is_model_class(type(model)) and os.path.isdir(path):
                with contextlib.suppress(Exception):  # weights= takes more names than the library does
                    files = library.find_weights(path, variant or None)
        return Loader(Checkpoint(path, variant, files), dtype, rename, prefix)

    def prepare(self, tensor_index: TensorIndex) -> bool:
        """Whether the model has changed, so that it must be indexed again."""
        if self._is_prepared:
            return False
        self._reading = self._reading or self._read(tensor_index)
        # Under weights=, a file that lacks most keys is more likely the wrong one, or in need of rename=.
        self._keys_of(tensor_index).fill_in(self._reading, most=1 if self._is_built else 0.5)
        self._is_prepared = True
        return self._reshape(tensor_index, self._reading)

    def sources_for(self, model: nn.Module) -> dict[str, Source]:
        """Under the model's names."""
        return self._read(TensorIndex(model)).sources

    def undo(self) -> None:
        while self._replaced:
            holder, name, value = self._replaced.pop()
            holder[name] = value
            if value is _ABSENT:
                del holder[name]

    def finish(self) -> None:
        """Let go of whatever was held in RAM for the load."""
        self._reading = self._keys = None
        self._replaced.clear()
        self.checkpoint.forget_values()

    def match(self, tensor_index: TensorIndex) -> tuple[dict[Region, Source], list[Diagnostic]]:
        assert self._reading is not None
        reading, keys = self._reading, self._keys_of(tensor_index)
        fitting = Fitting(tensor_index, self._dtype, reading.has_dtypes, self._where)
        matched = keys.match(reading, self._where)
        fitted = {r: fitting.fit(r, source) if source.keys else source for r, source in matched.items()}
        return fitted, [
            *reading.notes,
            *keys.unused(reading, self.checkpoint.sources, self._where),
            *fitting.notes(fitted),
        ]

    def _reshape(self, tensor_index: TensorIndex, reading: Reading) -> bool:
        """Tie, untie and pack weights as the checkpoint has them. Returns whether any slot holds another now."""
        slots = {slot.full_name: slot for slots in tensor_index.slots.values() for slot in slots if slot.is_saved}
        for key, first in reading.ties.items():
            if key in slots and first in slots and _can_be_tied(slots[key].weight, slots[first].weight):
                self._put(slots[key], slots[first].weight.value)
        for weight in tensor_index.weights:
            if len(weight.slots) > 1 and formats.is_plain(weight.value):
                reading.notes += self._untie(weight, reading.sources)
        for key, source in reading.sources.items():
            if source.packing is not None and key in slots and diffusers.takes_gguf(slots[key].module):
                self._put(slots[key], diffusers.gguf_parameter(source))
        is_changed = bool(self._replaced)
        for name, value in reading.attributes.items():
            self._set(vars(tensor_index.modules[""]), name, value)
        return is_changed

    def _untie(self, weight: Weight, sources: Mapping[str, Source]) -> Iterator[Diagnostic]:
        """A file that has other values under a tied name was saved from a model in which they were not tied."""
        groups: list[list[Slot]] = []
        for slot in weight.slots:
            if slot.is_saved and (source := sources.get(slot.full_name)):
                for group in groups:
                    if _are_equal(source, sources[group[0].full_name]):
                        group.append(slot)
                        break
                else:
                    groups.append([slot])
        owners: dict[tuple[nn.Module, str], Slot] = {}
        for group in groups:
            for slot in group:
                if (first := owners.setdefault((slot.module, slot.name), group[0])) is not group[0]:
                    raise HookParallelError(
                        f"{quoted(first.full_name)} and {quoted(slot.full_name)} are one layer in the model, and "
                        "differ in the checkpoint. Build the model with two layers."
                    )
        for group in groups[1:]:
            own: Tensor = torch.empty(weight.value.shape, dtype=weight.value.dtype, device="meta")
            own = nn.Parameter(own, weight.value.requires_grad) if isinstance(weight.value, nn.Parameter) else own
            for slot in group:
                self._put(slot, own)
            yield Diagnostic("untied", {"block": group[0].full_name, "other": groups[0][0].full_name})

    def _put(self, slot: Slot, value: Tensor) -> None:
        self._set(slot.holder(), slot.name, value)

    def _set(self, holder: dict[str, Any], name: str, value: Any) -> None:
        self._replaced.append((holder, name, holder.get(name, _ABSENT)))
        holder[name] = value

    def _keys_of(self, tensor_index: TensorIndex) -> ModelKeys:
        if self._keys is None or self._keys[0] is not tensor_index:
            self._keys = tensor_index, ModelKeys(tensor_index)
        return self._keys[1]

    def _read(self, tensor_index: TensorIndex) -> Reading:
        """The first way of reading the checkpoint that finds every weight, or else the one that finds most."""
        keys, tried = self._keys_of(tensor_index), []
        for reading in self._readings(tensor_index):
            if not keys.missing(reading):
                return reading
            tried.append(reading)
        best = min(reversed(tried), key=lambda reading: (len(keys.missing(reading)), not reading.made_up))
        return self._read(tensor_index) if self.checkpoint.add_siblings() else best

    def _readings(self, tensor_index: TensorIndex) -> Iterator[Reading]:
        model = tensor_index.modules[""]
        sources = below(renamed(self.checkpoint.sources, self._rename), self._prefix or "")
        if transformers.is_model_class(type(model)):
            yield from self._by_transformers(tensor_index, sources)
        elif diffusers.is_model_class(type(model)):
            yield from self._by_diffusers(tensor_index, sources)
        else:
            yield Reading(self._without_prefix(tensor_index, sources))

    def _without_prefix(self, tensor_index: TensorIndex, sources: Mapping[str, Source]) -> dict[str, Source]:
        known = self._keys_of(tensor_index).known
        return below(sources, find_prefix(known, sources, self._where) if self._prefix is None else "")

    def _model_dtype(self, tensor_index: TensorIndex, sources: Mapping[str, Source]) -> torch.dtype:
        """By the rule of ``Fitting``, for a library that takes one dtype for the whole model."""
        declared, stored = tensor_index.usual_dtype(), usual_dtype(sources.values())
        is_packed = any(source.packing is not None for source in sources.values())
        return self._dtype or (declared if is_packed or declared.itemsize == 2 < stored.itemsize else stored)

    def _by_transformers(self, tensor_index: TensorIndex, sources: Mapping[str, Source]) -> Iterator[Reading]:
        model, file = tensor_index.modules[""], self.checkpoint.files[0]
        dtype = self._model_dtype(tensor_index, sources)
        notes = []
        try:
            if isinstance(file, GGUFFile):
                yield Reading(self._without_prefix(tensor_index, sources))
                yield transformers.read_gguf(model, file.path, dtype)
            elif not getattr(model.config, "quantization_config", None):
                yield transformers.build(type(model), model.config, sources, dtype)[1]
                if len(inner := self._without_prefix(tensor_index, sources)) and inner.keys() != sources.keys():
                    yield transformers.build(type(model), model.config, inner, dtype)[1]
        except HookParallelError:
            raise
        except Exception as error:
            notes = [Diagnostic("read_by_name", {"library": "transformers", "reason": summary(error)})]
        yield Reading(self._without_prefix(tensor_index, sources), notes=notes)

    def _by_diffusers(self, tensor_index: TensorIndex, sources: Mapping[str, Source]) -> Iterator[Reading]:
        model: Any = tensor_index.modules[""]
        unsaved = [slot for slots in tensor_index.slots.values() for slot in slots if not slot.is_saved]
        dtype, constants, notes = self._model_dtype(tensor_index, sources), {}, []
        try:
            if not self._is_built and any(self._dtype or slot.weight.regions[0].tensor.is_meta for slot in unsaved):
                constants = diffusers.constants(model, dtype)
        except Exception as error:
            notes = [Diagnostic("read_by_name", {"library": "diffusers", "reason": summary(error)})]
        buffers = {key: held(buffer) for key, buffer in model.named_buffers() if is_in_ram(buffer)}
        current = diffusers.with_current_names(model, self._without_prefix(tensor_index, sources))
        yield Reading(current, constants, buffers, notes=notes)
        try:
            converted = diffusers.from_single_file(model, sources)
        except HookParallelError:
            raise
        except Exception:  # it is not in that layout either, and the first reading's missing keys are reported
            return
        yield Reading(converted, constants, buffers, notes=notes)


def _can_be_tied(weight: Weight, other: Weight) -> bool:
    are_plain = formats.is_plain(weight.value) and formats.is_plain(other.value)
    return weight is not other and are_plain and weight.value.shape == other.value.shape


def _are_equal(first: Source, second: Source) -> bool:
    if dataclasses.replace(first, keys=second.keys) == second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if type(first) is not type(second):
        return same_bytes(first.values(), second.values())
    return all(torch.equal(one, other) for (_, one), (_, other) in zip(first.chunks(), second.chunks()))


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def usual_dtype(sources: Iterable[Source]) -> torch.dtype:
    """The one that a model with these weights most likely computes in."""
    sizes: Counter[torch.dtype] = Counter()
    for source in sources:
        if is_wide_float(source.dtype):
            sizes[source.dtype] += source.nbytes // source.dtype.itemsize
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def parse_dtype(dtype: object) -> torch.dtype | None:
    """None for "auto", which leaves the choice to the checkpoint."""
    if dtype is None or dtype == "auto":
        return None
    short = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
    name = str(dtype).strip().lower().removeprefix("torch.")
    found = vars(torch).get(short.get(name, name))
    if not (isinstance(found, torch.dtype) and is_wide_float(found)):
        raise HookParallelError(
            f"dtype is {quoted(dtype)}. Give torch.bfloat16, torch.float16, torch.float32 or 'auto'."
        )
    return found


class Fitting:
    """Fits sources to the model's tensors, and notes what that took."""

    def __init__(self, tensor_index: TensorIndex, dtype: torch.dtype | None, has_dtypes: bool, where: str) -> None:
        """``dtype`` is the user's. With ``has_dtypes``, the model's library has applied it already."""
        self._dtype, self._has_dtypes, self._where = dtype, has_dtypes, where
        self._quantized = tensor_index.quantized
        self._kept_in_float32 = traits.kept_in_float32(tensor_index.modules[""])
        self._noted: dict[str, list[tuple[Region, Source]]] = defaultdict(list)

    def fit(self, region: Region, source: Source) -> Source:
        """The source in the region's shape, and in the dtype that it is loaded in."""
        value, shape, declared = region.weights[0].value, tuple(region.tensor.shape), region.tensor.dtype
        is_float = formats.is_plain(value) and declared.is_floating_point
        is_free = is_float and is_wide_float(declared) and not self._is_a_scale(region)
        if isinstance(source, Cast) and not is_free:
            source = source.original  # the library did not know that this layer is quantized
        if source.packing is not None and is_float:
            source = cast(unpacked(source), self._wanted(region, declared))
            self._noted["dequantized"].append((region, source))
        if any(each.window and covers(each, region) and each.value.shape == source.shape for each in region.weights):
            source = view_of(source, Window(0, region.tensor.shape, region.tensor.stride(), source.dtype))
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
        if is_free and source.dtype.is_floating_point and not self._has_dtypes:
            source = cast(source, self._wanted(region, source.dtype))
        if declared == source.dtype:
            return source
        if any(weight.window for weight in region.weights):
            raise overlap_error(region)
        if is_float and source.dtype.is_floating_point:
            if self._dtype is None and not self._stays_float32(region):
                self._noted["dtype_differs"].append((region, source))
            return source
        if declared.itemsize == source.dtype.itemsize == 1 and not source.dtype.is_signed:
            return dataclasses.replace(source, dtype=declared)  # fp8 scales are often saved as their bytes
        raise HookParallelError(
            f"{name} is {source.dtype} in {self._where}, and the model needs {declared}. "
            "Build the layer in the checkpoint's format."
        )

    def _wanted(self, region: Region, stored: torch.dtype) -> torch.dtype:
        """Without ``dtype=``, a weight is narrowed to a 16-bit model's dtype and otherwise keeps the file's.

        float32 is torch's default, so a model that declares it may have asked for nothing.
        """
        declared = region.tensor.dtype
        if self._dtype is None and not declared.itemsize == 2 < stored.itemsize:
            return stored
        return torch.float32 if self._stays_float32(region) else self._dtype or declared

    def _stays_float32(self, region: Region) -> bool:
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
