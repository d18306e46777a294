"""Making room for one call: weights give way to its activations, so that it does not run out of memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..devices import backend
from ..devices.headroom import Headroom, release_cache
from ..devices.meter import Meter, moving_weights
from ..devices.trace import GIVING_WAY, Span
from ..hooks.retry import RetryMode
from ..memory.manager import MANAGER, Tenant
from ..memory.profile import CallProfile, Need
from ..memory.spill import Spill
from ..model import formats
from ..model.call_size import CallSize
from ..placement.machine import driver_room
from ..utils.fqn import display_name
from .grants import Grantee
from .runtime import Runtime

_WORTH_WATCHING = 0.05  # of what is free; if no more than this could give way, it would hardly help
_SAFETY = 1.1  # for a plan, since to change it moves weights
_AMPLE = 16  # times a call's need
_FIRST_STEP = 0.02  # of a card


def is_crowded(runtime: Runtime, card: torch.device) -> bool:
    """Whether there are weights on the card, or soon will be, that could give way to the model's next call."""
    if not backend.has_streams(card):
        return False
    if MANAGER.card(card).caches or (runtime.limits.is_hosted and runtime.keepers(card)):
        return True
    spare = runtime.spare(card)
    return spare > 0 and spare > _WORTH_WATCHING * backend.untaken_memory(card)[0]


@dataclass(eq=False)
class _Card:
    """One crowded card's part in a call."""

    room: int  # what activations could take when it began
    refusals: int  # until then
    gaps: int  # what torch had cached then, and could not hand back
    meter: Meter | None  # if the call is measured
    is_short: bool = False
    freed: int = 0  # of copies and of other models' weights
    helpers: set[Tenant] = field(default_factory=set)


