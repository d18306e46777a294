"""Turning "which device computes what" and a set of budgets into tables, by choosing the units that stream.

An equal portion of every block streams, and the rest of each stays. Each copy then hides behind the block before it,
the link is never idle for long, and the buffers are as small as they can be.
"""

from __future__ import annotations

import bisect
import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...errors import DoesNotFit
from ...utils.fqn import display_name, parent
from ...utils.sizes import readable
from ..layout import HookPoint, hook_points_of
from ..model_spec import ModelSpec, Unit
from ..plan import Diagnostic, Placement, Row, Split, tabulate
from ..values import CPU, DISK

ALL_EXPERTS = -1  # for ``ahead``: a device that must stream anything streams all its experts

Compute = Mapping[str, str]  # a device for the root, and for any module that differs from its parent

Groups = Sequence[Sequence[Unit]]  # the units of each hook point, in running order

_Shape = tuple[tuple[int, int], ...]  # (packed, real) bytes of a hooked module's units, in the order of choice


@dataclass
class DeviceWeights:
    """What one device computes in one rank."""

    rank: int
    device: str
    nbytes: int
    blocks: list[list[Unit]]  # the units that can stream, by hook point
    others: list[list[Unit]]


def inherit(spec: ModelSpec, compute: Compute) -> dict[str, str]:
    full = {"": compute[""]}
    for path in spec.children:
        full[path] = compute.get(path) or full[parent(path)]
    return full


def loads_of(
    rank: int, compute: Compute, hook_points: Mapping[str, HookPoint], only_disk: bool = False, kept: str | None = None
) -> list[DeviceWeights]:
    """Return, for each device of a rank, the bytes that it computes with and the units that can stream."""
    loads: dict[str, DeviceWeights] = {}
    counted: set[tuple[int, str]] = set()
    for point in hook_points.values():
        for unit in point.units:
            device = compute[unit.path]
            load = loads.get(device) or loads.setdefault(device, DeviceWeights(rank, device, 0, [], []))
            for key, nbytes, _, _ in unit.parts:
                if (key, device) not in counted:
                    counted.add((key, device))
                    load.nbytes += nbytes
        # A tied weight would need a buffer as large as itself for each user, so streaming it frees nothing.
        group = [unit for unit in point.units if unit.streamed_bytes and not unit.tied and unit.path != kept]
        group = [unit for unit in group if unit.on_disk or unit.converted or not only_disk]
        if group and not point.encloses:
            (loads[point.device].blocks if point.is_block else loads[point.device].others).append(group)
    return list(loads.values())


def table_of(spec: ModelSpec, compute: Compute, stores: Mapping[str, str], blocks: Iterable[str]) -> tuple[Row, ...]:
    """Return one rank's rows. A module whose layers all rest in one place gets one row for them all."""
    where: dict[str, tuple[str, str]] = {}
    elsewhere = set(stores.values())
    for path in reversed(spec.children):
        below = {where[child][1] for child in spec.children[path] if child in spec.subtree_bytes}
        agreed = below.pop() if len(below) == 1 and path not in spec.units else None
        where[path] = compute[path], stores.get(path) or (agreed if agreed and agreed in elsewhere else compute[path])
    for path in spec.children:
        if path and path not in spec.subtree_bytes:
            where[path] = where[parent(path)] if compute[path] == compute[parent(path)] else where[path]
    return tabulate(spec, where, blocks)


def fit(
    spec: ModelSpec,
    ranks: Sequence[Compute],
    budgets: Mapping[str, int],
    split: Split | None = None,
    ahead: int = 0,
    buffers: int = 2,
) -> Placement:
    """Keep what fits each computing device's budget, and stream the rest from the other devices, in their order.

    ``ahead`` bytes go to those devices even if they would fit. More than two ``buffers`` are taken if there is room.
    """
    if split and split.kind == "tokens" and (len(ranks) > 1 or split.slices == 1):
        buffers = 3  # so that the link is busy even while a block waits for its exchange
    counts = list(dict.fromkeys([buffers, 2, 1]))
    if spec.anchor is not None:
        with contextlib.suppress(DoesNotFit):
            return _fit(spec, ranks, budgets, split, ahead, spec.anchor, counts)
    return _fit(spec, ranks, budgets, split, ahead, None, counts)


def refit(spec: ModelSpec, placement: Placement, budgets: Mapping[str, int], buffers: int) -> Placement:
    """Fit a placement into other budgets. The same devices compute the same modules."""
    ranks = [{row.module: row.compute for row in rows} for rows in placement._tables]
    refitted = fit(spec, ranks, budgets, placement.split, buffers=buffers)
    return replace(refitted, prediction=placement.prediction, group=placement.group)


