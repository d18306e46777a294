"""A small model that needs no download, and the tests of each mode on it, for ``demo`` and ``doctor``."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import importlib.util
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
from ..errors import summary
from ..events import CATALOGUE
from ..hooks.parallel.replicas import vouching
from ..hooks.parallel.replicas.vouching import QUANTIZED
from ..model.index import TensorIndex
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.strategies.pipeline import Offload, Pipeline
from ..placement.strategies.replicate import Replicate, SequenceParallel
from ..placement.values import CPU, DISK
from ..sharding.entry import attend_in_parts
from ..sharding.rules.attention import Kernel
from ..utils.sizes import readable
from .result import Result

_HEAD_WIDTH = 64
_BLOCKS = 12
PASSED = "passed"
FAILED = "FAILED"
_KITCHEN = {"fp8": "TensorCoreFP8Layout", "nvfp4": "TensorCoreNVFP4Layout", "int8": "TensorWiseINT8Layout"}
# Each package's module and function, and whether that takes heads before tokens.
_ATTENTION = {
    "SageAttention": ("sageattention", "sageattn", True),
    "FlashAttention": ("flash_attn", "flash_attn_func", False),
    "xFormers": ("xformers.ops", "memory_efficient_attention", False),
}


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
        width = variant.width
        self.attention = variant.attention
        self.norm = nn.LayerNorm(width, dtype=variant.dtype)
        self.qkv = variant.linear(width, 3 * width)
        self.out = variant.linear(width, width)
        self.up = variant.linear(width, 4 * width)
        self.down = variant.linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = attend_in_parts(self.attention, query, key, value, None)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class SampleTransformer(nn.Module):
    """A stack of blocks, each an attention and a feed-forward network."""

    def __init__(self, variant: Variant = PLAIN, blocks: int = _BLOCKS) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(variant) for _ in range(blocks))
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def build(variant: Variant = PLAIN, blocks: int = _BLOCKS) -> nn.Module:
    """Build the transformer, with the same weights every time."""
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
    """Run the model placed. Return how its output differs, if it does; whether it has the same bits; and the report."""
    model = build(variant)
    x = tokens(variant, str(expected.device))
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
    allowed = max(variant.tolerance, vouching.tolerance([expected.dtype], [expected.device]))
    return vouching.difference(expected, output, allowed)


def demo(timeline: Path | None) -> Result:
    """Place the transformer on this machine's cards, or else stream it from disk, and check its output."""
    cards = backend.accelerators()
    total = weight_bytes(build())
    primary = cards[0] if cards else CPU
    budget = total // 3
    strategy: Strategy
    if len(cards) > 1:
        strategy = Pipeline(dict.fromkeys(cards[:4], 1))
        how = f"as a pipeline over {', '.join(cards[:4])}"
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


def run(cards: list[str]) -> dict[str, str]:
    """Run every self-test that these cards allow. Each outcome starts with "passed", "FAILED" or "skipped"."""
    primary = cards[0] if cards else CPU
    expected = functools.cache(lambda: plain_result(PLAIN, primary))
    tests: dict[str, Callable[[], str | None]] = {
        mode: functools.partial(_try_mode, strategy, expected, PLAIN) for mode, strategy in _modes(cards, PLAIN).items()
    }
    if cards:
        budget = weight_bytes(build())
        tests["a job that shares one card"] = functools.partial(_try_job, Auto({primary: budget, CPU: "*"}), primary)
    tests["a job under auto"] = functools.partial(_try_job, "auto", primary)
    outcomes = {name: _outcome(test) for name, test in tests.items()}
    for name, variant in _variants().items() if cards else ():
        outcomes[name] = _variant_outcome(variant, cards[:2])
    return outcomes


def _modes(cards: list[str], variant: Variant) -> dict[str, object]:
    primary = cards[0] if cards else CPU
    budget = weight_bytes(build(variant)) // 3
    modes: dict[str, object] = {}
    if variant is PLAIN:
        modes["stream from disk"] = Offload(primary, {primary: budget, DISK: "*"})
    if cards:
        modes["stream from RAM"] = Offload(primary, {primary: budget, CPU: "*"})
    if variant is PLAIN or variant.attention is not PLAIN.attention:
        modes["token slices"] = SequenceParallel({primary: 1}, slices=4)
    for other in cards[1:] or ([CPU] if cards and variant is PLAIN else []):
        shares = {primary: 1, other: 1}
        modes[f"pipeline with {other}"] = Pipeline(shares)
        modes[f"batch split with {other}"] = Replicate(shares)
        modes[f"token split with {other}"] = SequenceParallel(shares)
        if other != CPU:
            modes[f"interleaved pipeline with {other}"] = Pipeline(shares, micro_batches=2)
            modes[f"donor {other}"] = Offload(primary, {primary: budget, other: "*"})
    return modes


