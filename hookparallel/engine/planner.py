"""From a model and a request to a checked placement. Nothing moves here."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import nn

from ..checkpoint.safetensors import Checkpoint, TensorInfo
from ..devices import backend
from ..devices.transfer import TransferEngine
from ..errors import HookParallelError, quoted
from ..events import Events
from ..hooks.context import Options
from ..memory import probe
from ..model import traits
from ..model.batch_spec import BatchSpec, size_of_call
from ..model.index import Region, TensorIndex
from ..placement.layout import Layout
from ..placement.machine import Machine
from ..placement.model_spec import ModelSpec
from ..placement.plan import Placement
from ..placement.printing import by_device
from ..placement.solver import validate
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.strategies.parse import as_strategy
from ..placement.strategies.sequence import SequenceParallel
from ..placement.values import DISK
from ..utils.fqn import display_name


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes many small objects, and the collections that they set off would be half of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def require_module(model: object) -> nn.Module:
    """The model itself, for one that torch.compile has wrapped."""
    if not isinstance(model, nn.Module):
        raise HookParallelError(
            f"A torch.nn.Module is needed, not {type(model).__name__}. For a pipeline pass its model, such as "
            "pipe.transformer; in ComfyUI use hookparallel.comfy.place."
        )
    return cast(nn.Module, model._orig_mod) if "_orig_mod" in model._modules else model


def refuse_other_offloaders(tensor_index: TensorIndex) -> None:
    for path, module in tensor_index.modules.items():
        if vars(module).get("_hf_hook") is not None:
            owner, fix = "accelerate", "accelerate.hooks.remove_hook_from_module(model, recurse=True)"
        elif any("offload" in name for name in traits.diffusers_hooks(module)):
            owner, fix = "diffusers' group offloading", "loading the model again without it"
        else:
            continue
        raise HookParallelError(
            f"The weights of {display_name(path)} are managed by {owner}. Remove that first, by {fix}."
        )


def adopt_dtypes(loading: Mapping[Region, TensorInfo]) -> None:
    """Weights keep the checkpoint's dtype, so that is what they are planned in."""
    for region, info in loading.items():
        if region.tensor.dtype != info.dtype:
            region.tensor = torch.empty(info.shape, dtype=info.dtype, device="meta")


def held_bytes(tensor_index: TensorIndex) -> Counter[str]:
    held: Counter[str] = Counter()
    for region in tensor_index.regions:
        if not region.tensor.is_meta:
            held[str(region.tensor.device)] += region.tensor.nbytes
    return held


class Planner:
    """Keeps the machine's measured speeds from one plan to the next."""

    def __init__(
        self, events: Events, transfers: TransferEngine, options: Options, pin: bool, described: Machine | None = None
    ) -> None:
        self._events, self._transfers, self._options, self._pin, self._described = (
            events,
            transfers,
            options,
            pin,
            described,
        )
        self.machine: Machine | None = None
        self._has_speeds = False

    def strategy(self, placement: object) -> Strategy:
        cards = self._described.cards if self._described else backend.accelerators()
        strategy = as_strategy(placement).resolve(cards)
        if isinstance(strategy, SequenceParallel) and not strategy.shares:
            strategy = copy.copy(strategy)
            strategy.shares = {cards[torch.accelerator.current_device_index()] if cards else "cpu": 1.0}
        if isinstance(strategy, Auto) and strategy._example is not None:
            example = strategy._example
            named = (
                example
                if isinstance(example, Mapping)
                else dict(enumerate(example if isinstance(example, tuple) else [example]))
            )
            batch, tokens = size_of_call(dict(named), BatchSpec())
            strategy = strategy.for_calls(
                dataclasses.replace(strategy.workload, batch=strategy.batch or batch, tokens=strategy.tokens or tokens)
            )
            strategy._example = None
        return strategy

    def plan(
        self,
        strategy: Strategy,
        tensor_index: TensorIndex,
        spec: ModelSpec,
        held: Mapping[str, int],
        checkpoint: Checkpoint | None,
        only_shown: bool = False,
    ) -> Placement:
        self.machine = machine = self._described or probe.read_memory(strategy.device_names(), held, self.machine)
        if strategy.needs_speeds and not (self._described or self._has_speeds):
            dtype = tensor_index.usual_dtype()
            self.machine = machine = probe.measure_speeds(
                machine, dtype, self._pin, checkpoint, self._transfers, self._events
            )
            self._has_speeds = True
        placement = strategy.build_plan(spec, machine)
        layout = Layout(spec, placement)
        remedied = {"plain fp8": self._options.widen_fp8, "attention": self._options.safe_attention}
        notes = [
            *placement.notes,
            *layout.notes,
            *validate.check_memory(layout, machine, only_shown and strategy.shown_if_overfull),
            *validate.check_features(spec, layout, machine, [need for need, asked in remedied.items() if asked]),
        ]
        for note in notes:
            self._events.emit(note.event, once=repr(note.fields), **note.fields)
        if found := placement.prediction:
            self._events.emit(
                "auto_chose", choice=found.choice, seconds=float(f"{found.seconds:.4g}"), bottleneck=found.bottleneck
            )
            for choice, reason in found.alternatives:
                self._events.emit("auto_rejected", choice=choice, reason=reason)
        self._events.emit("planned", mode=placement.mode, summary=by_device(layout.footprint))
        return placement


def require_sources(
    tensor_index: TensorIndex, placement: Placement, loading: Mapping[Region, TensorInfo], has_checkpoint: bool
) -> None:
    empty = next((region for region in tensor_index.regions if region.tensor.is_meta and region not in loading), None)
    if empty:
        raise HookParallelError(
            f"{quoted(empty.weights[0].slots[0].full_name)} is on meta, so it has no values. Pass weights= with the "
            "model's checkpoint."
        )
    if DISK in placement.devices and not has_checkpoint:
        raise HookParallelError(
            "The placement rests weights on 'disk', which streams from a checkpoint, and nothing is written unasked. "
            "Pass weights= with the model's safetensors file."
        )
