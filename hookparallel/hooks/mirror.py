"""A replica's module tree, made without constructors: the same classes and resting weights, with state of its own."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import trees
from ..links import Links
from ..weights import formats
from ..weights.inventory import MODULE_FIELDS, Inventory
from ..weights.residence import same_bytes
from ..weights.watch import HOOK_TABLES
from .guard import Hook

_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")


class Mirror:
    def __init__(self, model: nn.Module) -> None:
        self._root = model
        self.tethered: set[nn.Module] = set()  # their forward was replaced by code that no twin can be given
        self.of: dict[nn.Module, nn.Module] = {module: object.__new__(type(module)) for module in model.modules()}
        for module, twin in self.of.items():
            fields = vars(twin)
            for name, value in vars(module).items():
                fields[name] = copy.copy(value) if name in MODULE_FIELDS and isinstance(value, (dict, set)) else value
            twin._modules.update({name: self.of[child] for name, child in module._modules.items() if child is not None})
            fields.update({name: OrderedDict() for name in HOOK_TABLES})
        for module in self.of:
            self.follow(module, vars(module).keys() - MODULE_FIELDS | {*HOOK_TABLES, "_compiled_call_impl"})

    def follow(self, module: nn.Module, names: Iterable[str]) -> None:
        """Give the twin the module's present value of these attributes."""
        twin = self.of[module]
        for name in names:
            if name in HOOK_TABLES:
                self._follow_hooks(module, name)
            elif name in vars(module) and (name not in MODULE_FIELDS or name in ("training", "_compiled_call_impl")):
                vars(twin)[name] = trees.rebuild(vars(module)[name], lambda _, node: self._reflect(node), fresh=True)
                if name == "forward" and twin.forward is module.forward:
                    self.tethered.add(module)
        if "forward" not in vars(module):
            self.tethered.discard(module)
            vars(twin).pop("forward", None)

    def _reflect(self, node: Any) -> Any:
        if isinstance(node, nn.Module):
            return self.of.get(node, node)
        if isinstance(node, types.MethodType) and isinstance(node.__self__, nn.Module):
            return types.MethodType(node.__func__, self._reflect(node.__self__))
        if isinstance(node, functools.partial):
            return functools.partial(self._reflect(node.func), *map(self._reflect, node.args), **node.keywords)
        if isinstance(node, types.FunctionType) and hasattr(node, "_torchdynamo_orig_callable"):
            # Compiled code is bound to the module that it was made for, so the twin's is made with the same settings.
            from torch._dynamo.eval_frame import _TorchDynamoContext

            original = self._reflect(node._torchdynamo_orig_callable)
            cells = (cell.cell_contents for cell in node.__closure__ or ())
            compiler = next((found for found in cells if isinstance(found, _TorchDynamoContext)), None)
            return compiler(original) if compiler else original
        if isinstance(node, types.FunctionType) and isinstance(inner := getattr(node, "__wrapped__", None), nn.Module):
            return self._reflect(inner).__call__
        return node

    def _follow_hooks(self, module: nn.Module, table: str) -> None:
        """The user's hooks run on each replica, with its modules, unless they are outside the root's split."""
        hooks = list(vars(module)[table].items())
        if module is self._root:
            inward = hooks[::-1] if table == "_forward_pre_hooks" else hooks
            inside = dict(itertools.takewhile(lambda item: not isinstance(item[1], Hook), inward))
            hooks = [item for item in hooks if item[0] in inside]
        twin = vars(self.of[module])
        ours = [item for item in twin[table].items() if isinstance(item[1], Hook)]
        theirs = [(key, self._reflect(hook)) for key, hook in hooks if not isinstance(hook, Hook)]
        cut = 1 if table == "_forward_pre_hooks" else len(ours) - 1  # just inside the lane's own hook
        twin[table].clear()
        twin[table].update([*ours[:cut], *theirs, *ours[cut:]])
        for flags in _HOOK_FLAGS:
            twin[flags].update(vars(module)[flags])


@contextlib.contextmanager
def preserving(model: nn.Module, links: Links) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Undo what a trial does to a model's attributes, caches and buffers. Yields each state tensor and its backup."""
    inventory = Inventory(model)
    slots = [slot for slots in inventory.slots.values() for slot in slots if not slot.streams]
    state = [formats.bare(carrier) for slot in slots for carrier in formats.carriers(slot.weight.value)]
    backups = [(tensor, links.move(tensor, tensor.device)) for tensor in state]
    holders = []
    for module in inventory.modules.values():
        own = {name: value for name, value in vars(module).items() if name not in MODULE_FIELDS}
        holders += [vars(module), module._buffers, *(node for path, node in trees.walk(own) if path)]
    holders = [trees.vars_of(node) if trees.kind_of(type(node)) is trees.OBJECT else node for node in holders]
    saved = [(node, copy.copy(node)) for node in holders if type(node) in (dict, OrderedDict, list)]
    try:
        yield backups
    finally:
        for node, before in saved:
            if isinstance(node, list):
                node[:] = before
            else:
                node.update(before)
                for added in node.keys() - before.keys():
                    del node[added]
        for tensor, backup in backups:
            if not same_bytes(tensor, backup):
                links.overwrite(backup, tensor)
