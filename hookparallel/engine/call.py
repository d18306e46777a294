"""The steps before and after each call of a placed model."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import nn

from ..devices import backend
from ..errors import HookParallelError
from ..hooks.root import ActiveForward, Watching
from ..memory.manager import MANAGER
from ..memory.profile import CallProfile
from ..model import traits
from ..model.batch_spec import BatchSpec
from ..model.call_size import CallSize, size_of_call
from ..model.shape_trace import Peaks
from ..placement.limits import computing_cards
from ..placement.machine import Machine
from ..placement.model_spec import ModelSpec
from ..placement.plan import Placement
from ..placement.values import CPU, DISK
from ..utils.arguments import Arguments
from ..utils.fqn import display_name
from . import foresight
from .grants import Grantee
from .planner import Plan
from .ranks import build_slicer
from .room import CallRoom, is_crowded
from .runtime import Runtime
from .usage import Activity

_CLOSE = 0.8  # of the room; a traced peak above this may not fit


class Calls:
    """What the root's hooks report to. Before a call, it sizes it, settles on a plan for it, and makes room."""

    def __init__(self, runtime: Runtime, grantee: Grantee) -> None:
        self.activity: Activity | None = None  # for a host that shows it
        self._runtime, self._grantee = runtime, grantee
        self._room: CallRoom | None = None
        self._trials = 0  # before the present call

    @property
    def _plan(self) -> Plan:
        assert self._runtime.plan is not None
        return self._runtime.plan

    def on_forward_start(self, call: ActiveForward, arguments: Arguments) -> Watching:
        runtime, session = self._runtime, self._runtime.session
        self._clear_the_way()
        size = size_of_call(arguments, session.config.batch_spec or BatchSpec(session.tuner.strategy.per_row))
        profile = self._profile_of(call.module)
        may_not_fit, peaks = self._look_ahead(call.module, arguments, size, profile)
        assert runtime.sync is not None
        is_inside_compiled = call.is_compiled()
        is_compiled = is_inside_compiled or runtime.sync.is_compiled
        self._choose_plan(call.module, size, may_not_fit, peaks, is_compiled)
        if may_not_fit:
            self._slice_or_refuse(call.module, peaks, is_compiled)
        primary = runtime.executors[0]
        if call.module is not runtime.model:
            session.usage.warn_of_bypassed_root(call.module, primary, session.placement.split is not None)
        session.usage.begin(primary)
        self._trials = session.split_checks.trials
        watching = runtime.sync.watching(is_inside_compiled)
        self._room = CallRoom(runtime, self._grantee, profile, size)
        try:
            self._room.begin(is_compiled)
            if call.module is runtime.model:
                session.tuner.start(size, runtime.executors)
        except BaseException:  # the call is not open yet, so nothing else would end it
            self._end_room(completed=False)
            raise
        if self.activity:
            self.activity.begin(primary.root.device)
        return watching

    def _clear_the_way(self) -> None:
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
        runtime, primary = self._runtime, self._runtime.executors[0]
        path = primary.path_of(module)
        key = path, torch.is_grad_enabled(), torch.is_autocast_enabled(primary.root.device.type)
        if key not in runtime.session.profiles:
            runtime.session.profiles[key] = CallProfile(id(runtime.store), path)
        return runtime.session.profiles[key]

    def _look_ahead(
        self, module: nn.Module, arguments: Arguments, size: CallSize, profile: CallProfile
    ) -> tuple[bool, Peaks | None]:
        """Whether the activations may not fit even once weights have given way; and if so, their traced peaks."""
        session, model = self._runtime.session, self._runtime.model
        split = session.placement.split
        may_slice = module is model and (session.tuner.strategy.may_slice or (split and split.slices != 1))
        guess = foresight.guess_peak(module, size, self._plan) if may_slice or traits.can_tile(model) else 0
        cards = [card for card in self._runtime.executors[0].computing if backend.has_streams(card)]
        if all(guess <= backend.untaken_memory(card)[0] for card in cards):
            return False, None
        room = min(self._room_on(card, session.tuner.measures) for card in cards)
        if guess <= room:
            return False, None
        if size not in profile.traces and not self._runtime.limits.is_hosted:  # a host's patches would run too
            profile.note_trace(size, foresight.trace_peaks(module, arguments, self._plan))
        peaks = profile.traces.get(size)
        if peaks is None:  # a convolutional net's guess is far too generous to act on
            return not size.is_picture or bool(self._plan.spec.attention), None
        return (False, None) if peaks.whole <= _CLOSE * room else (True, peaks)

    def _room_on(self, card: torch.device, unsplit: bool = False) -> float:
        return backend.memory(card)[0] + self._runtime.spare(card, unsplit) if backend.has_streams(card) else math.inf

    def _choose_plan(
        self, module: nn.Module, size: CallSize, may_not_fit: bool, peaks: Peaks | None, is_compiled: bool
    ) -> None:
        """Weights cannot give way while replicas copy them, so on crowded cards a call is measured unsplit."""
        runtime, tuner, reason = self._runtime, self._runtime.session.tuner, None
        if module is runtime.model:
            reason = tuner.before(size, peaks.between_blocks if peaks else 0, self._survey)
        may_spill = tuner.is_measuring and runtime.spill and not is_compiled
        is_tight = may_spill and any(is_crowded(runtime, card) for card in runtime.executors[0].computing)
        if may_not_fit or not is_tight:
            runtime.replan(reason)
        placement = self._plan.placement
        if tuner.is_measuring and placement.split and (is_tight or may_not_fit or placement.split.is_traced):
            runtime.apply_placement(dataclasses.replace(placement, split=None), "a call must be measured")

    def _survey(self) -> tuple[Placement, ModelSpec, Machine]:
        session, (tensor_index, spec, held) = self._runtime.session, self._runtime.describe()
        machine = session.planner.look_at_machine(session.tuner.strategy, tensor_index, held, self._runtime.checkpoint)
        return session.placement, spec, machine

    def _slice_or_refuse(self, module: nn.Module, peaks: Peaks | None, is_compiled: bool) -> None:
        """Have slices ready for a call that may not fit, or refuse one that cannot."""
        runtime, session = self._runtime, self._runtime.session
        primary, split = runtime.executors[0], session.placement.split
        strategy, checks = session.tuner.strategy, session.split_checks
        is_root = module is runtime.model and not traits.can_tile(module)
        if is_root and strategy.may_slice and not (runtime.splitter or is_compiled):
            runtime.splitter = build_slicer(self._plan, primary, session.config, checks, runtime.services)
            runtime.root.serve(primary, runtime.splitter)
        # Rows that are split take less, and Windows pages out what does not fit.
        if peaks and not (split and split.kind != "tokens") and not backend.PAGES_OUT:
            named = [name for name in strategy.device_names() if name not in (CPU, DISK)] if strategy.may_slice else []
            cards = sorted({*named, *map(str, primary.computing)})
            rooms = [self._room_on(torch.device(name)) for name in cards]
            is_sliced = is_root and runtime.splitter is not None and "slices" not in checks.unsplittable
            is_on_one = is_sliced and len(primary.computing) == 1
            foresight.require_room(runtime.model, peaks, max(rooms) if is_on_one else sum(rooms), cards, is_sliced)

    def on_first_block(self) -> None:
        if self._runtime.sync:
            self._runtime.sync.bring_new_attributes()

    def on_forward_end(self, call: ActiveForward, error: BaseException | None) -> None:
        runtime, session, room = self._runtime, self._runtime.session, self._room
        ran_out, ran_trials = backend.is_out_of_memory(error), self._trials != session.split_checks.trials
        self._end_room(error is None, ran_out)
        if self.activity:
            self.activity.end(counts=error is None and not ran_trials)
        if runtime.sync:
            runtime.sync.accept()
        session.usage.end(call, runtime.executors[0], runtime.splitter, completed=error is None)
        if room and not ran_trials and room.warn_of_paging():  # a trial that overfills a card ends there
            session.tuner.measure_again()
        if error and ran_out and not isinstance(error, HookParallelError):
            may_slice = bool(self._plan.spec.attention) and not (session.tuner.strategy.may_slice or runtime.splitter)
            advice = foresight.remedy(runtime.model, may_slice and not runtime.limits.is_hosted)
            error.args = (f"{error}\nThe call's activations do not fit. {advice}.",)
        if ran_out and runtime.limits.is_hosted and session.placement._has_ranks:
            self._leave_more_room()
        if call.module is runtime.model:
            was_short = bool(room and room.was_short)
            if session.tuner.is_measuring and not (was_short or error):
                runtime.limits.for_itself.clear()  # the tuner now knows better
            is_telling = not (ran_trials or was_short or session.placement.pool)
            runtime.replan(session.tuner.after(error, self._plan, session.planner.machine, is_telling))
            session.after_call()

    def _leave_more_room(self) -> None:
        """Weights could not give way in a split call, so they do before the next."""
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
