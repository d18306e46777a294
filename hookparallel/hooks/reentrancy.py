"""Knowing whether a call is running, although no hook runs when one is interrupted."""

from __future__ import annotations

import os
import sys
import threading

from torch import nn

from ..errors import HookParallelError
from ..utils import torch_compat


class ActiveForward:
    """The outermost hooked call of a module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.thread = threading.get_ident()
        self._handled = sys.exc_info()[1]
        self.frame = torch_compat.module_call_frame()

    def is_compiled(self) -> bool:
        """Whether it was made from inside a function that torch.compile returned."""
        return torch_compat.is_inside_compiled_function(self.frame)

    def error(self) -> BaseException | None:
        """In a post-hook, the error that is ending this call."""
        current = sys.exc_info()[1]
        return None if current is self._handled else current


class ReentrancyGuard:
    """Lets one call in at a time."""

    def __init__(self) -> None:
        self.call: ActiveForward | None = None
        self.process: int | None = None  # the only one that may use the model, if it matters
        self._lock = threading.Lock()

    def is_inside(self) -> bool:
        call = self.call
        return call is not None and call.thread == threading.get_ident() and torch_compat.is_executing(call.frame)

    def is_idle(self) -> bool:
        call = self.call
        return call is None or not torch_compat.is_executing(call.frame)

    def admit(self, module: nn.Module) -> ActiveForward:
        with self._lock:
            self.require_idle("called")
            self.call = ActiveForward(module)
            return self.call

    def require_idle(self, action: str) -> None:
        if self.process not in (None, os.getpid()):
            raise HookParallelError(
                f"The model cannot be {action} here: it was placed before this process was forked, and a fork keeps "
                "neither its threads nor its cards. Place it in the child, or start children with the 'spawn' method."
            )
        if not self.is_idle():
            raise HookParallelError(
                f"The model cannot be {action} while a call is running, since that call is using its buffers. "
                "Wait for it to end; guard a model that threads share with a lock."
            )
