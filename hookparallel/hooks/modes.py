"""Torch function modes that one hook enters and another leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..devices import backend

_depth = torch._C._len_torch_function_stack

_push_mode, _pop_mode = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack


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
            _push_mode(self)
        elif _depth() and (top := _pop_mode()) is not self:
            _push_mode(top)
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


def remove_dead_modes() -> None:
    if any(map(_is_dead, active_modes())):
        _remove(_is_dead, first_only=False)


def active_modes() -> list[object]:
    return [torch._C._get_function_stack_at(index) for index in range(_depth())]


def _is_dead(mode: object) -> bool:
    return isinstance(mode, HookMode) and not mode.is_live()


def _remove(unwanted: Callable[[object], bool], first_only: bool) -> None:
    # The model's own code may have entered other modes on top of ours.
    above = []
    while _depth():
        if not unwanted(mode := _pop_mode()):
            above.append(mode)
        elif first_only:
            break
    while above:
        _push_mode(above.pop())
