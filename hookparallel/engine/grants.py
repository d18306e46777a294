"""Granting a model memory, and taking it back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import torch

from ..devices import backend
from ..errors import DoesNotFit
from ..placement.limits import NOTICEABLE, shrunk
from .runtime import Runtime


class Grantee:
    """One model, as those who hand out memory see it: the ``MemoryManager`` for other models' calls, or a host."""

    def __init__(self, runtime: Runtime) -> None:
        self.model, self._runtime = runtime.model, runtime
        self._left_over: Counter[str] = Counter()  # on each device, while no plan is applied

    def grant(self, caps: Mapping[str, int], rooms: Mapping[str, int]) -> None:
        """Say what each card may hold in the calls to come, and what their activations should need."""
        self._runtime.limits.caps, self._runtime.limits.announced = dict(caps), Counter(rooms)

    def keep_free(self, card: str, nbytes: int) -> None:
        self._runtime.limits.for_others |= Counter({card: nbytes})

    def settle(self, is_patched_otherwise: bool) -> None:
        """Bring a model that is placed already within its caps, or let it grow into them."""
        runtime = self._runtime
        runtime.session.distrust_needs(model_changed=is_patched_otherwise)  # the same sizes may then need more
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
        """Unlike ``held_bytes``, this reads no tensor."""
        plan = self._runtime.plan
        if plan is None:
            return self._left_over[card]
        return plan.layout.footprint[card] + sum(each.kept_bytes for each in self._runtime.keepers(torch.device(card)))

    def movable_bytes(self) -> Counter[str]:
        runtime = self._runtime
        return runtime.movable if not runtime.limits.is_hosted and runtime.root.is_idle() else Counter()

    def keep_weights(self, card: torch.device, need: float) -> int:
        """Before a call: keep as much as the host grants and the call leaves. Returns the bytes more that are kept."""
        limits, name = self._runtime.limits, str(card)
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
        limits, before = self._runtime.limits, self.held_on(card)
        target = max(0, before - nbytes)
        self.drop_kept(torch.device(card), nbytes)
        if self.held_on(card) > target:
            limits.planned_caps, limits.resident[card] = None, min(target, limits.resident.get(card, target))
            if at_once or not self._shrink(card, target):
                reason = "another model needed it" if at_once else "the host asked for it"
                self._evict(torch.device(card), self.held_on(card) - target, reason)
        return max(0, before - self.held_on(card))

    def _shrink(self, card: str, target: int) -> bool:
        """False if so little is to be left that no plan is worth applying."""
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
        """Nothing serves the model after this, until it is planned again."""
        runtime, before = self._runtime, backend.allocated(card)
        if runtime.spill is None:
            return
        runtime.stop()
        runtime.wants_room = True
        if (missing := nbytes - (before - backend.allocated(card))) > 0:
            runtime.spill.evict(card, missing, (), ())
        self._left_over = self.held_bytes()
        if (freed := before - backend.allocated(card)) > 0:
            runtime.events.emit("weights_gave_way", nbytes=freed, device=str(card), reason=reason)
