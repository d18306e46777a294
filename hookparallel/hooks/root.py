"""The hooks on the user's own model. They open and close each call, and hand its blocks to the executor."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ..errors import HookParallelError
from ..memory.store import WeightStore
from ..model import formats, traits
from ..utils import torch_compat
from ..utils.arguments import Arguments, as_call, by_name
from .executor import Executor
from .modes import remove_dead_modes
from .parallel.base import Splitter
from .registration import Hooks, has_foreign_pre_hooks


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
        """Return the error that is ending this call, if any. Only a post-hook may ask."""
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


class Watching(NamedTuple):
    """The weights whose class changes for the length of a call."""

    shown: list[Tensor] | None  # they then show even edits through .data; None if stand-ins are not watched either
    hidden: list[Tensor]  # they are watched at rest, and compiled code needs them plain


class ForwardListener(Protocol):
    """How the root's hooks reach the engine. At a call's start and end, it may ``serve`` another plan."""

    def on_forward_start(self, call: ActiveForward, arguments: Arguments) -> Watching: ...

    def on_first_block(self) -> None:
        """React to the call's first block, by which time the user's pre-hooks on the root have run."""

    def on_forward_end(self, call: ActiveForward, error: BaseException | None) -> None: ...

    def on_recovered(self, path: str) -> None:
        """React to the clean-up of a call that was interrupted in this module."""


class RootHooks:
    """The one pair of hooks on every hooked module, and on those above them. The first to be called opens the call.

    No hook runs on ``KeyboardInterrupt``. So a call stays marked as unfinished until its last hook has returned, and
    the next call, or ``recover``, cleans up after one that is still marked.
    """

    listener: ForwardListener  # set before the first ``attach``

    def __init__(self, model: nn.Module, owner: object, store: WeightStore) -> None:
        self._model = model
        self._owner = owner
        self._store = store
        self._guard = ReentrancyGuard()
        self._hooks: dict[nn.Module, Hooks] = {}
        self._executor: Executor | None = None
        self._splitter: Splitter | None = None
        self._watching = Watching(None, [])
        self._unfinished = False
        self._awaits_first_block = False

    def serve(self, executor: Executor | None, splitter: Splitter | None) -> None:
        """Run calls through this executor and splitter from now on."""
        self._unwatch()
        self._executor = executor
        self._splitter = splitter

    def _unwatch(self) -> None:
        formats.unwatch(self._watching.shown or ())
        formats.watch(self._watching.hidden)
        self._watching = Watching(None, [])

    def attach(self, wanted: Mapping[nn.Module, str]) -> None:
        """Hook these modules, and no others. Hooks that are still wanted stay as they are, since one may be running."""
        changed = self._hooks.keys() ^ wanted.keys()
        enter = self._enter
        leave = self._leave
        for module in changed:
            if module in self._hooks:
                self._hooks.pop(module).remove()
                continue
            hooks = self._hooks[module] = Hooks(self._owner)
            hooks.around(module, wanted[module], enter, leave)
            if module is self._model or wanted[module] in traits.CODERS:
                hooks.around(module, wanted[module], self._scatter, self._gather, inner=True)
            if module is self._model:
                hooks.on_state_dict(module, self._before_state_dict, self._store.make_savable, self._before_loading)
        if changed:
            torch_compat.forget_compiled_code({*changed, *wanted})

    def refuse_forks(self, refuses: bool) -> None:
        """Say whether a forked child gets an error, in place of waiting for threads that it does not have."""
        self._guard.process = os.getpid() if refuses else None

    def is_idle(self) -> bool:
        return self._guard.is_idle()

    def is_inside(self) -> bool:
        return self._guard.is_inside()

    def require_idle(self, action: str) -> None:
        self._guard.require_idle(action)

    def recover(self) -> None:
        """Clean up after an interrupted call, unless a call is running."""
        if self._guard.is_idle():
            self._recover()
            remove_dead_modes()

    def _recover(self) -> None:
        executor = self._executor
        if executor and self._unfinished:
            path = executor.calls[-1].hooked.path if executor.calls else ""
            try:
                if self._splitter:
                    self._splitter.recover()
            finally:
                executor.recover()
                self._unwatch()
            self.listener.on_recovered(path)
        self._unfinished = False

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._guard.is_inside():
            self._begin(self._guard.admit(module), by_name(module, args, kwargs))
        elif self._awaits_first_block and self._executor:
            self._awaits_first_block = False
            with self._executor.without_aligning():
                self.listener.on_first_block()
        return self._executor and self._executor.enter(module, args, kwargs)

    def _begin(self, call: ActiveForward, arguments: Arguments) -> None:
        if torch_compat.is_under_functorch():
            raise HookParallelError(
                "A placed model cannot run under vmap, jvp or grad. Call hp.uninstall(model) first."
            )
        self._recover()
        watching = self.listener.on_forward_start(call, arguments)
        executor = self._executor
        assert executor is not None
        self._unfinished = True
        self._watching = watching
        formats.watch(watching.shown or ())
        formats.unwatch(watching.hidden)
        self._awaits_first_block = len(executor.computing) > 1 and has_foreign_pre_hooks(call.module)
        executor.begin(call.module, arguments, self._guard.is_inside, watching.shown is not None)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        call = self._guard.call
        executor = self._executor
        if call is None or call.thread != threading.get_ident():
            return None
        # Only the module that opened the call ends it, and not when it has called itself.
        if executor and (call.module is not module or sum(each.module is module for each in executor.calls) > 1):
            return executor.leave(module, output)
        try:
            return self._end(call, executor, output) if executor and self._unfinished else None
        finally:
            self._guard.call = None

    def _end(self, call: ActiveForward, executor: Executor, output: Any) -> Any:
        error = call.error()
        try:
            output = executor.leave(call.module, output)
        except Exception as failure:
            self._finish(call, executor, failure)
            raise
        self._finish(call, executor, error)
        return output

    def _finish(self, call: ActiveForward, executor: Executor, error: BaseException | None) -> None:
        executor.end(completed=error is None)
        self._unwatch()
        self.listener.on_forward_end(call, error)
        self._unfinished = False

    def _is_outermost(self, executor: Executor, module: nn.Module) -> bool:
        is_split = module is self._model or bool(self._splitter and self._splitter.request.entry)
        return is_split and self._guard.is_inside() and [call.module for call in executor.calls] == [module]

    def _scatter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self._splitter and self._executor and self._is_outermost(self._executor, module)):
            return None
        with self._executor.without_aligning():
            share = self._splitter.scatter(by_name(module, args, kwargs), len(args))
        return None if share is None else as_call(share, len(args))

    def _gather(self, module: nn.Module, args: Any, output: Any) -> Any:
        call = self._guard.call
        if not (call and self._splitter and self._executor and self._is_outermost(self._executor, module)):
            return None
        with self._executor.without_aligning():
            return self._splitter.gather(output, call.error())

    def _before_state_dict(self) -> None:
        self.recover()
        self._store.check_files()

    def _before_loading(self) -> None:
        if not self._guard.is_inside():
            self._guard.require_idle("loaded")
        self._before_state_dict()
