"""Cloning a model's modules: for a replica, for a trace of shapes, and for a host that needs a second model."""

from __future__ import annotations

import copy
import functools
import random
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..utils import torch_compat, trees
from . import formats
from .index import MODULE_FIELDS

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_WEIGHT_TABLES = ("_parameters", "_buffers")


def is_generator(node: Any) -> bool:
    if isinstance(node, (torch.Generator, random.Random)):
        return not isinstance(node, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(node, (numpy.Generator, numpy.RandomState))


def can_reflect(forward: Any) -> bool:
    """Whether a replaced forward can be given a twin. A closure would go on using the model's own module."""
    is_bound = isinstance(forward, types.MethodType) and isinstance(forward.__self__, nn.Module)
    wraps_a_module = isinstance(getattr(forward, "__wrapped__", None), nn.Module)
    return is_bound or wraps_a_module or isinstance(forward, functools.partial) or _is_compiled(forward)


def _is_compiled(node: Any) -> bool:
    return isinstance(node, types.FunctionType) and torch_compat.original_of(node) is not None


class Clone:
    """A twin of each module, without its forward hooks. Containers are copied, and tensors are shared.

    ``substitute`` sees every value first, and may return another in its place.
    torch's ``replicate`` would copy the weights, and keep methods bound to the original.
    """

    def __init__(self, model: nn.Module, substitute: Callable[[Any], Any] | None = None) -> None:
        self._substitute = substitute
        self._root = model
        self.of: dict[nn.Module, nn.Module] = {}  # each module's twin
        self._copies: dict[int, Any] = {}  # by the id of the original, so that what the model shares stays shared
        self._compiled: dict[Any, Any] = {}
        self.follow()

    def follow(self) -> None:
        """Make every twin anew from its module, so that nothing of an earlier call is left."""
        modules = list(self._root.modules())
        for module in modules:
            if module not in self.of:
                self.of[module] = object.__new__(type(module))
            elif type(self.of[module]) is not type(module):
                self.of[module].__class__ = type(module)
        try:
            for module in modules:
                self._fill(module, vars(self.of[module]))
        finally:
            self._copies = {}

    def _fill(self, module: nn.Module, twin: dict[str, Any]) -> None:
        fields = dict(vars(module))
        reflected = ("_modules", "_compiled_call_impl", *(_WEIGHT_TABLES if self._substitute else ()))
        # A replaced forward comes last, since it refers to what the other attributes hold.
        for name in sorted(fields, key="forward".__eq__):
            if name not in MODULE_FIELDS or name in reflected:
                fields[name] = self.reflect(fields[name])
            elif name in _WEIGHT_TABLES or name not in twin:
                fields[name] = OrderedDict() if name in HOOK_TABLES else copy.copy(fields[name])
            elif name != "training":
                fields[name] = twin[name]
        for name in twin.keys() - fields.keys():
            del twin[name]
        twin.update(fields)

    def reflect(self, node: Any, depth: int = 0) -> Any:
        """Return a twin's version of a value: containers are copied, modules become twins, and tensors are shared."""
        if self._substitute and (other := self._substitute(node)) is not node:
            return other
        kind = trees.kind_of(type(node))
        if kind is trees.TENSOR or isinstance(node, (int, float, str, types.NoneType)):
            return node
        if id(node) in self._copies:
            return self._copies[id(node)]
        if trees.is_flat_container(node):
            return self._copies.setdefault(id(node), node.copy())
        if kind is trees.OPAQUE or formats.is_weight(node) or trees.is_service(node) or is_generator(node):
            return self._reflect_code(node)
        trees.check_depth(depth)
        if kind is trees.TUPLE:
            items = [self.reflect(item, depth + 1) for item in node]
            return node if all(new is old for new, old in zip(items, node)) else trees.tuple_like(node, items)
        duplicate = self._copies[id(node)] = trees.remade(node, {})
        for key, child in trees.children(node):
            if (new := self.reflect(child, depth + 1)) is not child:
                trees.put(duplicate, key, new)
        return duplicate

    def _counterpart(self, node: Any) -> Any:
        """Return the twin of a module, or the copy of something that the model holds. Anything else is shared."""
        return self.of.get(node, node) if isinstance(node, nn.Module) else self._copies.get(id(node), node)

    def _reflect_code(self, node: Any) -> Any:
        """Rebind a method, a partial or a compiled function to the twins. Anything else gets its counterpart."""
        if isinstance(node, types.MethodType):
            return types.MethodType(node.__func__, self._counterpart(node.__self__))
        if isinstance(node, functools.partial):
            function = self._reflect_closure(self._reflect_code(node.func))
            keywords = {name: self._reflect_code(value) for name, value in node.keywords.items()}
            reflected = functools.partial(function, *map(self._reflect_code, node.args), **keywords)
            vars(reflected).update(vars(node))
            return reflected
        if _is_compiled(node):
            if node not in self._compiled:
                # Compiled code is bound to the module that it was made for.
                original = self._reflect_code(torch_compat.original_of(node))
                self._compiled[node] = torch_compat.compile_like(node, original)
            return self._compiled[node]
        if isinstance(node, types.FunctionType) and isinstance(inner := getattr(node, "__wrapped__", None), nn.Module):
            return self._counterpart(inner).__call__
        return self._counterpart(node)

    def _reflect_closure(self, function: Any) -> Any:
        """Rebind a closure's cells. diffusers chains its hooks through closures over what the module also holds."""
        if not isinstance(function, types.FunctionType) or not function.__closure__:
            return function
        cells = []
        for cell in function.__closure__:
            counterpart = self._counterpart(trees.contents_of(cell))
            cells.append(cell if counterpart is trees.contents_of(cell) else types.CellType(counterpart))
        twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin
