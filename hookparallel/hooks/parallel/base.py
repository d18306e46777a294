"""What splitting a batch and splitting tokens have in common."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...devices import backend
from ...devices.backend import StreamEvent
from ...errors import HookParallelError, Stopped
from ...model import foreign_hooks
from ...model.batch_spec import BatchSpec, Cuts
from ...model.index import TensorIndex
from ...placement.model_spec import ModelSpec
from ...placement.rows import Split
from ...utils import torch_compat, trees
from ...utils.arguments import Arguments, as_call
from ...utils.trees import is_below
from ..executor import Executor
from ..interface import Options
from ..registration import Services, make_innermost
from ..stages.courier import Couriers
from .joining import ResultLayout
from .replicate import Replica, can_reflect, worker_error
from .verify import compare
from .verify.state import ModelState, Settings, State, ambient_signature, display
from .verify.trial import Baseline, Outcome, Trial, copied

_MAX_VERDICTS = 256
SHARED_WRITE = "the model edits a weight that the cards stream from one copy"


@dataclass(frozen=True)
class Verdict:
    """What the check of a call found: it may be split, it has an ``obstacle``, or it was left ``unchecked``."""

    cuts: Cuts = ()
    layout: ResultLayout | None = None
    edits_rows: bool = False  # the model edits, in place, an argument that is cut
    obstacle: str | None = None
    unchecked: bool = False
    conclusive: bool = True  # it holds for other values of the same signature


class SplitChecks:
    """What one installation has found out about splitting its calls. It outlasts Auto's changes of plan."""

    def __init__(self, allow_fallback: bool) -> None:
        self.allow_fallback = allow_fallback  # a split that raises a named error runs whole instead
        self.verdicts: dict[Hashable, Verdict] = {}
        self.unsplittable: set[str] = set()  # the kinds of split that a call has refused
        self.findings: dict[Hashable, Any] = {}  # what tracing has found out about the blocks
        self.sliced_room = 0  # if the last call needed slices: the bytes that a card needs to take part in them
        self.trials = 0
        self.settings = Settings()
        self.edits_state = False  # a call has edited a buffer in place, so even large ones are backed up
        # Told when the model starts to compute so many samples by itself, and (with None) when it has. A second number
        # says how many pass through its cards meanwhile, if those are more.
        self.observer: Callable[..., object] = lambda *samples: None

    def remember(self, key: Hashable, verdict: Verdict) -> None:
        if len(self.verdicts) >= _MAX_VERDICTS:
            del self.verdicts[next(iter(self.verdicts))]
        self.verdicts[key] = verdict

    def forget(self) -> None:
        self.verdicts.clear()
        self.findings.clear()


@dataclass(frozen=True)
class Ranks:
    """All that a splitter is built from."""

    split: Split
    group: Any  # a process group, if the ranks are its processes
    spec: ModelSpec
    tensor_index: TensorIndex
    primary: Executor
    replicas: list[Replica]
    options: Options
    checks: SplitChecks
    services: Services
    couriers: Couriers | None = None

    @functools.cached_property
    def batch_spec(self) -> BatchSpec:
        return self.options.batch_spec or BatchSpec(self.split.per_row)

    @functools.cached_property
    def streamed(self) -> set[trees.Path]:
        return {path for path, slot in self.tensor_index.slots_by_route().items() if slot.streams}