def _fit(
    spec: ModelSpec,
    ranks: Sequence[Compute],
    budgets: Mapping[str, int],
    split: Split | None,
    ahead: int,
    kept: str | None,
    buffer_counts: Sequence[int],
) -> Placement:
    """Try each number of buffers, with ever finer blocks, until all fits. The unit ``kept`` does not stream."""
    computes = [inherit(spec, rank) for rank in ranks]
    computing = {device for compute in computes for device in compute.values()}
    given = tuple(budgets.items())
    budgets = dict(budgets)
    if DISK in budgets and CPU in budgets:
        # What was added to a layer on disk, such as a LoRA, stays in RAM.
        on_disk = [unit for unit in spec.units.values() if unit.on_disk and not unit.converted]
        added = [part for unit in on_disk for part in unit.parts if not part.on_disk]
        budgets[CPU] -= sum(part.nbytes for part in added if part.streams)
    stores = {device: budget for device, budget in budgets.items() if device not in computing}
    blocks = spec.blocks
    if spec.experts and (ahead > 0 or _overflows(spec, computes, budgets)):
        blocks = spec.around(spec.experts, blocks)
    # These two are kept in place of the error, whose traceback would hold the caller's weights until a collection.
    cause = ""
    remedy = None
    # Overlap matters most, so blocks are cut finer before the second buffer is given up.
    for buffers in buffer_counts:
        finer: list[str] | None = blocks
        while finer is not None:
            loads = [
                load
                for rank, compute in enumerate(computes)
                for load in loads_of(rank, compute, hook_points_of(spec, compute, finer), list(stores) == [DISK], kept)
            ]
            for load in loads if spec.bundles else ():
                load.blocks = list(map(spec.bundled, load.blocks))
            try:
                chosen = _choose(loads, budgets, bool(stores), buffers, ahead, len(ranks) > 1, spec.experts)
                homes, left = _house(chosen, stores, buffers)
            except DoesNotFit as error:
                cause = error.cause
                remedy = error.remedy
                finer = _refine(spec, finer) if stores and buffers < 3 else None
                continue
            if buffers > 2 and (left or not homes):
                break
            if left:
                raise _no_place(left, budgets)
            tables = [
                table_of(spec, compute, _stores_of(chosen, rank, homes), finer) for rank, compute in enumerate(computes)
            ]
            notes = [
                Diagnostic("no_overlap", {"device": load.device, "reason": "it has room for one buffer only"})
                for load, portions in chosen
                if buffers == 1 and any(portions)
            ]
            split = split and replace(split, replicas=tuple(tables[1:]))
            return Placement(tables[0], split, given, buffers, tuple(notes))
    if list(stores) == [DISK] and not any(unit.on_disk or unit.converted for unit in spec.units.values()):
        raise DoesNotFit("The overflow can only rest on 'disk', which streams from a checkpoint.", "pass_weights")
    fixed = {unit.path: spec.own_bytes[unit.path] - unit.streamed_bytes for unit in spec.units.values()}
    if stores and 4 * sum(fixed.values()) > spec.nbytes:
        first = display_name(max(fixed, key=fixed.__getitem__))
        raise DoesNotFit(f"{cause} State, and weights that attributes also hold, cannot stream, as in {first}.", remedy)
    raise DoesNotFit(cause, remedy)


def _overflows(spec: ModelSpec, computes: Sequence[Compute], budgets: Mapping[str, int]) -> bool:
    loads = [load for compute in computes for load in loads_of(0, compute, hook_points_of(spec, compute, spec.blocks))]
    return any(load.nbytes > budgets.get(load.device, math.inf) for load in loads)


_Chosen = list[tuple[DeviceWeights, list[list[Unit]]]]


def _stores_of(chosen: _Chosen, rank: int, homes: Mapping[str, str]) -> dict[str, str]:
    streamed = [unit for load, portions in chosen if load.rank == rank for units in portions for unit in units]
    return {path: homes[unit.path] for unit in streamed for path in unit.members or [unit.path]}


