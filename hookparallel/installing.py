"""Installing and planning one model or a job: which models it has, and what each is asked to do."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .checkpoint.loader import Loader
from .checkpoint.options import LoadOptions
from .checkpoint.source import has_variant
from .devices import backend
from .engine.config import Config
from .engine.engine import Engine
from .engine.planner import (
    Description,
    Plan,
    Planner,
    collector_paused,
    describe,
    refuse_other_owners,
    resolve_strategy,
)
from .errors import DoesNotFit, HookParallelError, quoted
from .events import Events
from .hooks.registration import owner_of
from .installation import Installation, JobInstallation
from .memory.manager import MANAGER
from .model.index import TensorIndex
from .placement.machine import Machine
from .placement.strategies.auto import Auto
from .placement.strategies.base import Strategy
from .placement.strategies.parse import saved_job
from .placement.strategies.shared import Shared, Spreadable, cards_to_share, deal_models, divided, ram_if_short
from .placement.values import CPU, DISK
from .utils import torch_compat
from .utils.sizes import readable

Models = nn.Module | Mapping[str, nn.Module]
Loaders = Mapping[nn.Module, Loader]

_CROWDED = 0.6  # of a card: beyond this, weights that stay for good leave too little for a decoder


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
    """Install one model or a job, as one transaction: if any model fails, all are left as they were."""
    if not isinstance(models, nn.Module):
        refuse_shared_weights(models)
    members = _by_name(models)
    for model in members.values():
        engine = idle_engine_of(model, "placed again")
        if len(members) > 1:  # each engine checks this too, but only once the models before it have moved
            refuse_other_owners(TensorIndex(model), engine)
    strategies = strategies_for(models, placement, loaders, Events(config.listener))
    first_shared = next((strategy for strategy in strategies.values() if isinstance(strategy, Shared)), None)
    engines: dict[Any, Engine] = {}
    with contextlib.ExitStack() as undo:
        for name, strategy in strategies.items():
            if name is None or strategy is first_shared:
                shared = share_if_crowded({model: loaders.get(model) for model in members.values()}, strategy, undo)
                strategy = shared if name is None else strategy  # a job's models have been dealt their cards already
            own = dataclasses.replace(config, name=name, loader=loaders.get(members[name]))
            engine = engines[name] = engine_of(members[name]) or Engine(members[name], own.listener)
            earlier = engine.session
            with naming(name):
                session = engine.install(strategy, own)
            undo.callback(engine.revert, earlier, own.loader)
            installation = session.installation = Installation(engine, session)
        require_within_limits(engines.values())
        undo.pop_all()
    for engine in engines.values():
        engine.keep(loaders.get(engine.model))
    if isinstance(models, nn.Module):
        return installation
    return JobInstallation({name: engines[name] for name in models}, config, named_cards(models, placement))


def plan(
    models: Models,
    placement: object,
    loaders: Loaders,
    events_of: Callable[[str | None], Events],
    given: Machine | None,
) -> dict[str | None, tuple[Plan, Machine]]:
    """Plan each model, without moving anything."""
    members = _by_name(models)
    plans = {}
    for name, strategy in strategies_for(models, placement, loaders, events_of(None), given).items():
        loader = loaders.get(members[name])
        events = events_of(name)
        planner = Planner.without_a_model(events, given)
        with naming(name):
            found = _describe(members[name], strategy, loader, events)
            plans[name] = planner.plan(strategy, *found, loader.checkpoint if loader else None), planner.machine
    return {name: plans[name] for name in members}


def _by_name(models: Models) -> dict[str | None, nn.Module]:
    """Return the models by name. One model is a job of one, whose name is None."""
    return {None: models} if isinstance(models, nn.Module) else dict(models.items())


def models_of(job: object) -> Models:
    """Return one model, or those in a mapping or a pipeline's components. One with two names goes by the first."""
    if isinstance(job, nn.Module):
        return torch_compat.uncompiled(job)
    components = job if isinstance(job, Mapping) else getattr(job, "components", None)
    if not isinstance(components, Mapping):
        raise HookParallelError(
            f"A torch.nn.Module, a diffusers pipeline or a dict of modules is needed, not {type(job).__name__}. "
            "In ComfyUI use hookparallel.comfy.place."
        )
    found: dict[nn.Module, str] = {}
    for name, component in components.items():
        if isinstance(component, nn.Module):
            found.setdefault(torch_compat.uncompiled(component), str(name))
    if not found:
        raise HookParallelError(f"This {type(job).__name__} holds no torch.nn.Module. Pass one that does.")
    return {name: model for model, name in found.items()}


