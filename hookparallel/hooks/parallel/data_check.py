"""Finding out, by trials, how a call's batch can be cut without changing what the model itself gives for it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...devices.backend import CPU
from ...errors import summary
from ...model.batch_spec import BatchSpec, Cuts
from ...utils import trees
from ...utils.arguments import Arguments
from ...utils.shares import ranges
from ...utils.trees import is_below
from .base import Verdict
from .joining import Joiner, Unjoinable, layout_of
from .verify import compare
from .verify.state import ModelState
from .verify.trial import Outcome, Unsplittable

_REMEDY = "If it can be split, name the per-row arguments with per_row="


class BatchCheck:
    """``trial(rank, arguments)`` runs a rank on copies of the arguments. Rank 0 is the model itself."""

    def __init__(self, batch_spec: BatchSpec, state: ModelState, trial: Callable[[int, Arguments], Outcome]) -> None:
        self._batch_spec, self._state, self._trial = batch_spec, state, trial

    def run(self, arguments: Arguments, counts: list[int], allowed: float) -> Verdict:
        """``arguments`` are copies, which this may change."""
        candidates = list(self._batch_spec.candidates(arguments, sum(counts)))
        varying = [path for path in candidates[0] if not self._batch_spec.is_uniform(path)]
        conclusive = _make_rows_differ([trees.get_at(arguments, path) for path in varying])
        try:
            whole = self._trial(0, arguments)
        except Unsplittable as reason:
            return Verdict(obstacle=str(reason))
        except torch.OutOfMemoryError:
            return Verdict(obstacle=f"the whole batch fits no card for a check. {_REMEDY}")
        except Exception as error:
            # The fault may be in this call's values, and the model itself will then raise it.
            return Verdict(obstacle=f"its check failed ({summary(error)})", conclusive=False)
        for path, value in whole.assigned.items():
            if trees.tensors(value):
                return Verdict(obstacle=f"the model stores tensors in {path[0]}, as in a cache")
        problems = []
        for cuts in candidates:
            try:
                return self._try(arguments, counts, cuts, whole, allowed, conclusive)
            except (Unjoinable, Unsplittable) as error:
                problems.append(str(error).rstrip("."))
            except Exception as error:
                problems.append(f"a share fails with {summary(error)}")
        return Verdict(obstacle=f"no way of cutting it matches the unsplit result ({problems[0]}). {_REMEDY}")

    def _try(
        self, arguments: Arguments, counts: list[int], cuts: Cuts, whole: Outcome, allowed: float, conclusive: bool
    ) -> Verdict:
        parts = [
            self._trial(rank, self._batch_spec.shard(arguments, cuts, rows, sum(counts)))
            for rank, rows in enumerate(ranges(counts))
            if counts[rank]
        ]
        outputs, dealt = [part.output for part in parts], [count for count in counts if count]
        layout = layout_of(whole.output, outputs, sum(counts))
        joined = Joiner(dealt, layout, compare.between([part.device for part in parts])).join(outputs)
        if problem := compare.difference(whole.output, joined, allowed):
            raise Unsplittable(problem)
        for part in parts:
            if any(is_below(path[:-1], cuts) for path in part.assigned):
                raise Unsplittable("the model writes into an argument that is cut")
            between = compare.between([whole.device, part.device])
            if problem := compare.effects(whole, part, self._state, cuts, self._batch_spec.notes, between):
                raise Unsplittable(f"{problem} from the whole batch")
        edits_rows = any(is_below(path, cuts) for path in whole.edited)
        return Verdict(cuts, layout, edits_rows, conclusive=conclusive)


def _make_rows_differ(per_row: list[object]) -> bool:
    """Equal rows, as in a warm-up call, would hide a model that mixes them. Returns whether they now differ."""
    tensors = [node for node in per_row if isinstance(node, Tensor)]
    generator = torch.Generator().manual_seed(0)
    differ = False
    for tensor in tensors:
        if not bool((tensor == tensor[:1]).all()):
            differ = differ or tensor is tensors[0]
        elif tensor.is_floating_point() and 0 not in tensor.stride():
            noise = torch.rand(tensor.shape, generator=generator, device=CPU).to(tensor.device, tensor.dtype)
            if tensor.dim() > 1:
                tensor.add_(noise)
            else:
                tensor.mul_(1 - noise / 2)
            differ = differ or tensor is tensors[0]
    return differ
