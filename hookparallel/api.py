"""``install``, ``uninstall``, ``plan``, and the handle of a placed model."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from . import installation, installing
from .checkpoint import pretrained
from .checkpoint.keys import Rename
from .checkpoint.loader import Loader
from .checkpoint.options import LoadOptions
from .devices import backend
from .engine.config import Config, StrPath
from .engine.planner import collector_paused, resolve_strategy
from .errors import HookParallelError
from .events import Event, Events, Listener
from .installation import Installation
from .placement import values
from .placement.machine import described
from .placement.strategies.parse import saved_job

Weights = StrPath | Mapping[str, StrPath]
Quantize = str | Mapping[str, str]


def install(
    model: object,
    placement: object,
    *,
    weights: Weights | None = None,
    strict: bool = False,
    on_event: Callable[[Event], object] | None = None,
    extras: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    variant: str | None = None,
    rename: Rename | None = None,
    prefix: str | None = None,
    quantize: Quantize | None = None,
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
        model: A torch module, whose weights may be on any device, or on meta if ``weights`` is given. Or a job: a
            diffusers pipeline, or a dict of modules by name.
        placement: ``"auto"``; a device; an ``Auto``, ``Pipeline``, ``Offload``, ``Replicate`` or ``SequenceParallel``;
            a dict of rules like ``{"": "cuda:0", "blocks.20-39": "cuda:1"}``; a DisTorch2 string; a device chain; a
            ``Placement``; or the path of a saved one. For a job, one of those for all its models, or a dict by name.
        weights: A checkpoint: a safetensors, GGUF, ``.bin`` or ``.pt`` file, an index or a folder. Each tensor is read
            straight to its place, and ``"disk"`` streams from it. For a job, a folder with one folder for each model,
            or a dict of checkpoints by name.
        strict: Raise, instead of warning, when a request cannot be honoured.
        on_event: Called with each event from info upward, as a flat dict.
        extras: A mapping for your own hooks, which find it through ``installation_of``. The library never reads it.
        dtype: What to cast the checkpoint's weights to, apart from those that the model keeps in float32.
        variant: Which of a folder's checkpoints to take, like ``"fp16"``.
        rename: For a checkpoint with other names: parts of keys and their replacements, like ``{"old.": "new."}``, or
            a function from a key to its new name, or to None to drop it.
        prefix: What the checkpoint's keys start with. By default it is found.
        quantize: ``"int8"`` or ``"fp8"``, to quantize the linear layers of the model's blocks as they are loaded. In a
            job that spares the VAE, and a dict by name chooses the models.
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
        strict=strict,
        on_event=on_event,
        extras=extras,
        pin=pin,
        log=log,
        widen_fp8=widen_fp8,
        safe_attention=safe_attention,
        send_home=send_home,
    )
    models = installing.models_of(model)
    with _loaders(models, weights, LoadOptions(dtype, variant, rename, prefix, quantize)) as loaders:
        return installing.install(models, placement, config, loaders)


# Those of its options that do not describe a checkpoint.
INSTALL_OPTIONS = {field.name for field in dataclasses.fields(Config)} & inspect.signature(install).parameters.keys()


def from_pretrained(
    cls: Any,
    name_or_folder: StrPath,
    placement: object = "auto",
    *,
    dtype: Any = None,
    variant: str | None = None,
    rename: Rename | None = None,
    quantize: Quantize | None = None,
    **options: Any,
) -> Any:
    """Build a model or a pipeline, and load its weights straight to their places.

    The values are those of ``cls.from_pretrained``. ``installation_of`` finds the installation.

    Args:
        cls: A transformers model or Auto class, a diffusers model, or a diffusers pipeline.
        name_or_folder: A name on the Hugging Face hub, a folder, or one model's file.
        placement: As for ``install``.
        dtype: As for ``cls.from_pretrained``. ``"auto"`` takes each checkpoint's own.
        variant: As for ``install``.
        rename: As for ``install``.
        quantize: As for ``install``.
        options: Those that ``install`` knows go to it, and the others to ``cls.from_pretrained``. A pipeline's model
            may be given as the path of its file, like ``transformer="wan_int8.safetensors"``.

    Returns:
        The model or the pipeline, placed.
    """
    config = Config(**{name: options.pop(name) for name in INSTALL_OPTIONS & options.keys()})
    load = LoadOptions(dtype, variant, rename, quantize=quantize)
    request = pretrained.checked(pretrained.LoadRequest(name_or_folder, load, options))
    # A bad placement is refused before a download.
    resolve_strategy("auto" if isinstance(placement, Mapping) or saved_job(placement) else placement)
    made, built = pretrained.build(cls, request)
    for name, each in built.items():
        if each.reason:
            Events(dataclasses.replace(config, name=name).listener).emit("loaded_by_library", reason=each.reason)
    loaders = {each.model: each.loader for each in built.values() if each.loader}
    installing.install(installing.models_of(made), placement, config, loaders)
    return made


@contextlib.contextmanager
def _loaders(
    models: installing.Models, weights: Weights | None, options: LoadOptions
) -> Iterator[dict[nn.Module, Loader]]:
    """Whatever a loader has done to its model is undone at the end, unless the load is complete."""
    if weights is None and any(
        each is not None for each in (options.dtype, options.variant, options.rename, options.quantize)
    ):
        raise HookParallelError(
            "dtype=, variant=, rename= and quantize= say how to read weights=. Pass that too, or leave them out."
        )
    loaders = {} if weights is None else installing.loaders_for(models, weights, options)
    try:
        yield loaders
    finally:
        for loader in loaders.values():
            loader.undo()


def uninstall(model: object, to: str | torch.device | None = None) -> None:
    """Undo ``install`` exactly: the same Parameter objects, values, ties and devices, and no hook or thread left.

    With nothing installed, this does nothing. A model that was loaded with ``weights=`` is left on the CPU, mapped
    from its file where unchanged.

    Args:
        model: The model that was passed to ``install``.
        to: A device on which to gather all the weights, instead of returning each to where it came from.

    Raises:
        OutOfMemory: The weights do not fit where they must go. The model is then still placed.
    """
    engines = [installing.idle_engine_of(each, "uninstalled") for each in _models_in(model)]
    device = None if to is None or not any(engines) else backend.require(values.device_name(to))
    installation.uninstall(list(filter(None, engines)), device, is_a_job=not isinstance(model, nn.Module))


@collector_paused()
def plan(
    model: object,
    placement: object,
    *,
    machine: Mapping[str, Any] | StrPath | None = None,
    weights: Weights | None = None,
    dtype: torch.dtype | str | None = None,
    variant: str | None = None,
    rename: Rename | None = None,
    prefix: str | None = None,
    quantize: Quantize | None = None,
    strict: bool = False,
    on_event: Callable[[Event], object] | None = None,
) -> Any:
    """Work out where the weights would go, without moving any.

    Given the same options, it agrees with ``install``.

    Args:
        model: A torch module, which may be on meta, or a job.
        placement: As for ``install``.
        machine: Other hardware to plan for, like ``{"cuda:0": {"memory": "16GiB"}, "cpu": {"memory": "32GiB"}}``, or
            the path of a JSON file of that.
        weights: As for ``install``.
        dtype: As for ``install``.
        variant: As for ``install``.
        rename: As for ``install``.
        prefix: As for ``install``.
        quantize: As for ``install``.
        strict: As for ``install``.
        on_event: As for ``install``.

    Returns:
        A ``Placement``, which can be printed, saved, and passed to ``install``. For a job, a dict of them.
    """
    given = None if machine is None else described(machine)
    models = installing.models_of(model)
    with _loaders(models, weights, LoadOptions(dtype, variant, rename, prefix, quantize)) as loaders:
        plans = installing.plan(
            models, placement, loaders, lambda name: Events(Listener(on_event, strict, model=name)), given
        )
    placements = {name: found.placement for name, (found, _) in plans.items()}
    return placements[None] if isinstance(models, nn.Module) else placements


def installation_of(module: object) -> Installation | None:
    """Find the installation that serves a module. This is for use in your own hooks.

    Args:
        module: A placed model, one of its blocks, or a replica of either; or a placed job.

    Returns:
        The installation, or None if the module has none.
    """
    sessions = [engine.session for engine in map(installing.engine_of, _models_in(module)) if engine and engine.session]
    handles = [session.installation if isinstance(module, nn.Module) else session.job for session in sessions]
    found = next(filter(None, handles), None)
    return found if isinstance(found, Installation) else None


def _models_in(given: object) -> list[nn.Module]:
    models = installing.models_of(given)
    return [models] if isinstance(models, nn.Module) else list(models.values())
