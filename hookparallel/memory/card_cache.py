"""The policy of a card whose memory is a cache of weights, which the models that take turns on it share."""

from __future__ import annotations

import bisect
import math
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from ..devices import backend
from ..devices.meter import moving_weights, page_size, spare_memory
from ..placement.machine import MAX_WORKING_ROOM, WORKING_ROOM, driver_room
from ..utils.sizes import ALIGNMENT
from .arena import Arena
from .buffer import CopyPlan, Piece
from .prefetch import Prefetcher
from .profile import UNKNOWN, CallHistory, CallProfile, Need

_SAFETY = 1.03  # a need includes the allocator's gaps, and to shrink the cache again costs little
_BETWEEN_CALLS = 0.05  # of the card, for what a pipeline computes between its models. After a job there is more.
_SLAB = 1 / 16  # of the card, at least. Smaller ones waste more, and a running block keeps larger ones from giving way.
_WASTE = 0.03  # of the arena
_WORTH_A_SLAB = 0.01  # of the card
_TAIL = 2**20  # torch may give an allocation that is larger than this up to as much more, which a budget must cover
_NEAR = 2  # so many of the next uses are fetched whatever the link is doing

_Use = tuple[Prefetcher, CopyPlan]


@dataclass(eq=False)
class _CachedCall:
    """A call, with the uses of weights that are expected in it and after it."""

    need: Need
    future: list[_Use] = field(default_factory=list)
    own: int = 0  # how many of those are in this call
    next_need: float = 0  # of the call after it
    places: dict[CopyPlan, list[int]] = field(default_factory=lambda: defaultdict(list))  # in the future
    position: int = 0
    is_waiting: bool = False  # its latest block had to wait for its weights

    def next_use(self, copy_plan: CopyPlan) -> float:
        places = self.places.get(copy_plan, ())
        index = bisect.bisect_left(places, self.position)
        return places[index] if index < len(places) else math.inf


