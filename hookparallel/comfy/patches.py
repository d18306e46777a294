"""Merging a patcher's LoRAs into the weights of a placed model, each where it rests."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..devices import backend
from ..engine.room import Grantee
from ..engine.runtime import Runtime
from ..hooks.modes import never_silently_short
from ..model import formats
from ..utils import trees

_SPARE_RAM = 0.15  # of it all must be free, or no merged weight is kept


class Backup(NamedTuple):
    """An entry of ``ModelPatcher.backup``, from which ComfyUI restores the weight at unload."""

    weight: Any
    inplace_update: bool = False


class _Shelved(NamedTuple):
    """A merged weight in RAM, kept while the model is unloaded. Models that take turns would merge in every run."""

    merged: Any
    patches: list[Any]
    original: object  # see ``_identity``


def _identity(weight: Any) -> tuple[weakref.ref[torch.UntypedStorage], int, int | None]:
    """Return what identifies a weight's values. Not its scales, which ComfyUI copies whenever it unloads the model."""
    values = max(formats.memory_of(weight), key=lambda each: each.nbytes)
    return weakref.ref(values.untyped_storage()), int(values.storage_offset()), formats.version(values)


class _DeferredPatches:
    """Stands for the list of patches that a GGUF weight applies in every forward.

    Stand-ins and replicas share this one object, so a new LoRA reaches them all, and no packed weight moves.
    """

    def __init__(self) -> None:
        self.set([])

    def set(self, patches: list[Any]) -> None:
        self._patches = patches
        self._by_card = dict[str, list[Any]]()

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the patches on the running block's card. An upload each time would stall the prefetch."""
        card = backend.current_card()
        if card not in self._by_card:
            moved = trees.map_tensors(self._patches, lambda tensor: tensor.to(card), fresh=True)
            self._by_card[card] = [
                ([(*each[:1], _guarded(each[1]), *each[2:]) for each in found], key) for found, key in moved
            ]
        return iter(self._by_card[card])

    def __len__(self) -> int:
        return len(self._patches)

    def copy(self) -> _DeferredPatches:
        return self


def _guarded(adapter: Any) -> Any:
    """Return a copy of the adapter that cannot swallow running out of memory. See Note [Swallowed errors]."""
    if not hasattr(adapter, "calculate_weight"):
        return adapter
    guarded = copy.copy(adapter)
    guarded.calculate_weight = never_silently_short()(adapter.calculate_weight)
    return guarded


