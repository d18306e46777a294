"""Several models that are placed as one job: which they are, and what each is asked to do."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoint.loader import Loader
from ..checkpoint.source import has_variant
from ..devices import backend
from ..errors import DoesNotFit, HookParallelError, quoted
from ..events import Events
from ..hooks.registration import owner_of
from ..memory.manager import MANAGER
from ..placement.machine import Machine
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.strategies.parse import saved_job
from ..placement.strategies.shared import Shared, Spreadable, cards_to_share, deal_models, divided, ram_if_short
from ..placement.values import CPU, DISK
from ..utils import torch_compat
from ..utils.sizes import readable
from .engine import Engine
from .planner import Description, Planner, describe, resolve_strategy

_CROWDED = 0.6  # of a card: beyond this, weights that stay for good leave too little for a decoder


def models_of(job: object) -> dict[str, nn.Module]:
    """The modules in a mapping, or among a pipeline's components. One that has two names goes by the first."""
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


def loaders_for(
    models: Mapping[str, nn.Module], weights: object, dtype: object, variant: str | None, *naming_options: Any
) -> dict[nn.Module, Loader]:
    """From a dict of checkpoints, or a folder like a pipeline's, in which only some models may have the variant."""
    if isinstance(weights, (str, os.PathLike)) and os.path.isdir(folder := Path(weights).expanduser()):
        weights = {name: folder / name for name in models if os.path.isdir(folder / name)}
    if not (isinstance(weights, Mapping) and weights and weights.keys() <= models.keys()):
        raise HookParallelError(
            f"For a job, weights= is a folder with a folder for each model, or a dict by name: {', '.join(models)}."
        )
    with_variant = [name for name, path in weights.items() if variant and has_variant(path, variant)]
    loaders = {}
    for name, path in weights.items():
        with naming(name):
            own = variant if name in with_variant or not with_variant else None
            wanted = dtype.get(name, dtype.get("default")) if isinstance(dtype, Mapping) else dtype
            loaders[models[name]] = Loader.of(models[name], path, wanted, own, *naming_options)
    return loaders


def strategies_for(
    models: Mapping[str, nn.Module],
    placement: object,
    loaders: Mapping[nn.Module, Loader],
    events: Events,
    described: Machine | None = None,
) -> dict[str, Strategy]:
    """Those with a fixed plan come first, since the others take what memory is left."""
    groups: dict[int, tuple[object, list[str]]] = {}
    for name, request in _requests(models, saved_job(placement) or placement).items():
        groups.setdefault(id(request), (request, []))[1].append(name)
    found: dict[str, Strategy] = {}
    for request, names in groups.values():
        strategy, group = resolve_strategy(request, described), {}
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
    """Those that the user gave ``Auto``. Every other strategy says by itself when it leaves a card out."""
    requests = _requests(models, saved_job(placement) or placement).values()
    return {name for each in requests if isinstance(each, Auto) for name in each.budgets or ()} - {CPU, DISK}


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """An error says which model it is about."""
    try:
        yield
    except HookParallelError as error:
        if not str(error).startswith(f"{name}: "):
            error.args = (f"{name}: {error}",)
        raise


def _describe(model: nn.Module, strategy: Strategy, loader: Loader | None) -> Description:
    engine = owner_of(model)
    if isinstance(engine, Engine) and loader is None:
        return engine.runtime.describe()
    return describe(model, strategy, loader, None)


def _machine_for(group: list[Description], strategy: Strategy, events: Events, described: Machine | None) -> Machine:
    largest = max(group, key=lambda each: each.spec.nbytes)
    held: Counter[str] = sum((each.held for each in group), Counter())
    return Planner.without_a_model(events, described).look_at_machine(strategy, largest.tensor_index, held, None)


def _requests(models: Mapping[str, nn.Module], placement: object) -> dict[str, object]:
    """In a mapping the keys are the models' names, or paths below them, and ``""`` is the default."""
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
    """Each model was planned alone, but a pool's limit is for them all."""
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
    """New models, and earlier ones that asked for all that is free on the same cards, share if they would crowd them.

    Returns the strategy for the first of the new ones.
    """
    cards = _whole_cards(strategy)
    owners = [owner_of(other.model) for other in MANAGER.others(*loaders)]
    others = [other for other in owners if isinstance(other, Engine) and _yields(other, cards)]
    if not (cards and others) or any(backend.is_ram(torch.device(card)) for card in cards):
        return strategy
    request = strategy.auto if isinstance(strategy, Spreadable) else strategy
    group = {model: _describe(model, request, loader) for model, loader in loaders.items()}
    group |= {other.model: other.runtime.describe() for other in others}
    held: Counter[str] = sum((each.held for each in group.values()), Counter())
    total, cached = sum(each.spec.nbytes for each in group.values()), MANAGER.cached_bytes()
    free = sum(backend.memory(torch.device(card))[0] + cached[card] + held[card] for card in cards)
    if total - held[CPU] > backend.memory(backend.CPU)[0] or total <= _CROWDED * free:
        return strategy
    machine, first = _machine_for(list(group.values()), request, Events(), None), next(iter(loaders))
    dealt = deal_models({model: each.spec for model, each in group.items()}, request, dict.fromkeys(cards), machine)
    for other in others:
        assert other.session is not None
        if len(cards) > 1 or not other.session.placement.pool:
            undo.callback(other.switch_to, other.session.tuner.strategy, "the other model was not placed after all")
            other.switch_to(dealt[other.model], "another model needs the card too")
    return dealt[first]


def _whole_cards(strategy: Strategy) -> list[str]:
    """The cards that a strategy names, if it may take whatever is free there and in RAM."""
    if isinstance(strategy, Spreadable):
        strategy = strategy.auto
    if isinstance(strategy, Shared) and strategy.ram is not None:
        return []
    cards = (
        {strategy.pool.card: strategy.pool.limit} if isinstance(strategy, Shared) else cards_to_share(strategy, None)
    )
    return [] if any(cards.values()) else sorted(cards)


def _yields(engine: Engine, cards: list[str]) -> bool:
    runtime = engine.runtime
    is_free = runtime.root.is_idle() and not runtime.limits.is_hosted
    return is_free and _whole_cards(runtime.session.tuner.strategy) == cards
