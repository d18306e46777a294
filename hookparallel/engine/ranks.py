"""Building the executors that serve a plan, and what splits a call between them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from ..devices import backend
from ..errors import HookParallelError, quoted
from ..hooks.executor import Executor
from ..hooks.interface import Options, RankPlan
from ..hooks.parallel.base import Ranks, SplitRecord, Splitter
from ..hooks.parallel.replicas import vouching
from ..hooks.parallel.replicas.replica import Replica
from ..hooks.parallel.replicas.rows import RowSplitter
from ..hooks.parallel.replicas.splitter import ReplicaSplitter
from ..hooks.parallel.replicas.tokens import TokenSplitter
from ..hooks.parallel.sharded.splitter import ShardedSplitter
from ..hooks.rank_weights import RankWeights
from ..hooks.registration import Services
from ..memory.manager import MANAGER
from ..memory.spill import Spill
from ..model import traits
from ..placement.machine import Machine
from ..placement.plan import Placement, Split
from ..placement.values import AS_NEEDED, CPU
from ..utils.arguments import accepts
from .planner import Plan


class ReplicaDoesNotFit(Exception):
    """A further rank ran out of memory as it was built. ``remaining`` is the placement without it."""

    def __init__(self, placement: Placement, rank: int) -> None:
        split = placement.split
        assert split is not None
        self.device = split.replicas[rank - 1][0].compute
        shares = split.shares[:rank] + split.shares[rank + 1 :]
        replicas = split.replicas[: rank - 1] + split.replicas[rank:]
        self.remaining = dataclasses.replace(
            placement, split=dataclasses.replace(split, shares=shares, replicas=replicas)
        )


@dataclass
class RankGroup:
    """The executors and splitters that serve one plan."""

    executors: list[Executor] = field(default_factory=list)
    sharded: ShardedSplitter | None = None
    replicated: ReplicaSplitter | None = None

    @property
    def splitters(self) -> list[Splitter]:
        return [each for each in (self.sharded, self.replicated) if each]

    def close(self) -> None:
        for splitter in self.splitters:
            splitter.close()
        for executor in self.executors[: 1 if self.replicated else None]:
            executor.close()


def build_ranks(
    plan: Plan, machine: Machine, options: Options, record: SplitRecord, services: Services, spill: Spill | None
) -> RankGroup:
    """Build an executor for each rank of a plan, and its splitters.

    Other ranks get modules and threads of their own only if replicas are wanted. Sharded tensors need neither.
    """
    placement = plan.placement
    tensor_index = plan.tensor_index
    layout = plan.layout
    split = plan.placement.split
    capabilities = {name: device.capability for name, device in machine.devices.items()}
    caches = traits.declared_caches(tensor_index.modules.values())
    count = len(layout.hook_points)
    taken = layout.footprint[CPU] + services.store.unused_pinned_bytes()
    spare_ram = dict(placement.budgets).get(CPU, math.inf) - taken
    cache = None
    if (pool := placement.pool) and backend.has_streams(card := torch.device(pool.card)):
        cache = MANAGER.card(card).cache(pool, machine[pool.card].link)
    for name in (split and split.per_row) or ():
        if not accepts(tensor_index.modules[""], name.partition(".")[0]):
            raise HookParallelError(f"per_row names {quoted(name)}, which the model's forward lacks. Correct it.")
    is_users_own = split is not None and vouching.is_users_own(split, plan.spec.classes)
    vouched = (
        vouching.vouched_split(split, plan.spec.classes) if split and (is_users_own or record.wants_replicas) else None
    )

    def build(rank: int, modules: Mapping[str, nn.Module]) -> Executor:
        weights = RankWeights(rank, modules, tensor_index, layout, spare_ram / count, services, cache)
        undo.callback(weights.close)
        own_spill = None if vouched or rank else spill  # weights cannot give way while other threads copy them
        return Executor(
            RankPlan(rank, modules, tensor_index, layout, weights, capabilities, caches, options, services, own_spill)
        )

    with contextlib.ExitStack() as undo:
        rank_group = RankGroup([build(0, tensor_index.modules)])
        replicas = []
        for rank in range(1, count):
            try:
                if vouched:
                    replicas.append(
                        Replica(
                            tensor_index, functools.partial(build, rank), rank_group.executors[0].root.device, services
                        )
                    )
                    undo.callback(replicas[-1].close)
                rank_group.executors.append(replicas[-1].executor if vouched else build(rank, tensor_index.modules))
            except RuntimeError as error:
                if not backend.is_out_of_memory(error):
                    raise
                raise ReplicaDoesNotFit(placement, rank) from None
        if split and (len(split.shares) > 1 or split.slices != 1):
            ranks = Ranks(
                split, placement.group, tensor_index, plan.spec.width, rank_group.executors, options, record, services
            )
            rank_group.sharded = ShardedSplitter(ranks)
            if vouched:
                ranks = dataclasses.replace(ranks, split=vouched)
                is_rows = split.kind == "batch"
                rank_group.replicated = (
                    RowSplitter(ranks, replicas) if is_rows else TokenSplitter(ranks, replicas, is_users_own)
                )
        undo.pop_all()
    return rank_group


def build_slicer(
    plan: Plan, rank_group: RankGroup, options: Options, record: SplitRecord, services: Services
) -> ShardedSplitter:
    """Build the splitter that runs a call in slices if it would not fit otherwise, for a plan with no split."""
    split = Split("tokens", (1.0,), slices=AS_NEEDED)
    return ShardedSplitter(
        Ranks(split, None, plan.tensor_index, plan.spec.width, rank_group.executors[:1], options, record, services)
    )