def _choose(
    loads: list[DeviceWeights],
    budgets: Mapping[str, int],
    can_stream: bool,
    buffers: int,
    ahead: int,
    replicated: bool,
    experts: Sequence[str],
) -> _Chosen:
    """Choose the portions that each device streams, beginning with the device that has the least room."""
    chosen: _Chosen = []
    for load in sorted(loads, key=lambda load: budgets.get(load.device, load.nbytes) - load.nbytes):
        budget = budgets.get(load.device)
        overflow = load.nbytes - budget if budget is not None else -(1 << 62)
        everything = load.blocks + load.others
        # Experts stream first, since a token then moves only the few that it uses.
        sparse = [group for group in load.blocks if group[0].path in experts]
        leaving = sparse if ahead == ALL_EXPERTS else everything
        at_least = sum(unit.streamed_bytes for group in leaving for unit in group)
        at_least = at_least * (overflow > 0) if ahead == ALL_EXPERTS else min(ahead, at_least)
        if overflow <= 0 and not at_least:
            chosen.append((load, []))
        elif replicated and chosen:
            # A roomier replica streams part of what the tightest one does, so that RAM holds the overflow once.
            tightest = chosen[0][0].device
            chosen.append((load, trim(chosen[0][1], budgets[load.device] - budgets[tightest])))
        else:
            tries = (
                PortionFinder(groups, buffers).free(overflow, at_least) for groups in (sparse, load.blocks, everything)
            )
            portions = next((found for found in tries if found is not None), None) if can_stream else None
            if portions is None:
                raise _too_small(
                    load, budget or 0, PortionFinder(everything, buffers).most_freed() if can_stream else None
                )
            chosen.append((load, portions))
    return chosen


def _too_small(load: DeviceWeights, budget: int, freed: int | None) -> DoesNotFit:
    if freed is None:
        return DoesNotFit(
            f"{load.device} must hold {readable(load.nbytes)} of weights, but its limit is {readable(budget)}.",
            "add_store",
        )
    largest = max(
        (unit for group in load.blocks + load.others for unit in group), key=lambda u: u.packed_bytes, default=None
    )
    return DoesNotFit(
        f"{load.device} needs at least {load.nbytes - freed} bytes ({readable(load.nbytes - freed)}) for streaming "
        f"buffers and for what cannot stream, but its limit is {readable(budget)}"
        + (f"; the largest layer is {display_name(largest.path)}" if largest else "")
        + ".",
        "raise_budget",
    )


def _refine(spec: ModelSpec, blocks: list[str]) -> list[str] | None:
    """Replace the largest blocks by their children; None if no block has any."""
    parts = {path: spec.parts_of(path) for path in blocks}
    sizes = {path: spec.subtree_bytes.get(path, 0) for path in blocks if parts[path]}
    if not sizes:
        return None
    largest = max(sizes.values())
    return [p for path in blocks for p in (parts[path] if 2 * sizes.get(path, -1) >= largest else [path])]


def _house(chosen: _Chosen, stores: Mapping[str, int], buffers: int) -> tuple[dict[str, str], list[Unit]]:
    """Return a store for every unit that streams, and the units for which there is none."""
    rank = chosen[0][0].rank if chosen else 0
    portions = [units for load, found in chosen if load.rank == rank for units in found]
    homes, left = _deal(portions, stores)
    if DISK in homes.values() and CPU in stores:
        # Reads for a GPU land in RAM first, in buffers that count against its budget.
        largest = [max((sum(u.packed_bytes for u in units) for units in found), default=0) for _, found in chosen]
        staging = buffers * sum(largest)
        if 0 < stores[CPU] < staging:
            raise DoesNotFit(
                f"Reading from disk takes {readable(staging)} of RAM for buffers, but the budget of cpu is "
                f"{readable(stores[CPU])}. Raise it."
            )
        homes, left = _deal(portions, {**stores, CPU: max(0, stores[CPU] - staging)})
    return homes, left


def _no_place(left: list[Unit], budgets: Mapping[str, int]) -> DoesNotFit:
    listed = ", ".join(f"{device} {readable(budget)}" for device, budget in budgets.items())
    nbytes = readable(sum(unit.packed_bytes for unit in left))
    cause = f"The limits ({listed}) leave no place for {nbytes}, first {display_name(left[0].path)}."
    if DISK in budgets and left[0].converted:
        return DoesNotFit(
            f"{cause} It is cast, fused or unpacked as it is loaded, so it cannot stream from disk. Raise the "
            "budget of cpu."
        )
    return DoesNotFit(cause, "add_memory")


