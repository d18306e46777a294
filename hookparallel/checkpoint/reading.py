"""A checkpoint under a model's own names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import HookParallelError, quoted
from ..placement.rows import Diagnostic
from .file import Source


@dataclass
class Reading:
    sources: dict[str, Source]
    constants: dict[str, Tensor] = field(default_factory=dict)  # what is never saved, as the model's library builds it
    made_up: dict[str, Source] = field(default_factory=dict)  # what the library gives to keys that are missing
    has_dtypes: bool = False  # the library has chosen them
    ties: dict[str, str] = field(default_factory=dict)  # the parameters that it ties, each to the first of its group
    attributes: dict[str, Any] = field(default_factory=dict)  # what it notes on a model as it loads
    surplus: list[str] = field(default_factory=list)  # more keys that it has no place for, as it names them
    notes: list[Diagnostic] = field(default_factory=list)


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def usual_dtype(sources: Iterable[Source]) -> torch.dtype:
    """The one that a model with these weights most likely computes in."""
    sizes: Counter[torch.dtype] = Counter()
    for source in sources:
        if is_wide_float(source.dtype):
            sizes[source.dtype] += source.nbytes // source.dtype.itemsize
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def parse_dtype(dtype: object) -> torch.dtype | None:
    """None for "auto", which leaves the choice to the checkpoint."""
    if dtype is None or dtype == "auto":
        return None
    short = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
    name = str(dtype).strip().lower().removeprefix("torch.")
    found = vars(torch).get(short.get(name, name))
    if not (isinstance(found, torch.dtype) and is_wide_float(found)):
        raise HookParallelError(
            f"dtype is {quoted(dtype)}. Give torch.bfloat16, torch.float16, torch.float32 or 'auto'."
        )
    return found
