"""ComfyUI's memory manager: what it says about the cards and pinned RAM, and leaving its dynamic VRAM."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from ..errors import summary
from ..events import Events
from ..hooks.parallel.replicas.replica import ReplicaTree
from ..memory.manager import MANAGER
from ..model import formats
from ..utils.sizes import parse_size

_NO_COMPILER = "disable_comfy_compiler"


def management() -> Any:
    import comfy.model_management

    return comfy.model_management


def current_run() -> str | None:
    """Return the id of the prompt that the server is running, if there is one."""
    running = sys.modules.get("comfy_execution.utils")
    context = running and running.get_executing_context()
    return context.prompt_id if context else None


def free_bytes(card: str) -> int:
    return int(management().get_free_memory(torch.device(card)))


def least_room() -> int:
    """Return the bytes that ComfyUI leaves free for any model, with the user's ``--reserve-vram``."""
    return int(management().minimum_inference_memory())


def loaded_on(card: str) -> list[Any]:
    """Return ComfyUI's records of the models on a card. Those that are being loaded are not among them."""
    records = getattr(management(), "current_loaded_models", ())
    return [each for each in records if str(each.device) == card and each.model and each.model_loaded_memory()]


def relist(patcher: Any) -> None:
    """Make ComfyUI count a model again, which it believes that it has unloaded."""
    management().load_models_gpu([patcher, *(each for each in management().loaded_models(True) if each is not patcher)])


class CompilerSwitch:
    """Switches off newer ComfyUIs' recording and replay of a forward's allocations. Ours differ from call to call."""

    def __init__(self) -> None:
        self._was_off: bool | None = None

    def off(self) -> None:
        if self._was_off is None and hasattr(settings := _settings(), _NO_COMPILER):
            self._was_off = getattr(settings, _NO_COMPILER)
            setattr(settings, _NO_COMPILER, True)

    def restore(self) -> None:
        if self._was_off is not None:
            setattr(_settings(), _NO_COMPILER, self._was_off)
        self._was_off = None


def _settings() -> Any:
    return getattr(sys.modules.get("comfy.cli_args"), "args", None)


class PinBudget:
    """Keeps our pinned RAM within ComfyUI's one budget for it, and adds it to ComfyUI's one count of what is used."""

    def __init__(self) -> None:
        self._counted = 0

    def cap(self, asked: bool | int | str) -> int:
        """Return what all placed models together may pin. ComfyUI's limit is -1 under ``--disable-pinned-memory``."""
        self.update()
        host = management()
        left = max(0, getattr(host, "MAX_PINNED_MEMORY", 0) - getattr(host, "TOTAL_PINNED_MEMORY", 0) + self._counted)
        return int(left * asked if isinstance(asked, bool) else min(left, parse_size(asked, "cap on pinned memory")))

    def update(self) -> None:
        if change := MANAGER.pinned.used() - self._counted:
            host = management()
            host.TOTAL_PINNED_MEMORY = max(0, getattr(host, "TOTAL_PINNED_MEMORY", 0) + change)
            self._counted += change


PINS = PinBudget()


def leave_dynamic_vram(patcher: Any, events: Events) -> Any | None:
    """Return a plain patcher over a module of its own, or None. Every other model stays dynamic."""
    if getattr(patcher, "cached_patcher_init", None) is None:
        events.emit("dynamic_vram_kept", reason="its loader is not one of ComfyUI's own, and cannot load it again")
        return None
    untouched = not patcher.backup and not any(hasattr(module, "_v") for module in patcher.model.modules())
    try:
        override: Any = (
            _over_the_same_memory((patcher if untouched else _loaded_again(patcher)).model),
            ({}, {}, {}, set()),
        )
        plain = patcher.clone(disable_dynamic=True, model_override=override)
    except Exception as error:
        events.emit("dynamic_vram_kept", reason=f"loading it again failed ({summary(error)})")
        return None
    events.emit("dynamic_vram_left", method="sharing its mapped weights" if untouched else "loading it again")
    return plain


def _loaded_again(patcher: Any) -> Any:
    """Load the model again as a dynamic one, so that its weights are mapped and not read."""
    loader, arguments, *position = patcher.cached_patcher_init
    return loader(*arguments)[position[0]] if position else loader(*arguments)


def _over_the_same_memory(model: nn.Module) -> nn.Module:
    """Return a twin of a dynamic model, over the same memory.

    Before its first load, such a model's weights are plain views of the mapped file, in the file's dtype.
    """
    tree = ReplicaTree(model)
    twins: dict[int, Any] = {}
    for module in tree.of.values():
        for table in (module._parameters, module._buffers):
            for name, weight in table.items():
                if weight is not None and id(weight) not in twins:
                    dtype = getattr(module, f"{name}_comfy_model_dtype", None) if formats.is_plain(weight) else None
                    memory = formats.memory_of(weight)
                    twins[id(weight)] = formats.with_memory(weight, [memory[0].to(dtype), *memory[1:]])
                table[name] = None if weight is None else twins[id(weight)]
    root = tree.of[model]
    for name in [name for name in vars(root) if name.startswith("dynamic_")]:
        delattr(root, name)
    return root
