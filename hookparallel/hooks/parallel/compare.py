"""Whether a split result is the unsplit one, up to rounding."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...devices import backend
from ...utils import trees

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_TF32 = 2e-3
QUANTIZED = 0.1  # where activations are rounded to 8 bits or fewer, by scales that each card takes from its own share


def tolerance(dtypes: Iterable[torch.dtype], computing: Iterable[torch.device]) -> float:
    """The relative error that the coarsest arithmetic in a call explains."""
    found = [_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES]
    for device in computing:
        if torch.is_autocast_enabled(device.type):
            found.append(_TOLERANCES[torch.get_autocast_dtype(device.type)])
        if backend.may_round_float32(device):
            found.append(_TF32)
    return max(found, default=_TOLERANCES[torch.float32])


def between(computing: Iterable[torch.device]) -> float:
    """The error between devices that did the very same arithmetic. Cards of one kind have none."""
    return 0 if len({backend.label(device) for device in computing}) == 1 else _TOLERANCES[torch.float32]


def difference(expected: Any, actual: Any, allowed: float) -> str | None:
    """The first difference in words, or None. If no error is ``allowed``, not even the dtype's own is."""
    wanted, found = list(trees.walk(expected)), list(trees.walk(actual))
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
