"""Choosing how a convolutional net, such as a VAE's decoder, runs a call: on which cards, and in how many bands."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import nn

from ..devices import backend
from ..devices.transfer import is_raw
from ..hooks.parallel.base import SplitRequest
from ..hooks.parallel.sharded.splitter import banded_caches
from ..memory.manager import MANAGER
from ..memory.profile import CallProfile
from ..model import traits
from ..model.call_size import CallSize
from ..model.shape_trace import Peaks
from ..placement.plan import CardPool
from ..placement.solver.cost_model import seconds_in_bands
from ..placement.strategies.replicate import SequenceParallel
from ..placement.strategies.shared import CLEARLY, Shared
from ..placement.values import ALL, CPU
from ..utils import trees
from ..utils.arguments import Arguments
from . import estimate
from .runtime import Runtime

_DECODING = 40_000  # times the bytes of its input: a generous guess, which only says whether a call is worth tracing
_FEWEST_BANDS = 8
_MOST_BANDS = 64
_BANDS_A_ROOM = 8  # for each time that the whole call would fill its room; about three are being worked on at once
# A picture is cut once it takes this part of the room: in a call that is known not to fit, and in one that may not.
_LARGE = 1 / 24
_TOO_LARGE = 1 / 6
_LATER_FRAMES = 3  # times what a video's first frame needs

Trace = Callable[[], Peaks | None]


def _frames_to_come(arguments: Arguments, size: CallSize) -> float:
    """Count the frames to come. A call with an empty cache begins a video, and its input is a view of them all."""
    has_a_cache = any(traits.names_a_cache(str(name)) for name, value in arguments.items() if value is not None)
    first = next(iter(trees.tensors(arguments)), None)
    if size.cache_bytes or not has_a_cache or first is None or not is_raw(first.detach()):
        return 1
    return first.untyped_storage().nbytes() / first.nbytes


class Pictures:
    """Chooses the cards and the bands for a convolutional net's calls.

    For a call that would not fit: weights give way; else it goes to a card that holds it; else it runs in bands.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._latest = SplitRequest()
        self._has_moved = False  # to a card with more room, so the others have shown too little to help

    def request(
        self, module: nn.Module, arguments: Arguments, size: CallSize, profile: CallProfile
    ) -> SplitRequest | None:
        """Return how to run the call. None if it is no convolutional net's, or must be left as it is."""
        runtime = self._runtime
        split = self._runtime.session.placement.split
        if profile.is_convolutional is None:
            profile.is_convolutional = profile.path in ("", *traits.CODERS) and traits.is_convolutional(module)
        is_picture = size.is_picture and profile.is_convolutional
        if not is_picture or traits.is_tiling(runtime.model) or (split and split.kind != "tokens"):
            return None
        if self._latest.slices > 1 and banded_caches(arguments):  # a later frame, which goes on with those bands
            return self._with_budgets(dataclasses.replace(self._latest, entry=profile.path))
        peaks = functools.partial(estimate.traced_peaks, runtime, module, arguments, size, profile)
        frames = _frames_to_come(arguments, size)
        if profile.path and not runtime.limits.is_hosted:
            self._choose_cards(size, profile, peaks, frames)
        split = runtime.session.placement.split
        if not (split or self._may_band()):
            return None
        self._latest = self._plan(size, profile, peaks, frames)
        return self._with_budgets(self._latest)

    @functools.cached_property
    def has_coders(self) -> bool:
        """Whether the model is one whose methods call its layers by themselves, as a VAE's do."""
        model = self._runtime.model
        return any(name in traits.CODERS for name, _ in model.named_children()) and traits.is_convolutional(model)

    def _may_band(self) -> bool:
        session = self._runtime.session
        split = self._runtime.session.placement.split
        return session.tuner.strategy.may_slice or self._runtime.limits.is_hosted or bool(split and split.slices != 1)

    def _need(self, size: CallSize, profile: CallProfile, peaks: Trace) -> float | None:
        """Return the room that the whole call should have, as far as it matters. None if it is not known."""
        runtime = self._runtime
        card = self._runtime.executors[0].root.device
        room = runtime.room_on(card)
        # What a kernel takes inside shows in no trace.
        least = 2 * room if size.shapes == profile.ran_out else 0
        if runtime.limits.is_hosted:
            return max(least, runtime.limits.announced[str(card)])
        if _DECODING * size.float_bytes + size.cache_bytes <= room:
            return least
        if (found := peaks()) is None:
            return least or None
        # A call replaces the cache that it is given, piece by piece.
        return max(
            least, estimate.room_for(found._replace(whole=max(found.whole - size.cache_bytes, found.whole // 2)))
        )

    def _choose_cards(self, size: CallSize, profile: CallProfile, peaks: Trace, frames: float) -> None:
        """Under Auto, replan to share the call with another card, or to move to one with room, if that pays."""
        runtime = self._runtime
        session = self._runtime.session
        own = runtime.executors[0].root.device
        others = [card for card in map(torch.device, session.tuner.free_cards) if card != own]
        if not others or session.placement.split or len(runtime.executors[0].computing) > 1:
            return
        machine = session.planner.machine
        need = self._need(size, profile, peaks) or 0
        roomiest = max(others, key=runtime.room_on)
        if runtime.room_on(own) < need and need + size.cache_bytes < runtime.room_on(roomiest):
            session.tuner.strategy = Shared(CardPool(str(roomiest), None), may_slice=True)
            runtime.replan(f"only {roomiest} has room for the whole call")
            self._has_moved = True
            return
        assert runtime.plan is not None
        least = max(2 * runtime.plan.spec.nbytes, min(need, runtime.room_on(own)) / 2)
        usable = [card for card in others if min(runtime.room_on(card), runtime.room_on(own)) > least]
        # A plan that is made between two frames would take their cache for weights.
        if size.cache_bytes or self._has_moved or not usable or (found := peaks()) is None:
            return
        helper = max(usable, key=lambda card: machine[str(card)].flops)
        alone = self._seconds(found, [str(own)])
        shared = self._seconds(found, [str(own), str(helper)])
        # Other models' weights would leave the helper and come back, and a new plan empties their caches once.
        displaced = min(runtime.spare(helper), max(0, need / 2 - backend.memory(helper)[0]))
        nbytes = runtime.plan.spec.nbytes + 2 * displaced + MANAGER.cached_bytes().total() / 2
        gain = (alone - shared) * frames * (_LATER_FRAMES if frames > 1 else 1)
        if shared < CLEARLY * alone and gain > nbytes / machine[str(helper)].link:
            shares = {name: machine[name].flops for name in (str(own), str(helper))}
            budgets = dict.fromkeys([*shares, CPU], ALL)
            session.tuner.strategy = SequenceParallel(shares, budgets=budgets, slices="auto")
            runtime.replan("two cards compute its pictures sooner")

    def _seconds(self, peaks: Peaks, cards: list[str]) -> float:
        return seconds_in_bands(self._runtime.session.planner.machine, cards, peaks.work, peaks.halos, peaks.operations)

    def _plan(self, size: CallSize, profile: CallProfile, peaks: Trace, frames: float) -> SplitRequest:
        """Choose the call's number of bands, and whether the first card takes it alone."""
        runtime = self._runtime
        session = self._runtime.session
        split = session.placement.split
        cards = [executor.root.device for executor in runtime.executors]
        shares = list(split.shares) if split and len(cards) > 1 else [1.0]
        slices = max(1, split.slices) if split else 1
        least = 0 if slices > 1 or (split and len(split.shares) > 1) else None
        if len(cards) > 1 and session.split_record.is_chosen and (found := peaks()):
            names = list(map(str, cards))
            is_quick = self._seconds(found, names[:1]) <= self._seconds(found, names)
            if is_quick and estimate.room_for(found) < runtime.room_on(cards[0]):
                return SplitRequest(is_alone=True, least=0, entry=profile.path)
        if self._may_band() and slices == 1 and all(map(backend.has_streams, cards)):
            need = self._need(size, profile, peaks)
            rooms = [max(1.0, runtime.room_on(card)) * sum(shares) / share for card, share in zip(cards, shares)]
            # Halves of a cache cannot be cut into bands later without passing through the first card.
            if need is None or need * (_LATER_FRAMES if frames > 1 and len(cards) > 1 else 1) > min(rooms):
                times = 2 if need is None else (need + size.cache_bytes) / min(rooms)
                slices = min(_MOST_BANDS, max(_FEWEST_BANDS, 1 << int(_BANDS_A_ROOM * times).bit_length()))
                least = int(min(rooms) * (_TOO_LARGE if need is None else _LARGE)) if least is None else least
        return SplitRequest(slices, least=least, entry=profile.path)

    def _with_budgets(self, request: SplitRequest) -> SplitRequest:
        if request.slices == 1:
            return request
        return dataclasses.replace(request, budgets=estimate.budgets_for_slices(self._runtime))