class MergedPatches:
    """Knows which patches are in a model's weights, and changes only the weights whose patches differ.

    Note [Swallowed errors]
    ComfyUI's adapters log any error and go on, so on a full card a LoRA would reach only some of its layers.
    """

    def __init__(self, model: nn.Module, runtime: Runtime, grantee: Grantee) -> None:
        self._model = model
        self._runtime = runtime
        self._grantee = grantee
        self._store = runtime.store
        self._transfers = runtime.transfers
        self._merged: dict[str, list[Any]] = {}
        self._shelf: dict[str, _Shelved] = {}

    def _slot(self, key: str) -> tuple[nn.Module, str]:
        owner, _, name = key.rpartition(".")
        return self._model.get_submodule(owner), name

    def merge_all(self, patcher: Any, store_of: Callable[[str], torch.device]) -> None:
        """Merge every patch before the model is placed. Each merged weight goes straight to where it will rest."""
        for weight in self._model.parameters():
            if isinstance(vars(weight).get("patches"), list):
                vars(weight)["patches"] = _DeferredPatches()
        shelf = self._shelf
        self._shelf = {}
        for key, patches in patcher.patches.items():
            kept = shelf.pop(key, None)
            live = getattr(*self._slot(key))
            if kept and _same(kept.patches, patches) and kept.original == _identity(live):
                patcher.backup.setdefault(key, Backup(live))
                setattr(*self._slot(key), kept.merged)
            else:
                setattr(*self._slot(key), self._merge_anywhere(patcher, key, store_of(key)))
        self._merged = {key: copy.copy(patches) for key, patches in patcher.patches.items()}

    def update(self, patcher: Any) -> None:
        """Merge again the weights whose patches differ, while the model is placed."""
        keys = [
            key
            for key in {**self._merged, **patcher.patches}
            if not _same(self._merged.get(key), patcher.patches.get(key))
        ]
        for key in keys:
            layer, name = self._slot(key)
            live = getattr(layer, name)
            live = live if _defers(live) else self._back_up(patcher, key)
            new = self._merge_anywhere(patcher, key, live.device)
            setattr(layer, name, live if new is live or self._overwrite(live, new) else new)
        self._merged = {key: copy.copy(patches) for key, patches in patcher.patches.items()}
        self.note_edits(key for key in keys if key in patcher.backup)

    def note_edits(self, keys: Iterable[str]) -> None:
        """Invalidate the second copies of these weights."""
        layers = {self._slot(key)[0] for key in keys}
        for executor in self._runtime.executors if layers else ():
            executor.weights.invalidate_copies(layers)

    def _back_up(self, patcher: Any, key: str) -> Any:
        """Back a weight up, and return one to edit. A merged model holds the first, and expects it not to change."""
        layer, name = self._slot(key)
        if key not in patcher.backup:
            original = getattr(layer, name)
            _put(layer, name, self._set_aside(original))
            patcher.backup[key] = Backup(original)
        return getattr(layer, name)

    def _set_aside(self, weight: Any) -> Any:
        """Leave this weight in RAM with its values, for whoever holds it. Returns a like one to edit in its place."""

        def original(tensor: Tensor) -> Tensor:
            mapped = self._store.backings.unedited(tensor)
            return self._transfers.move(tensor, backend.CPU) if mapped is None else mapped

        if all(map(self._store.is_the_hosts, formats.inner_tensors(weight))):
            return formats.moved(weight, original)
        self._runtime.sync = None  # it refers to the weight's memory
        heir = formats.moved(weight, lambda tensor: tensor)
        kept = formats.moved(weight, original)
        for alias in self._store.handed_out(weight):
            formats.become(alias, formats.moved(alias, original))
        formats.become(weight, kept)
        return heir

    def _overwrite(self, weight: Any, new: Any) -> bool:
        """Give a weight new values where it is. False if it is mapped, or if the new one is laid out otherwise."""
        old = formats.memory_of(weight)
        fresh = formats.memory_of(new)
        is_alike = [(t.shape, t.dtype) for t in old] == [(t.shape, t.dtype) for t in fresh]
        if not is_alike or any(map(self._store.backings.is_mapped, old)):
            return False
        for source, target in zip(fresh, old):
            self._store.backings.forget(target)
            self._transfers.overwrite(source, target)
        return True

    def _merge_anywhere(self, patcher: Any, key: str, store: torch.device) -> Any:
        """Return the merged weight, on the store if there is room, and otherwise in RAM."""
        with backend.unless_full(), never_silently_short(self._grantee.drop_kept):
            return self._merge(patcher, key, store, patcher.load_device)
        return self._merge(patcher, key, backend.CPU, backend.CPU)

    def _merge(self, patcher: Any, key: str, store: torch.device, card: torch.device) -> Any:
        """Return the weight with its patches, on the store. The layer is left with the weight that it had."""
        layer, name = self._slot(key)
        live = getattr(layer, name)
        if _defers(live):
            deferred = vars(live)["patches"]
            try:
                vars(live)["patches"] = []
                patcher.patch_weight_to_device(key, device_to=live.device)
                deferred.set(getattr(layer, name).patches)
            finally:
                vars(live)["patches"] = deferred
                setattr(layer, name, live)
            return live
        in_place = getattr(patcher, "weight_inplace_update", False)
        patcher.weight_inplace_update = False
        try:
            original = patcher.backup[key].weight if key in patcher.backup else live
            _put(layer, name, original)
            if key not in patcher.patches:
                return formats.copied_to(original, store, self._transfers)
            patcher.patch_weight_to_device(key, device_to=_merges_on(original, store, card))
            new = getattr(layer, name)
            return new if new.device == store else formats.copied_to(new, store, self._transfers)
        finally:
            patcher.weight_inplace_update = in_place
            setattr(layer, name, live)

    def make_editable(self, patcher: Any, keys: Iterable[str]) -> None:
        """Ensure that no weight is a mapping, or returns to one unseen: a LoRA on the conditioning edits in place."""
        for key in keys:
            layer, name = self._slot(key)
            if any(self._store.backings.of(tensor) is not None for tensor in formats.memory_of(getattr(layer, name))):
                live = self._back_up(patcher, key)
                if not self._overwrite(live, live):
                    setattr(layer, name, formats.copied_to(live, backend.CPU, self._transfers))

    def undo(self, backup: dict[str, Any], keys: Iterable[str]) -> None:
        """Put the originals back before an unload, so that no merged weight is downloaded only to be dropped."""
        free, total = backend.memory(backend.CPU)
        for key in [key for key in keys if not getattr(backup[key], "inplace_update", False)]:
            merged = getattr(*self._slot(key))
            original = backup.pop(key).weight
            is_in_ram = all(each.is_cpu and not each.is_pinned() for each in formats.memory_of(merged))
            if key in self._merged and is_in_ram and free > _SPARE_RAM * total:
                self._shelf[key] = _Shelved(
                    formats.moved(merged, lambda each: each), self._merged[key], _identity(original)
                )
            _put(*self._slot(key), original)
        self._merged = {}

    def forget_deferred(self) -> None:
        for weight in self._model.parameters():
            if isinstance(vars(weight).get("patches"), _DeferredPatches):
                vars(weight)["patches"] = []


def _put(layer: nn.Module, name: str, weight: Any) -> None:
    table: dict[str, Any] = layer._parameters if name in layer._parameters else layer._buffers
    table[name] = weight


def _defers(weight: Tensor) -> bool:
    """Whether it applies its patches in every forward. GGUF merges them only into a weight stored as plain floats."""
    return isinstance(vars(weight).get("patches"), _DeferredPatches) and weight.dtype == torch.uint8


def _merges_on(weight: Any, store: torch.device, load_device: torch.device) -> torch.device:
    """Choose where to merge. Quantizing again is far too slow for a CPU, unless ComfyUI would do it there too."""
    if formats.is_plain(weight) and weight.dtype.itemsize > 1:
        return store
    return load_device if backend.CPU in (store, load_device) else store


def _same(first: list[Any] | None, second: list[Any] | None) -> bool:
    """Whether two lists of patches have the very same entries, as those of clones do."""
    if first is None or second is None:
        return first is second
    return list(map(id, first)) == list(map(id, second))
