"""The doctor's tests: each mode that the cards allow, against the result of the unplaced model."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..api import install
from ..engine.report import Report
from ..errors import summary
from ..events import CATALOGUE
from ..hooks.parallel.compare import QUANTIZED
from ..placement.strategies.auto import Auto
from ..placement.strategies.offload import Offload
from ..placement.strategies.pipeline import Pipeline
from ..placement.strategies.replicate import Replicate, SequenceParallel
from ..placement.values import CPU, DISK
from . import sample
from .sample import PLAIN, Variant

PASSED, FAILED = "passed", "FAILED"
_KITCHEN = {"fp8": "TensorCoreFP8Layout", "nvfp4": "TensorCoreNVFP4Layout", "int8": "TensorWiseINT8Layout"}
# Each package's module and function, and whether that takes heads before tokens.
_ATTENTION = {
    "SageAttention": ("sageattention", "sageattn", True),
    "FlashAttention": ("flash_attn", "flash_attn_func", False),
    "xFormers": ("xformers.ops", "memory_efficient_attention", False),
}


def run(cards: list[str]) -> dict[str, str]:
    """Each outcome starts with "passed", "FAILED" or "skipped"."""
    primary = cards[0] if cards else CPU
    expected = functools.cache(lambda: sample.plain_result(PLAIN, primary))
    tests: dict[str, Callable[[], str | None]] = {
        mode: functools.partial(_try_mode, strategy, expected, PLAIN) for mode, strategy in _modes(cards, PLAIN).items()
    }
    if cards:
        budget = sample.weight_bytes(sample.build())
        tests["a job that shares one card"] = functools.partial(_try_job, Auto({primary: budget, CPU: "*"}), primary)
    tests["a job under auto"] = functools.partial(_try_job, "auto", primary)
    outcomes = {name: _outcome(test) for name, test in tests.items()}
    for name, variant in _variants().items() if cards else ():
        outcomes[name] = _variant_outcome(variant, cards[:2])
    return outcomes


def _modes(cards: list[str], variant: Variant) -> dict[str, object]:
    primary, budget = cards[0] if cards else CPU, sample.weight_bytes(sample.build(variant)) // 3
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
            results.append(sample.plain_result(variant, card))
        except Exception as error:
            return f"skipped: it fails on {card} without hookparallel too ({summary(error)})"
    for mode, strategy in _modes(cards, variant).items():
        if (outcome := _outcome(functools.partial(_try_mode, strategy, lambda: results[0], variant))) != PASSED:
            return f"{outcome} ({mode})"
    return PASSED


def _try_mode(strategy: object, expected: Callable[[], torch.Tensor], variant: Variant) -> str | None:
    from_disk = isinstance(strategy, Offload) and DISK in strategy.device_names()
    problem, _, report = sample.check(strategy, expected(), variant, from_disk)
    return problem or _refusal(report) or _idle_device(report)


@torch.no_grad()
def _try_job(placement: object, primary: str) -> str | None:
    """Three models take turns, run after run."""
    sizes = {"encoder": 6, "denoiser": 12, "decoder": 2}

    def run_job(models: dict[str, torch.nn.Module]) -> torch.Tensor:
        x = sample.tokens(PLAIN, primary)
        for name in ("encoder", "denoiser", "denoiser", "decoder"):
            x = models[name](x)
        return x

    expected = run_job({name: sample.build(blocks=blocks).to(primary) for name, blocks in sizes.items()})
    models = {name: sample.build(blocks=blocks) for name, blocks in sizes.items()}
    with install(models, placement) as installation:
        problems = [sample.difference(expected, run_job(models)) for _ in range(3)]
        return next(filter(None, problems), None) or _refusal(installation.report())


def _refusal(report: Report) -> str | None:
    for warning in report["warnings"]:
        if CATALOGUE[warning["event"]].refusable and warning["event"] != "card_lacks_feature":
            return warning["message"]
    return None


def _idle_device(report: Report) -> str | None:
    """A right result proves nothing about a card that took no part in it."""
    for name, row in report["devices"].items():
        if report["split_by"] and not row["share"]:
            return f"{name} computed no share"
        stores = "offload" in report["mode"] and (row["weight_bytes"] or row["buffer_bytes"])
        if not (row["block_calls"] or stores):
            return f"{name} was idle"
    return None


def _variants() -> dict[str, Variant]:
    """The weight formats and attention kernels to try, as far as they are installed."""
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