def loaders_for(models: Models, weights: object, options: LoadOptions) -> dict[nn.Module, Loader]:
    """Return a loader for each model that has a checkpoint.

    A job takes a dict of checkpoints, or a folder like a pipeline's, where only some may have the variant.
    """
    options.require_names(() if isinstance(models, nn.Module) else models)
    if isinstance(models, nn.Module):
        return {models: Loader.of(models, weights, options)}
    if isinstance(weights, (str, os.PathLike)) and os.path.isdir(folder := Path(weights).expanduser()):
        weights = {name: folder / name for name in models if os.path.isdir(folder / name)}
    if not (isinstance(weights, Mapping) and weights and weights.keys() <= models.keys()):
        raise HookParallelError(
            f"For a job, weights= is a folder with a folder for each model, or a dict by name: {', '.join(models)}."
        )
    with_variant = [name for name, path in weights.items() if options.variant and has_variant(path, options.variant)]
    loaders = {}
    for name, path in weights.items():
        with naming(name):
            own = options.for_component(name, name in with_variant or not with_variant)
            loaders[models[name]] = Loader.of(models[name], path, own)
    return loaders


def strategies_for(
    models: Models,
    placement: object,
    loaders: Loaders,
    events: Events,
    described: Machine | None = None,
) -> dict[Any, Strategy]:
    """Choose each model's strategy. Those with a fixed plan come first, since the others take what memory is left."""
    if isinstance(models, nn.Module):
        return {None: resolve_strategy(placement, described)}
    groups: dict[int, tuple[object, list[str]]] = {}
    for name, request in _requests(models, saved_job(placement) or placement).items():
        groups.setdefault(id(request), (request, []))[1].append(name)
    found: dict[str, Strategy] = {}
    for request, names in groups.values():
        strategy = resolve_strategy(request, described)
        group = {}
        for name in names:
            with naming(name):
                group[name] = _describe(models[name], strategy, loaders.get(models[name]))
        specs = {name: each.spec for name, each in group.items()}
        machine = functools.cache(functools.partial(_machine_for, list(group.values()), strategy, events, described))
        if (cards := cards_to_share(strategy, specs.values())) and not any(machine()[card].is_ram for card in cards):
            found |= deal_models(specs, strategy, cards, machine())
        else:
            found |= divided(strategy, specs, ram_if_short(strategy, specs.values(), machine))
    return dict(sorted(found.items(), key=lambda item: isinstance(item[1], Shared)))


def named_cards(models: Mapping[str, nn.Module], placement: object) -> set[str]:
    """Return the cards that the user gave ``Auto``. Every other strategy says by itself when it leaves one out."""
    requests = _requests(models, saved_job(placement) or placement).values()
    return {name for each in requests if isinstance(each, Auto) for name in each.budgets or ()} - {CPU, DISK}


@contextlib.contextmanager
def naming(name: str | None) -> Iterator[None]:
    """Put the model's name before an error raised inside, so that it says which model it is about."""
    try:
        yield
    except HookParallelError as error:
        if name is not None and not error.cause.startswith(f"{name}: "):
            error.args = (f"{name}: {error.cause}",)
        raise


def _describe(model: nn.Module, strategy: Strategy, loader: Loader | None, events: Events | None = None) -> Description:
    if (engine := engine_of(model)) and engine.model is model and loader is None:
        return engine.runtime.describe()
    return describe(model, strategy, loader, events)


def _machine_for(group: list[Description], strategy: Strategy, events: Events, described: Machine | None) -> Machine:
    largest = max(group, key=lambda each: each.spec.nbytes)
    held: Counter[str] = sum((each.held for each in group), Counter())
    return Planner.without_a_model(events, described).look_at_machine(strategy, largest.tensor_index, held, None)


