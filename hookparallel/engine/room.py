"""Making room on a card: for one call's activations, for another model, or for a host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..devices import backend
from ..devices.meter import Headroom, Meter, moving_weights, release_cache
from ..devices.timeline import GIVING_WAY, Span
from ..errors import DoesNotFit
from ..hooks.modes import RetryMode
from ..memory.manager import MANAGER, Tenant
from ..memory.profile import UNKNOWN, CallProfile, Need
from ..memory.spill import Spill
from ..model import formats
from ..model.call_size import CallSize
from ..placement.limits import NOTICEABLE, shrunk
from ..placement.machine import driver_room
from ..utils.fqn import display_name
from .runtime import Runtime

_WORTH_RETRYING = 0.05  # of what is free; if no more than this could give way, it would hardly help
_SAFETY = 1.1  # for a plan, since to change it moves weights
_AMPLE = 16  # times a call's need
_FIRST_STEP = 0.02  # of a card


class Grantee:
    """One model, as those who hand out memory see it: the ``MemoryManager`` for other models' calls, or a host."""

    def __init__(self, runtime: Runtime) -> None:
        self.model = runtime.model
        self._runtime = runtime
        self._left_over: Counter[str] = Counter()  # on each device, while no plan is applied

    def grant(self, caps: Mapping[str, int], rooms: Mapping[str, int]) -> None:
        """Say what each card may hold in the calls to come, and what their activations should need."""
        self._runtime.limits.caps = dict(caps)
        self._runtime.limits.announced = Counter(rooms)

    def keep_free(self, card: str, nbytes: int) -> None:
        self._runtime.limits.for_others |= Counter({card: nbytes})

    def settle(self, is_patched_otherwise: bool) -> None:
        """Bring a model that is placed already within its caps, or let it grow into them."""
        runtime = self._runtime
        runtime.session.invalidate_needs(model_changed=is_patched_otherwise)  # the same sizes may then need more
        # No name is given to the old plan, since it would keep every weight that moves off a card.
        if (
            not (runtime.plan and runtime.limits.is_kept_by(runtime.plan.spec, runtime.plan.layout))
            or runtime.wants_room
        ):
            runtime.wants_room = False
            runtime.replan("the host grants other amounts of memory")
            runtime.catch_up()

    def recover(self) -> None:
        self._runtime.root.recover()

    def held_bytes(self) -> Counter[str]:
        return self._runtime.held(self._runtime.store.index())

    def held_on(self, card: str) -> int:
        """Return the bytes that the model holds on a card. Unlike ``held_bytes``, this reads no tensor."""
        plan = self._runtime.plan
        if plan is None:
            return self._left_over[card]
        return plan.layout.footprint[card] + sum(each.kept_bytes for each in self._runtime.keepers(torch.device(card)))

    def movable_bytes(self) -> Counter[str]:
        runtime = self._runtime
        return runtime.movable if not runtime.limits.is_hosted and runtime.root.is_idle() else Counter()

    def keep_weights(self, card: torch.device, need: float) -> int:
        """Before a call: keep as much as the host grants and the call leaves. Returns the bytes more that are kept."""
        limits = self._runtime.limits
        name = str(card)
        before = self.held_on(name)
        for keeper in self._runtime.keepers(card) if limits.is_hosted else ():
            # The host may since have given the memory to something else.
            spare = backend.memory(card)[0] - max(limits.announced[name] // 2, limits.rooms[name], need)
            allowed = min(limits.granted[name], limits.caps.get(name, 1 << 62)) - self.held_on(name)
            keeper.keep_at_most(keeper.kept_bytes + min(spare, allowed), may_grow=True)
        return self.held_on(name) - before

    def drop_kept(self, card: torch.device, nbytes: float = 0) -> int:
        """Free at least so many bytes of weights that are merely kept, or by default a little. Returns how many."""
        before = self.held_on(str(card))
        for keeper in self._runtime.keepers(card):
            if keeper.kept_bytes:
                backend.synchronize(card)  # a replica reads them on a stream of its own
                keeper.keep_at_most(keeper.kept_bytes - (nbytes or NOTICEABLE * backend.memory(card)[1]), False)
        return before - self.held_on(str(card))

    def take_back(self, card: str, nbytes: int, at_once: bool) -> int:
        """Between calls, free at least so many bytes of a card, and not many more. Returns how many.

        ``at_once`` is for the middle of another model's call, which should not wait for a new plan.
        """
        self._runtime.root.require_idle("unloaded")
        self.recover()
        limits = self._runtime.limits
        before = self.held_on(card)
        target = max(0, before - nbytes)
        self.drop_kept(torch.device(card), nbytes)
        if self.held_on(card) > target:
            limits.planned_caps = None
            limits.resident[card] = min(target, limits.resident.get(card, target))
            if at_once or not self._shrink(card, target):
                reason = "another model needed it" if at_once else "the host asked for it"
                self._evict(torch.device(card), self.held_on(card) - target, reason)
        return max(0, before - self.held_on(card))

    def _shrink(self, card: str, target: int) -> bool:
        """Apply a plan that holds at most ``target`` bytes on the card. False if so little is worth no plan."""
        runtime = self._runtime
        if runtime.plan is None or target < runtime.plan.spec.least_bytes:
            return False
        tensor_index, spec, _ = runtime.describe()
        try:
            placement = shrunk(spec, runtime.plan.placement, {card: target})
        except DoesNotFit:
            return False
        runtime.apply_placement(placement, f"the host took back some of {card}", tensor_index)
        return True

    def _evict(self, card: torch.device, nbytes: int, reason: str) -> None:
        """Free so many bytes of a card at once. Nothing serves the model after this, until it is planned again."""
        runtime = self._runtime
        before = backend.allocated(card)
        if runtime.spill is None:
            return
        runtime.stop()
        runtime.wants_room = True
        if (missing := nbytes - (before - backend.allocated(card))) > 0:
            runtime.spill.evict(card, missing, (), ())
        self._left_over = self.held_bytes()
        if (freed := before - backend.allocated(card)) > 0:
            runtime.events.emit("weights_gave_way", nbytes=freed, device=str(card), reason=reason)


def is_crowded(runtime: Runtime, card: torch.device) -> bool:
    """Whether there are weights on the card, or soon will be, that could give way to the model's next call."""
    if not backend.has_streams(card):
        return False
    if MANAGER.card(card).caches or (runtime.limits.is_hosted and runtime.keepers(card)):
        return True
    spare = runtime.spare(card)
    return spare > 0 and spare > _WORTH_RETRYING * backend.untaken_memory(card)[0]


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
        self._runtime = runtime
        self._grantee = grantee
        self._profile = profile
        self._size = size
        self._cards: dict[torch.device, _Card] = {}
        self._paging: dict[torch.device, tuple[Meter, int, int]] = {}  # each with the most, and what is allocated now
        self._spans: list[Span] = []
        self._mode: RetryMode | None = None
        self._need = UNKNOWN

    @property
    def _spill(self) -> Spill | None:
        """What moves this model's weights off a card. None while replicas copy them, when they cannot give way."""
        return None if self._runtime.rank_group.replicated else self._runtime.spill

    def begin(self, is_compiled: bool) -> None:
        """Make room on each crowded card, and start ``RetryMode`` if the call may need more.

        Compiled code allocates for itself and cannot be resumed, so it has only the room that is made now.
        """
        runtime = self._runtime
        # Replicas run on other threads, which no mode reaches.
        need = self._need = self._profile.need(self._size, not (is_compiled or runtime.rank_group.replicated))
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
            runtime.services.timeline.recordings.append(self._spans)
        if not is_compiled and not all(map(self._is_ample, self._cards)):
            # Where a full card is paged out, no error would tell that a known call has taken more, as gaps can make it.
            is_unsure = backend.PAGES_OUT or not need.is_sure
            tight = [card for card, part in self._cards.items() if is_unsure or part.room < need.on(card)]
            headrooms = [Headroom(card, driver_room(backend.untaken_memory(card)[1])) for card in tight]
            runtime.executors[0].is_retried = self._spill is not None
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
        room = self._cards[card].room
        cache_bytes = self._size.cache_bytes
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
        self._runtime.services.timeline.add(Span(GIVING_WAY, block, card, start, backend.now(card, timed=True)))
        return is_made

    def _give_way(self, card: torch.device, part: _Card, lack: int, operands: list[Tensor]) -> bool:
        """Move some weights off the card, in the order of Note [Giving way]. Returns whether any moved."""
        runtime = self._runtime
        spill = self._spill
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
        # The sync refers to the memory that is about to be freed.
        runtime.sync = None
        runtime.wants_room = True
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
        was_timed = runtime.services.timeline.stop(self._spans)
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
        runtime = self._runtime
        name = str(card)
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
        """Warn if a card was overfilled, on a system where that raises no error. Returns whether one was."""
        is_overfull = False
        for card, (meter, most, before) in self._paging.items():
            # Weights that left during the call have made room for its peak.
            peak = max(min(before, backend.allocated(card)) + meter.read(), backend.reserved(card))
            if peak > most:
                self._runtime.events.emit("memory_spilled", once=card, device=str(card), nbytes=peak - most)
                self._profile.invalidate()
                is_overfull = True
        return is_overfull
