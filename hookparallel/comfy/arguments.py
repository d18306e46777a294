"""What ComfyUI passes to a diffusion model, for splitting its batch or its tokens."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..model.call_size import BatchSpec
from ..utils import trees
from ..utils.arguments import Arguments
from .attention import OVERRIDE, AttentionOverride

OPTIONS = "transformer_options"
WRAPPERS = "diffusion_model"  # the kind that runs inside the denoiser's forward
_PER_COND = ("cond_or_uncond", "uuids")
_UNUSUAL = ("ref_latents", "attention_mask", "control", "reference_latent", "ref_contexts")


class ComfyBatchSpec(BatchSpec):
    """ComfyUI's batch: a row for each cond and latent, by cond. The options describe those rows, and have none."""

    cuts_lists = False  # ``control`` and the reference latents are lists of batched tensors

    def __init__(self, declared: Sequence[str] | None, is_patched: bool) -> None:
        super().__init__(declared)
        self.is_patched = is_patched  # by another node, in a way that no argument shows

    def brings_code(self, arguments: Arguments) -> bool:
        options = arguments.get(OPTIONS) or {}
        has_patches = any(any(options.get(name, {}).values()) for name in ("patches", "patches_replace"))
        return self.is_patched or has_patches or not AttentionOverride(options.get(OVERRIDE)).is_dense

    def for_a_split(self, arguments: Arguments) -> Arguments | None:
        """Return the arguments with our attention override.

        Only a split gets it, since it switches off the kernels that a checkpoint names, and their early freeing.
        """
        if (options := arguments.get(OPTIONS)) is None:
            return None
        return {**arguments, OPTIONS: {**options, OVERRIDE: AttentionOverride(options.get(OVERRIDE))}}

    def data(self, arguments: Arguments) -> Iterator[tuple[trees.Path, Any]]:
        return ((path, node) for path, node in super().data(arguments) if path[0] != OPTIONS)

    def batch(self, arguments: Arguments) -> int:
        return next((len(node) for _, node in self.data(arguments) if isinstance(node, Tensor) and node.dim()), 1)

    def has_tools(self, arguments: Arguments) -> bool:
        options = arguments.get(OPTIONS) or {}
        wrappers = options.get("wrappers", {}).get(WRAPPERS, {})
        return any(wrappers.values()) or any(options.get("patches_replace", {}).values())

    def is_ordinary(self, arguments: Arguments) -> bool:
        return not (self.brings_code(arguments) or trees.tensors([arguments.get(name) for name in _UNUSUAL]))

    def describe(self, shard: Arguments, rows: slice, batch: int, swaps: trees.Swaps | None) -> None:
        options = shard.get(OPTIONS)
        if not options or not options.get(_PER_COND[0]) or batch % len(options[_PER_COND[0]]):
            return
        latents = batch // len(options[_PER_COND[0]])
        conds = [row // latents for row in range(rows.start, rows.stop)]
        # The lists can only describe groups of equal size, so a share that cuts a cond lists it more than once.
        size = math.gcd(*(len(list(run)) for _, run in itertools.groupby(conds)))
        shard[OPTIONS] = options = dict(options)
        for name in _PER_COND:
            if name in options:
                options[name] = [options[name][cond] for cond in conds[::size]]
        if isinstance(sigmas := options.get("sigmas"), Tensor) and sigmas.shape[:1] == (latents,):
            options["sigmas"] = sigmas.roll(-rows.start)[:size]
