"""``install``, ``uninstall`` and ``plan``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any

import torch
from torch import nn

from .checkpoint.keys import match_keys
from .checkpoint.safetensors import Checkpoint
from .devices import backend
from .devices.backend import OutOfMemory
from .devices.trace import recording
from .devices.transfer import TransferEngine
from .engine import report
from .engine.director import Director
from .engine.placer import Placer, refuse_shared_weights
from .engine.planner import (
    Planner,
    adopt_dtypes,
    collector_paused,
    held_bytes,
    refuse_other_offloaders,
    require_module,
    require_sources,
)
from .errors import HookParallelError, quoted, summary
from .events import Event, Events
from .hooks.base import owner_of
from .hooks.context import Context, Options
from .memory.origins import Origins
from .memory.pinned import PinnedPool
from .memory.store import WeightStore
from .model.index import TensorIndex
from .placement import values
from .placement.machine import described
from .placement.plan import Placement
from .utils.sizes import parse_size

StrPath = str | os.PathLike[str]

_PINNED_SHARE = 0.4  # of RAM by default; Windows refuses at about half


class Installation:
    """A placed model. As a context manager, it uninstalls at the end."""

    def __init__(self, director: Director, extras: Mapping[str, Any] | None) -> None:
        self._director = director
        self.extras: Mapping[str, Any] = {} if extras is None else extras

    @property
    def placement(self) -> Placement:
        return self._director.placement

    @property
    def _is_current(self) -> bool:
        return self._director.context.owner is self and owner_of(self._director.model) is not None

    def report(self) -> report.Report:
        """What is really where, and what happened. A dict that prints as a table."""
        self._director.repair()
        return report.build(self._director)

    def refresh(self) -> None:
        """Apply edits that no version counter shows to every second copy, and put back weights that were moved."""
        if not self._is_current:
            return
        self._director.gate.require_idle("refreshed")
        runtime = self._director.catch_up(refuse_split_units=False)
        self._director.context.weight_store.find_edits()
        for executor in runtime.executors:
            executor.copies.freshen(force=True)

    def recover(self) -> None:
        """Clean up after a call that was interrupted, which the next call would otherwise do."""
        self._director.repair()

    def timeline(self, path: StrPath) -> contextlib.AbstractContextManager[None]:
        """Record the calls inside a ``with`` block, and write them as a trace for Perfetto."""
        computing = [torch.device(name) for name in self.placement.devices if name != values.DISK]
        return recording(self._director.context.tracer, computing, path)

    def __enter__(self) -> Installation:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._is_current:
            uninstall(self._director.model)


def installation_of(module: nn.Module) -> Installation | None:
    """The installation that serves a model, one of its blocks, or a replica of either. For use in your own hooks."""
    context = owner_of(require_module(module))
    return context.owner if isinstance(context, Context) and isinstance(context.owner, Installation) else None


def install(
    model: nn.Module,
    placement: object,
    *,
    weights: StrPath | None = None,
    strict: bool = False,
    on_event: Callable[[Event], object] | None = None,
    extras: Mapping[str, Any] | None = None,
    prefix: str | None = None,
    pin: bool | int | str = True,
    log: StrPath | None = None,
    widen_fp8: bool = False,
    safe_attention: bool = False,
    send_home: bool = False,
) -> Installation:
    """Place a model, and add the hooks that serve it. If this fails, the model is left as it was.

    docs/api.md describes each argument.
    """
    events = Events(on_event, strict, log)
    return install_with(
        model, placement, events, Options(widen_fp8, safe_attention, send_home), weights, prefix, pin, extras
    )


@collector_paused()
def install_with(
    model: nn.Module,
    placement: object,
    events: Events,
    options: Options,
    weights: StrPath | None = None,
    prefix: str | None = None,
    pin: bool | int | str = True,
    extras: Mapping[str, Any] | None = None,
) -> Installation:
    model = require_module(model)
    old = _director_of(model, "placed again")
    tensor_index = old.placer.tensor_index() if old else TensorIndex(model)
    _refuse_overlap(tensor_index, old)
    refuse_shared_weights(tensor_index)
    refuse_other_offloaders(tensor_index)
    transfers, pinned_pool = TransferEngine(events), PinnedPool(_pin_cap(pin), events)
    weight_store = WeightStore(Origins(tensor_index), transfers, pinned_pool, events)
    director = Director(Placer(model, Context(None, events, transfers, weight_store, options)))
    installation = director.context.owner = Installation(director, extras)
    if old:
        weight_store.continue_from(old.context.weight_store)
        director.placer.checkpoint = old.placer.checkpoint

    planner = Planner(events, transfers, options, pinned_pool.cap > 0)
    strategy = planner.strategy(placement)
    held = (old or director).placer.held(tensor_index)
    checkpoint = None if weights is None else Checkpoint(weights)
    loading = match_keys(tensor_index, checkpoint, prefix, events) if checkpoint else {}
    adopt_dtypes(loading)
    source = checkpoint or director.placer.checkpoint
    table = planner.plan(strategy, tensor_index, director.placer.spec(tensor_index, loading), held, source)
    require_sources(tensor_index, table, loading, source is not None)
    tensor_index.release()
    del tensor_index, loading  # they would keep each weight's old memory alive while it moves

    director.adopt(strategy, planner)
    with _undoing(director, old):
        if old:
            old.placer.stop()
            old.unhook()
            old.context.weight_store.forget()
        if checkpoint:
            director.load(table, checkpoint, prefix)
        else:
            director.place(table)
        blocks = sum(row.block for row in table.rows)
        events.emit("installed", mode=director.placement.mode, blocks=blocks, nbytes=transfers.moved.total())
    if old:
        old.context.owner = None
        backend.release_caches()
    return installation


@contextlib.contextmanager
def _undoing(director: Director, old: Director | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        director.placer.stop()
        director.unhook()
        director.placer.unload()
        if old:
            old.context.weight_store.continue_from(director.context.weight_store)
            old.place(old.placement)
        else:
            director.placer.restore(None)
        director.context.events.emit("install_failed", reason=summary(error))
        if isinstance(error, torch.OutOfMemoryError):
            raise OutOfMemory(
                f"Install ran out of memory, and the model is as it was ({summary(error)}). Lower that device's budget "
                "or share, or free its memory."
            ) from error
        raise
    director.placer.keep_loaded()


def uninstall(model: nn.Module, to: str | torch.device | None = None) -> None:
    """Remove the hooks, and return each weight to where it came from, or gather them all on ``to``."""
    director = _director_of(require_module(model), "uninstalled")
    if director is None:
        return
    target = None if to is None else backend.require(values.device_name(to))
    try:
        director.placer.restore(target)
    except torch.OutOfMemoryError as error:
        director.place(director.placement)
        raise OutOfMemory(
            f"The weights do not fit where they must go ({summary(error)}), so the model is still placed. "
            "Free that memory, or pass to='cpu'."
        ) from error
    director.unhook()
    if director.placer.checkpoint:
        director.placer.checkpoint.close()
    director.context.events.emit("uninstalled", calls=director.calls)


@collector_paused()
def plan(
    model: nn.Module,
    placement: object,
    *,
    machine: Mapping[str, Any] | StrPath | None = None,
    strict: bool = False,
    on_event: Callable[[Event], object] | None = None,
) -> Placement:
    """The table that ``install`` would use. It moves nothing, and works on a meta model.

    ``machine`` describes other hardware to plan for.
    """
    model = require_module(model)
    events = Events(on_event, strict)
    planner = Planner(events, TransferEngine(events), Options(), True, None if machine is None else described(machine))
    if installation := installation_of(model):
        placer = installation._director.placer
        tensor_index = placer.context.weight_store.tensor_index(model)
        spec, held = placer.spec(tensor_index), placer.held(tensor_index)
    else:
        tensor_index = TensorIndex(model)
        spec, held = tensor_index.spec(lambda region: region.tensor.is_meta), held_bytes(tensor_index)
    return planner.plan(planner.strategy(placement), tensor_index, spec, held, None, only_shown=True)


def _director_of(model: nn.Module, action: str) -> Director | None:
    installation = installation_of(model)
    if installation is None:
        return None
    director = installation._director
    if director.model is not model:
        raise HookParallelError(
            f"This module is part of a placed model, and cannot be {action} by itself. Pass the whole model."
        )
    director.gate.require_idle(action)
    director.repair()
    return director


def _refuse_overlap(tensor_index: TensorIndex, own: Director | None) -> None:
    for path, module in tensor_index.modules.items():
        if owner_of(module) not in (None, own and own.context):
            raise HookParallelError(
                f"{quoted(path)} already has a placement of its own. Call hp.uninstall on it first."
            )


def _pin_cap(pin: object) -> int:
    if isinstance(pin, bool):
        return int(pin * _PINNED_SHARE * backend.memory(backend.CPU)[1])
    return parse_size(pin, "cap on pinned memory")
