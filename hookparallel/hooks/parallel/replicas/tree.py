"""Cloning a model's modules for a replica, and the snapshot that says when the clone is out of date."""

from __future__ import annotations

import copy
import functools
import random
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....model import foreign_hooks, formats
from ....model.changes import STRUCTURE
from ....model.index import MODULE_FIELDS
from ....utils import torch_compat, trees
from ....utils.trees import Path, Snapshot, Table, tables_in
from ...registration import is_inner, ours

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_IGNORED = MODULE_FIELDS - {"training", "_compiled_call_impl", *STRUCTURE}


class ModelState:
    """A snapshot of everything that a model holds, which says when its replicas are out of date.

    A path in it starts with that of a module, and goes on into its ``__dict__``.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.tensors: dict[Path, Any] = {}
        self.thread_locals: list[threading.local] = []
        self._seen: set[int] = set()
        self._snapshot = Snapshot(self._tables())
        self._classes = list(map(type, self.modules.values()))
        inner = [tensor for value in self.tensors.values() for tensor in formats.inner_tensors(value)]
        self._inner_tensors = [tensor for tensor in inner if tensor.layout is torch.strided]
        self._addresses = formats.addresses(self._inner_tensors)

    def _tables(self) -> Iterator[Table]:
        for name, module in self.modules.items():
            fields = vars(module)
            ignored = _IGNORED.union(foreign_hooks.derived_weights(module))
            yield Table((name,), fields, ignored)
            for key in (*HOOK_TABLES, *HOOK_FLAGS):  # hooks are shared with the replicas, and so is what they hold
                yield Table((name, key), fields[key])
            for key, value in fields.items():
                if key not in ignored:
                    yield from self._below((name, key), value)

    def _below(self, start: Path, value: Any) -> Iterator[Table]:
        for path, node in trees.walk(value, start, _is_copied, self._seen):
            if formats.is_weight(node):
                self.tensors[path] = node
                if isinstance(node, Tensor):  # bitsandbytes moves its scales from the weight to the layer in a call
                    yield Table(path, vars(node))
            elif isinstance(node, threading.local):
                self.thread_locals.append(node)
            elif id(node) not in self._seen and _is_copied(path, node):
                yield from (Table(path, live) for live in tables_in(node))

    def is_current(self) -> bool:
        """Whether the same objects are held, over the same memory. Their values may have been edited."""
        if list(map(type, self.modules.values())) != self._classes or not self._snapshot.is_current():
            return False
        return formats.addresses(self._inner_tensors) == self._addresses

    def restore(self) -> None:
        """Put back what was assigned. Edited values stay as they are."""
        self._snapshot.restore()


def _is_copied(path: Path, node: Any) -> bool:
    """Whether a replica has its own copy of what an object holds."""
    return not (
        formats.is_weight(node) or isinstance(node, threading.local) or trees.is_service(node) or is_generator(node)
    )


def is_generator(node: Any) -> bool:
    if isinstance(node, (torch.Generator, random.Random)):
        return not isinstance(node, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(node, (numpy.Generator, numpy.RandomState))


def plain_tensors(value: Any) -> list[Tensor]:
    return [
        formats.bare(inner_tensor)
        for inner_tensor in formats.inner_tensors(value)
        if inner_tensor.layout is torch.strided
    ]


def can_reflect(forward: Any) -> bool:
    """Whether a replaced forward can be given a twin. A closure would go on using the model's own module."""
    is_bound = isinstance(forward, types.MethodType) and isinstance(forward.__self__, nn.Module)
    wraps_a_module = isinstance(getattr(forward, "__wrapped__", None), nn.Module)
    return is_bound or wraps_a_module or isinstance(forward, functools.partial) or _is_compiled(forward)


def _is_compiled(node: Any) -> bool:
    return isinstance(node, types.FunctionType) and torch_compat.original_of(node) is not None


class ReplicaTree:
    """A twin of each module. torch's ``replicate`` would copy the weights, and keep methods bound to the original."""

    def __init__(self, model: nn.Module) -> None:
        self._root = model
        self.of: dict[nn.Module, nn.Module] = {}  # each module's twin
        self._copies: dict[int, Any] = {}  # by the id of the original, so that what the model shares stays shared
        self._compiled: dict[Any, Any] = {}
        self.follow()

    def follow(self) -> None:
        """Make every twin anew from its module, so that nothing of an earlier call is left. Twins keep our hooks."""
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
        # A replaced forward comes last, since it refers to what the other attributes hold.
        for name in sorted(fields, key="forward".__eq__):
            if name not in MODULE_FIELDS or name in ("_modules", "_compiled_call_impl"):
                fields[name] = self._reflect(fields[name])
            elif name in ("_parameters", "_buffers") or name not in twin:
                fields[name] = OrderedDict() if name in HOOK_TABLES else copy.copy(fields[name])
            elif name != "training":
                fields[name] = twin[name]
        for name in twin.keys() - fields.keys():
            del twin[name]
        twin.update(fields)
        for table in HOOK_TABLES:
            if twin[table] or vars(module)[table]:
                self._fill_hooks(module, twin, table)

    def _fill_hooks(self, module: nn.Module, twin: dict[str, Any], table: str) -> None:
        """Give a twin the user's hooks, in the model's order. Those on the root see the whole call instead."""
        own = [(key, hook) for key, hook in twin[table].items() if ours(hook)]
        hooks = []
        for key, hook in vars(module)[table].items():
            if not ours(hook):
                if module is not self._root or not own:
                    hooks.append((key, self._reflect_code(hook)))
            elif alike := [item for item in own if is_inner(item[1]) == is_inner(hook) and item not in hooks]:
                hooks.append(alike[0])
        twin[table].clear()
        twin[table].update([*hooks, *own])
        for flags in HOOK_FLAGS:
            twin[flags].update(vars(module)[flags])

    def _reflect(self, node: Any, depth: int = 0) -> Any:
        """Return a twin's version of a value: containers are copied, modules become twins, and tensors are shared."""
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
            items = [self._reflect(item, depth + 1) for item in node]
            return node if all(new is old for new, old in zip(items, node)) else trees.tuple_like(node, items)
        duplicate = self._copies[id(node)] = trees.remade(node, {})
        for key, child in trees.children(node):
            if (new := self._reflect(child, depth + 1)) is not child:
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
