"""What ComfyUI's memory manager says about the cards, and the pinned RAM that it accounts for."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..memory.manager import MANAGER
from ..utils.sizes import parse_size

_NO_COMPILER = "disable_comfy_compiler"


def management() -> Any:
    import comfy.model_management

    return comfy.model_management


def current_run() -> str | None:
    """The id of the prompt that the server is running, if there is one."""
    running = sys.modules.get("comfy_execution.utils")
    context = running and running.get_executing_context()
    return context.prompt_id if context else None


def free_bytes(card: str) -> int:
    return int(management().get_free_memory(torch.device(card)))


def least_room() -> int:
    """What ComfyUI leaves free for any model, with the user's ``--reserve-vram``."""
    return int(management().minimum_inference_memory())


def loaded_on(card: str) -> list[Any]:
    """ComfyUI's records of the models there. Those that are being loaded are not among them."""
    records = getattr(management(), "current_loaded_models", ())
    return [each for each in records if str(each.device) == card and each.model and each.model_loaded_memory()]


def relist(patcher: Any) -> None:
    """Make ComfyUI count a model again, which it believes that it has unloaded."""
    management().load_models_gpu([patcher, *(each for each in management().loaded_models(True) if each is not patcher)])


class CompilerSwitch:
    """Newer ComfyUIs record the allocations of some forwards, and replay them. Ours differ from call to call."""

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
    """ComfyUI has one budget for pinned RAM, and one count of what is used. Ours is added to that count."""

    def __init__(self) -> None:
        self._counted = 0

    def cap(self, asked: bool | int | str) -> int:
        """For all placed models together. ComfyUI's limit is -1 under ``--disable-pinned-memory``."""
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
