"""One load of a checkpoint into one model."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..devices.transfer import same_bytes
from ..errors import HookParallelError, quoted, summary
from ..model import formats
from ..model.index import Region, Slot, TensorIndex, Weight, is_fp8, is_in_ram
from ..model.packed import PackedWeight
from ..placement.plan import Diagnostic
from .file import Source, held, usual_dtype
from .keys import Fitting, ModelKeys, Reading, below, find_prefix
from .libraries import diffusers, transformers
from .options import LoadOptions, parse_dtype
from .packing import leave_experts_apart, pack
from .source import Checkpoint, GGUFFile

_ABSENT = object()


class Loader:
    """One load: ``prepare`` may change the model's slots, ``undo`` takes that back, and ``match`` finds values."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: LoadOptions,
        built_in: torch.dtype | None = None,
        reading: Reading | None = None,
    ) -> None:
        """Set up a load. ``built_in`` is the dtype in which a library built the model, perhaps with a ``reading``."""
        self.checkpoint = checkpoint
        self._dtype = built_in or parse_dtype(options.dtype)
        self._options = options
        self._reading = reading
        self._is_built = built_in is not None
        self._where = quoted(str(checkpoint.path))
        self._is_prepared = False
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []  # in the model, with what was there
        self._keys: tuple[TensorIndex, ModelKeys] | None = None

    @staticmethod
    def of(model: nn.Module, weights: Any, options: LoadOptions) -> Loader:
        """Open what ``weights=`` names. In a folder, the model's own library is the first to look."""
        if not isinstance(weights, (str, os.PathLike)):
            raise HookParallelError(f"weights= takes the path of a checkpoint's file or folder; got {quoted(weights)}.")
        path = os.path.expanduser(weights)
        files = None
        for library in (transformers, diffusers):
            if library.is_model_class(type(model)) and os.path.isdir(path):
                with contextlib.suppress(Exception):  # weights= takes more names than the library does
                    files = library.find_weights(path, options.variant or None)
        return Loader(Checkpoint(path, options.variant, files), options)

    def prepare(self, tensor_index: TensorIndex, ram: float) -> bool:
        """Read the keys and fit the model's slots to them. Returns whether the model has changed.

        What exceeds ``ram`` bytes must be able to rest on disk.
        """
        if self._is_prepared:
            return False
        tensor_index = self._without_packed_weights(tensor_index)
        self._reading = self._reading or self._read(tensor_index)
        # Under weights=, a file that lacks most keys is more likely the wrong one, or in need of rename=.
        self._keys_of(tensor_index).fill_in(self._reading, most=1 if self._is_built else 0.5)
        self._is_prepared = True
        if sum(source.nbytes for source in self._reading.sources.values()) > ram:
            leave_experts_apart(tensor_index, self._reading, self._put)
        return self._reshape(tensor_index, self._reading)

    def sources_for(self, model: nn.Module) -> dict[str, Source]:
        """Return the checkpoint's sources under the model's names."""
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
        reading = self._reading
        keys = self._keys_of(tensor_index)
        fitting = Fitting(tensor_index, self._dtype, reading.has_dtypes, self._where)
        matched = keys.match(reading, self._where)
        unused = keys.unused(reading, self.checkpoint.sources, self._where)
        fitted = {r: fitting.fit(r, source) if source.keys else source for r, source in matched.items()}
        return fitted, [*reading.notes, *unused, *fitting.notes(fitted)]

    def _without_packed_weights(self, tensor_index: TensorIndex) -> TensorIndex:
        """Replace an earlier load's packed weights by empty ones, since this checkpoint may have another format."""
        for weight in tensor_index.weights:
            if isinstance(weight.value, PackedWeight):
                empty = torch.empty(weight.value.shape, dtype=weight.value.dtype, device="meta")
                own = nn.Parameter(empty, requires_grad=False)
                for slot in weight.slots:
                    self._put(slot, own)
        return TensorIndex(tensor_index.modules[""]) if self._replaced else tensor_index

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
        fitting = Fitting(tensor_index, self._dtype, reading.has_dtypes, self._where)
        pack(tensor_index, reading, fitting, self._options, self.checkpoint.sources, self._put)
        is_changed = bool(self._replaced)
        for name, value in reading.attributes.items():
            self._set(vars(tensor_index.modules[""]), name, value)
        return is_changed

    def _untie(self, weight: Weight, sources: Mapping[str, Source]) -> Iterator[Diagnostic]:
        """Untie the names of a weight that differ in the file, which was saved from a model that had them apart."""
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
        """Return the first reading of the checkpoint that finds every weight, or else the one that finds most."""
        keys = self._keys_of(tensor_index)
        tried = []
        for reading in self._readings(tensor_index):
            if not keys.missing(reading):
                return reading
            tried.append(reading)
        best = min(reversed(tried), key=lambda reading: (len(keys.missing(reading)), not reading.made_up))
        return self._read(tensor_index) if self.checkpoint.add_siblings() else best

    def _readings(self, tensor_index: TensorIndex) -> Iterator[Reading]:
        model = tensor_index.modules[""]
        # from_pretrained without a dtype is float32, as in diffusers. A model with fp8 weights of its own wants those.
        is_auto = self._options.dtype == "auto" or not self._dtype
        keeps_fp8 = is_auto and not any(is_fp8(region.tensor) for region in tensor_index.regions)
        known = self._keys_of(tensor_index).known
        sources = self._options.sources(self.checkpoint, keeps_fp8, known, tensor_index.usual_dtype())
        if transformers.is_model_class(type(model)):
            yield from self._by_transformers(tensor_index, sources)
        elif diffusers.is_model_class(type(model)):
            yield from self._by_diffusers(tensor_index, sources)
        else:
            yield Reading(self._without_prefix(tensor_index, sources))

    def _without_prefix(self, tensor_index: TensorIndex, sources: Mapping[str, Source]) -> dict[str, Source]:
        known = self._keys_of(tensor_index).known
        return below(sources, find_prefix(known, sources, self._where) if self._options.prefix is None else "")

    def _model_dtype(self, tensor_index: TensorIndex, sources: Mapping[str, Source]) -> torch.dtype:
        """Choose a dtype by the rule of ``Fitting``, for a library that takes one for the whole model."""
        declared = tensor_index.usual_dtype()
        stored = usual_dtype(sources.values())
        is_packed = any(source.packing is not None for source in sources.values())
        return self._dtype or (declared if is_packed or declared.itemsize == 2 < stored.itemsize else stored)

    def _by_transformers(self, tensor_index: TensorIndex, sources: Mapping[str, Source]) -> Iterator[Reading]:
        """Yield the readings to try for a transformers model: by its own loader, and by name."""
        model = tensor_index.modules[""]
        file = self.checkpoint.files[0]
        dtype = self._model_dtype(tensor_index, sources)
        notes = []
        try:
            if isinstance(file, GGUFFile):
                yield Reading(self._without_prefix(tensor_index, sources))
                yield transformers.read_gguf(model, file.path, dtype)
            elif reason := transformers.why_not_deferred():
                named = self._without_prefix(tensor_index, sources)
                reading = Reading(named) if self._is_built else transformers.read_by_name(model, named, dtype)
                yield dataclasses.replace(reading, hint=f"keys were not converted, because {reason}")
                return
            elif not getattr(model.config, "quantization_config", None):
                yield transformers.build(type(model), model.config, sources, dtype)[1]
                if len(inner := self._without_prefix(tensor_index, sources)) and inner.keys() != sources.keys():
                    yield transformers.build(type(model), model.config, inner, dtype)[1]
        except HookParallelError:
            raise
        except Exception as error:
            notes = [Diagnostic("read_by_name", {"library": "transformers", "reason": summary(error)})]
        hint = "".join(f"its library failed with {note.fields['reason']}" for note in notes)
        yield Reading(self._without_prefix(tensor_index, sources), notes=notes, hint=hint)

    def _by_diffusers(self, tensor_index: TensorIndex, sources: Mapping[str, Source]) -> Iterator[Reading]:
        """Yield the readings to try for a diffusers model: by name, and then as a single file is converted."""
        model: Any = tensor_index.modules[""]
        unsaved = [slot for slots in tensor_index.slots.values() for slot in slots if not slot.is_saved]
        dtype = self._model_dtype(tensor_index, sources)
        constants = {}
        notes = []
        try:
            if not self._is_built and any(self._dtype or slot.weight.regions[0].tensor.is_meta for slot in unsaved):
                constants = diffusers.constants(model, dtype)
        except Exception as error:
            notes = [Diagnostic("read_by_name", {"library": "diffusers", "reason": summary(error)})]
        buffers = {key: held(buffer) for key, buffer in model.named_buffers() if is_in_ram(buffer)}
        current = diffusers.with_current_names(model, self._without_prefix(tensor_index, sources))
        yield Reading(current, constants, buffers, notes=notes)
        for given in (sources, diffusers.without_comfyuis_changes(sources)):
            try:
                converted = diffusers.from_single_file(model, given, self._options.for_converter)
            except HookParallelError:
                raise
            except Exception as error:  # the first reading's missing keys are reported
                hint = f"diffusers' conversion failed with {summary(error)}"
                yield Reading(current, constants, buffers, notes=notes, hint=hint)
            else:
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
