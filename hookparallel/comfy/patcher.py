"""The ModelPatcher of a placed model, and the wrappers that it runs around each call."""

from __future__ import annotations

import functools
import itertools
import sys
from typing import Any

import torch

from ..errors import REMEDIES, HookParallelError
from ..hooks.modes import never_silently_short
from . import host, loading
from .placed_model import PlacedModel, loaded_placement
from .remedies import advising

KEY = "hookparallel"
_PAIRS_AT = 1.5  # ComfyUI joins conds while this many times their activations are free


def as_placed(patcher: Any) -> Any:
    if not isinstance(patcher, Placed):
        patcher.__class__ = _placed_class(patcher.__class__)
    return patcher


@functools.cache
def _placed_class(base: Any) -> type:
    return type(f"Placed{base.__name__}", (Placed, base), {})


class Placed:
    """A placed model's patcher, mixed in ahead of its own class. Unknown arguments pass, since signatures drift."""

    model: Any
    load_device: Any
    offload_device: Any
    backup: dict[str, Any]
    hook_backup: dict[str, Any]
    _is_collected = False

    @property
    def _stock(self) -> Any:
        return super()

    @property
    def _placed(self) -> PlacedModel:
        return self._stock.get_attachment(KEY)

    @property
    def _is_loaded(self) -> bool:
        loaded = loaded_placement(self.model)
        return loaded is not None and loaded.owner == id(self)

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        own_class = type(self)
        clone = self._stock.clone(*args, **kwargs)
        self.__class__ = own_class  # ComfyUI-GGUF's clone swaps classes, on both
        clone.size = self._stock.model_size()
        return as_placed(clone)

    def deepclone_multigpu(self, new_load_device: Any = None, *args: Any, **kwargs: Any) -> Any:
        raise HookParallelError(
            f"This model's placement decides its devices, so it is not copied to {new_load_device or 'another card'}. "
            "Put a Select Device node before the node that places it. In place of MultiGPU CFG Split, use the "
            "batch split."
        )

    def model_size(self) -> int:
        """Return the model's bytes on the load device. The shares stand for the other cards."""
        if self._placed is None:
            return self._stock.model_size()
        return max(1, self.loaded_size(), self._placed.asks[str(self.load_device)])

    def loaded_size(self) -> int:
        loaded = loaded_placement(self.model)
        if loaded is None:  # a stock sibling may have left the weights on the card
            is_there = getattr(self.model, "device", None) == self.load_device
            return getattr(self.model, "model_loaded_weight_memory", 0) if is_there else 0
        return max(1, loaded.held(str(self.load_device)))  # another branch's placement gives way to this one

    def get_free_memory(self, device: Any) -> float:
        """Return the room by which the sampler decides whether to batch cond and uncond, which a split needs."""
        free = self._stock.get_free_memory(device)
        return max(free, _PAIRS_AT * self._placed.room_for_a_batch()) if self._placed else free

    def model_patches_models(self) -> Any:
        """Return the models to load too, shares first. ComfyUI asks in a load, but also of every cached output."""
        return [*self._placed.shares(self.load_device), *self._stock.model_patches_models()]

    def partially_load(self: Any, device_to: Any, extra_memory: float = 0, *args: Any, **kwargs: Any) -> int:
        before = self.loaded_size()
        with (
            self.use_ejected(skip_and_inject_on_exit_only=True),
            advising(self._placed.options.get("remedies", REMEDIES)),
        ):
            if self._placed.is_in_a_call:
                self._placed.is_unlisted = False
                return 0
            try:
                self._placed.offer(str(device_to), extra_memory, before)
                self._placed.load(self, device_to)
            except BaseException:
                self.unload()
                raise
            self.apply_hooks(self.forced_hooks, force_apply=True)
        return self.loaded_size() - before

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
        return self._placed.take_back(str(self.load_device), memory_to_free)

    def unload(self) -> None:
        self.unpatch_model(self.offload_device)
        loading.reset_layers(self.model)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True, **kwargs: Any) -> None:
        if unpatch_weights and (loaded := loaded_placement(self.model)):
            with loading.mode_of_the_weights(self.model, self.backup):
                self.unpatch_hooks()
            loaded.unload()
        with loading.mode_of_the_weights(self.model, self.backup):
            self._stock.unpatch_model(device_to, unpatch_weights=unpatch_weights, **kwargs)

    def detach(self, unpatch_all: bool = True, **kwargs: Any) -> Any:
        """Detach. Without ``unpatch_all`` the placement stays for the next load to judge. See Note [Plain branches]."""
        if self._is_loaded:
            self._placed.engine.recover()  # a plain branch may write to the weights next
            if self._placed.is_in_a_call:  # see Note [Loads within a call]
                self._placed.is_unlisted = True
                unpatch_all = False
        return self._stock.detach(unpatch_all, **kwargs)

    def __del__(self) -> None:
        """Hand a loaded clone's placement to its parent, or else unload it.

        ComfyUI goes on with the parent of a loaded clone that is dropped, as one is when its LoRA changes.
        """
        self._is_collected = True
        parent = getattr(self, "parent", None)
        if self._is_loaded and not sys.is_finalizing():
            if isinstance(parent, Placed) and parent._placed is self._placed and not parent._is_collected:
                self._placed.owner = id(parent)
            elif not self._placed.is_in_a_call:
                self.unload()
        getattr(self._stock, "__del__", lambda: None)()

    def patch_hooks(self, hooks: Any) -> None:
        loaded = loaded_placement(self.model)
        if hooks is None or loaded is None:
            self._stock.patch_hooks(hooks)
            return
        keys = self._stock.get_combined_hook_patches(hooks=hooks)
        loaded.patches.make_editable(self, keys.keys() & dict(self.model.named_parameters()).keys())
        try:
            with never_silently_short(loaded.engine.grantee.drop_kept):  # see Note [Swallowed errors]
                self._stock.patch_hooks(hooks)
        except torch.OutOfMemoryError:
            self._stock.clear_cached_hook_weights()
            raise
        self._note_edits()

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        self._note_edits()
        getattr(self._stock, "unpatch_hooks", lambda *_, **__: None)(*args, **kwargs)

    def _note_edits(self) -> None:
        """Invalidate the second copies of the weights that a LoRA on the conditioning edits in place."""
        if loaded := loaded_placement(self.model):
            loaded.engine.recover()  # or the edit would reach the stand-ins of a cancelled call
            loaded.patches.note_edits(self.hook_backup)