def _deal(portions: list[list[Unit]], stores: Mapping[str, int]) -> tuple[dict[str, str], list[Unit]]:
    """Fill the stores in their order. Returns each unit's store, and the units that are left over."""
    homes = {}
    room = dict(stores)
    batches = [(portions, list(stores))]
    if DISK in stores and CPU in stores and any(unit.converted for units in portions for unit in units):
        # What cannot rest on disk has the first claim on the other stores.
        converted, others = (
            [[u for u in units if u.converted == is_so] for units in portions] for is_so in (True, False)
        )
        batches = [(converted, [device for device in stores if device != DISK]), (others, list(stores))]
    left: list[Unit] = []
    for batch, devices in batches:
        for device in devices:
            taken, batch = take(batch, room[device], lambda unit: unit.packed_bytes, whole=True)
            homes.update({unit.path: device for unit in taken})
            room[device] -= sum(unit.packed_bytes for unit in taken)
        left += [unit for units in batch for unit in units]
    return homes, left


class PortionFinder:
    """Finds the smallest portions of some hooked modules that free a given number of bytes."""

    def __init__(self, groups: Groups, buffers: int) -> None:
        # Projections stream first, since fusing them takes as much again wherever they rest.
        self._groups = [
            sorted(group, key=lambda unit: (not unit.members, -unit.packed_bytes)) for group in groups if group
        ]
        self._shapes = [tuple((unit.packed_bytes, unit.streamed_bytes) for unit in group) for group in self._groups]
        self._counts = Counter(self._shapes)
        self._buffers = buffers
        totals = sorted({sum(packed for packed, _ in shape) for shape in self._counts})
        largest = totals[-1] if totals else 0
        ladder = {math.ceil(largest / 1.5**step) for step in range(24)}
        self._caps = sorted(ladder.union(totals[:: -math.ceil(len(totals) / 16) or 1]))

    def _measure(self, cap: int) -> tuple[int, int]:
        """Return the bytes that stream when no portion exceeds ``cap``, and the bytes of the buffers."""
        streamed = largest = 0
        for shape, count in self._counts.items():
            picked = _pick(shape, cap)
            streamed += count * sum(shape[index][1] for index in picked)
            largest = max(largest, sum(shape[index][0] for index in picked))
        return streamed, self._buffers * largest

    def most_freed(self) -> int:
        return max(0, *(streamed - ring for streamed, ring in map(self._measure, self._caps)))

    def free(self, nbytes: int, at_least: int = 0) -> list[list[Unit]] | None:
        """Return portions that free ``nbytes`` beyond their buffers and hold ``at_least`` bytes, or else None."""

        def surplus(cap: int) -> int:
            streamed, ring = self._measure(cap)
            return streamed - max(nbytes + ring, at_least)

        # Larger portions need larger buffers, so the largest cap is not always enough where a smaller one is.
        low = 0
        for high in self._caps:
            if surplus(high) >= 0 and self._measure(high)[0]:
                break
            low = high
        else:
            return None
        cap = low + bisect.bisect_left(range(low, high), True, key=lambda cap: surplus(cap) >= 0)
        picks = {shape: _pick(shape, cap) for shape in self._counts}
        portions = [[group[index] for index in picks[shape]] for group, shape in zip(self._groups, self._shapes)]
        return trim(portions, surplus(cap))


def _pick(shape: _Shape, cap: int) -> list[int]:
    picked = []
    for index, (packed, _) in enumerate(shape):
        if packed <= cap:
            cap -= packed
            picked.append(index)
    return picked


def _real(unit: Unit) -> int:
    return unit.streamed_bytes


def trim(portions: Groups, surplus: int) -> list[list[Unit]]:
    """Keep up to ``surplus`` bytes resident after all: the first portion, which nothing hides, then some of each."""
    if not portions:
        return []
    kept, (first,) = take(portions[:1], surplus, _real)
    return [first, *take(portions[1:], surplus - sum(map(_real, kept)), _real)[1]]


def take(
    portions: Groups, quota: int, size: Callable[[Unit], int], *, whole: bool = False
) -> tuple[list[Unit], list[list[Unit]]]:
    """Take up to ``quota`` bytes, spread evenly. With ``whole``, prefer whole portions, which stay one copy each."""
    left = [list(units) for units in portions]
    totals = [sum(map(size, units)) for units in left]
    total = sum(totals)
    taken: list[Unit] = []
    spent = passed = 0

    def take_from(units: list[Unit], limit: int) -> None:
        nonlocal spent
        staying = []
        for unit in units:
            if spent + size(unit) <= limit:
                spent += size(unit)
                taken.append(unit)
            else:
                staying.append(unit)
        units[:] = staying

    for units, nbytes in zip(left, totals):
        passed += nbytes
        due = quota * passed // max(total, 1)
        if not whole or spent + nbytes <= due:
            take_from(units, due)
    for units in left:
        take_from(units, quota)
    return taken, left