def _outcome(test: Callable[[], str | None]) -> str:
    try:
        problem = test()
    except Exception as error:
        problem = summary(error)
    return f"{FAILED}: {problem}" if problem else PASSED


def _variant_outcome(variant: Variant, cards: list[str]) -> str:
    results = []
    for card in cards:
        try:
            results.append(plain_result(variant, card))
        except Exception as error:
            return f"skipped: it fails on {card} without hookparallel too ({summary(error)})"
    for mode, strategy in _modes(cards, variant).items():
        if (outcome := _outcome(functools.partial(_try_mode, strategy, lambda: results[0], variant))) != PASSED:
            return f"{outcome} ({mode})"
    return PASSED


def _try_mode(strategy: object, expected: Callable[[], torch.Tensor], variant: Variant) -> str | None:
    from_disk = isinstance(strategy, Offload) and DISK in strategy.device_names()
    problem, _, report = check(strategy, expected(), variant, from_disk)
    return problem or _refusal(report) or _idle_device(report)


@torch.no_grad()
def _try_job(placement: object, primary: str) -> str | None:
    """Let three models take turns, run after run, and return the first problem, if any."""
    sizes = {"encoder": 6, "denoiser": 12, "decoder": 2}

    def run_job(models: dict[str, torch.nn.Module]) -> torch.Tensor:
        x = tokens(PLAIN, primary)
        for name in ("encoder", "denoiser", "denoiser", "decoder"):
            x = models[name](x)
        return x

    expected = run_job({name: build(blocks=blocks).to(primary) for name, blocks in sizes.items()})
    models = {name: build(blocks=blocks) for name, blocks in sizes.items()}
    with install(models, placement) as installation:
        problems = [difference(expected, run_job(models)) for _ in range(3)]
        return next(filter(None, problems), None) or _refusal(installation.report())


def _refusal(report: Report) -> str | None:
    for warning in report["warnings"]:
        if CATALOGUE[warning["event"]].refusable and warning["event"] != "card_lacks_feature":
            return warning["message"]
    return None


def _idle_device(report: Report) -> str | None:
    """Say which device took no part, if any did not. A right result proves nothing about such a card."""
    for name, row in report["devices"].items():
        if report["split_by"] and not row["share"]:
            return f"{name} computed no share"
        stores = "offload" in report["mode"] and (row["weight_bytes"] or row["buffer_bytes"])
        if not (row["block_calls"] or stores):
            return f"{name} was idle"
    return None


def _variants() -> dict[str, Variant]:
    """Return the weight formats and attention kernels to try, as far as they are installed."""
    found = {"int8 weights with scales": Variant(_ScaledLinear)}
    if importlib.util.find_spec("comfy_kitchen"):
        for name, layout in _KITCHEN.items():
            linear = functools.partial(_kitchen_linear, layout)
            found[f"comfy-kitchen {name}"] = Variant(linear, dtype=torch.float16, tolerance=QUANTIZED)
    for name, how in _ATTENTION.items():
        if importlib.util.find_spec(how[0].partition(".")[0]):
            found[name] = Variant(attention=functools.partial(_attend, *how), dtype=torch.float16)
    return found


class _ScaledLinear(nn.Module):
    """A linear layer with int8 weights, and a scale for each output."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8), requires_grad=False)
        self.weight_scale = nn.Parameter(torch.rand(outputs, 1) / 127 / inputs**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight * self.weight_scale)


def _kitchen_linear(layout: str, inputs: int, outputs: int) -> nn.Module:
    layer = nn.Linear(inputs, outputs, dtype=torch.float16)
    quantized = importlib.import_module("comfy_kitchen.tensor").QuantizedTensor.from_float(layer.weight.data, layout)
    layer.weight = nn.Parameter(quantized, requires_grad=False)
    return layer


def _attend(
    module: str, function: str, heads_first: bool, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    kernel = getattr(importlib.import_module(module), function)
    if heads_first:
        return kernel(query, key, value)
    return kernel(*(tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))).transpose(1, 2)