def _requests(models: Mapping[str, nn.Module], placement: object) -> dict[str, object]:
    """Return what is asked for each model. A mapping's keys are names or paths below them; ``""`` is the default."""
    if not isinstance(placement, Mapping):
        return dict.fromkeys(models, placement)
    rules: dict[str, dict[str, object]] = defaultdict(dict)
    for key, value in placement.items():
        name, _, below = str(key).partition(".")
        if name and name not in models:
            raise HookParallelError(f"The placement names {quoted(key)}, but the models are {', '.join(models)}.")
        if below:
            rules[name][below] = value
    requests = {}
    for name in models:
        request = placement.get(name, placement.get(""))
        if request is None:
            raise HookParallelError(f'The placement says nothing about {name}. Add it, or a default under "".')
        is_one_rule = isinstance(request, Mapping) and bool(request) and request.keys() <= {"compute", "store"}
        requests[name] = {"": request, **rules[name]} if name in rules or is_one_rule else request
    return requests


def refuse_shared_weights(models: Mapping[str, nn.Module]) -> None:
    owners: dict[int, str] = {}
    for name, model in models.items():
        for path, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if owners.setdefault(id(tensor), name) != name:
                raise HookParallelError(
                    f"{name} shares {quoted(path)} with {owners[id(tensor)]}, and each would move it. Put both in an "
                    "nn.ModuleDict, and pass that in a dict with the other models."
                )


def require_within_limits(engines: Collection[Engine]) -> None:
    """Raise if the models together exceed a pool's limit. Each was planned alone, but the limit is for them all."""
    plans = [engine.runtime.plan for engine in engines if engine.runtime.plan]
    for pool in filter(None, {plan.placement.pool for plan in plans}):
        layouts = [plan.layout for plan in plans if plan.placement.pool is pool]
        fixed = [layout.footprint[pool.card] - layout.rings[pool.card] for layout in layouts]
        blocks = [layout.rings[pool.card] // layout.buffers for layout in layouts]
        if pool.limit is not None and sum(fixed) + max(blocks) > pool.limit:
            raise DoesNotFit(
                f"The models need at least {readable(sum(fixed) + max(blocks))} on {pool.card} for what cannot stream "
                f"and for one block, but its budget is {readable(pool.limit)}. Raise it."
            )


def share_if_crowded(
    loaders: Mapping[nn.Module, Loader | None], strategy: Strategy, undo: contextlib.ExitStack
) -> Strategy:
    """Make models share their cards if they would crowd them, and return the strategy for the first new one.

    Those are the new models, and earlier ones that asked for all that is free on the same cards.
    """
    cards = _whole_cards(strategy)
    owners = [engine_of(other.model) for other in MANAGER.others(*loaders)]
    others = [other for other in owners if other and _can_share(other, cards)]
    if not (cards and others) or any(backend.is_ram(torch.device(card)) for card in cards):
        return strategy
    request = strategy.auto if isinstance(strategy, Spreadable) else strategy
    group = {model: _describe(model, request, loader) for model, loader in loaders.items()}
    group |= {other.model: other.runtime.describe() for other in others}
    held: Counter[str] = sum((each.held for each in group.values()), Counter())
    total = sum(each.spec.nbytes for each in group.values())
    cached = MANAGER.cached_bytes()
    free = sum(backend.memory(torch.device(card))[0] + cached[card] + held[card] for card in cards)
    if total - held[CPU] > backend.memory(backend.CPU)[0] or total <= _CROWDED * free:
        return strategy
    machine = _machine_for(list(group.values()), request, Events(), None)
    first = next(iter(loaders))
    dealt = deal_models({model: each.spec for model, each in group.items()}, request, dict.fromkeys(cards), machine)
    for other in others:
        assert other.session is not None
        if len(cards) > 1 or not other.session.placement.pool:
            undo.callback(other.switch_to, other.session.tuner.strategy, "the other model was not placed after all")
            other.switch_to(dealt[other.model], "another model needs the card too")
    return dealt[first]


def _whole_cards(strategy: Strategy) -> list[str]:
    """Return the cards that a strategy names, if it may take whatever is free there and in RAM."""
    if isinstance(strategy, Spreadable):
        strategy = strategy.auto
    if isinstance(strategy, Shared) and strategy.ram is not None:
        return []
    cards = (
        {strategy.pool.card: strategy.pool.limit} if isinstance(strategy, Shared) else cards_to_share(strategy, None)
    )
    return [] if any(cards.values()) else sorted(cards)


def _can_share(engine: Engine, cards: list[str]) -> bool:
    runtime = engine.runtime
    is_free = runtime.root.is_idle() and not runtime.limits.is_hosted
    return is_free and _whole_cards(runtime.session.tuner.strategy) == cards
