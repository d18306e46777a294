"""The steps before and after each call of a placed model."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
from torch import nn

from ..devices import backend
from ..devices.meter import Meter
from ..errors import HookParallelError
from ..hooks.parallel.base import SplitRequest
from ..hooks.root import ActiveForward, Watching
from ..memory.manager import MANAGER
from ..memory.profile import CallProfile
from ..model import traits
from ..model.call_size import BatchSpec, CallSize, size_of_call
from ..model.shape_trace import Peaks
from ..placement.limits import computing_cards
from ..placement.machine import Machine
from ..placement.model_spec import ModelSpec
from ..placement.plan import Placement
from ..placement.values import AS_NEEDED, CPU, DISK
from ..utils.arguments import Arguments
from ..utils.fqn import display_name
from . import estimate, splitting
from .autotune import Decoding
from .pictures import Pictures
from .planner import Plan
from .report import Activity
from .room import CallRoom, Grantee
from .runtime import Runtime

_OWN_PART = 0.15  # of a whole call's memory: what a card that helps with its slices needs beside the keys and values


@dataclass
class _SizedCall:
    """What is known of a call before anything is decided."""

    module: nn.Module
    arguments: Arguments
    size: CallSize
    profile: CallProfile
    is_root: bool  # the model itself is called, and not a part such as its decoder
    is_inside_compiled: bool  # compiled code makes the call
    is_compiled: bool  # that, or some of the model is compiled
    may_not_fit: bool = False  # even once weights have given way
    peaks: Peaks | None = None  # if so, and its shapes could be traced


class Calls:
    """Prepares each call of the model, and learns from it afterwards. The root's hooks report to this."""

    def __init__(self, runtime: Runtime, grantee: Grantee) -> None:
        self.activity: Activity | None = None  # for a host that shows it
        self._runtime = runtime
        self._grantee = grantee
        self._room: CallRoom | None = None
        self._pictures = Pictures(runtime)
        self._sliced: tuple[CallProfile, CallSize, float, Meter] | None = None  # a call that may not fit, with its room

    @property
    def _plan(self) -> Plan:
        assert self._runtime.plan is not None
        return self._runtime.plan

    def on_forward_start(self, call: ActiveForward, arguments: Arguments) -> Watching:
        """Size the call, decide how it runs, and apply that."""
        self._clear_the_way()
        sized = self._size(call, arguments)
        request = self._decide(sized)
        return self._apply(sized, request)

    def _size(self, call: ActiveForward, arguments: Arguments) -> _SizedCall:
        runtime = self._runtime
        session = runtime.session
        assert runtime.sync is not None
        is_inside_compiled = call.is_compiled()
        sized = _SizedCall(
            call.module,
            arguments,
            size_of_call(arguments, session.config.batch_spec or BatchSpec(session.tuner.strategy.per_row)),
            self._profile_of(call.module),
            is_root=call.module is runtime.model,
            is_inside_compiled=is_inside_compiled,
            is_compiled=is_inside_compiled or runtime.sync.is_compiled,
        )
        if sized.is_root:
            self._estimate(sized)
        return sized

    def _decide(self, call: _SizedCall) -> SplitRequest:
        """Settle on a plan, and then on the cards and the slices that this call takes under it."""
        runtime = self._runtime
        tuner = runtime.session.tuner
        if call.is_root:
            self._choose_plan(call)
        # Compiled code would run uncompiled in bands.
        if not call.is_compiled and (
            banded := self._pictures.request(call.module, call.arguments, call.size, call.profile)
        ):
            return banded
        if not call.is_root:  # only now, since a decoder that runs in bands needs no estimate of this kind
            self._estimate(call)
        slices = self._slices_or_refusal(call)
        # A call that is measured runs on one card, so that its time and memory say what any split would take.
        is_alone = tuner.is_measuring or not (call.is_root and self._can_all_help(call.peaks))
        is_alone = is_alone or (
            slices == 1 and tuner.is_faster_alone(call.size, runtime.session.placement, self._survey)
        )
        budgets = estimate.budgets_for_slices(runtime) if call.may_not_fit and slices > 1 else {}
        assert runtime.sync is not None
        return SplitRequest(slices, is_alone, runtime.sync.is_compiled, call.is_inside_compiled, budgets=budgets)

    def _apply(self, call: _SizedCall, request: SplitRequest) -> Watching:
        """Hand the call to its splitter, if any, make room for it, and begin to measure it."""
        runtime = self._runtime
        session = runtime.session
        if call.is_root or request.entry:
            runtime.split_by(splitting.choose_splitter(runtime, call.arguments, request))
        elif runtime.splitter:
            runtime.splitter.request = request  # so that it leaves this call alone
        primary = runtime.executors[0]
        # A host calls parts of a model on purpose, as ComfyUI does to project a prompt before it samples.
        if not (call.is_root or runtime.limits.is_hosted or self._pictures.has_coders):
            session.usage.warn_of_bypassed_root(call.module, primary, session.placement.split is not None)
        session.usage.begin(primary)
        assert runtime.sync is not None
        watching = runtime.sync.watching(call.is_inside_compiled)
        self._room = CallRoom(runtime, self._grantee, call.profile, call.size)
        try:
            self._room.begin(call.is_compiled)
            if call.is_root:
                session.tuner.start(call.size, runtime.executors)
        except BaseException:  # the call is not open yet, so nothing else would end it
            self._end_room(completed=False)
            raise
        if self.activity:
            self.activity.begin(primary.root.device)
        return watching

    def _choose_plan(self, call: _SizedCall) -> None:
        """Let the tuner ask for another plan."""
        runtime = self._runtime
        per_token = self._plan.spec.cache_per_token
        cache = next(filter(traits.is_cache, call.arguments.values()), None) if per_token else None
        runtime.kv_cache = (lambda: None) if cache is None else weakref.ref(cache)
        decoding = (
            None if cache is None else Decoding(str(runtime.executors[0].root.device), per_token, runtime.kv_bytes)
        )
        reason = runtime.session.tuner.before(call.size, call.peaks.sliced if call.peaks else 0, self._survey, decoding)
        if reason and decoding:
            runtime.limits.for_itself.clear()  # the tuner knows better than what an earlier prompt needed
        runtime.replan(reason)

    def _clear_the_way(self) -> None:
        """Refuse a CUDA graph's capture, recover interrupted models, and catch up with changes to this one."""
        runtime = self._runtime
        if runtime.plan and runtime.plan.needs_hooks and backend.is_capturing(runtime.executors[0].root.device):
            raise HookParallelError(
                "A placed model cannot be captured in a CUDA graph, whose replay would skip its hooks. Compile its "
                "blocks without CUDA graphs; in transformers, pass disable_compile=True to generate."
            )
        if any(card.caches for card in MANAGER.cards):
            for other in MANAGER.others(runtime.model):
                other.recover()  # an interrupted call would hold on to its part of the card
        runtime.catch_up()

    def _profile_of(self, module: nn.Module) -> CallProfile:
        runtime = self._runtime
        primary = self._runtime.executors[0]
        path = primary.path_of(module)
        key = path, torch.is_grad_enabled(), torch.is_autocast_enabled(primary.root.device.type)
        if key not in runtime.session.profiles:
            runtime.session.profiles[key] = CallProfile(id(runtime.store), path)
        return runtime.session.profiles[key]

    def _estimate(self, call: _SizedCall) -> None:
        """Note whether the activations may not fit. Each test is dearer than the last, and most end at the first."""
        runtime = self._runtime
        split = runtime.session.placement.split
        may_slice = call.is_root and (runtime.session.tuner.strategy.may_slice or (split and split.slices != 1))
        # Tracing pays only where its answer can start slices, or refuse a decode.
        is_of_use = may_slice or traits.can_tile(runtime.model)
        guess = estimate.guess_peak(call.module, call.size, self._plan) if is_of_use else 0
        cards = [card for card in runtime.executors[0].computing if backend.has_streams(card)]
        if all(guess <= backend.untaken_memory(card)[0] for card in cards):
            return
        room = min(map(runtime.room_on, cards))
        if guess <= room:
            return
        peaks = estimate.traced_peaks(runtime, call.module, call.arguments, call.size, call.profile)
        if peaks is None:  # a convolutional net's guess is far too generous to act on
            call.may_not_fit = not call.size.is_picture or bool(self._plan.spec.attention)
        elif estimate.room_for(peaks) > room or call.size.shapes == call.profile.ran_out:
            call.may_not_fit = True
            call.peaks = peaks

    def _survey(self) -> tuple[Placement, ModelSpec, Machine]:
        session = self._runtime.session
        tensor_index, spec, held = self._runtime.describe()
        machine = session.planner.look_at_machine(session.tuner.strategy, tensor_index, held, self._runtime.checkpoint)
        return session.placement, spec, machine

    def _slices_or_refusal(self, call: _SizedCall) -> int:
        """Return in how many slices to run the call. One that cannot fit even so is refused."""
        runtime = self._runtime
        session = self._runtime.session
        self._sliced = None
        primary = runtime.executors[0]
        split = session.placement.split
        strategy = session.tuner.strategy
        slices = max(1, split.slices) if split else 1
        splits_rows = bool(split and split.kind != "tokens" and not session.tuner.is_measuring)
        may_slice = (strategy.may_slice and not call.is_compiled) or bool(split and split.slices != 1)
        may_slice &= call.is_root and not (splits_rows or traits.can_tile(call.module))
        may_slice &= "slices" not in session.split_record.unsplittable
        if call.may_not_fit and may_slice and slices == 1:
            room = min(map(self._runtime.room_on, primary.computing))
            slices = splitting.slices_for(call.peaks and call.peaks.whole, room)
            self._sliced = call.profile, call.size, room, Meter(primary.root.device)
        # Rows that are split take less, and Windows pages out what does not fit.
        if call.may_not_fit and call.peaks and not splits_rows and not backend.PAGES_OUT:
            named = [name for name in strategy.device_names() if name not in (CPU, DISK)] if strategy.may_slice else []
            cards = sorted({*named, *(str(card) for each in runtime.executors for card in each.computing)})
            rooms = [self._runtime.room_on(torch.device(name)) for name in cards]
            is_on_one = may_slice and len(primary.computing) == 1
            estimate.require_room(runtime.model, call.peaks, max(rooms) if is_on_one else sum(rooms), cards, may_slice)
        return slices

    def _can_all_help(self, peaks: Peaks | None) -> bool:
        """Whether each helping card has room for all keys and values, if the call fits only in slices."""
        runtime = self._runtime
        needed = max(peaks.sliced if peaks else 0, runtime.session.split_record.sliced_room) if self._sliced else 0
        helpers = [each.root.device for each in runtime.executors[1:]] if needed else []
        short = [card for card in helpers if needed > self._runtime.room_on(card)]
        if short and not runtime.session.split_record.is_chosen:
            reason = f"{short[0]} has no room for all its keys and values. Free memory there, or use another card"
            runtime.events.emit("tokens_not_split", block="the model", reason=reason)
        return not short

    def _learn_from_slices(self) -> None:
        """Work out from a call in slices what it would have taken whole, and what a helping card needs."""
        record = self._runtime.session.split_record
        record.sliced_room = 0
        if self._sliced and record.tally and record.tally.peak_bytes:
            profile, size, room, meter = self._sliced
            if profile.traces.get(size) is None:
                # The tally lacks plain tensors and what kernels take inside. The sum has margin enough.
                profile.note_trace(size, Peaks(int(estimate.CLOSE * (record.tally.peak_bytes + meter.read())), 0))
            peaks = profile.traces[size]
            if peaks and peaks.whole > estimate.CLOSE * room:
                record.sliced_room = int(record.tally.exchanged_bytes + _OWN_PART * peaks.whole)
        self._sliced = None

    def on_first_block(self) -> None:
        if self._runtime.sync:
            self._runtime.sync.bring_new_attributes()

    def on_forward_end(self, call: ActiveForward, error: BaseException | None) -> None:
        runtime = self._runtime
        session = self._runtime.session
        room = self._room
        ran_out = backend.is_out_of_memory(error)
        self._end_room(error is None, ran_out)
        if self.activity:
            self.activity.end(counts=error is None)
        if runtime.sync:
            runtime.sync.accept()
        session.usage.end(call, runtime.executors[0], runtime.splitter, completed=error is None)
        if room and room.warn_of_paging():
            session.tuner.measure_again()
        if error and ran_out and not isinstance(error, HookParallelError):
            split = session.placement.split
            has_tried = session.tuner.strategy.may_slice or bool(split and split.slices == AS_NEEDED)
            may_slice = bool(self._plan.spec.attention) and not has_tried
            advice = estimate.remedy(runtime.model, may_slice and not runtime.limits.is_hosted)
            error.args = (f"{error}\nThe call's activations do not fit. {advice}.",)
        if ran_out and runtime.limits.is_hosted and len(runtime.executors) > 1:
            self._leave_more_room()
        if call.module is runtime.model:
            self._learn_from_slices()
            was_short = bool(room and room.was_short)
            if session.tuner.is_measuring and not (was_short or error):
                runtime.limits.for_itself.clear()  # the tuner now knows better
            is_telling = not (was_short or session.placement.pool)
            runtime.replan(session.tuner.after(error, self._plan, session.planner.machine, is_telling))
            session.after_call()

    def _leave_more_room(self) -> None:
        """Have the next plan keep fewer weights on the cards, since they could not give way in the split call."""
        limits = self._runtime.limits
        for card in computing_cards(self._plan.placement):
            limits.resident[card] = self._plan.layout.footprint[card] * 2 // 3
            limits.for_itself[card] = backend.memory(torch.device(card))[0] + self._grantee.held_on(card) // 3
        limits.planned_caps = None

    def _end_room(self, completed: bool, ran_out: bool = False) -> None:
        if self._room:
            self._room.end(completed, ran_out)
        self._room = None

    def on_recovered(self, path: str) -> None:
        self._end_room(completed=False)
        if self.activity:
            self.activity.end(counts=False)
        self._runtime.session.tuner.cancel()
        self._runtime.events.emit("recovered", block=display_name(path))
