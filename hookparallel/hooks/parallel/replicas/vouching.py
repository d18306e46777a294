"""Whether anyone vouches that replicas give a call's own result, and comparing that result where a user does."""

from __future__ import annotations

import dataclasses
import enum
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....devices import backend
from ....model import foreign_hooks
from ....model.call_size import BatchSpec
from ....model.clone import can_reflect, is_generator
from ....placement import token_plans
from ....placement.plan import Split
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments
from ...registration import ours
from ..sharded import modes

_STOCK = ("torch", "diffusers", "peft", "comfy")  # the packages whose classes the table has been written for
_CASTING_HOOKS = {"layerwise_casting", "peft_input_autocast_disable"}
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_TF32 = 2e-3
QUANTIZED = 0.1  # where activations are rounded to 8 bits or fewer, by scales that each card takes from its own share


def is_users_own(split: Split, classes: Sequence[str]) -> bool:
    """Whether the user wrote the ``per_row`` or the plan. Old placement files have the table's plan written out."""
    if split.kind == "batch":
        return split.per_row is not None
    return split.plan is not None and split.plan != token_plans.find(classes)


def vouched_split(split: Split, classes: Sequence[str]) -> Split | None:
    """Return the split with the ``per_row`` or the plan that replicas need, from the user or the table, or None."""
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
    """Whether no state would be shared by the threads or hidden from them. No promise on rows or tokens covers that."""
    shared = {name: value for name, value in arguments.items() if name not in (split.per_row or ())}
    has_a_generator = any(is_generator(node) for _, node in trees.walk(shared))
    return not (has_a_generator or batch_spec.has_tools(arguments) or any(map(_has_a_tool, model.modules())))


def _has_a_tool(module: nn.Module) -> bool:
    return "forward" in vars(module) and bool(foreign_hooks.step_cache(module) or not can_reflect(module.forward))


def is_stock(model: nn.Module, arguments: Arguments, batch_spec: BatchSpec) -> bool:
    """Whether nothing has patched or hooked the model, as far as anything shows. Hooks on the root see whole calls."""
    modules = list(model.modules())
    if torch_compat.global_hooks() or modes.diffusers_backends(modules) or not batch_spec.is_ordinary(arguments):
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


def tolerance(dtypes: Iterable[torch.dtype], computing: Iterable[torch.device]) -> float:
    """Return the relative error that the coarsest arithmetic in a call explains."""
    found = [_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES]
    for device in computing:
        if torch.is_autocast_enabled(device.type):
            found.append(_TOLERANCES[torch.get_autocast_dtype(device.type)])
        if backend.may_round_float32(device):
            found.append(_TF32)
    return max(found, default=_TOLERANCES[torch.float32])


def between(computing: Iterable[torch.device]) -> float:
    """Return the error allowed between devices that did the very same arithmetic. Cards of one kind have none."""
    return 0 if len({backend.label(device) for device in computing}) == 1 else _TOLERANCES[torch.float32]


def difference(expected: Any, actual: Any, allowed: float) -> str | None:
    """Describe the first difference, or return None. If no error is ``allowed``, not even the dtype's own is."""
    wanted = list(trees.walk(expected))
    found = list(trees.walk(actual))
    if [path for path, _ in wanted] != [path for path, _ in found]:
        return "the result has another structure"
    for (path, want), (_, got) in zip(wanted, found):
        name = trees.dotted(("the result", *path))
        if isinstance(want, Tensor):
            if not isinstance(got, Tensor) or got.shape != want.shape:
                return f"{name} has another shape"
            error = _relative_error(want, got)
            if not error <= (allowed and max(allowed, _TOLERANCES.get(want.dtype, 0))):
                return f"{name} differs by {error:.1e} of its size"
        elif not _same_value(want, got, allowed):
            return f"{name} differs"
    return None


def _same_value(want: Any, got: Any, allowed: float) -> bool:
    if isinstance(want, float) and isinstance(got, float):
        return math.isclose(want, got, rel_tol=allowed) or (math.isnan(want) and math.isnan(got))
    if type(want) is not type(got):
        return False
    if trees.is_flat_container(want):
        if isinstance(want, set) or want.dtype.kind != "f" or want.shape != got.shape:
            return trees.flat_value(want) == trees.flat_value(got)
        return difference(torch.tensor(want.copy()), torch.tensor(got.copy()), allowed) is None
    return not isinstance(want, (str, bytes, numbers.Number, enum.Enum, torch.Size)) or bool(want == got)


def _relative_error(want: Tensor, got: Tensor) -> float:
    want = want.detach().cpu()
    got = got.detach().cpu()
    if not (want.is_floating_point() or want.is_complex()):
        return 0.0 if torch.equal(want, got) else 1.0
    want, got = (
        tensor.to(torch.cfloat if want.is_complex() else torch.float64 if want.itemsize > 4 else torch.float32)
        for tensor in (want, got)
    )
    finite = want.isfinite()
    if not torch.equal(finite, got.isfinite()):
        return math.inf
    norm = torch.linalg.vector_norm
    return float(norm((got - want)[finite]) / norm(want[finite]).clamp_min(1e-30))
