"""The small transformer that ``demo`` and ``doctor`` run, a check of it under a placement, and ``demo`` itself."""

from __future__ import annotations

import contextlib
import gc
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from ..api import install
from ..devices import backend
from ..engine.report import Report
from ..hooks.parallel import compare
from ..model.index import TensorIndex
from ..placement.strategies.base import Strategy
from ..placement.strategies.offload import Offload
from ..placement.strategies.pipeline import Pipeline
from ..placement.values import CPU, DISK
from ..sharding.entry import attend_in_parts
from ..sharding.rules.attention import Kernel
from ..utils.sizes import readable
from .result import Result

_HEAD_WIDTH, _BLOCKS = 64, 12


@dataclass(frozen=True)
class Variant:
    """What the transformer is made of."""

    linear: Callable[[int, int], nn.Module] = nn.Linear
    attention: Kernel = functional.scaled_dot_product_attention
    dtype: torch.dtype = torch.float32
    width: int = 128
    tolerance: float = 0.0  # for a variant that rounds more coarsely than its dtype


PLAIN = Variant()


class _Block(nn.Module):
    def __init__(self, variant: Variant) -> None:
        super().__init__()
        width, self.attention = variant.width, variant.attention
        self.norm = nn.LayerNorm(width, dtype=variant.dtype)
        self.qkv, self.out = variant.linear(width, 3 * width), variant.linear(width, width)
        self.up, self.down = variant.linear(width, 4 * width), variant.linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = attend_in_parts(self.attention, query, key, value, None)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class SampleTransformer(nn.Module):
    def __init__(self, variant: Variant = PLAIN, blocks: int = _BLOCKS) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(variant) for _ in range(blocks))
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def build(variant: Variant = PLAIN, blocks: int = _BLOCKS) -> nn.Module:
    """The same weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = SampleTransformer(variant, blocks)
    return model.to(variant.dtype) if variant.linear is nn.Linear else model


def tokens(variant: Variant, device: str, batch: int = 2, count: int = 64) -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randn(batch, count, variant.width, generator=generator).to(device, variant.dtype)


def weight_bytes(model: nn.Module) -> int:
    return sum(TensorIndex(model).bytes_by_device().values())


@torch.no_grad()
def plain_result(variant: Variant, device: str) -> Tensor:
    return build(variant).to(device)(tokens(variant, device))


@torch.no_grad()
def check(
    placement: object,
    expected: Tensor,
    variant: Variant = PLAIN,
    from_disk: bool = False,
    timeline: Path | None = None,
) -> tuple[str | None, bool, Report]:
    """How the output differs from the unplaced model's, if it does; whether it has the same bits; and the report."""
    model, x = build(variant), tokens(variant, str(expected.device))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        weights = Path(folder, "sample.safetensors") if from_disk else None
        if weights:
            save_file(model.state_dict(), weights)
            model.to("meta")
        with install(model, placement, weights=weights) as installation:
            model(x)
            with installation.timeline(timeline) if timeline else contextlib.nullcontext():
                output = model(x)
            report = installation.report()
        del model, installation
        gc.collect()  # Windows cannot delete a file that is still mapped
    return difference(expected, output, variant), torch.equal(output, expected), report


def difference(expected: Tensor, output: Tensor, variant: Variant = PLAIN) -> str | None:
    allowed = max(variant.tolerance, compare.tolerance([expected.dtype], [expected.device]))
    return compare.difference(expected, output, allowed)


def demo(timeline: Path | None) -> Result:
    """Place the transformer on this machine's cards, or else stream it from disk, and check its output."""
    cards, total = backend.accelerators(), weight_bytes(build())
    primary, budget = cards[0] if cards else CPU, total // 3
    strategy: Strategy
    if len(cards) > 1:
        strategy, how = Pipeline(dict.fromkeys(cards[:4], 1)), f"as a pipeline over {', '.join(cards[:4])}"
    else:
        store = CPU if cards else DISK
        strategy = Offload(primary, {primary: budget, store: "*"})
        how = f"with {readable(budget)} on {primary}, streaming from {store}"
    expected = plain_result(PLAIN, primary)
    problem, same_bits, report = check(strategy, expected, from_disk=not cards, timeline=timeline)
    verdict = (
        f"is WRONG: {problem}"
        if problem
        else f"matches the unplaced model {'bit for bit' if same_bits else 'up to rounding'}"
    )
    text = f"Ran a {readable(total)} transformer {how}.\n\n{report}\n\nThe output {verdict}."
    return Result(text, {"matches": not problem, "same_bits": same_bits, "report": report}, ok=not problem)