class CallRoom:
    """The memory of one call, from its beginning to its end.

    Note [Giving way]
    A call on a crowded card runs under ``RetryMode``. If it is new, or may not fit, room is made before each operation,
    and what it takes is measured. Otherwise room is made only after an error. Memory is taken first from torch's own
    cache, then from copies that are merely kept, then from idle models, and last from this model's other blocks.
    Only weights whose budget is whatever is free give way. They go to RAM as they are, and each model is planned again
    before its next call, with the room that this one needed.
    """

    def __init__(self, runtime: Runtime, grantee: Grantee, profile: CallProfile, size: CallSize) -> None:
        self._runtime, self._grantee, self._profile, self._size = runtime, grantee, profile, size
        self._cards: dict[torch.device, _Card] = {}
        self._paging: dict[torch.device, tuple[Meter, int, int]] = {}  # each with the most, and what is allocated now
        self._spans: list[Span] = []
        self._mode: RetryMode | None = None

    @property
    def _spill(self) -> Spill | None:
        """Weights cannot give way while replicas copy them."""
        return None if self._runtime.team.replicated else self._runtime.spill

    def begin(self, is_compiled: bool) -> None:
        """Compiled code allocates for itself and cannot be resumed, so it has only the room that is made now."""
        runtime = self._runtime
        # Replicas run on other threads, which no mode reaches.
        need = self._need = self._profile.need(self._size, not (is_compiled or runtime.team.replicated))
        computing = {card for executor in runtime.executors for card in executor.computing if backend.has_streams(card)}
        for card in computing:
            if is_crowded(runtime, card):
                self._cards[card] = self._begin_on(card, need)
            if backend.PAGES_OUT:
                if backend.untaken_memory(card)[0] < 0:
                    release_cache(card)
                most = backend.reserved(card) + backend.untaken_memory(card)[0]
                self._paging[card] = Meter(card), most, backend.allocated(card)
        if not need.is_sure and runtime.session.placement.pool:
            runtime.services.tracer.recordings.append(self._spans)
        if not is_compiled and not all(map(self._is_ample, self._cards)):
            tight = [card for card, part in self._cards.items() if not need.is_sure or part.room < need.on(card)]
            headrooms = [Headroom(card, driver_room(backend.untaken_memory(card)[1])) for card in tight]
            runtime.executors[0].is_watched = self._spill is not None
            self._mode = RetryMode(runtime.root.is_inside, self._make_room, headrooms)
            self._mode.start()

    def _begin_on(self, card: torch.device, need: Need) -> _Card:
        memory = MANAGER.card(card)
        room = memory.begin(self._profile, self._size, need)
        if self._runtime.limits.is_hosted:
            room -= self._grantee.keep_weights(card, self._room_for(card, need.nbytes.get(card, 0)))
        if need.is_sure:
            return _Card(room, memory.refusals, 0, None)
        return _Card(room, memory.refusals, backend.cached(card), Meter(card))

    def _is_ample(self, card: torch.device) -> bool:
        """Whether to spare the call the mode, which slows each launch. That shows in decoding, and in small models."""
        room, cache_bytes = self._cards[card].room, self._size.cache_bytes
        if not self._need.is_sure or room < _AMPLE * (self._need.on(card) - cache_bytes / 4) + cache_bytes:
            return False
        return cache_bytes > 0 or self._runtime.spare(card) <= room

    def _room_for(self, card: torch.device, need: float) -> int:
        return int(_SAFETY * need + self._size.cache_bytes / 4 + driver_room(backend.untaken_memory(card)[1]))

    def _make_room(self, card: torch.device, lack: int, operands: list[Tensor]) -> bool:
        part = self._cards.get(card)
        if part is None:
            return False
        part.is_short = True
        MANAGER.card(card).failures += not lack
        if part.meter:
            part.meter.read_reserved(lack)
        start = backend.now(card, timed=True)
        with moving_weights(card):
            is_made = release_cache(card) > 0 or self._give_way(card, part, lack, operands)
            splitter = self._runtime.splitter
            is_made = is_made or bool(splitter and splitter.give_way(card))
            backend.release_card_caches()
        calls = self._runtime.executors[0].calls
        block = display_name(calls[-1].hooked.path if calls else "")
        self._runtime.services.tracer.add(Span(GIVING_WAY, block, card, start, backend.now(card, timed=True)))
        return is_made

    def _give_way(self, card: torch.device, part: _Card, lack: int, operands: list[Tensor]) -> bool:
        runtime, spill = self._runtime, self._spill
        taken = part.freed + (spill.most[card] if spill else 0)
        step = int(max(1, lack, _FIRST_STEP * backend.untaken_memory(card)[1], taken / 4))
        freed = MANAGER.card(card).give_way(step) or self._grantee.drop_kept(card, step)
        for other in MANAGER.others(runtime.model):
            if not freed and other.movable_bytes()[str(card)] and (freed := other.take_back(str(card), step, True)):
                part.helpers.add(other)
        part.freed += freed
        if freed or spill is None:
            return freed > 0
        executor = runtime.executors[0]
        runtime.sync, runtime.wants_room = None, True  # the first refers to the memory that is about to be freed
        busy = {each.hooked.path for each in executor.calls}
        if copied := sum(other.weights.give_way(card, step, busy) for other in runtime.executors[1:]):
            spill.most[card] += copied
            return True
        freed = spill.evict(card, step, busy, set(formats.storages_of(operands)))
        executor.start_aligning()
        return freed > 0

    def end(self, completed: bool, ran_out: bool = False) -> None:
        runtime = self._runtime
        if self._mode:
            self._mode.stop()
        was_timed = runtime.services.tracer.stop(self._spans)
        for memory in MANAGER.cards:
            memory.end(self._profile)
        if ran_out:
            self._profile.forget()
            self._profile.ran_out = self._size.shapes
        if not completed:
            return
        for card, part in self._cards.items():
            part.is_short |= MANAGER.card(card).refusals > part.refusals
        if any(part.meter or part.is_short for part in self._cards.values()):
            needs = {card: self._learn_from(card, part) for card, part in self._cards.items()}
            seconds = {span.name: span.seconds for span in self._spans if span.track == "compute"}
            # On a card that is too tight for it, a call is short of room every time.
            is_sure = not self.was_short or all(nbytes <= self._need.on(card) for card, nbytes in needs.items())
            self._profile.remember(self._size, Need(needs, seconds if was_timed else self._need.seconds, is_sure))

    @property
    def was_short(self) -> bool:
        return any(part.is_short for part in self._cards.values())

    def _learn_from(self, card: torch.device, part: _Card) -> int:
        """Have later plans leave the room that the call lacked. Returns what it needed."""
        runtime, name = self._runtime, str(card)
        assert runtime.plan is not None
        spilled = self._spill.most[card] if self._spill else 0
        if part.meter:
            need = part.meter.read_reserved()
        else:
            need = int(_SAFETY * part.room) + part.freed + spilled if part.is_short else int(self._need.on(card))
        room = self._room_for(card, need) + part.gaps
        for other in part.helpers:  # a model that shares the card also needs its buffers there
            other.keep_free(name, room + runtime.plan.layout.rings[name] * bool(runtime.plan.placement.pool))
        if spilled or (self._spill and part.is_short and not part.freed):
            runtime.wants_room |= room > runtime.limits.for_itself[name]
            runtime.limits.for_itself |= Counter({name: room})
        if nbytes := spilled + (0 if part.helpers else part.freed):
            runtime.events.emit("weights_gave_way", nbytes=nbytes, device=name, reason="the call needed the room")
        return need

    def warn_of_paging(self) -> bool:
        """Whether a card was overfilled, on a system where that raises no error."""
        is_overfull = False
        for card, (meter, most, before) in self._paging.items():
            # Weights that left during the call have made room for its peak.
            peak = max(min(before, backend.allocated(card)) + meter.read(), backend.reserved(card))
            if peak > most:
                self._runtime.events.emit("memory_spilled", once=card, device=str(card), nbytes=peak - most)
                self._profile.distrust()
                is_overfull = True
        return is_overfull