class CardCache:
    """Decides which blocks' weights are kept on one card. They all rest elsewhere too, so evicting one copies nothing.

    Note [Filling the card]
    The order of calls, and of blocks in each, is learned from earlier ones. After each block, the next weights that
    are missing are fetched, for this model or a later one, for as long as the link would otherwise be idle. To make
    room, the weights whose next use is furthest off are evicted, and only for weights that are needed sooner.
    The host runs ahead of the card, so "idle" is judged on two estimated clocks: the card's and the link's.
    The arena gets its size when a call begins. One that has never been measured leaves it two blocks.
    """

    def __init__(self, device: torch.device, limit: float, link: float) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.arena = Arena(device)
        self._limit = limit
        self._link = link
        self._total = backend.untaken_memory(device)[1]
        self._clients: weakref.WeakValueDictionary[int, Prefetcher] = weakref.WeakValueDictionary()
        self._fixed: dict[int, int] = {}  # what each has on the card besides
        self._calls: dict[int, _CachedCall] = {}  # those in progress, since a model may call another
        self._history: CallHistory[CallProfile] = CallHistory()
        self._lands_at: weakref.WeakKeyDictionary[CopyPlan, float] = weakref.WeakKeyDictionary()
        self._card_clock = self._link_clock = 0.0

    def join(self, client: Prefetcher, fixed_bytes: int) -> None:
        with self.lock:
            self._clients[client.owner] = client
            self._fixed[client.owner] = fixed_bytes
            self.shrink(self._most)
        weakref.finalize(client, _trim, weakref.ref(self))

    def leave(self, client: Prefetcher) -> None:
        del self._clients[client.owner]
        self._calls.pop(client.owner, None)
        for call in self._calls.values():
            call.future[call.own :] = [use for use in call.future[call.own :] if use[0] is not client]
        self.trim()

    def trim(self) -> None:
        """Free the slabs that a model has left empty."""
        if not self._calls:
            self.arena.shrink(0, self._pieces(in_use=False))

    @property
    def _most(self) -> float:
        return self._limit - sum(self._fixed[owner] for owner in self._clients)

    def _held(self) -> int:
        return sum(client.kept_bytes for client in self._clients.values())

    def _unused(self) -> int:
        return self.arena.nbytes - self._held()

    def _pieces(self, in_use: bool) -> list[Piece]:
        kept = [buffer for client in self._clients.values() for buffer in client.kept.values()]
        return [piece for buffer in kept if buffer.users or not in_use for piece in buffer.pieces]

    def begin(self, profile: CallProfile, need: Need) -> bool:
        """Note that a model begins a call, with weights in the cache or not. Returns whether any are missing."""
        self._history.add(profile)
        upcoming = self._history.upcoming()
        own = self._uses(profile)
        future = own + [use for later in upcoming for use in self._uses(later)]
        next_need = upcoming[0].latest.nbytes.get(self.device, 0)
        call = self._calls[profile.owner] = _CachedCall(need, future, len(own), next_need)
        for place, (_, copy_plan) in enumerate(future):
            call.places[copy_plan].append(place)
        self._link_clock = self._card_clock
        return any(copy_plan not in client.kept for client, copy_plan in future)

    def _uses(self, profile: CallProfile) -> list[_Use]:
        client = self._clients.get(profile.owner)
        return [(client, copy_plan) for copy_plan in client.order_of(profile.path)] if client else []

    def resize(self, owner: int, reusable: int) -> None:
        """Size the arena to what the call leaves over. The call can use ``reusable`` bytes of torch's own cache."""
        call = self._calls[owner]
        for_caller = min(WORKING_ROOM * self._total, MAX_WORKING_ROOM) if self._history.may_end_a_job() else 0
        for_caller = max(for_caller, _BETWEEN_CALLS * self._total) - driver_room(self._total)
        need = max(for_caller, sum(each.need.on(self.device) for each in self._calls.values()))
        available = self.arena.nbytes + spare_memory(self.device)
        least = sorted(plan.nbytes for plan in {plan for _, plan in call.future[: call.own]})[-_NEAR:]
        least = least if sum(least) <= self._most else least[-1:]
        if available + reusable - need < sum(least):
            self._keep_only(least)
        elif available + reusable - need < self.arena.nbytes:
            self.shrink(max(sum(least), available + reusable - _SAFETY * need), refill=True)
            if (lack := need - spare_memory(self.device)) > 0:  # torch has rounded the new slab up to whole pages
                self.shrink(max(sum(least), self.arena.nbytes - lack))
        else:  # but not by what the next call would take back
            self._grow(call, sum(least), leaving=_SAFETY * max(need, call.next_need))

    def _keep_only(self, sizes: list[int]) -> None:
        if sorted(self.arena.sizes) != sizes:
            self.shrink(0)
            with backend.unless_full():  # the block's own demand then makes room
                for nbytes in reversed(sizes):
                    self._add_slab(nbytes)

    def _capacity(self, least: int, leaving: float) -> float:
        """Return the size to which the arena can grow now, and leave so much to the call.

        A slab may take whole pages. And a call shares pages with the slabs, so beside others it may need one more.
        """
        page = page_size(self.device)
        room = (spare_memory(self.device) - leaving - page) // page * page
        return min(self._most, max(least, self.arena.nbytes + room))

    def _grow(self, call: _CachedCall, least: int, leaving: float) -> None:
        """Add slabs while there is room, each the size of some missing blocks together, so that those waste none."""
        capacity = self._capacity(least, leaving)
        if capacity - self.arena.nbytes < _WORTH_A_SLAB * self._total and capacity < self._most:
            return
        missing = {plan: self.arena.take(plan.sizes) for client, plan in call.future if plan not in client.kept}
        slabs = [0]
        for plan in [plan for plan, pieces in missing.items() if pieces is None]:
            slabs += [0] if slabs[-1] >= _SLAB * self._total else []
            slabs[-1] += plan.nbytes
        with backend.unless_full():
            for nbytes in slabs:
                tails = _TAIL * sum(size > _TAIL for size in (*self.arena.sizes, nbytes))
                capacity = min(self._capacity(least, leaving), self._most - tails)
                self._add_slab(min(nbytes, capacity - self.arena.nbytes))

    def _add_slab(self, nbytes: float) -> None:
        if nbytes >= ALIGNMENT:
            with moving_weights(self.device):
                if backend.cached(self.device) >= nbytes:  # see Note [Slabs]
                    backend.release_card_caches()
                self.arena.add(int(nbytes) // ALIGNMENT * ALIGNMENT)

    def shrink(self, nbytes: float, refill: bool = False) -> int:
        """Free whole slabs, until at most so much is left; with ``refill``, just so much. Returns the bytes freed.

        The weights that are needed soonest move out of those slabs, which is far quicker than to fetch them again.
        """
        before = self.arena.nbytes
        if before <= nbytes:
            return 0
        call = next(reversed(self._calls.values()), _CachedCall(UNKNOWN))
        with self.lock, moving_weights(self.device):
            idle = self._evictable(call, needed_at=-1)
            while idle and self._held() > nbytes:
                Prefetcher.drop(*idle.pop())
            for client in self._clients.values():
                client.follow_copies()
            self.arena.shrink(nbytes, self._pieces(in_use=True))
            if refill and nbytes - self.arena.nbytes <= spare_memory(self.device):
                self._add_slab(nbytes - self.arena.nbytes)
            for client, plan in idle:
                if plan in client.kept and not self.arena.holds(client.kept[plan].pieces):
                    client.move(plan, self._place(call, plan, call.next_use(plan)))
            backend.release_card_caches()
            if refill:
                self._add_slab(nbytes - self.arena.nbytes)
        return before - self.arena.nbytes

    def give_way(self, nbytes: float) -> int:
        """Try to free so many bytes in the middle of a call. Returns the bytes freed."""
        with self.lock:
            return self.shrink(self.arena.nbytes - nbytes)

    def demand(self, client: Prefetcher, copy_plan: CopyPlan) -> None:
        """Fetch a block that is about to run, unless a fresh copy of it is kept."""
        call = self._calls[client.owner]
        call.position = max(0, client.position - 1)
        if not client.is_fresh(copy_plan):
            client.drop(copy_plan)
            pieces = self._place(call, copy_plan, call.position + _NEAR - 1)
            self._fetch(client, copy_plan, pieces or self._own_slab(copy_plan))
        call.position = client.position
        lands = self._lands_at.get(copy_plan, 0.0)
        call.is_waiting = lands > self._card_clock
        self._card_clock = max(self._card_clock, lands)

    def advance(self, client: Prefetcher, finished: CopyPlan | None) -> None:
        """Fetch ahead, now that a block has been queued or the call has begun. See Note [Filling the card]."""
        call = self._calls[client.owner]
        call.position = client.position
        seconds = call.need.seconds
        self._card_clock += seconds.get(finished.path, 0.0) if finished else 0.0
        ahead = [copy_plan for _, copy_plan in call.future[call.position : call.own]]
        # The next block cannot begin before its weights have landed.
        begins = max([self._card_clock, *(self._lands_at.get(plan, 0.0) for plan in ahead[:1])])
        times = [seconds.get(plan.path, 0.0) for plan in ahead]
        with backend.unless_full():  # a prefetch can wait, and the block's own demand makes room
            self._fill(call, next_turn=begins + sum(times[:1]), ends=begins + sum(times))

    def _fill(self, call: _CachedCall, next_turn: float, ends: float) -> None:
        """Fetch the missing weights in the order of their use, for as long as the link would otherwise be idle."""
        near = min(call.position + _NEAR, call.own) - 1
        hopeless = set()  # sizes of blocks. Once the card is full, its holes may still suit others.
        for place in range(call.position, len(call.future)):
            client, copy_plan = call.future[place]
            if copy_plan in client.kept or copy_plan.nbytes in hopeless or client.is_on_demand(copy_plan):
                continue
            if place > near and self._link_clock > next_turn:
                break
            # A call waits for all copies before it returns. That is worth it only if the link is the bottleneck.
            lands = max(self._link_clock, self._card_clock) + client.seconds_to_load(copy_plan, self._link)
            if place >= call.own and lands > ends and not call.is_waiting:
                break
            # Evicting for a later call gains nothing if it only leaves more of the arena in small holes.
            is_wasteful = place >= call.own and self._unused() > copy_plan.nbytes + _WASTE * self.arena.nbytes
            if pieces := self._place(call, copy_plan, math.inf if is_wasteful else max(place, near)):
                self._fetch(client, copy_plan, pieces)
            elif place < call.own:
                break
            else:
                hopeless.add(copy_plan.nbytes)

    def _place(self, call: _CachedCall, copy_plan: CopyPlan, needed_at: float) -> list[Piece] | None:
        """Find holes for a block, by evicting weights that are used later than ``needed_at``."""
        if pieces := self.arena.take(copy_plan.sizes):
            return pieces
        later = self._evictable(call, needed_at)[::-1]
        leaving = []
        for count, (client, plan) in enumerate(later, 1):
            leaving += client.kept[plan].pieces
            if places := self.arena.find(copy_plan.sizes, leaving):
                del leaving  # or their places would stay taken
                for owner, victim in later[:count]:  # only those that are in the way
                    if any(place.overlaps(piece) for place in places for piece in owner.kept[victim].pieces):
                        owner.drop(victim)
                return self.arena.take(copy_plan.sizes)
        return None

    def _own_slab(self, copy_plan: CopyPlan) -> list[Piece]:
        """Make a slab for a block that fits no holes, such as one with a very large tensor, and return its pieces."""
        self.shrink(self.arena.nbytes - copy_plan.nbytes, refill=True)
        self._add_slab(copy_plan.nbytes)
        pieces = self.arena.take(copy_plan.sizes)
        assert pieces is not None
        return pieces

    def _evictable(self, call: _CachedCall, needed_at: float) -> list[_Use]:
        """Return the idle kept blocks that are next used after ``needed_at``. Those needed last come last."""
        idle = [(each, plan) for each in self._clients.values() for plan, kept in each.kept.items() if not kept.users]
        later = [use for use in idle if call.next_use(use[1]) > needed_at]
        return sorted(later, key=lambda use: call.next_use(use[1]))

    def _fetch(self, client: Prefetcher, copy_plan: CopyPlan, pieces: list[Piece]) -> None:
        client.load(copy_plan, pieces)
        self._link_clock = max(self._link_clock, self._card_clock) + client.seconds_to_load(copy_plan, self._link)
        self._lands_at[copy_plan] = self._link_clock

    def end(self, owner: int) -> None:
        if self._calls.pop(owner, None):
            for client in self._clients.values():
                client.drain()
            self._card_clock = max(self._card_clock, self._link_clock)


def _trim(cache: weakref.ref[CardCache]) -> None:
    if alive := cache():
        alive.trim()
