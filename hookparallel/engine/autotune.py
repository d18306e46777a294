"""Correcting a plan from the calls that it serves: their batch, their time and their memory."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..devices import backend
from ..devices.meter import Meter
from ..devices.timeline import GIVING_WAY, Span, Timeline
from ..events import Events
from ..hooks.executor import Executor
from ..hooks.parallel.base import SplitRecord
from ..model.call_size import CallSize
from ..placement.machine import Machine
from ..placement.model_spec import ModelSpec
from ..placement.plan import Placement
from ..placement.solver.cost_model import SplitOverhead, Workload, guess_operations
from ..placement.solver.validate import LOW_HEADROOM
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.strategies.other_tools import Chain
from ..placement.strategies.shared import Spreadable
from ..placement.values import ALL, CPU, DISK
from ..utils.fqn import ancestors
from ..utils.sizes import readable
from .planner import Plan

_HABIT = 3  # calls in a row with a batch size that was left before
_TOKENS_AHEAD = 1024  # for which a KV cache gets room before they come
_LARGER = 1.1  # times the tokens of the calls that a plan is for
_NOTABLE = 0.25  # of the work, or of a hidden state for each block

Survey = Callable[[], tuple[Placement, ModelSpec, Machine]]  # the plan in force, and the model and machine as they are


class Decoding(NamedTuple):
    """A call of a language model that is given a KV cache, as those of ``generate`` are."""

    lead: str  # the card that computes its first layer
    per_token: int  # the bytes that a token adds to the cache
    kv_bytes: Callable[[], Counter[str]]  # what the cache holds now, by device


class Tuner:
    """Observes each call, and may ask for a new plan: ``before`` and ``after`` return the reason, and ``strategy`` is
    then what to plan by. This one serves a fixed plan, and only warns when a call nearly fills a card."""

    def __init__(self, strategy: Strategy, record: SplitRecord, timeline: Timeline, events: Events) -> None:
        self.strategy = strategy
        self._record = record
        self._timeline = timeline
        self._events = events
        self._largest = 0  # the most tokens that a call has had
        self._peaks: dict[torch.device, int] = {}

    @property
    def is_measuring(self) -> bool:
        """Whether a new plan will follow this call anyway."""
        return False

    @property
    def may_spread(self) -> bool:
        """Whether the model may yet use other cards than it does."""
        return False

    @property
    def free_cards(self) -> list[str]:
        """The cards of which it may take whatever is free, if it chooses among them."""
        return []

    @property
    def budgets_a_cache(self) -> bool:
        """Whether its plans leave room for the whole KV cache, so that what that holds now counts as free."""
        return False

    def measure_again(self) -> None:
        """Ask for the next call to be measured, since the plan left the last one too little room."""

    def before(self, size: CallSize, least: int, survey: Survey, decoding: Decoding | None) -> str | None:
        """Return a reason to replan, or None. However it runs, the call needs ``least`` bytes on its first card."""
        return None

    def is_faster_alone(self, size: CallSize, placement: Placement, survey: Survey) -> bool:
        """Whether the first card had better take this call by itself, although the plan splits it."""
        return False

    def start(self, size: CallSize, executors: Sequence[Executor]) -> None:
        """Begin to observe a call, under whatever plan ``before`` led to."""
        if size.batch * size.tokens > self._largest:
            self._largest = size.batch * size.tokens
            self._peaks = {device: backend.peak_memory(device) for rank in executors for device in rank.computing}

    def cancel(self) -> None:
        """Stop observing a call that was interrupted."""
        self._peaks = {}

    def after(self, error: BaseException | None, plan: Plan, machine: Machine, is_telling: bool) -> str | None:
        """Return a reason to replan, or None. The call's peak ``is_telling`` unless the card was filled on purpose."""
        peaks = self._peaks
        self._peaks = {}
        if not (is_telling or error):
            return None
        for device, before in peaks.items():
            out = backend.is_out_of_memory(error) and device != backend.CPU
            if (peak := backend.peak_memory(device)) > before or out:
                free, total = backend.memory(device)
                left = max(0, free + backend.allocated(device) - peak)
                if left < LOW_HEADROOM * total or (out and len(peaks) == 1):
                    when = "in a call that ran out of memory" if out else "at the peak of a call"
                    self._events.emit(
                        "low_headroom", once=(device, out), device=str(device), free=left, total=total, when=when
                    )
        return None


class ChainTuner(Tuner):
    """Plans a device chain again when the batch goes from one row to several, or back."""

    strategy: Chain

    def before(self, size: CallSize, least: int, survey: Survey, decoding: Decoding | None) -> str | None:
        if (size.batch > 1) == (self.strategy.batch > 1):
            return None
        self.strategy = self.strategy.for_calls(size.batch)
        return f"the batch is now {size.batch}"


