"""Building the executors that serve a plan."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping

import torch
from torch import nn

from ..devices import backend
from ..hooks.executor import Executor
from ..hooks.interface import Options, RankPlan
from ..hooks.onload.rank_weights import RankWeights
from ..hooks.parallel.base import Ranks, SplitChecks, Splitter
from ..hooks.parallel.data import DataParallel
from ..hooks.parallel.pipeline import InterleavedPipeline, MicroBatch
from ..hooks.parallel.replicate import Replica
from ..hooks.parallel.sequence.planned import PlannedSplit
from ..hooks.parallel.sequence.traced import TracedSplit
from ..hooks.registration import Services
from ..hooks.stages.courier import Couriers
from ..memory.manager import MANAGER
from ..memory.spill import Spill
from ..model import traits
from ..placement.machine import Machine
from ..placement.plan import Placement
from ..placement.rows import Split
from ..placement.values import AS_NEEDED, CPU
from .planner import Plan

_SPLITTERS: dict[str, type[Splitter]] = {
    "batch": DataParallel,
    "tokens": PlannedSplit,
    "micro-batches": InterleavedPipeline,
}


class ReplicaDoesNotFit(Exception):
    def __init__(self, placement: Placement, rank: int) -> None:
        split = placement.split
        assert split is not None
        self.device = split.replicas[rank - 1][0].compute
        shares = split.shares[:rank] + split.shares[rank + 1 :]
        replicas = split.replicas[: rank - 1] + split.replicas[rank:]
        self.remaining = dataclasses.replace(
            placement, split=dataclasses.replace(split, shares=shares, replicas=replicas)
        )


def build_ranks(
    plan: Plan, machine: Machine, options: Options, checks: SplitChecks, services: Services, spill: Spill | None
) -> tuple[list[Executor], Splitter | None]:
    """An executor for the model and for each replica, and what splits a call between them."""
    placement, tensor_index, layout = plan.placement, plan.tensor_index, plan.layout
    capabilities = {name: device.capability for name, device in machine.devices.items()}
    caches = traits.declared_caches(tensor_index.modules.values())
    count = len(layout.hook_points)
    taken = layout.footprint[CPU] + services.store.unused_pinned_bytes()
    spare_ram = dict(placement.budgets).get(CPU, math.inf) - taken
    cache = None
    if (pool := placement.pool) and backend.has_streams(card := torch.device(pool.card)):
        cache = MANAGER.card(card).cache(pool, machine[pool.card].link)

    split = placement.split
    built: list[RankWeights] = []
    couriers = Couriers(len(split.shares), services) if split and split.kind == "micro-batches" else None

    def build(index: int, modules: Mapping[str, nn.Module]) -> Executor:
        rank, leader = (0, built[0]) if couriers and index else (index, None)
        weights = RankWeights(rank, modules, tensor_index, layout, spare_ram / count, services, cache, leader)
        built.append(weights)
        undo.callback(weights.close)
        shared = capabilities, caches, options, services, spill
        courier = couriers.of[index] if couriers else None
        return Executor(RankPlan(rank, modules, tensor_index, layout, weights, *shared, courier))

    with contextlib.ExitStack() as undo:
        primary, splitter = build(0, tensor_index.modules), None
        replicas: list[Replica] = []
        for rank in range(1, len(couriers.of) if couriers else count):
            try:
                kind = MicroBatch if couriers else Replica
                replicas.append(kind(tensor_index, functools.partial(build, rank), primary.root.device, services))
            except RuntimeError as error:
                if couriers or not backend.is_out_of_memory(error):
                    raise
                raise ReplicaDoesNotFit(placement, rank) from None
            undo.callback(replicas[-1].close)
        if split and (replicas or placement.group is not None or split.slices != 1):
            shared = options, checks, services, couriers
            ranks = Ranks(split, placement.group, plan.spec, tensor_index, primary, replicas, *shared)
            splitter = (TracedSplit if split.is_traced else _SPLITTERS[split.kind])(ranks)
        undo.pop_all()
    return [primary, *(replica.executor for replica in replicas)], splitter


def build_slicer(plan: Plan, executor: Executor, options: Options, checks: SplitChecks, services: Services) -> Splitter:
    """For a plan with no split: what runs its blocks in slices, in a call that would not fit otherwise."""
    split = Split("tokens", (1.0,), slices=AS_NEEDED)
    return TracedSplit(Ranks(split, None, plan.spec, plan.tensor_index, executor, [], options, checks, services))
