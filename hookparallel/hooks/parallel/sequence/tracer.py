"""Tracing each block of a model once for each kind of call, and leaving no trace of that."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ....model import traits
from ....placement.token_plans import TokenBlocks
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments
from ....utils.trees import Path
from ..base import Ranks
from ..verify import compare
from ..verify.signature import signature
from ..verify.state import BlockState, display
from ..verify.trial import Trial, Unsplittable
from .cuts import BlockCuts, tensors_by_path
from .guesses import Hints, guesses
from .probe import Probe, Refused
from .tracing import Inconclusive, trace

_MOST_KINDS = 8  # of calls whose findings are kept
_ONE_BLOCK = 0.5  # of the rounding that is allowed for a whole model

Finding = BlockCuts | str  # or why the block must run whole
Findings = dict[Hashable, dict[Hashable, Finding]]  # by the kind of call, and then by the block and its arguments


class BlockTracer:
    """See Note [Tracing a block]."""

    def __init__(self, ranks: Ranks, written: Mapping[str, TokenBlocks]) -> None:
        self.model = ranks.primary.root.module
        self.written = written  # by block, what a plan says
        self.spec = ranks.batch_spec
        self.streamed = ranks.streamed
        self.findings: Findings = ranks.checks.findings
        self.transfers = ranks.services.transfers
        # Of the present call:
        self.traced: list[BlockCuts] = []  # what is new
        self.is_conclusive = True
        self._known: dict[Hashable, Finding] = {}
        self._alike: dict[Hashable, Finding] = {}  # the last finding for each kind of block
        self._allowed = 0.0

    def begin(self, key: Hashable, allowed: float) -> None:
        self._known, self._alike, self.traced, self._allowed = self.findings.pop(key, {}), {}, [], allowed
        self.findings[key], self.is_conclusive = self._known, True
        if len(self.findings) > _MOST_KINDS:
            del self.findings[next(iter(self.findings))]

    def per_token(self, path: str, arguments: Arguments) -> tuple[Arguments, set[Path]]:
        """The arguments to cut, and which of them have an entry for each frame."""
        arguments, per_frame = self.spec.per_frame(arguments)
        for name, dims in self.written[path].modulation.items() if path in self.written else ():
            if isinstance(tensor := arguments.get(name), Tensor) and tensor.dim() == dims:
                per_frame.add((name,))
        return arguments, per_frame

    def find(
        self,
        path: str,
        block: nn.Module,
        arguments: Arguments,
        forward: Callable[[Arguments], Any],
        is_live: Callable[[], bool],
        free: Callable[[], int],
    ) -> Finding:
        arguments, per_frame = self.per_token(path, arguments)
        given = signature(arguments), tuple(tensor.shape for tensor in trees.tensors(arguments))
        if (path, given) in self._known:
            return self._known[path, given]
        kind: Any = type(block), tuple(name for name, _ in block.named_parameters()), given[1]
        alike = self._alike.get(kind)
        probe = Probe(forward, arguments, self.spec.notes, is_live, self._allowed >= compare.QUANTIZED)
        candidates = guesses(tensors_by_path(arguments), Hints(self._hints(path), per_frame, self.spec.notes))

        def room(cuts: BlockCuts) -> int:
            return 0 if isinstance(alike, BlockCuts) and alike.arguments == cuts.arguments else max(1, free())

        if isinstance(alike, BlockCuts):
            candidates = itertools.chain([BlockCuts(alike.tokens, alike.arguments)], candidates)
        elif alike:  # every guess has failed for a block like it
            candidates = itertools.islice(candidates, 1)
        try:
            self._require_unrefused(path, arguments)
            search = functools.partial(trace, probe, candidates, _ONE_BLOCK * self._allowed, room)
            finding: Finding = self._without_effects(path, block, arguments, search)
        except Inconclusive as reason:
            self.is_conclusive = False
            return str(reason)
        except (Refused, Unsplittable) as reason:
            finding = str(reason)
        if isinstance(finding, BlockCuts):
            self.traced.append(finding)
        self._known[path, given] = self._alike[kind] = finding
        return finding

    def _hints(self, path: str) -> dict[str, int]:
        if run := self.written.get(path):
            return {**dict.fromkeys(run.tokens, 1), **run.tables}
        return traits.declared_token_axes(self.model)

    def _require_unrefused(self, path: str, arguments: Arguments) -> None:
        for name in self.written[path].refused if path in self.written else ():
            if arguments.get(name) is not None:
                raise Refused(f"it was given {name}, which cannot be split")
        if any(traits.is_cache(value) for value in arguments.values()):
            raise Refused("it is given a cache")
        if torch_compat.has_global_forward_hooks():
            raise Inconclusive("a global forward hook would see only one of its slices")

    def _without_effects(
        self, path: str, block: nn.Module, arguments: Arguments, search: Callable[[], BlockCuts]
    ) -> BlockCuts:
        state, found = BlockState(block, path, self.streamed), []
        devices = list({tensor.device for tensor in trees.tensors(arguments)}) or [torch.device("cpu")]
        trial = Trial(state, devices, self.transfers)

        def call() -> None:
            with trial.guard(must_fit=False):
                found.append(search())

        if changed := trial.run(state, devices[0], {}, call).state:
            # It may be setting itself up, which the real call will then do for good.
            raise Inconclusive(f"it sets {display(next(iter(changed)))}, and each slice would do so again")
        return found[0]