class AutoTuner(Tuner):
    """Times the first call of each size, and plans again with the speed and the memory that it showed."""

    def __init__(self, strategy: Auto, record: SplitRecord, timeline: Timeline, events: Events) -> None:
        super().__init__(strategy, record, timeline, events)
        self._auto = strategy
        self._break_even: dict[int, float] = {}  # by batch, the calls after which a plan for it repays the move
        self._alone: dict[tuple[int, int], bool] = {}  # by batch and tokens
        self._fitted = 0  # the largest batch times tokens that a plan was made for
        self._batches_planned: set[int] = set()
        self._last_batch = self._streak = self._least = 0
        self._due = False  # the next call is to be measured
        self._has_measured_again = False  # once is enough, for a call that no plan has room for
        self._out_of_memory = False  # in the last call
        self._computing: list[torch.device] = []
        # Of the stretch that is being measured:
        self._spans: list[Span] = []
        self._meters: dict[str, Meter] = {}
        self._activations = 0
        self._kv_bytes: Callable[[], Counter[str]] = Counter
        self._kv_before: Counter[str] = Counter()
        self._per_token = 0.0  # the activations of the largest call that was measured

    def _plan_for(self, workload: Workload) -> None:
        self.strategy = self._auto = self._auto.for_calls(workload)
        self._break_even.clear()
        self._alone.clear()

    @property
    def is_measuring(self) -> bool:
        return self._due and not self._auto.workload.after_oom

    @property
    def free_cards(self) -> list[str]:
        budgets = self._auto.budgets or {}
        cards = [name for name in budgets if name not in (CPU, DISK)]
        return cards if all(budgets.get(name) == ALL for name in (*cards, CPU)) else []

    @property
    def budgets_a_cache(self) -> bool:
        return bool(self._auto.workload.lead)

    def measure_again(self) -> None:
        if not (self._due or self._has_measured_again):
            self._fitted = 0
            self._has_measured_again = True

    def before(self, size: CallSize, least: int, survey: Survey, decoding: Decoding | None) -> str | None:
        batch = size.batch
        tokens = size.tokens
        self._least = least
        self._kv_bytes = decoding.kv_bytes if decoding else Counter
        if decoding:
            return self._before_tokens(size, decoding, survey)
        old = dataclasses.replace(self._auto.workload, lead="", cache=0)
        if self._out_of_memory:
            self._out_of_memory = False
            reason = "the last call ran out of memory"
        elif batch * tokens > _LARGER * self._fitted or self._repays_a_move(batch, tokens, survey):
            reason = f"the call has a batch of {batch} and about {tokens} tokens"
        else:
            return None
        self._due = old.flops is None or old.after_oom or batch * tokens > _LARGER * self._fitted
        self._fitted = max(self._fitted if batch == old.batch else 0, batch * tokens)
        self._batches_planned.add(batch)
        self._plan_for(dataclasses.replace(old.scaled(batch, tokens), has_latents=size.has_latents, least=least))
        return reason

    def _before_tokens(self, size: CallSize, decoding: Decoding, survey: Survey) -> str | None:
        """Plan for decoding, with the room that this call needs. That room is taken back once it is no longer used."""
        old = self._auto.workload
        count = size.batch * size.tokens
        is_new = count > _LARGER * self._fitted or not old.lead
        activations = None if is_new else int(self._per_token * count)
        # A cache is made anew in every call, which leaves gaps.
        cache = size.cache_bytes * 5 // 4 + count * decoding.per_token
        needed = cache + (activations or 0)
        planned = old.cache + (old.activations or 0)
        ahead = _TOKENS_AHEAD * size.batch * decoding.per_token if size.cache_bytes else 0
        wanted = dataclasses.replace(old.scaled(size.batch, size.tokens), activations=activations, lead=decoding.lead)
        wanted = dataclasses.replace(wanted, cache=cache + min(ahead, 4 * cache))
        self._streak = self._streak + 1 if wanted.cache + (activations or 0) < planned else 0
        if self._out_of_memory:
            reason = "the last call ran out of memory"
        elif is_new or needed > 1.05 * planned:
            reason = f"the call has {count} new tokens, and the KV cache grows to about {readable(cache)}"
        elif self._repays_a_return(wanted := dataclasses.replace(wanted, room=0, after_oom=False), survey):
            reason = "the room that a longer prompt needed is free again"
        else:
            return None
        self._due = is_new or wanted.after_oom
        self._out_of_memory = False
        self._fitted = count if is_new else self._fitted
        self._plan_for(wanted)
        return reason

    def _repays_a_return(self, wanted: Workload, survey: Survey) -> bool:
        """Whether weights should come back: once the time lost would have paid for that, and for leaving again."""
        key = -wanted.cache.bit_length()  # not above zero, since the other keys of _break_even are batches
        if self._streak >= _HABIT and key not in self._break_even:
            placement, spec, machine = survey()
            machine = dataclasses.replace(machine, rooms={})
            self._break_even[key] = self._auto.for_calls(wanted).break_even(placement, spec, machine)
        return self._streak >= max(_HABIT, 2 * self._break_even.get(key, math.inf))

    def _repays_a_move(self, batch: int, tokens: int, survey: Survey) -> bool:
        """Whether to plan for a call that fits the present plan: once the time lost to that would have paid for it."""
        self._streak = self._streak + 1 if batch == self._last_batch else 1
        self._last_batch = batch
        workload = self._auto.workload
        if batch == workload.batch:
            return False
        if batch not in self._batches_planned:
            return True
        if self._streak < _HABIT:
            return False
        if batch not in self._break_even:
            self._break_even[batch] = self._auto.for_calls(workload.scaled(batch, tokens)).break_even(*survey())
        return self._streak >= self._break_even[batch]

    def _at(self, batch: int, tokens: int) -> Auto:
        workload = self._auto.workload
        is_planned = (batch, tokens) == (workload.batch, workload.tokens)
        return self._auto if is_planned else self._auto.for_calls(workload.scaled(batch, tokens))

    def is_faster_alone(self, size: CallSize, placement: Placement, survey: Survey) -> bool:
        """Whether one card beats the split for a call smaller than planned, where exchanges may add to a busy link."""
        workload = self._auto.workload
        key = (size.batch, size.tokens)
        split = placement.split
        if not (
            split and split.kind == "tokens" and _LARGER * size.batch * size.tokens < workload.batch * workload.tokens
        ):
            return False
        if key not in self._alone:
            # The weights stay as they are, with the room that the larger calls need.
            scaled = dataclasses.replace(workload.scaled(*key), activations=workload.activations)
            cards = [rows[0].compute for rows in placement._tables]
            candidates = self._auto.for_calls(scaled).candidates(*survey()[1:])
            seconds = {(each.kind, frozenset(each.shares)): each.seconds for each in candidates}
            alone = seconds.get(("single", frozenset(cards[:1])), math.inf)
            self._alone[key] = alone < seconds.get(("tokens", frozenset(cards)), 0)
        return self._alone[key]

    def start(self, size: CallSize, executors: Sequence[Executor]) -> None:
        self._computing = list(executors[0].computing)
        self._observe(True)

    def cancel(self) -> None:
        self._observe(False)

    def _observe(self, begins: bool) -> None:
        was_recording = self._timeline.stop(self._spans)
        if begins and self._due:
            self._spans = []
            self._timeline.recordings.append(self._spans)
            self._meters = {str(device): Meter(device) for device in self._computing}
            self._kv_before = self._kv_bytes()
        elif was_recording:
            grown = self._kv_bytes() - self._kv_before
            self._activations = max(0, *(meter.read_reserved() - grown[name] for name, meter in self._meters.items()))
            self._meters = {}

    def after(self, error: BaseException | None, plan: Plan, machine: Machine, is_telling: bool) -> str | None:
        self._observe(False)
        workload = self._auto.workload
        if backend.is_out_of_memory(error):
            # The call's tensors live as long as its error does, so the weights move when the next call begins.
            left = max(0, min(machine[name].free - plan.layout.footprint[name] for name in map(str, self._computing)))
            # The next call is measured with the cards nearly empty. What was too little is never tried again.
            room = workload.room if workload.after_oom else max(workload.room, int(1.25 * left))
            self._plan_for(dataclasses.replace(workload, room=room, after_oom=True))
            self._out_of_memory = True
            self._events.emit("room_made", nbytes=left)
            return None
        failed = frozenset(self._record.unsplittable)
        overhead = self._overhead(plan)
        if failed == workload.unsplittable and (error or not (self._due or overhead)):
            return None
        reason = "the split did not suit the call"
        workload = dataclasses.replace(workload, overhead={**workload.overhead, **overhead})
        if self._due and not error:
            self._due = False
            reason = "a call was measured"
            tally = self._record.tally
            sliced = self._record.sliced_room
            activations = max(self._activations, tally.peak_bytes if tally and not sliced else 0)
            workload = dataclasses.replace(
                workload, flops=self._flops(plan, machine), activations=activations, after_oom=False
            )
            self._per_token = activations / (workload.batch * workload.tokens)
            if sliced:
                workload = dataclasses.replace(workload, sliced=sliced, least=max(sliced, self._least))
        self._spans = []
        self._plan_for(dataclasses.replace(workload, unsplittable=failed))
        return reason

    def _overhead(self, plan: Plan) -> dict[str, SplitOverhead]:
        """Return what the last call's split lost, if so much more than was priced that the choice may change."""
        tally = self._record.tally
        split = plan.placement.split
        workload = self._auto.workload
        if not (tally and split and len(split.shares) > 1) or self._due or split.kind in workload.overhead:
            return {}
        overhead = SplitOverhead(1 - tally.split_share, tally.gathered_bytes.total(), tally.operations)
        exchanged = len(plan.spec.blocks) * workload.batch * workload.tokens * plan.spec.width * plan.spec.itemsize
        is_notable = overhead.unsplit > _NOTABLE or overhead.gathered > _NOTABLE * exchanged
        return {split.kind: overhead} if is_notable or overhead.operations > 2 * guess_operations(plan.spec) else {}

    def _flops(self, plan: Plan, machine: Machine) -> dict[str, float] | None:
        """Return each block's work for one sample, from the measured call's times. None if nothing was timed."""
        flops = dict.fromkeys(["", *plan.spec.blocks], 0.0)
        pauses: list[Span] = []  # since the last block ended
        for span in self._spans:
            if span.track == GIVING_WAY:
                pauses.append(span)
            elif span.track == "compute" and span.device in self._computing:
                inside = [
                    each for each in pauses if each.device == span.device and each.start.seconds_since(span.start) >= 0
                ]
                seconds = max(0.0, span.seconds - sum(each.seconds for each in inside))
                pauses = []
                block = next(path for path in ancestors(span.name) if path in flops)
                flops[block] += seconds * machine[str(span.device)].flops / self._auto.workload.batch
        # A first call also loads and compiles kernels, which shows in the first block of each kind.
        alike = defaultdict(list)
        for path in plan.spec.blocks:
            alike[plan.spec.subtree_bytes[path]].append(path)
        for paths in alike.values():
            typical = statistics.median(flops[path] for path in paths)
            flops.update({path: typical for path in paths if flops[path] > 4 * typical > 0})
        return flops if any(flops.values()) else None


