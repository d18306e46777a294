"""What may send a call down another path, so that the check of an earlier call no longer speaks for it.

A timestep must not count, so a number counts only as 0, 1 or another, and a tensor's values do not count at all.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import numbers
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ....utils import trees
from ....utils.arguments import Arguments
from ...modes import HookMode, active_modes

_BY_VALUE = (str, bytes, enum.Enum, type, types.NoneType, types.ModuleType, torch.dtype, torch.device)
_CODE = (types.FunctionType, types.MethodType, functools.partial)
_CODE_DEPTH = 3  # of what a function has captured, which may lead to the whole process


def signature(arguments: Arguments, shapes: bool = True) -> tuple[Any, ...]:
    """Without ``shapes``, only the axes of length 1 count, since those are the ones that broadcast."""

    def describe(node: Any) -> Any:
        if isinstance(node, Tensor):
            return node.shape if shapes else tuple(size == 1 for size in node.shape), node.dtype
        return node if shapes and isinstance(node, torch.Size) else _feature(node)

    return tuple((path, describe(node)) for path, node in trees.walk(arguments))


def ambient_signature(computing: Iterable[torch.device]) -> Any:
    """What the caller's thread brings besides the arguments."""
    kinds = sorted({device.type for device in computing})
    casts = tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds)
    modes = tuple(type(mode) for mode in active_modes() if not isinstance(mode, HookMode))
    variables = frozenset(
        (variable, _captured(value, 1)) for variable, value in contextvars.copy_context().items() if value is not None
    )
    return casts, modes, variables


class ModelSignature:
    """The same for a model's attributes and hooks."""

    def __init__(self, leaves: Iterable[tuple[trees.Path, Any]]) -> None:
        fixed: set[Any] = set()
        self._code = []  # what these hold changes without any change to the model
        for path, node in leaves:
            if isinstance(node, _CODE) or (callable(node) and trees.kind_of(type(node)) is trees.OBJECT):
                self._code.append((path, node))
            elif isinstance(node, (bool, str, enum.Enum)):
                fixed.add((path, node))
            else:  # a history that grows with every call must not have every call checked
                fixed.add((tuple(key for key in path if isinstance(key, str)), _feature(node)))
        self._fixed = hash(frozenset(fixed))

    def now(self) -> int:
        return hash((self._fixed, *((path, _captured(node, _CODE_DEPTH)) for path, node in self._code)))


def _feature(node: Any, depth: int = _CODE_DEPTH) -> Any:
    if isinstance(node, _BY_VALUE):
        return node
    if isinstance(node, numbers.Number):
        return bool(node == 0), bool(node == 1)
    if isinstance(node, Tensor):
        return Tensor
    if isinstance(node, nn.Module):
        return type(node), id(node), node.training
    if isinstance(node, (set, frozenset)):
        return frozenset(_feature(member, depth) for member in node)
    if type(node).__module__ == "numpy" and hasattr(node, "item"):
        return node.shape or _feature(node.item())
    if isinstance(node, _CODE):
        return _code_feature(node, depth)
    if callable(node) and trees.kind_of(type(node)) is trees.OPAQUE:  # such as torch.relu
        return type(node), str(getattr(node, "__name__", ""))
    return type(node)


def _code_feature(function: Any, depth: int) -> Any:
    """Not its identity, since callers make equal closures anew for every call."""
    if isinstance(function, functools.partial):
        code, held = None, [function.func, *function.args, function.keywords]
    elif isinstance(function, types.MethodType):
        code, held = None, [function.__func__, function.__self__]
    else:
        code, held = function.__code__, [*(function.__defaults__ or ()), function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                held.append(cell.cell_contents)
    return code, *(_captured(value, depth - 1) for value in held if depth)


def _captured(node: Any, depth: int) -> Any:
    """Lists and tuples are left out, since that is where hooks collect what they see."""
    if depth and trees.kind_of(type(node)) in (trees.DICT, trees.OBJECT):
        settings = ((key, child) for key, child in trees.children(node) if isinstance(key, str))
        return type(node), frozenset((key, _captured(child, depth - 1)) for key, child in settings)
    return _feature(node, depth)
