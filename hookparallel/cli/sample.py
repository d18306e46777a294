"""The small transformer that ``demo`` and ``doctor`` run, and a check of it under a placement."""

from __future__ import annotations

import contextlib
import gc
import tempfile
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..api import install
from ..engine.report import Report
from ..hooks.parallel.verify import compare
from ..placement.token_plans import TokenBlocks, TokenPlan

_WIDTH, _HEADS, _BLOCKS = 128, 4, 12
TOKEN_PLAN = TokenPlan((TokenBlocks("blocks", "", ("x",)),))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block() for _ in range(_BLOCKS))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def weight_bytes() -> int:
    with torch.device("meta"):
        return sum(parameter.nbytes for parameter in _Transformer().parameters())


@torch.no_grad()
def check(
    placement: object, primary: str, from_disk: bool = False, timeline: Path | None = None
) -> tuple[str | None, bool, Report]:
    """How the output differs from the unplaced model's, if it does; whether it has the same bits; and the report."""
    model, x = _Transformer().eval(), torch.randn(2, 64, _WIDTH).to(primary)
    expected = model.to(primary)(x)
    model.cpu()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        weights = Path(folder, "sample.safetensors") if from_disk else None
        if weights:
            _save(model.state_dict(), weights)
            model.to("meta")
        with install(model, placement, weights=weights) as installation:
            model(x)
            with installation.timeline(timeline) if timeline else contextlib.nullcontext():
                output = model(x)
            report = installation.report()
        del model, installation
        gc.collect()  # Windows cannot delete a file that is still mapped
    allowed = compare.tolerance([x.dtype], [x.device])
    return compare.difference(expected, output, allowed), torch.equal(output, expected), report


def _save(state: dict[str, Tensor], path: Path) -> None:
    # safetensors.torch.save_file needs numpy, which nothing else here does.
    specs: dict[str, Any] = {
        key: safetensors.TensorSpec(dtype="float32", shape=list(t.shape), data_ptr=t.data_ptr(), data_len=t.nbytes)
        for key, t in state.items()
    }
    safetensors.serialize_file(specs, path)
