"""Whether a split result is the unsplit one, up to rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import devices, trees

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_TF32 = 2e-3


def tolerance(dtypes: Iterable[torch.dtype], computing: Iterable[torch.device]) -> float:
    """The relative error that the coarsest arithmetic in a call explains."""
    found = [_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES]
    for device in computing:
        if torch.is_autocast_enabled(device.type):
            found.append(_TOLERANCES[torch.get_autocast_dtype(device.type)])
        if devices.may_round_float32(device):
            found.append(_TF32)
    return max(found, default=_TOLERANCES[torch.float32])


def difference(expected: Any, actual: Any, allowed: float) -> str | None:
    """The first difference in words, or None."""
    wanted, found = list(trees.walk(expected)), list(trees.walk(actual))
    if [path for path, _ in wanted] != [path for path, _ in found]:
        return "the result has another structure"
    for (path, want), (_, got) in zip(wanted, found):
        name = trees.dotted(("the result", *path))
        if isinstance(want, Tensor):
            if not isinstance(got, Tensor) or got.shape != want.shape:
                return f"{name} has another shape"
            error = _relative_error(want, got)
            if not error <= max(allowed, _TOLERANCES.get(want.dtype, 0)):
                return f"{name} differs by {error:.1e} of its size"
        elif isinstance(want, (str, int, float, torch.Size)) and not _same_value(want, got, allowed):
            return f"{name} differs"
    return None


def _same_value(want: object, got: Any, allowed: float) -> bool:
    return (
        math.isclose(want, got, rel_tol=allowed) if isinstance(want, float) and isinstance(got, float) else want == got
    )


def _relative_error(want: Tensor, got: Tensor) -> float:
    want, got = want.detach().cpu(), got.detach().cpu()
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