class Splitter:
    """``scatter`` is the root's last pre-hook and ``gather`` its first post-hook. The model computes one share.

    Note [Trusting a split]
    Replicas take their state from the model before every run. The first call of each signature is compared, in trials,
    with the model's own unsplit result. Every later call is verified where that is cheap; if that fails, the call is
    undone and runs whole.
    """

    splits: str  # what it deals out, as the report names it

    def __init__(self, ranks: Ranks) -> None:
        self.split, self.primary, self.replicas = ranks.split, ranks.primary, ranks.replicas
        self.model, self.device = self.primary.root.module, self.primary.root.device
        self.devices = [self.device, *(replica.device for replica in self.replicas)]
        self.batch_spec = ranks.batch_spec
        self.dealt: Counter[torch.device] = Counter()  # rows or tokens, in the last call
        self.busy: dict[torch.device, tuple[StreamEvent, StreamEvent]] = {}
        self._checks, self._events, self._transfers = ranks.checks, ranks.services.events, ranks.services.transfers
        self._checks.settings.ignored_variables = self.batch_spec.host_variables
        tensor_index = ranks.tensor_index
        self._dtypes = {weight.value.dtype for weight in tensor_index.weights if isinstance(weight.value, torch.Tensor)}
        self._least_tolerance = compare.QUANTIZED if tensor_index.needs() & {"fp8", "fp4"} else 0.0
        self._streamed = ranks.streamed
        self._state: ModelState | None = None
        self._tool: str | None = None  # what in that state keeps the model from being split
        self._late_hooks = 0  # how many calls in a row have had a pre-hook that runs after ``scatter``
        self._stance: Any = None  # of torch.compile, before the trials of this call changed it
        self._settings: Any = None  # torch's, when this call began
        self._started: StreamEvent | None = None
        self.primary.weights.on_shared_write = self._on_shared_write

    def shares(self) -> dict[str, int]:
        return {str(device): count for device, count in self.dealt.items()}

    def busy_seconds(self) -> dict[str, float]:
        return {str(device): end.seconds_since(start) for device, (start, end) in self.busy.items()}

    def begin(self) -> None:
        """Before each call. Ranks that leave ``sdpa_kernel`` or a dispatch mode out of step would leave it on."""
        self._settings = torch_compat.shared_settings()

    def _restore_settings(self) -> None:
        if settings := self._settings:
            torch_compat.restore_shared_settings(*settings)
        self._settings = None

    def scatter(self, arguments: Arguments, positional: int) -> Arguments:
        raise NotImplementedError

    def gather(self, output: Any, error: BaseException | None) -> Any:
        raise NotImplementedError

    def _on_shared_write(self) -> None:
        """The model is about to edit a weight that replicas may be streaming."""
        raise NotImplementedError

    def abandon(self) -> None:
        self._stop_replicas()

    def _stop_replicas(self) -> None:
        for replica in self.replicas:
            replica.stop()
        for replica in self.replicas:
            replica.finish()

    def recover(self) -> None:
        if stance := self._stance:
            torch_compat.restore_compiler_stance(stance)
        self._stance = None
        # A trial's mode that an interrupt left behind would switch torch.compile off.
        torch_compat.remove_dispatch_modes(lambda mode: isinstance(mode, torch_compat.ThreadDispatchMode))
        self.abandon()
        for replica in self.replicas:
            replica.recover()
        self._restore_settings()

    def end(self) -> None:
        """After each call. A snapshot that is out of date would keep the model's old caches alive."""
        self._stance = None
        self._restore_settings()
        if self._state is None:
            return
        is_current = self._state.is_current()
        self._checks.settings.after_call(self._state.features, () if is_current else self._state.assigned())
        if not is_current:
            self._state = None
            for replica in self.replicas:
                replica.forget_source()

    def close(self) -> None:
        self._state = None
        for replica in self.replicas:
            replica.close()

    def _model_state(self) -> ModelState:
        """This reads every module, so a caller that has run none of the model's code since may pass it on."""
        if self._state is None or not self._state.is_current():
            state = ModelState(self.model, self._streamed)
            self._tool = next(filter(None, map(self._tool_in, state.modules.values())), None)
            self._state = state
        return self._state

    def _tool_in(self, module: torch.nn.Module) -> str | None:
        if name := foreign_hooks.step_cache(module):
            return (
                f"the step cache {name} keeps activations of the whole call. Call disable_cache(), or use a pipeline "
                "or offload"
            )
        if self.replicas and "forward" in vars(module) and not can_reflect(module.forward):
            return (
                f"a tool has replaced the forward of a {type(module).__name__}, and its code would use the model's own "
                "weights on every card. Remove it, or use a pipeline or offload"
            )
        return None

    def _waits_for_hooks(self) -> bool:
        """Whether this one call runs whole, since a new pre-hook on the root would see only the model's share."""
        self._late_hooks = 0 if make_innermost(self.model) else self._late_hooks + 1
        if self._late_hooks == 1:
            self.dealt, self.busy = Counter(), {}
            self._events.emit("split_deferred", once=True)
        return self._late_hooks == 1

    def _obstacle(self, arguments: Arguments, state: ModelState | None = None) -> str | None:
        """Why this call must not be split, as far as that is known without a trial."""
        if self._late_hooks:
            return "a pre-hook is added to the model before every call. Register it once"
        if obstacle := self.batch_spec.obstacle(arguments):
            return obstacle
        for path, local in (state or self._model_state()).thread_locals.items():
            if self.replicas and vars(local):
                return f"{display(path)} is a threading.local, which other cards' threads cannot see. Use a ContextVar"
        return self._tool

    def _circumstances(self, state: ModelState | None = None) -> Hashable:
        """What a verdict depends on, besides the arguments."""
        features = (state or self._model_state()).features
        return self._checks.settings.signature(features), ambient_signature(self.devices)

    def _tolerance(self, arguments: Arguments) -> float:
        cast = {foreign_hooks.compute_dtype(module) for module in self._model_state().modules.values()}
        dtypes = {*self._dtypes, *filter(None, cast), *(tensor.dtype for tensor in trees.tensors(arguments))}
        return max(compare.tolerance(dtypes, self.devices), self._least_tolerance)

    @contextlib.contextmanager
    def _uncounted(self) -> Iterator[None]:
        """The report counts the blocks that gave results, and not those of trials."""
        executors = [self.primary, *(replica.executor for replica in self.replicas)]
        before = [(hooked, hooked.calls) for executor in executors for hooked in executor.hooked.values()]
        try:
            yield
        finally:
            for hooked, calls in before:
                hooked.calls = calls

    def _new_trial(self) -> Trial:
        self._checks.trials += 1
        self._stance = torch_compat.compiler_stance()
        return Trial(self._model_state(), [*self.primary.computing, *self.devices[1:]], self._transfers)

    def _trial_on_model(self, arguments: Arguments, positional: int, only_weights: bool = False) -> Outcome:
        def call() -> Any:
            with trial.guard():
                return self._call_again(copies, positional)

        trial, copies = self._new_trial(), copied(arguments, self._transfers)
        outcome = trial.run(self._model_state(), self.device, copies, call, only_weights)
        self._checks.edits_state |= not outcome.state.keys().isdisjoint(self._model_state().tensors)
        return outcome

    def _baseline(self, arguments: Arguments, cuts: Cuts, state: ModelState | None = None) -> Baseline:
        given = State(dict(arguments))
        rows = {path for path in given.tensors if is_below(path, cuts)}
        computing = {*self.primary.computing, *self.devices}
        return Baseline(state or self._model_state(), given, rows, computing, self._transfers, self._checks.edits_state)

    def _call_again(self, arguments: Arguments, positional: int) -> Any:
        """Run the model's forward once more inside the present call."""
        self.primary.keep_on_cpu(arguments)
        return self.primary.run_forward_again(*as_call(arguments, positional))

    def _divergence(self, baseline: Baseline, working: Sequence[tuple[Replica, State]], cuts: Cuts) -> str | None:
        """What the ranks did differently besides their results. The state is that of each replica's arguments."""
        if baseline.random.was_used():
            return "the model draws random numbers, and each card would draw others"
        changed = baseline.model.assigned() | baseline.model.edited()
        for replica, given in working:
            allowed = compare.between([self.device, replica.device])
            for path in changed | replica.state.assigned() | replica.state.edited():
                if not compare.agree(path, baseline.model.at(path), replica.state.at(path), allowed, self.devices):
                    return f"the model sets {display(path)} from its share of the call"
            edited = {path for path in baseline.arguments.edited() | given.edited() if not is_below(path, cuts)}
            for path in edited | baseline.arguments.assigned() | given.assigned():
                if is_below(path, self.batch_spec.notes):
                    continue
                if is_below(path[:-1], cuts) or compare.difference(
                    baseline.arguments.at(path), given.at(path), allowed
                ):
                    return f"the model edits {trees.dotted(path)} from its share of the call"
        return None

    def _undo(self, key: Hashable, baseline: Baseline | None, reason: str) -> None:
        """Take back a call whose split was wrong, and split no more of its kind. See Note [Trusting a split]."""
        self._checks.remember(key, Verdict(obstacle=reason))
        if baseline is None or not baseline.can_undo():
            raise HookParallelError(
                f"The split of this call was wrong, because {reason}. The model has edited its weights or inputs, so "
                "the call cannot be run again here. Make the call again."
            )
        baseline.undo()

    def _clock_in(self) -> None:
        self._started = backend.now(self.device, timed=True)

    def _clock_out(self, working: list[Replica], ended: StreamEvent) -> None:
        assert self._started is not None
        self.busy = {self.device: (self._started, ended)}
        self.busy.update({replica.device: replica.busy for replica in working if replica.busy})


def raise_first(results: list[tuple[Replica, BaseException | None]]) -> None:
    for replica, error in results:
        if error and not isinstance(error, Stopped):
            raise worker_error(replica.device, error)
