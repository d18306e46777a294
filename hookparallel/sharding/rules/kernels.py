"""Other libraries' fused operators, and the way for a pack to describe its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...errors import HookParallelError, quoted
from ...utils import torch_compat
from ..steps import Rule, Signature, Step
from .table import RULES, RuleEntry, Seeding


def _broadcasting(core: Mapping[str, int]) -> Rule:
    """Return a rule whose named arguments broadcast on all but their last so many axes, as in a generalized ufunc."""
    first = next(iter(core.values()))

    def rule(given: Signature) -> Step | None:
        cores = {given.op.positions[name]: axes for name, axes in core.items() if name in given.op.positions}
        if given.lead not in cores or (leading := given.axis + cores[given.lead]) >= 0:
            return None
        return given.each({index: leading - axes for index, axes in cores.items()}, leading - first)

    return rule


def _register(name: str, core: Mapping[str, int], seeding: Seeding = "hidden") -> None:
    RULES[name] = RuleEntry(_broadcasting(core), seeding, 0, next(iter(core.values())))


def register_split_rule(operator: Any, core_axes: Mapping[str, int]) -> None:
    """Say that a ``torch.library`` operator treats each token by itself, so that a split runs it on every card.

    Without a rule its operands are gathered, which is right but slow. A rule is trusted, not checked. Register it
    before the first split call.

    Args:
        operator: The operator, like ``torch.ops.pack.rope``.
        core_axes: For each argument that has tokens, how many of its last axes the kernel needs whole, like
            ``{"x": 1, "table": 2}``. The axes before those broadcast. Weights and the like are given whole.
            Each result has the axes of the first one named, and the operator may write to any that are named.
    """
    overload = getattr(operator, "default", operator)
    overload = getattr(overload, "_opoverload", overload)  # as ``torch.library.custom_op`` returns it
    if not isinstance(overload, torch_compat.OPERATORS[0]) or overload.namespace == "aten":
        raise HookParallelError(
            f"register_split_rule takes an operator made with torch.library, like torch.ops.pack.rope; "
            f"got {quoted(operator)}."
        )
    schema = torch_compat.schema_of(overload)
    tensors = [each.name for each in schema.arguments if "Tensor" in str(each.type) and not each.kwarg_only]
    is_valid = isinstance(core_axes, Mapping) and all(type(axes) is int and axes >= 0 for axes in core_axes.values())
    if not (is_valid and core_axes and set(core_axes) <= set(tensors)):
        raise HookParallelError(
            f"core_axes is {quoted(core_axes)}. Give a number of axes for some of the tensors of {schema.name}: "
            f"{', '.join(tensors)}."
        )
    positions = [each.name for each in schema.arguments]
    name, axes = next(iter(core_axes.items()))
    RULES[schema.name] = RuleEntry(_broadcasting(dict(core_axes)), "product", positions.index(name), axes)


# A rotary table has a 2 x 2 matrix for each pair of channels.
_ROTARY = {"x": 1, "xq": 1, "xk": 1, "q": 1, "k": 1, "freqs_cis": 3}
for _name in [
    f"{kind}_rope{half}{count}{in_place}"
    for kind in ("apply", "rms")
    for half in ("", "_split_half")
    for count in ("", "1")
    for in_place in ("", "_")
]:
    _register(f"comfy_kitchen::{_name}", _ROTARY)
for _name in ("adaln", "rms_adaln"):
    _register(f"comfy_kitchen::{_name}", {"x": 1, "scale": 1, "shift": 1})
for _name in ("quantize_fp8", "dequantize_fp8", "quantize_int8_rowwise"):
    _register(f"comfy_kitchen::{_name}", {"x": 1}, "product")
for _name in ("lora_bypass", "loha_bypass", "lokr_bypass"):
    _register(f"comfy_kitchen::{_name}", {"x": 1, "base": 1}, "layer")
_register("comfy_kitchen::int8_linear", {"x": 1, "residual": 1, "residual_scale": 1}, "layer")
_register("comfy_kitchen::gemv_awq_w4a16", {"x": 1}, "layer")
_register("hookparallel::packed_linear", {"x": 1}, "layer")
_register("bitsandbytes::gemm_4bit", {"A": 1}, "layer")
