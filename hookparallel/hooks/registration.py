"""The one wrapper around every hook, and their registration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..devices import backend
from ..devices.timeline import Timeline
from ..devices.transfer import TransferEngine
from ..errors import HookParallelError
from ..events import Events
from ..memory.store import WeightStore
from ..utils import torch_compat
from ..utils.fqn import display_name
from ..utils.torch_compat import frame_compiler, is_tracing


@dataclass(frozen=True)
class Services:
    """What all the hooks of one placed model share."""

    owner: object  # what ``owner_of`` answers for its modules
    events: Events
    transfers: TransferEngine
    timeline: Timeline
    store: WeightStore
    spare: Callable[[torch.device], int]  # the bytes of the weights that would give way in the coming call


class Hook:
    """A function that torch calls. It is opaque to torch.compile, names its block in errors, and cannot be copied."""

    __slots__ = ("function", "inner", "owner", "path")

    def __init__(self, function: Callable[..., Any], path: str, owner: object, inner: bool = False) -> None:
        self.function = function
        self.path = path
        self.owner = owner
        self.inner = inner

    @torch_compat.never_compile
    def call(self, module: nn.Module, args: Any, other: Any) -> Any:
        """Run the function. torch is given this bound method, which Python calls faster than it does an object."""
        if is_tracing() or frame_compiler():
            return self._call_uncompiled(module, args, other)
        try:
            return self.function(module, args, other)
        except Exception as error:
            if not isinstance(error, HookParallelError):
                vars(error).setdefault("__notes__", []).append(f"hookparallel was serving {display_name(self.path)}.")
            raise
        except BaseException:
            backend.leave_streams_after_interrupt()
            raise

    @torch.compiler.disable  # its wrapper costs as much as a whole hook, so only compiled code goes through it
    def _call_uncompiled(self, *args: Any) -> Any:
        return self.call(*args)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise HookParallelError(
            "A placed model cannot be copied or pickled, since the copy would drive the original's buffers. "
            "Call hp.uninstall(model) first, or save model.state_dict()."
        )


class Hooks:
    """A set of hooks that are removed together."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._handles: list[RemovableHandle] = []

    def around(
        self,
        module: nn.Module,
        path: str,
        before: Callable[..., Any],
        after: Callable[..., Any],
        *,
        inner: bool = False,
    ) -> None:
        """Hook a module outside the user's own hooks, or with ``inner`` inside them. ``after`` runs on an error too."""
        first = Hook(before, path, self._owner, inner)
        last = Hook(after, path, self._owner, inner)
        self._handles += [
            module.register_forward_pre_hook(first.call, prepend=not inner, with_kwargs=True),
            module.register_forward_hook(last.call, prepend=inner, always_call=True),
        ]

    def on_state_dict(
        self,
        module: nn.Module,
        before: Callable[[], object],
        after: Callable[[dict[str, Any]], None],
        before_loading: Callable[[], object],
    ) -> None:
        self._handles += [
            module.register_state_dict_pre_hook(lambda *_: before()),
            module.register_state_dict_post_hook(lambda _, state, *__: after(state)),
            module.register_load_state_dict_pre_hook(lambda *_: before_loading()),
        ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def ours(hook: object) -> Hook | None:
    """Return the ``Hook`` behind an entry in one of a module's tables of hooks, or None if it is someone else's."""
    owner = getattr(hook, "__self__", None)
    return owner if isinstance(owner, Hook) else None


def owner_of(module: nn.Module) -> object:
    return next((hook.owner for hook in map(ours, module._forward_pre_hooks.values()) if hook), None)


def has_foreign_pre_hooks(module: nn.Module) -> bool:
    return not all(map(ours, module._forward_pre_hooks.values()))


def is_inner(hook: object) -> bool:
    own = ours(hook)
    return own is not None and own.inner


def make_innermost(module: nn.Module) -> bool:
    """Move the inner hooks inside those that were added since. False if it is too late for the call in progress."""
    pre_hooks = module._forward_pre_hooks
    post_hooks = module._forward_hooks
    last = next(reversed(pre_hooks))
    for table in (pre_hooks, post_hooks):
        for key in [key for key, hook in table.items() if is_inner(hook)]:
            table.move_to_end(key, last=table is pre_hooks)  # type: ignore[attr-defined]
    return last == next(reversed(pre_hooks))  # torch lists the pre-hooks before it runs the first
