"""Whether anyone vouches that replicas give a call's own result. When in doubt, nobody does."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import nn

from ....model import foreign_hooks
from ....model.batch_spec import BatchSpec
from ....placement import token_plans
from ....placement.rows import Split
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments
from ...registration import ours
from ..sharded import backends
from .state import is_generator
from .tree import can_reflect

_STOCK = ("torch", "diffusers", "peft", "comfy")  # the packages whose classes the table has been written for
_CASTING_HOOKS = {"layerwise_casting", "peft_input_autocast_disable"}


def is_users_own(split: Split, classes: Sequence[str]) -> bool:
    """Old placement files have the table's plan written out."""
    if split.kind == "batch":
        return split.per_row is not None
    return split.plan is not None and split.plan != token_plans.find(classes)


def vouched_split(split: Split, classes: Sequence[str]) -> Split | None:
    """The split with the ``per_row`` or the plan that replicas need, from the user or from the table."""
    if split.kind == "micro-batches" or split.slices != 1 or not split.replicas:
        return None
    if is_users_own(split, classes):
        return split
    if split.kind == "batch":
        per_row = token_plans.find_per_row(classes)
        return dataclasses.replace(split, per_row=per_row) if per_row else None
    plan = token_plans.find(classes)
    return dataclasses.replace(split, plan=plan) if plan else None


def can_replicate(model: nn.Module, split: Split, arguments: Arguments, batch_spec: BatchSpec) -> bool:
    """False for what no promise about rows or tokens covers: state that the threads would share, or cannot see."""
    shared = {name: value for name, value in arguments.items() if name not in (split.per_row or ())}
    has_a_generator = any(is_generator(node) for _, node in trees.walk(shared))
    return not (has_a_generator or batch_spec.has_tools(arguments) or any(map(_has_a_tool, model.modules())))


def _has_a_tool(module: nn.Module) -> bool:
    return "forward" in vars(module) and bool(foreign_hooks.step_cache(module) or not can_reflect(module.forward))


def is_stock(model: nn.Module, arguments: Arguments, batch_spec: BatchSpec) -> bool:
    """Whether nothing has patched or hooked the model, as far as anything shows. Hooks on the root see whole calls."""
    modules = list(model.modules())
    if torch_compat.global_hooks() or backends.diffusers_backends(modules) or not batch_spec.is_ordinary(arguments):
        return False
    hooks = [
        hook for each in modules[1:] for hook in (*each._forward_pre_hooks.values(), *each._forward_hooks.values())
    ]
    return all(map(ours, hooks)) and all(map(_is_stock_module, modules))


def _is_stock_module(module: nn.Module) -> bool:
    if not _CASTING_HOOKS.issuperset(foreign_hooks.diffusers_hooks(module)):
        return False
    if "forward" in vars(module) and not (torch_compat.is_compiled(module) or foreign_hooks.diffusers_hooks(module)):
        return False
    if isinstance(processor := getattr(module, "processor", None), nn.Module):  # it has layers, as an IP adapter does
        return False
    if hasattr(module, "in_features") and hasattr(module, "out_features"):  # anyone's linear layer
        return True
    homes = [type(module).__module__, getattr(type(module).forward, "__globals__", {}).get("__name__", "")]
    return all(home.partition(".")[0] in _STOCK for home in [*homes, *[type(processor).__module__] * bool(processor)])
