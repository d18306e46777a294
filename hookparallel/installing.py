"""Installing and planning one model or a job, once the arguments have been read."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

from torch import nn

from .checkpoint.loader import Loader
from .engine import checks, jobs
from .engine.config import Config
from .engine.engine import Engine
from .engine.planner import Plan, Planner, collector_paused, describe, resolve_strategy
from .errors import HookParallelError
from .events import Events
from .hooks.registration import owner_of
from .installation import Installation, JobInstallation
from .model.index import TensorIndex
from .placement.machine import Machine
from .placement.strategies.base import Strategy
from .placement.strategies.shared import Shared

Models = nn.Module | Mapping[str, nn.Module]
Loaders = Mapping[nn.Module, Loader]


def engine_of(module: nn.Module) -> Engine | None:
    owner = owner_of(module)
    return owner if isinstance(owner, Engine) else None


def idle_engine_of(model: nn.Module, action: str) -> Engine | None:
    engine = engine_of(model)
    if engine is None:
        return None
    if engine.model is not model:
        raise HookParallelError(
            f"This module is part of a placed model, and cannot be {action} by itself. Pass the whole model."
        )
    engine.make_idle(action)
    return engine


@collector_paused()
def install(models: Models, placement: object, config: Config, loaders: Loaders) -> Installation:
    if not isinstance(models, nn.Module):
        return _install_job(models, placement, config, loaders)
    idle_engine_of(models, "placed again")
    loader = loaders.get(models)
    with contextlib.ExitStack() as undo:
        strategy = jobs.share_if_crowded({models: loader}, resolve_strategy(placement), undo)
        engine, installation = _install(models, strategy, dataclasses.replace(config, loader=loader))
        undo.pop_all()
    engine.keep(loader)
    return installation


def _install(model: nn.Module, strategy: Strategy, config: Config) -> tuple[Engine, Installation]:
    engine = engine_of(model) or Engine(model, config.listener)
    session = engine.install(strategy, config)
    installation = session.installation = Installation(engine, session)
    return engine, installation


def _install_job(models: Mapping[str, nn.Module], placement: object, config: Config, loaders: Loaders) -> Installation:
    jobs.refuse_shared_weights(models)
    for model in models.values():
        checks.refuse_other_owners(TensorIndex(model), idle_engine_of(model, "placed again"))
    strategies, engines = jobs.strategies_for(models, placement, loaders, Events(config.listener)), {}
    first_shared = next((strategy for strategy in strategies.values() if isinstance(strategy, Shared)), None)
    with contextlib.ExitStack() as undo:
        for name, strategy in strategies.items():
            if strategy is first_shared:
                jobs.share_if_crowded({model: loaders.get(model) for model in models.values()}, strategy, undo)
            engine, loader = engine_of(models[name]), loaders.get(models[name])
            earlier, own = (
                engine.session if engine else None,
                dataclasses.replace(config, name=name, loader=loader),
            )
            with jobs.naming(name):
                engines[name], _ = _install(models[name], strategy, own)
            undo.callback(engines[name].revert, earlier, loader)
        jobs.require_within_limits(engines.values())
        undo.pop_all()
    for engine in engines.values():
        engine.keep(loaders.get(engine.model))
    return JobInstallation({name: engines[name] for name in models}, config, jobs.named_cards(models, placement))


def plan(
    models: Models,
    placement: object,
    loaders: Loaders,
    events_of: Callable[[str | None], Events],
    given: Machine | None,
) -> dict[str | None, tuple[Plan, Machine]]:
    """By name, which for one model is None."""
    if isinstance(models, nn.Module):
        return {None: _plan(models, resolve_strategy(placement, given), loaders.get(models), events_of(None), given)}
    plans = {}
    for name, strategy in jobs.strategies_for(models, placement, loaders, events_of(None), given).items():
        with jobs.naming(name):
            plans[name] = _plan(models[name], strategy, loaders.get(models[name]), events_of(name), given)
    return {name: plans[name] for name in models}


def _plan(
    model: nn.Module, strategy: Strategy, loader: Loader | None, events: Events, given: Machine | None
) -> tuple[Plan, Machine]:
    planner, engine = Planner.without_a_model(events, given), engine_of(model)
    if engine and engine.model is model and loader is None:
        found = engine.runtime.describe()
    else:
        found = describe(model, strategy, loader, events)
    checkpoint = loader.checkpoint if loader else None
    return planner.plan(strategy, *found, checkpoint), planner.machine
