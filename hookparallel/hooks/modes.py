"""Torch function and dispatch modes that one hook enters and another leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..devices import backend
from ..utils import torch_compat
from ..utils.torch_compat import count_modes, mode_at, pop_mode, push_mode


class HookMode(TorchFunctionMode):
    """``is_live`` turns false when its call ends; a mode that an interrupt left on the stack then does nothing."""

    def __init__(self, is_live: Callable[[], bool]) -> None:
        self.is_live = is_live
        self.entered = False

    def switch(self, on: bool) -> None:
        if on == self.entered:
            return
        self.entered = on
        if on:
            push_mode(self)
        elif count_modes() and (top := pop_mode()) is not self:
            push_mode(top)
            _remove(lambda mode: mode is self, first_only=True)

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self.handle(func, args, kwargs or {})
        except (KeyboardInterrupt, SystemExit):
            backend.leave_streams_after_interrupt()
            raise


class HookDispatchMode(torch_compat.TorchDispatchMode):
    """``is_live`` is as for ``HookMode``. torch's own ``with`` would set flags of the whole process."""

    supports_higher_order_operators = True

    def __init__(self, is_live: Callable[[], bool]) -> None:
        super().__init__()
        self.is_live = is_live
        self._began_in_inference_mode = torch.is_inference_mode_enabled()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's own wrapper for that takes a quarter of the time that a mode adds to an operation."""
        return False

    def start(self) -> None:
        torch_compat.push_dispatch_mode(self)

    def stop(self) -> None:
        self.is_live = lambda: False
        torch_compat.remove_dispatch_modes(_can_be_removed)


def _can_be_removed(mode: object) -> bool:
    if not isinstance(mode, HookDispatchMode) or mode.is_live():
        return False
    # inference_mode restores the dispatch keys that it began with. Without this mode, those would break torch.
    return mode._began_in_inference_mode or not torch.is_inference_mode_enabled()


def remove_dead_modes() -> None:
    torch_compat.remove_dispatch_modes(_can_be_removed)
    if any(map(_is_dead, active_modes())):
        _remove(_is_dead, first_only=False)


def active_modes() -> list[object]:
    return [mode_at(index) for index in range(count_modes())]


def _is_dead(mode: object) -> bool:
    return isinstance(mode, HookMode) and not mode.is_live()


def _remove(unwanted: Callable[[object], bool], first_only: bool) -> None:
    # The model's own code may have entered other modes on top of ours.
    above = []
    while count_modes():
        if not unwanted(mode := pop_mode()):
            above.append(mode)
        elif first_only:
            break
    while above:
        push_mode(above.pop())
