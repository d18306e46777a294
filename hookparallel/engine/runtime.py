"""Applying plans to one model, and holding what serves the one that is applied."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from ..checkpoint.source import Checkpoint
from ..devices import backend
from ..devices.timeline import Timeline
from ..devices.transfer import TransferEngine
from ..errors import DoesNotFit
from ..events import Events, Listener
from ..hooks.executor import Executor
from ..hooks.parallel.base import SplitRecord, Splitter
from ..hooks.registration import Services
from ..hooks.root import RootHooks
from ..memory.manager import MANAGER
from ..memory.moves import Loading
from ..memory.prefetch import Prefetcher
from ..memory.profile import CallProfile
from ..memory.spill import Spill
from ..memory.store import WeightStore
from ..model.index import TensorIndex
from ..placement.layout import Layout
from ..placement.limits import Limits, computing_cards, shrunk
from ..placement.plan import Placement, by_device
from ..placement.solver.validate import within_budgets
from ..placement.values import CPU, DISK
from ..utils import trees
from ..utils.fqn import ancestors
from .autotune import Tuner
from .config import Config
from .planner import Description, Plan, Planner, refuse_other_owners, require_sources
from .ranks import RankGroup, ReplicaDoesNotFit, build_ranks
from .report import Usage
from .sync import ModelSync


@dataclass(eq=False)
class Session:
    """What belongs to one ``install``, and is replaced by the next."""

    config: Config
    planner: Planner
    tuner: Tuner
    split_record: SplitRecord
    usage: Usage
    placement: Placement
    profiles: dict[object, CallProfile] = field(default_factory=dict)  # by entry point
    installation: object = None  # the user's handle
    job: object = None  # and that of the job, if the model is part of one
    after_call: Callable[[], None] = lambda: None

    def invalidate_needs(self, model_changed: bool = True) -> None:
        for profile in self.profiles.values():
            profile.invalidate()
            if model_changed:
                profile.traces.clear()


class Runtime:
    """Applies plans to one model, and holds what serves the one in force.

    Installing again, replanning, and catching up with edited weights are all ``apply`` with another plan. It moves only
    what differs. If it fails halfway, nothing serves the model, and the next call applies the plan again.
    """

    session: Session  # set by the first install

    def __init__(self, model: nn.Module, owner: object, listener: Listener) -> None:
        self.model = model
        self.measurements = MANAGER.measurements()
        self.events = Events(listener)
        self.transfers = TransferEngine(self.events, self.measurements.links)
        self.store = WeightStore(model, self.transfers, MANAGER.pinned, self.events)
        self.services = Services(owner, self.events, self.transfers, Timeline(), self.store, self.spare)
        self.root = RootHooks(model, owner, self.store)
        self.limits = Limits()
        self.checkpoint: Checkpoint | None = None
        self.kv_cache: Callable[[], object] = lambda: None  # a weak reference to the one that the last call was given
        self.spill: Spill | None = None  # of the last plan that was applied, if its weights may give way
        self.movable: Counter[str] = Counter()  # by card, about how many bytes those are
        self.wants_room = False  # its next plan should leave more
        # What serves the plan that is applied. All are empty while none is.
        self.plan: Plan | None = None
        self.sync: ModelSync | None = None
        self.rank_group = RankGroup()
        self.splitter: Splitter | None = None  # of the present call, or the last

    @property
    def executors(self) -> list[Executor]:
        return self.rank_group.executors

    def split_by(self, splitter: Splitter | None) -> None:
        self.splitter = splitter
        self.root.serve(self.executors[0], splitter)

    def apply(self, plan: Plan, checkpoint: Checkpoint | None = None, loading: Loading | None = None) -> None:
        """Bring every weight to its place, reading those in ``loading`` from ``checkpoint``, and start to serve."""
        session = self.session
        tensor_index = plan.tensor_index
        spec = plan.spec
        self.stop()
        self.spill = None
        self.movable = Counter()
        self.wants_room = False
        session.invalidate_needs(model_changed=False)
        self._clear_cards(plan)
        staged = self.transfers.verify(_memories_of(plan.placement), spec.nbytes)
        computing = dict.fromkeys(torch.device(row.compute) for rows in plan.placement._tables for row in rows)
        self.transfers.choose_routes(computing, spec.nbytes, self.store.pinned.slab)
        placement, layout = within_budgets(spec, plan.placement, plan.layout, staged)
        plan = Plan(placement, tensor_index, spec, layout)
        self.checkpoint = checkpoint or self.checkpoint
        ram = dict(placement.budgets).get(CPU, math.inf)
        yields = [
            name for name in layout.footprint if self.limits.is_hosted or session.tuner.strategy.can_give_way(name)
        ]
        spill = Spill(tensor_index, layout, self.store) if set(yields) - {CPU, DISK} else None
        try:
            self.store.materialize(tensor_index, layout, ram, loading or {})
            # Weights that stream are watched too wherever their copies may be kept, or the card may be too small.
            watched = layout.copied | set(layout.streamed if placement.pool or spill or spec.experts else ())
            self.store.watch(tensor_index.regions[key] for key in watched)
            if not placement.pool:  # or buffers and activations would be cut from what the weights have left
                backend.release_card_caches()
            self.rank_group = build_ranks(
                plan, session.planner.machine, session.config, session.split_record, self.services, spill
            )
            self._serve(plan)
            self.spill = spill
            self.movable = Counter({name: layout.footprint[name] for name in yields if spill})
            return
        except ReplicaDoesNotFit as failure:
            device = failure.device
            placement = failure.remaining
        # Outside the handler, whose traceback holds the replica's memory.
        self.events.emit("replica_dropped", device=device, reason="it ran out of memory")
        self.apply(Plan(placement, tensor_index, spec, Layout(spec, placement)))

    def _clear_cards(self, plan: Plan) -> None:
        """Empty the caches if needed, so that weights are not cut from what activations left. See Note [Slabs]."""
        pool = plan.placement.pool
        layout = plan.layout
        fixed = layout.footprint - layout.rings
        if not pool or fixed[pool.card] > backend.memory(torch.device(pool.card))[0]:
            MANAGER.empty_caches()
            backend.release_card_caches()

    def _serve(self, plan: Plan) -> None:
        """Put a plan in force once its weights are in place: attach the hooks, and begin to track changes."""
        primary = self.executors[0]
        ranks = [executor.weights for executor in self.executors]
        self.plan = plan
        self.session.placement = plan.placement
        self.split_by(self.rank_group.replicated or self.rank_group.sharded)
        self.root.refuse_forks(plan.placement.devices != [CPU])
        # The modules above the hooked ones are hooked too, since a user may call any of them by itself.
        paths = {above for hooked in primary.hooked.values() for above in ancestors(hooked.path)} - plan.spec.containers
        modules = plan.tensor_index.modules
        self.root.attach({modules[path]: path for path in reversed(modules) if path in paths})
        self.store.say_what_rests_where(plan.tensor_index, plan.layout)
        if not plan.placement.split:
            plan.tensor_index.let_go_of_state(plan.layout.copied)
        self.session.usage.note_cards(_memories_of(plan.placement))
        keeps = plan.placement.pool or self.limits.is_hosted or plan.spec.experts
        lasting = [
            plan.tensor_index.regions[key] for key in plan.layout.copied.union(plan.layout.streamed if keeps else ())
        ]
        self.sync = ModelSync(plan, ranks, self.store, lasting, self.session.invalidate_needs)
        self._leave_the_rest_to_experts(plan.placement, plan.layout)

    def _leave_the_rest_to_experts(self, placement: Placement, layout: Layout) -> None:
        for name, budget in () if self.limits.is_hosted else placement.budgets:  # a host's spare room keeps blocks
            for keeper in self.keepers(torch.device(name)) if name not in (CPU, DISK) else ():
                keeper.experts.keep_at_most(budget - layout.footprint[name])

    def apply_placement(
        self, placement: Placement, reason: str | None, tensor_index: TensorIndex | None = None
    ) -> None:
        """Apply a placement to the model as it is now. Without a ``reason``, it is the one that was in force."""
        tensor_index = tensor_index or self.store.index()
        refuse_other_owners(tensor_index, self.services.owner)
        require_sources(tensor_index, placement, (), has_file=True)
        spec = self.store.spec(tensor_index)
        self._change_to(Plan(placement, tensor_index, spec, Layout(spec, placement)), reason)

    def _change_to(self, plan: Plan, reason: str | None) -> None:
        self.apply(plan)
        if reason:
            summary = by_device(plan.layout.footprint)
            self.events.emit("replanned", reason=reason, mode=plan.placement.mode, summary=summary)

    def stop(self) -> None:
        """Stop serving, and free the buffers and second copies. The weights stay where they are."""
        plan = self.plan
        rank_group = self.rank_group
        self.plan = None
        self.sync = None
        self.rank_group = RankGroup()
        self.splitter = None
        self.root.serve(None, None)
        if plan:
            self.session.usage.retire(rank_group.executors)
            for splitter in rank_group.splitters:
                splitter.abandon()
            for device in _memories_of(plan.placement):
                backend.synchronize(device)  # side streams may still be using what is about to be freed
            rank_group.close()
        self.transfers.forget_routes()

    def catch_up(self, refuse_split_units: bool = True) -> None:
        """Make sure that the plan serves the model as it is now."""
        self.store.check_files()
        if self.wants_room:
            self.wants_room = False
            self.replan("a call needed more room")
        if self.sync is None or not self.sync.catch_up():
            tensor_index = self.store.index()
            if self.sync:
                self.sync.warn_of_moved_weights(tensor_index, self.events, refuse_split_units)
            self.session.split_record.checked.clear()
            self.session.invalidate_needs()
            self._apply_again(tensor_index)
            self.events.emit("weights_changed", once=True)

    def _apply_again(self, tensor_index: TensorIndex) -> None:
        """Apply the placement in force. If a card has filled up meanwhile, fewer weights stay on it."""
        placement = self.session.placement
        strategy = self.session.tuner.strategy
        cards = [card for card in computing_cards(placement) if strategy.can_give_way(card)]
        with backend.unless_full() if cards else contextlib.nullcontext():
            return self.apply_placement(placement, None, tensor_index)
        # This is reached only if a card was full.
        tensor_index, spec, held = self.describe()
        caps = {card: (held[card] + backend.memory(torch.device(card))[0]) * 3 // 4 for card in cards}
        self.apply_placement(shrunk(spec, placement, caps), "the last one no longer fits", tensor_index)

    def replan(self, reason: str | None) -> None:
        """Plan again if there is a reason; twice if a move frees too little, as when the model holds on to a tensor."""
        if reason is None:
            return
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._replan(reason)
        with contextlib.suppress(torch.OutOfMemoryError):
            self._replan(reason)
        self.catch_up()

    def _replan(self, reason: str) -> None:
        session = self.session
        try:
            plan = session.planner.plan(session.tuner.strategy, *self.describe(), self.checkpoint, self.limits)
            anchor = plan.spec.anchor
            if (
                self.kv_cache() is not None
                and anchor
                and plan.placement.where(anchor) != session.placement.where(anchor)
            ):
                raise DoesNotFit("the model's device would change while it generates")
        except DoesNotFit as error:
            self.events.emit("auto_rejected", choice=f"a new plan when {reason}", reason=str(error))
            return
        if not (self.sync and self.limits.can_stand_for(plan.spec, session.placement, plan.placement)):
            self._change_to(plan, reason)
        elif plan.placement.rows == session.placement.rows:
            session.placement = plan.placement
            self._leave_the_rest_to_experts(plan.placement, plan.layout)

    def kv_bytes(self) -> Counter[str]:
        """Return the bytes of the KV cache, by device."""
        found: Counter[str] = Counter()
        for tensor in trees.tensors(self.kv_cache()):
            found[str(tensor.device)] += tensor.nbytes
        return found

    def describe(self) -> Description:
        tensor_index = self.store.index()
        held = self.held(tensor_index)
        if self.kv_cache() is not None and self.session.tuner.budgets_a_cache:
            held += self.kv_bytes()
        return Description(tensor_index, self.store.spec(tensor_index), held)

    def held(self, tensor_index: TensorIndex) -> Counter[str]:
        """Return the bytes that the model holds on each device, and that a new plan may use again."""
        held = self.store.weight_bytes(tensor_index)
        held[CPU] += self.store.backed_bytes(tensor_index)
        for executor in self.executors:
            held += executor.weights.copy_bytes()
            buffers = executor.weights.buffer_bytes()
            # The planner counts all caches as free.
            held += Counter({CPU: buffers[CPU]}) if executor.weights.shares_its_card else buffers
        return held

    def keepers(self, card: torch.device) -> Iterable[Prefetcher]:
        """Return the prefetchers that keep weights on the card, outside its cache."""
        ranks = [executor.weights for executor in self.executors if not executor.weights.shares_its_card]
        return [weights.prefetchers[card] for weights in ranks if card in weights.prefetchers]

    def room_on(self, card: torch.device) -> float:
        """Return the bytes that the coming call's activations can take, once weights have given way."""
        return backend.memory(card)[0] + self.spare(card) if backend.has_streams(card) else math.inf

    def spare(self, card: torch.device) -> int:
        """Return the bytes of weights, its own and others', that would give way to the coming call."""
        name = str(card)
        own = self.movable[name] * (not self.rank_group.replicated) + sum(
            keeper.kept_bytes for keeper in self.keepers(card)
        )
        others = sum(other.movable_bytes()[name] for other in MANAGER.others(self.model))
        return own + others + MANAGER.card(card).cached_bytes if backend.has_streams(card) else 0


def _memories_of(placement: Placement) -> list[torch.device]:
    return [torch.device(name) for name in placement.devices if name != DISK]
