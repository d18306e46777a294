"""Finding out, by trial on a replica, how a call's batch can be cut without changing the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..devices import CPU
from ..errors import summary
from ..links import Links
from ..placement.shares import ranges
from ..weights.inventory import attributes
from . import compare
from .arguments import Arguments
from .mirror import preserving
from .replica import Replica, worker_error
from .rows import Cuts, Rows, Unjoinable, join, layout_of

_REMEDY = "If it can be split, name the per-row arguments with per_row="


@dataclass(frozen=True)
class Verdict:
    cuts: Cuts = ()
    axes: dict[trees.Path, int] | None = None
    obstacle: str | None = None
    conclusive: bool = True  # it holds for other values of the same signature


@dataclass
class _Outcome:
    """All that a call produced, on the CPU."""

    output: Any
    state: list[Tensor]
    kept: dict[str, Tensor]  # what it assigned to attributes and buffers
    edited: dict[trees.Path, Any]  # arguments that it edited in place, and numbers that it wrote into them
    wrote: trees.Path | None  # where in the arguments it stored a tensor


class BatchCheck:
    def __init__(self, rows: Rows, replicas: list[Replica], lead: torch.device, positional: int, links: Links) -> None:
        self._rows, self._replicas, self._lead, self._positional, self._links = rows, replicas, lead, positional, links

    def run(self, arguments: Arguments, counts: list[int], allowed: float) -> Verdict:
        """``arguments`` are copies, which this may change."""
        batch = sum(counts)
        replica = max(zip(self._replicas, counts[1:]), key=lambda pair: pair[1])[0]
        candidates = list(self._rows.candidates(arguments, batch))
        varying = [path for path in candidates[0] if not self._rows.is_uniform(path)]
        conclusive = _make_rows_differ([trees.get_at(arguments, path) for path in varying])
        try:
            whole = self._trial(replica, arguments)
        except torch.OutOfMemoryError:
            return Verdict(obstacle=f"the whole batch does not fit {replica.device} for a check. {_REMEDY}")
        except Exception as error:
            # The fault may be in this call's values, and the model itself will then raise it.
            return Verdict(obstacle=f"its check failed on {replica.device} ({summary(error)})", conclusive=False)
        if whole.wrote:
            return Verdict(obstacle=f"the model stores tensors in {trees.dotted(whole.wrote[:1])}, as in a cache")
        problems = []
        for cuts in candidates:
            try:
                shards = [
                    self._rows.shard(arguments, cuts, rows, batch) for rows in ranges(counts) if rows.stop > rows.start
                ]
                parts = [self._trial(replica, shard) for shard in shards]
                outputs = [part.output for part in parts]
                axes = layout_of(whole.output, outputs)
                joined = join(outputs, [count for count in counts if count], axes)
                problem = compare.difference(whole.output, joined, allowed) or _side_effect(whole, parts, cuts, allowed)
            except Exception as error:
                problem = (
                    str(error).rstrip(".") if isinstance(error, Unjoinable) else f"a share fails with {summary(error)}"
                )
            if problem is None:
                return Verdict(cuts, axes, conclusive=conclusive)
            problems.append(problem)
        return Verdict(obstacle=f"no way of cutting it matches the unsplit result ({problems[0]}). {_REMEDY}")

    def _trial(self, replica: Replica, arguments: Arguments) -> _Outcome:
        try:
            return self._attempt(replica, arguments)
        except torch.OutOfMemoryError:
            pass  # outside the handler, whose traceback holds the failed attempt's tensors
        with replica.making_room():
            return self._attempt(replica, arguments)

    def _attempt(self, replica: Replica, arguments: Arguments) -> _Outcome:
        received, _ = replica.receive(arguments, self._lead)
        given = {path: (node, node._version) for path, node in trees.walk(received) if type(node) is Tensor}
        known = {id(tensor) for tensor in trees.tensors(received)}
        held = trees.tensors(received)  # so that no id is reused
        values, assigned = dict(self._rows.data(received)), _assignable(replica)
        with replica.on_stream(), preserving(replica.modules[""], self._links) as backups:
            replica.start(received, self._positional)
            output, error = replica.finish()
            if error:
                raise error if isinstance(error, Exception) else worker_error(replica.device, error)
            wrote = (path for path, node in trees.walk(received) if isinstance(node, Tensor) and id(node) not in known)
            outcome = _Outcome(
                trees.map_tensors(output, lambda tensor: self._links.move(tensor, CPU)),
                [self._links.move(tensor, CPU) for tensor, _ in backups],
                {name: t.cpu() for name, t in _assignable(replica).items() if t is not assigned.get(name)},
                {path: tensor.cpu() for path, (tensor, version) in given.items() if tensor._version != version}
                | {
                    path: node
                    for path, node in self._rows.data(received)
                    if isinstance(node, (str, int, float)) and node is not values.get(path)
                },
                next(wrote, None),
            )
        del held
        return outcome


def _assignable(replica: Replica) -> dict[str, Tensor]:
    return {
        trees.dotted((path, *route)).lstrip("."): value
        for path, module in replica.modules.items()
        for route, value in [*attributes(module), *(((name,), buffer) for name, buffer in module._buffers.items())]
        if type(value) is Tensor
    }


def _side_effect(whole: _Outcome, parts: list[_Outcome], cuts: Cuts, allowed: float) -> str | None:
    """Only the model's own share updates its buffers and shared arguments, so they must not depend on the rows."""
    if compare.difference(whole.state, parts[0].state, allowed):
        return "the model updates a buffer from the whole batch"
    for name, tensor in whole.kept.items():
        if compare.difference(tensor, parts[0].kept.get(name), allowed):
            return f"the model keeps {name}, which it computes from the whole batch"
    for path, tensor in whole.edited.items():
        if path not in cuts and compare.difference(tensor, parts[0].edited.get(path), allowed):
            return f"the model edits {trees.dotted(path)} from the whole batch"
    return None


def _make_rows_differ(per_row: list[Any]) -> bool:
    """Equal rows, as in a warm-up call, would hide a model that mixes them. Returns whether they now differ."""
    tensors = [node for node in per_row if isinstance(node, Tensor)]
    generator = torch.Generator().manual_seed(0)
    differ = False
    for tensor in tensors:
        if not bool((tensor == tensor[:1]).all()):
            differ = differ or tensor is tensors[0]
        elif tensor.is_floating_point() and 0 not in tensor.stride():
            noise = torch.rand(tensor.shape, generator=generator, device=CPU).to(tensor.device, tensor.dtype)
            tensor.add_(noise) if tensor.dim() > 1 else tensor.mul_(1 - noise / 2)
            differ = differ or tensor is tensors[0]
    return differ
