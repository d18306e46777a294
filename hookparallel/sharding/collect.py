"""Assembling some or all indices of a sharded tensor at the sites that want them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .mesh import Mesh, Message
from .partition import Geometry, Ranges, Run, runs_of
from .tape import Tape, Thunk, now, then
from .tensor import Shard, on_meta, view_of

Wanted = tuple[int, Ranges]  # a site, and the indices that it needs


def collect(mesh: Mesh, shard: Shard, wanted: Sequence[Wanted]) -> list[Any]:
    """Return new tensors with the wanted indices of the shard's own axis; None for sites in other processes."""
    geometry = shard.layout.geometry
    home = shard.device
    assert shard.layout.cut is not None
    axis, partition = shard.layout.cut
    parts = shard.parts()
    messages: list[Message] = []
    plans: list[list[tuple[int, int, Run]]] = [[] for _ in wanted]  # each run's message, and its position there
    for (site, ranges), plan in zip(wanted, plans):
        runs = runs_of(partition, ranges)
        for part in dict.fromkeys(run.part for run in runs):
            own = [run for run in runs if run.part == part]
            start = own[0].position
            count = own[-1].position + own[-1].length - own[0].position
            tensor = now(parts[part]).narrow(axis, start, count) if part in parts else None
            size = _resized(geometry.size, axis, count)
            plan += [(len(messages), run.position - start, run) for run in own]
            messages.append(Message(tensor, mesh.site_of(part), site, size, geometry.dtype))
    arrived = mesh.send(messages, home)()
    stride = _dense_stride(geometry)

    def assemble(site: int, plan: list[tuple[int, int, Run]]) -> Tensor:
        size = _resized(geometry.size, axis, sum(run.length for *_, run in plan))
        order = sorted(range(len(size)), key=lambda dim: (-stride[dim], size[dim] == 1, dim))
        result = torch.empty_permuted(size, order, dtype=geometry.dtype, device=mesh.card(site, home))
        for message, position, run in plan:
            result.narrow(axis, run.start, run.length).copy_(arrived[message].narrow(axis, position, run.length))
        return result

    return [assemble(site, plan) if site in mesh.local else None for (site, _), plan in zip(wanted, plans)]


def runs_for(mesh: Mesh, tape: Tape, shard: Shard, wanted: Mapping[int, Ranges]) -> dict[int, list[Any]]:
    """Return each part's wanted runs. Unlike ``collect``, it joins none, and computes only those that change site."""
    assert shard.layout.cut is not None
    axis, partition = shard.layout.cut
    parts = shard.parts()
    geometry = shard.layout.geometry
    pieces: dict[int, list[Any]] = {part: [] for part in wanted}
    messages = []
    places = []
    for part, ranges in wanted.items():
        for run in runs_of(partition, ranges):
            source = mesh.site_of(run.part)
            target = mesh.site_of(part)
            piece = then(parts[run.part], Tensor.narrow, axis, run.position, run.length) if run.part in parts else None
            if source != target:
                size = _resized(geometry.size, axis, run.length)
                messages.append(Message(now(piece), source, target, size, geometry.dtype))
                places.append((part, len(pieces[part])))
            elif piece is not None and run.part != part:
                # A copy lets the rest of the other part go, and is safe from later writes to it.
                piece = tape.record(run.part, Tensor.clone, piece) if type(piece) is Thunk else piece.clone()
            pieces[part].append(piece)
    for (part, index), arrived in zip(places, mesh.send(messages, shard.device)()):
        pieces[part][index] = arrived
    return pieces


def copies(mesh: Mesh, shard: Shard, sites: Sequence[int]) -> list[Any]:
    """Return all of a sharded tensor at each of these sites."""
    source = shard if shard.layout.cut else Shard(shard.store, shard.store.layout, shard.device)
    assert source.layout.cut is not None
    everything = ((0, source.layout.cut.partition.length),)
    found = collect(mesh, source, [(site, everything) for site in sites])
    if source is shard:
        return found
    return [None if each is None else view_of(each, shard.layout.geometry) for each in found]


def _resized(size: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    sizes = list(size)
    sizes[axis] = length
    return tuple(sizes)


@functools.lru_cache(1024)
def _dense_stride(geometry: Geometry) -> tuple[int, ...]:
    return torch.empty_like(on_meta(geometry)).stride()