def around_the_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap ``apply_model``: afterwards clean up a cancelled call, and tell ComfyUI what the model holds."""
    placed = loaded_placement(executor.class_obj)
    if placed is None or not placed.is_loaded:
        return executor(*args, **kwargs)
    try:
        with advising(placed.options.get("remedies", REMEDIES)):
            return executor(*args, **kwargs)
    finally:
        placed.engine.recover()  # Cancel is a BaseException, for which no hook runs
        placed.publish()
        try:
            if placed.is_unlisted:
                host.relist(executor.class_obj.current_patcher)
        finally:
            placed.is_unlisted = False


def around_the_conds(executor: Any, model: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap ``calc_cond_batch``: prepare for a pair of conds, and for Control LoRAs."""
    found = list(itertools.chain.from_iterable(filter(None, conds)))
    placed = loaded_placement(model)
    if len(found) > 1 and placed and placed.is_loaded and not placed.is_in_a_call:
        placed.expect_a_pair()
    # A Control LoRA borrows the denoiser's weights wherever they rest, so its layers must fetch them.
    for cond in found:
        control = cond.get("control")
        while control is not None:
            if hasattr(control, "control_weights") and control.control_model is not None:
                for layer in control.control_model.modules():
                    if hasattr(layer, "comfy_cast_weights"):
                        layer.comfy_cast_weights = True
            control = control.previous_controlnet
    return executor(model, conds, *args, **kwargs)
