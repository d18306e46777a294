"""How a checkpoint is to be read: the user's options, checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import HookParallelError, quoted
from .comfy_quant import with_packed_weights
from .file import Source, is_wide_float
from .keys import Rename, below, renamed, suffixes
from .source import Checkpoint

QUANTIZE = ("int8", "fp8")


@dataclass(frozen=True)
class LoadOptions:
    """A load's options. See ``install`` for the first five. In a job, ``dtype`` and ``quantize`` may be dicts."""

    dtype: Any = None
    variant: str | None = None
    rename: Rename | None = None
    prefix: str | None = None
    quantize: Any = None
    for_converter: Mapping[str, Any] = field(default_factory=dict)  # of diffusers' single files
    is_component: bool = False  # of a job

    def __post_init__(self) -> None:
        for name, text in (("variant", self.variant), ("prefix", self.prefix)):
            if not isinstance(text, str | None):
                raise HookParallelError(f"{name} is {quoted(text)}. Give text, or leave it out.")
        for kind in self.quantize.values() if isinstance(self.quantize, Mapping) else [self.quantize]:
            if kind not in (None, *QUANTIZE):
                raise HookParallelError(f"quantize is {quoted(kind)}. Give 'int8' or 'fp8', or leave it out.")

    def require_names(self, names: Collection[str]) -> None:
        """Raise if ``quantize`` names a model that is not among a job's ``names``. A single model has none."""
        if isinstance(self.quantize, Mapping) and (unknown := [name for name in self.quantize if name not in names]):
            fix = f"The models are {', '.join(names)}." if names else "For one model, give 'int8' or 'fp8'."
            raise HookParallelError(f"quantize names {quoted(unknown[0])}. {fix}")

    def for_component(self, name: str, has_variant: bool, default: torch.dtype | None = None) -> LoadOptions:
        dtype = (
            self.dtype.get(name, self.dtype.get("default", default)) if isinstance(self.dtype, Mapping) else self.dtype
        )
        is_named = isinstance(self.quantize, Mapping)
        quantize = self.quantize.get(name) if is_named else self.quantize
        variant = self.variant if has_variant else None
        return dataclasses.replace(self, dtype=dtype, variant=variant, quantize=quantize, is_component=not is_named)

    def sources(
        self,
        checkpoint: Checkpoint,
        keeps_fp8: bool,
        known: Collection[str] = (),
        otherwise: torch.dtype = torch.bfloat16,
    ) -> dict[str, Source]:
        """Return the tensors by their new names. A quantized one is packed unless its scale's name is ``known``."""
        named = below(renamed(checkpoint.sources, self.rename), self.prefix or "")
        wanted = {key for source in named.values() for key in source.keys}
        raw = {
            key
            for name, source in named.items()
            if any(rest in known for rest in suffixes(name))
            for key in source.keys
        }
        packed = with_packed_weights(checkpoint, wanted, raw, keeps_fp8, otherwise)
        return {name: packed[source.keys[0]] for name, source in named.items() if source.keys[0] in packed}


def parse_dtype(dtype: object) -> torch.dtype | None:
    """Return the dtype that a user has named, or None for "auto", which leaves the choice to the checkpoint."""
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
