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

from ..checkpoint.safetensors import Checkpoint, Extent
from ..devices import backend
from ..devices.transfer import Links
from ..errors import HookParallelError, quoted
from ..events import Events
from ..hooks.context import Options
from ..memory import probe
from ..model import traits
from ..model.batch_spec import Rows, size_of_call
from ..model.index import Inventory, Leaf
from ..placement.layout import Layout
from ..placement.machine import Machine
from ..placement.model_spec import Outline
from ..placement.plan import Placement
from ..placement.printing import by_device
from ..placement.solver import validate
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Request
from ..placement.strategies.parse import as_request
from ..placement.strategies.sequence import SequenceParallel
from ..placement.values import DISK
from ..utils.fqn import title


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


def refuse_other_offloaders(inventory: Inventory) -> None:
    for path, module in inventory.modules.items():
        if vars(module).get("_hf_hook") is not None:
            owner, fix = "accelerate", "accelerate.hooks.remove_hook_from_module(model, recurse=True)"
        elif any("offload" in name for name in traits.diffusers_hooks(module)):
            owner, fix = "diffusers' group offloading", "loading the model again without it"
        else:
            continue
        raise HookParallelError(f"The weights of {title(path)} are managed by {owner}. Remove that first, by {fix}.")


def adopt_dtypes(loading: Mapping[Leaf, Extent]) -> None:
    """Weights keep the checkpoint's dtype, so that is what they are planned in."""
    for leaf, extent in loading.items():
        if leaf.tensor.dtype != extent.dtype:
            leaf.tensor = torch.empty(extent.shape, dtype=extent.dtype, device="meta")


def held_bytes(inventory: Inventory) -> Counter[str]:
    held: Counter[str] = Counter()
    for leaf in inventory.leaves:
        if not leaf.tensor.is_meta:
            held[str(leaf.tensor.device)] += leaf.tensor.nbytes
    return held


class Planner:
    """Keeps the machine's measured speeds from one plan to the next."""

    def __init__(
        self, events: Events, links: Links, options: Options, pin: bool, described: Machine | None = None
    ) -> None:
        self._events, self._links, self._options, self._pin, self._described = events, links, options, pin, described
        self.machine: Machine | None = None
        self._has_speeds = False

    def request(self, placement: object) -> Request:
        cards = self._described.cards if self._described else backend.accelerators()
        request = as_request(placement)._bound(cards)
        if isinstance(request, SequenceParallel) and not request.shares:
            request = copy.copy(request)
            request.shares = {cards[torch.accelerator.current_device_index()] if cards else "cpu": 1.0}
        if isinstance(request, Auto) and request._example is not None:
            example = request._example
            named = (
                example
                if isinstance(example, Mapping)
                else dict(enumerate(example if isinstance(example, tuple) else [example]))
            )
            batch, tokens = size_of_call(dict(named), Rows())
            request = request._with(
                dataclasses.replace(request._workload, batch=request.batch or batch, tokens=request.tokens or tokens)
            )
            request._example = None
        return request

    def plan(
        self,
        request: Request,
        inventory: Inventory,
        outline: Outline,
        held: Mapping[str, int],
        checkpoint: Checkpoint | None,
        only_shown: bool = False,
    ) -> Placement:
        self.machine = machine = self._described or probe.survey(request._devices(), held, self.machine)
        if request._needs_speeds and not (self._described or self._has_speeds):
            dtype = inventory.usual_dtype()
            self.machine = machine = probe.measured(machine, dtype, self._pin, checkpoint, self._links, self._events)
            self._has_speeds = True
        placement = request._place(outline, machine)
        layout = Layout(outline, placement)
        remedied = {"plain fp8": self._options.widen_fp8, "attention": self._options.safe_attention}
        notes = [
            *placement.notes,
            *layout.notes,
            *validate.check_memory(layout, machine, only_shown and request._shown_if_overfull),
            *validate.check_features(outline, layout, machine, [need for need, asked in remedied.items() if asked]),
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
    inventory: Inventory, placement: Placement, loading: Mapping[Leaf, Extent], has_checkpoint: bool
) -> None:
    empty = next((leaf for leaf in inventory.leaves if leaf.tensor.is_meta and leaf not in loading), None)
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
