"""A call's arguments by name, whether they were passed by position or by keyword."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import nn

from . import torch_compat

Arguments = dict[str, Any]


@functools.lru_cache(maxsize=1024)
def _parameters(forward: Any) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """Return the positional names, all names, and whether it takes others too."""
    try:
        found = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return (), (), True
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return (
        tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY),
        tuple(p.name for p in named),
        len(named) < len(found),
    )


def _forward(module: nn.Module) -> Any:
    return type(torch_compat.uncompiled(module)).forward  # the wrapper takes *args


def accepts(module: nn.Module, name: str) -> bool:
    _, names, open_ended = _parameters(_forward(module))
    return open_ended or name in names


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return a call's arguments by name. Positional ones come first; one that has no name goes by its index."""
    positional, names, _ = _parameters(_forward(module))
    named = {positional[index] if index < len(positional) else str(index): value for index, value in enumerate(args)}
    named.update({name: kwargs[name] for name in names if name in kwargs})
    named.update(kwargs)
    return named


def as_call(arguments: Arguments, positional: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    items = list(arguments.items())
    return tuple(value for _, value in items[:positional]), dict(items[positional:])
