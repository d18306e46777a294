"""``install``, ``uninstall``, ``plan``, and the handle of a placed model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

import torch
from torch import nn

from .devices import backend
from .devices.trace import recording
from .engine.config import Config, StrPath
from .engine.engine import Engine, Session
from .engine.planner import Planner, collector_paused, resolve_strategy
from .engine.report import Report
from .errors import HookParallelError
from .events import Event, Events, Listener
from .hooks.registration import owner_of
from .model.index import TensorIndex
from .placement import values
from .placement.machine import described
from .placement.plan import Placement
from .utils import torch_compat


class Installation:
    """The handle of a placed model, which ``install`` returns. As a context manager, it uninstalls at the end.

    Attributes:
        extras: The mapping that was passed to ``install``, for your own hooks.
    """

    def __init__(self, engine: Engine, session: Session) -> None:
        self._engine, self._session = engine, session
        self.extras: Mapping[str, Any] = {} if session.config.extras is None else session.config.extras

    @property
    def placement(self) -> Placement:
        """The table in force. ``Auto`` and device chains may change it between calls."""
        return self._session.placement

    @property
    def _is_current(self) -> bool:
        return self._engine.session is self._session

    def report(self) -> Report:
        """Say what is really where, and what happened.

        Returns:
            A JSON-safe dict that prints as a table: the bytes and the blocks run on each device, what the last call
            moved, and every warning so far.
        """
        return self._engine.report(self._session)

    def refresh(self) -> None:
        """Carry edits that torch does not record to every second copy of a weight, and put back moved weights.

        Call this after you edit a weight through ``.data`` between calls, if the model has replicas or ties across
        cards.
        """
        if self._is_current:
            self._engine.refresh()

    def recover(self) -> None:
        """Clean up after a call that ``KeyboardInterrupt`` ended. The next call, or ``uninstall``, does this too."""
        self._engine.recover()

    def timeline(self, path: StrPath) -> contextlib.AbstractContextManager[None]:
        """Record the calls inside a ``with`` block.

        Args:
            path: The file to write, in the Trace Event format, which Perfetto opens.
        """
        computing = [torch.device(name) for name in self.placement.devices if name != values.DISK]
        return recording(self._engine.tracer, computing, path)

    def __enter__(self) -> Installation:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._is_current:
            uninstall(self._engine.model)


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
    """Place a model's weights on your devices, and add the hooks that run it there. Then call the model as before.

    The whole plan is checked before anything moves, and a failure leaves the model as it was. A second ``install``
    replaces the first, and moves only the weights that differ.

    Args:
        model: A torch module. Its weights may be on any device, or on meta if ``weights`` is given.
        placement: ``"auto"``; a device; an ``Auto``, ``Pipeline``, ``Offload``, ``Replicate`` or ``SequenceParallel``;
            a dict of rules like ``{"": "cuda:0", "blocks.20-39": "cuda:1"}``; a DisTorch2 string; a device chain; a
            ``Placement``; or the path of a saved one.
        weights: A safetensors file, index or folder. Each tensor is read straight to its place, and ``"disk"`` streams
            from it.
        strict: Raise, instead of warning, when a request cannot be honoured.
        on_event: Called with each event from info upward, as a flat dict.
        extras: A mapping for your own hooks, which find it through ``installation_of``. The library never reads it.
        prefix: What the checkpoint's keys start with. By default it is found.
        pin: The cap on pinned RAM, counting that of every placed model in the process: a size like ``"8GiB"``,
            ``False`` for none, or ``True`` for 40% of RAM.
        log: A file that events are appended to. The variable ``HOOKPARALLEL_LOG`` sets it for a whole process.
        widen_fp8: Cast plain fp8 weights while their block runs, on cards without fp8 units.
        safe_attention: Use the math attention kernel on cards below compute capability 8.0.
        send_home: Return every block's output to its parent's device. It is slower, and serves parent code that hands
            tensors to a C++ extension.

    Returns:
        The installation, which has the report and can be used in a ``with`` statement.

    Raises:
        DoesNotFit: The plan needs more memory than a budget or a device has.
        OutOfMemory: A device ran out of memory while the weights moved.
        HookParallelError: Anything else cannot be done. The message names the cause and the fix.
    """
    config = Config(
        weights=weights,
        strict=strict,
        on_event=on_event,
        extras=extras,
        prefix=prefix,
        pin=pin,
        log=log,
        widen_fp8=widen_fp8,
        safe_attention=safe_attention,
        send_home=send_home,
    )
    return install_with(model, placement, config)


@collector_paused()
def install_with(model: nn.Module, placement: object, config: Config) -> Installation:
    model = _require_module(model)
    engine = _idle_engine_of(model, "placed again") or Engine(model, config.listener)
    session = engine.install(placement, config)
    installation = session.installation = Installation(engine, session)
    return installation


def uninstall(model: nn.Module, to: str | torch.device | None = None) -> None:
    """Undo ``install`` exactly: the same Parameter objects, values, ties and devices, and no hook or thread left.

    With nothing installed, this does nothing. A model that was loaded with ``weights=`` is left on the CPU, mapped
    from its file where unchanged.

    Args:
        model: The model that was passed to ``install``.
        to: A device on which to gather all the weights, instead of returning each to where it came from.

    Raises:
        OutOfMemory: The weights do not fit where they must go. The model is then still placed.
    """
    if engine := _idle_engine_of(_require_module(model), "uninstalled"):
        engine.uninstall(None if to is None else backend.require(values.device_name(to)))


@collector_paused()
def plan(
    model: nn.Module,
    placement: object,
    *,
    machine: Mapping[str, Any] | StrPath | None = None,
    strict: bool = False,
    on_event: Callable[[Event], object] | None = None,
) -> Placement:
    """Work out where the weights would go, without moving any.

    It plans in the model's own dtypes, while ``install`` with ``weights=`` plans in the checkpoint's.

    Args:
        model: A torch module, which may be on meta.
        placement: As for ``install``.
        machine: Other hardware to plan for, like ``{"cuda:0": {"memory": "16GiB"}, "cpu": {"memory": "32GiB"}}``, or
            the path of a JSON file of that.
        strict: As for ``install``.
        on_event: As for ``install``.

    Returns:
        A table that can be printed, saved, and passed to ``install``.
    """
    model = _require_module(model)
    given = None if machine is None else described(machine)
    planner = Planner.without_a_model(Events(Listener(on_event, strict)), given)
    engine = engine_of(model)
    if engine and engine.model is model:
        tensor_index, spec, held = engine.describe_for_planning()
    else:
        tensor_index = TensorIndex(model)
        spec, held = tensor_index.spec(lambda region: region.tensor.is_meta), tensor_index.bytes_by_device()
    return planner.plan(resolve_strategy(placement, given), tensor_index, spec, held, only_shown=True).placement


def installation_of(module: nn.Module) -> Installation | None:
    """Find the installation that serves a module. This is for use in your own hooks.

    Args:
        module: A placed model, one of its blocks, or a replica of either.

    Returns:
        The installation, or None if the module has none.
    """
    engine = engine_of(_require_module(module))
    found = engine.session.installation if engine and engine.session else None
    return found if isinstance(found, Installation) else None


def engine_of(module: nn.Module) -> Engine | None:
    owner = owner_of(module)
    return owner if isinstance(owner, Engine) else None


def _idle_engine_of(model: nn.Module, action: str) -> Engine | None:
    engine = engine_of(model)
    if engine is None:
        return None
    if engine.model is not model:
        raise HookParallelError(
            f"This module is part of a placed model, and cannot be {action} by itself. Pass the whole model."
        )
    engine.make_idle(action)
    return engine


def _require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise HookParallelError(
            f"A torch.nn.Module is needed, not {type(model).__name__}. For a pipeline pass its model, such as "
            "pipe.transformer; in ComfyUI use hookparallel.comfy.place."
        )
    return torch_compat.uncompiled(model)
