"""Knowing whether a call is running, although no hook runs when one is interrupted."""

from __future__ import annotations

import sys
import threading
from types import FrameType

from torch import nn

from ..errors import HookParallelError


class ActiveForward:
    """The outermost hooked call of a module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.thread = threading.get_ident()
        self._handled = sys.exc_info()[1]
        frame: FrameType = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "_call_impl":
            frame = frame.f_back
        self._frame = frame

    def is_running(self) -> bool:
        try:
            self._frame.clear()  # refused for a frame that is executing, in any thread
        except RuntimeError:
            return True
        return False

    def is_compiled(self) -> bool:
        """Whether it was made from inside a function that torch.compile returned."""
        frame: FrameType | None = self._frame
        while frame and frame.f_code.co_name != "compile_wrapper":
            frame = frame.f_back
        return frame is not None

    def error(self) -> BaseException | None:
        """In a post-hook, the error that is ending this call."""
        current = sys.exc_info()[1]
        return None if current is self._handled else current


class ReentrancyGuard:
    """Lets one call in at a time."""

    def __init__(self) -> None:
        self.call: ActiveForward | None = None
        self._lock = threading.Lock()

    def is_inside(self) -> bool:
        call = self.call
        return call is not None and call.thread == threading.get_ident() and call.is_running()

    def admit(self, module: nn.Module) -> ActiveForward:
        with self._lock:
            self.require_idle("called")
            self.call = ActiveForward(module)
            return self.call

    def require_idle(self, action: str) -> None:
        if (call := self.call) and call.is_running():
            raise HookParallelError(
                f"The model cannot be {action} while a call is running, since that call is using its buffers. "
                "Wait for it to end; guard a model that threads share with a lock."
            )