class JobTuner(AutoTuner):
    """Measures calls as for ``Auto``, but keeps to the shared plan until Auto's would have saved the job time.

    Auto's plan keeps its weights on the cards, so the other models then stream theirs. That is the price.
    """

    def __init__(self, strategy: Spreadable, record: SplitRecord, timeline: Timeline, events: Events) -> None:
        super().__init__(strategy.auto, record, timeline, events)
        self.strategy = self._shared = strategy
        self._gains: dict[tuple[int, int], float] = {}  # in seconds a call, by its batch and tokens
        self._calls: Counter[tuple[int, int]] = Counter()
        self._moving = 0.0  # the seconds that the change of plan would take, when that was last worked out

    @property
    def may_spread(self) -> bool:
        return max(self._gains.values(), default=0) > 0 or self._shared.usage.seconds is None

    def _plan_for(self, workload: Workload) -> None:
        is_sharing = self.strategy is self._shared
        super()._plan_for(workload)
        if is_sharing:
            self.strategy = self._shared

    def before(self, size: CallSize, least: int, survey: Survey, decoding: Decoding | None) -> str | None:
        reason = super().before(size, least, survey, decoding)
        key = (size.batch, size.tokens)
        self._shared.usage.calls += 1
        if self.strategy is not self._shared:
            return reason
        self._calls[key] += 1
        if self.is_measuring:
            return None
        if key not in self._gains:
            self._price(key, *survey()[1:])
        if not self._has_repaid(key):
            return None
        _, spec, machine = survey()  # another model may have taken the cards since
        self._price(key, spec, machine)
        self._moving = self._shared.seconds_to_spread(self._auto, spec, machine)
        if not self._has_repaid(key):
            return None
        self.strategy = self._auto
        return "computing on several cards saves more time than the other models lose"

    def _has_repaid(self, latest: tuple[int, int]) -> bool:
        """Whether all its calls so far, at their several sizes, would have saved more than spreading costs."""
        saved = sum(count * self._gains.get(key, 0.0) for key, count in self._calls.items())
        # The others lose in every job. The move is made once, and serves at least as many calls again.
        return self._gains[latest] > 0 and saved > self._shared.seconds_lost_by_others() + self._moving / 2

    def after(self, error: BaseException | None, plan: Plan, machine: Machine, is_telling: bool) -> str | None:
        reason = super().after(error, plan, machine, is_telling)
        if self.strategy is not self._shared:
            return reason
        if reason:
            self._price((self._auto.workload.batch, self._auto.workload.tokens), plan.spec, machine)
        return None

    def _price(self, key: tuple[int, int], spec: ModelSpec, machine: Machine) -> None:
        self._plan_for(self._shared.among_others(self._auto, spec, machine))
        self._gains[key] = self._shared.price(self._at(*key), spec, machine)
