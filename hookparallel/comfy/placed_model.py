"""A model under a placement, as ComfyUI loads and unloads it, and its share of each card besides the first."""

from __future__ import annotations

import dataclasses
import math
import uuid
import weakref
from collections import Counter
from typing import Any, Protocol

import torch
from torch import nn

from ..devices import backend
from ..engine.config import Config
from ..engine.planner import collector_paused
from ..engine.report import Report
from ..errors import DoesNotFit, summary
from ..events import Events
from ..installation import Installation
from ..placement.layout import Layout
from ..placement.machine import Machine
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.strategies.other_tools import Chain
from ..placement.strategies.replicate import Replicate
from ..placement.values import CPU, DISK
from . import host, loading
from .arguments import ComfyBatchSpec
from .engine import HostedEngine
from .patches import Backup, MergedPatches

_NO_LIMIT = 1e30  # ComfyUI says 1e32
_ALL_FIT = 0.85  # of the cards
_CLAIM = "hookparallel_claim"  # an attribute of the model
_CLAIM_KEY = f"{_CLAIM}.placement"

# The warnings that speak of calls, and so hold for one run. The others speak of the plan.
_OF_ONE_RUN = (
    "batch_not_split",
    "tokens_not_split",
    "split_unchecked",
    "replica_idle",
    "rows_redone",
    "room_made",
    "low_headroom",
)

# A node runs again whenever one before it changes, and should then find the model as it placed it.
PLACED: weakref.WeakValueDictionary[object, PlacedModel] = weakref.WeakValueDictionary()


class Holder(Protocol):
    """What a ``Share`` needs of its placed model."""

    model: Any
    asks: Counter[str]

    def held(self, card: str) -> int: ...
    def offer(self, card: str, extra: float) -> None: ...
    def take_back(self, card: str, nbytes: float) -> int: ...


class Share:
    """A model's part on a further card, loaded like a ModelPatcher, since ComfyUI counts a model on one device."""

    parent = None
    offload_device = backend.CPU

    def __init__(self, holder: Holder, card: str) -> None:
        self.model = type("PlacedShare", (nn.Module,), {})()  # ComfyUI forgets the share when this is collected
        self.load_device = torch.device(card)
        self.clone_base_uuid = uuid.uuid4()
        self.share_of = id(holder.model)  # the same for every placement of one model
        self._holder = weakref.proxy(holder)
        self._card = card

    def model_size(self) -> int:
        return int(max(self._holder.asks[self._card], self.loaded_size()))

    def loaded_size(self) -> int:
        return int(self._holder.held(self._card))

    def current_loaded_device(self) -> torch.device:
        return self.load_device

    def partially_load(self, device_to: Any, extra_memory: float = 0, **kwargs: Any) -> int:
        """Note what ComfyUI offers on this card. The model itself is loaded next, and then fills all its cards."""
        self._holder.offer(self._card, extra_memory)
        return 0

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **kwargs: Any) -> int:
        return int(self._holder.take_back(self._card, memory_to_free))

    def detach(self, unpatch_all: bool = True) -> nn.Module:
        if unpatch_all:
            self._holder.take_back(self._card, self.loaded_size())
        return self.model

    def is_clone(self, other: Any) -> bool:
        return other is self

    def is_dynamic(self) -> bool:
        return False

    def model_patches_models(self) -> list[Any]:
        return []

    def model_patches_to(self, device: Any) -> None:
        """Do nothing, since a share has no patches."""

    def model_dtype(self) -> None:
        """Return None, since a share has no weights of its own."""

    def lowvram_patch_counter(self) -> int:
        return 0


@dataclasses.dataclass
class WorkflowRun:
    """One model's part in one run of a workflow, which may have several loads and unloads."""

    key: object = None
    has_begun: bool = False
    was_split: bool = False  # in a load that has ended
    held: Counter[str] = dataclasses.field(default_factory=Counter)  # the most, by card
    counts: Counter[str] = dataclasses.field(default_factory=Counter)  # blocks by device, and calls under ""


class PlacedModel:
    """What ``place`` was given, and all that has been learned since. A clone's clones share it.

    ComfyUI loads the shares first and the patcher last, and offers each some memory. ``load`` then fills every card.
    """

    def __init__(self, patcher: Any, home: str, strategy: Strategy, options: dict[str, Any], reserve: int) -> None:
        self.model = patcher.model
        self.backup = patcher.backup
        self.home = home  # where a plain branch would be loaded
        self.network = loading.network_of(self.model)
        self.options = options
        self.owner = 0  # the id of the patcher that ComfyUI has loaded
        self._offload_device = patcher.offload_device
        self.is_unlisted = False  # ComfyUI may have dropped it, or a share, in the middle of a call
        self.last_report: Report | None = None
        self.run = WorkflowRun()
        self.name = loading.file_name(patcher) or type(self.network).__name__
        self._reserve = reserve
        self._events = Events(Config(**options).listener)
        self.engine = HostedEngine(self.network, strategy, self._events.listener)
        self.patches = MergedPatches(self.model, self.engine.runtime, self.engine.grantee)
        self.engine.runtime.store.lend(loading.mapped_tensors(self.network))
        self._cards = [name for name in dict.fromkeys(strategy.device_names()) if name not in (CPU, DISK)]
        self._shares = {card: Share(self, card) for card in self._cards}
        self._offers: dict[str, tuple[int, int] | None] = {}  # in this load: each card's cap, and its room
        self._rooms: Counter[str] = Counter()  # of the last load
        self._batch_spec = ComfyBatchSpec(strategy.per_row, is_patched=False)
        self._structure: object = None  # of the patcher that it was installed for
        self._code: list[int] = []  # in the options of the last one that was loaded
        self._crowded: list[str] = []  # the cards where loading it would evict another model
        self._estimate()
        self.asks = Counter(self._footprint)  # of each card, in the next load

    def _estimate(self) -> None:
        """Plan for cards that ComfyUI has emptied, since it must be asked for memory before the real plan is made."""
        strategy = self.engine.strategy
        spec, machine = self.engine.look()
        strategies = [strategy]
        if isinstance(strategy, Auto):
            # It plans again for the calls that come, which have one row or, with a negative prompt, two.
            batches = {1, strategy.batch or 2} if self.network is not self.model else {1}
            strategies = [strategy.for_calls(dataclasses.replace(strategy.workload, batch=n)) for n in batches]
        emptied = {name: dataclasses.replace(found, free=found.memory) for name, found in machine.devices.items()}
        left = {card: max(0, machine[card].memory - host.least_room() - self._reserve) for card in self._cards}
        self._nbytes = spec.nbytes
        self._least_bytes = spec.least_bytes  # with which it can stream
        self._totals = {card: machine[card].memory for card in self._cards}
        self._footprint: Counter[str] = Counter()
        self._computing = set(self._cards)
        self.lead: str | None = None  # the device that takes the inputs
        try:
            placements = [each.build_plan(spec, Machine(emptied, caps=left)) for each in strategies]
        except DoesNotFit:
            self._footprint.update({card: min(spec.nbytes, total) for card, total in self._totals.items()})
            return
        for placement in placements:
            self._footprint |= Layout(spec, placement).footprint
        if not isinstance(strategy, Auto):
            self.lead = placements[0].where("")[0]
            self._computing = {row.compute for rows in placements[0]._tables for row in rows}

    @property
    def is_loaded(self) -> bool:
        return self.engine.session is not None

    @property
    def is_in_a_call(self) -> bool:
        """Whether a call of the model is running, or ComfyUI has yet to count it again after one.

        Note [Loads within a call]
        Some model patches run a VAE inside the model's forward, and ComfyUI then unloads and loads around that. The
        model stays as it is, and its weights give way as they do to any activation.
        """
        return self.is_unlisted or not self.engine.runtime.root.is_idle()

    def held(self, card: str) -> int:
        return self.engine.grantee.held_on(card) if self.is_loaded else 0

    def shares(self, load_device: torch.device) -> list[Share]:
        """Return the shares that a load should include. What it notes of the cards takes effect only if one follows."""
        self._offers = {}
        self.asks = Counter(self._footprint)
        others = [card for card in self._cards if card != str(load_device)]
        if self.is_in_a_call:
            return [self._shares[card] for card in others if self.held(card)]
        evicted = self._cards if self.engine.latest and not self.is_loaded else []
        needs = self._footprint + self._rooms
        self._crowded = [card for card in evicted if host.free_bytes(card) < needs[card] and host.loaded_on(card)]
        if isinstance(self.engine.strategy, Auto):
            return [self._shares[card] for card in others if self._may_use(card, others)]
        # A donor that the estimate does not need is offered too, since the first card may get less than was estimated.
        return [self._shares[card] for card in others if self.asks[card] or self._evicts_nothing(card)]

    def _evicts_nothing(self, card: str) -> bool:
        room = max(self._rooms.values(), default=host.least_room())
        return not self._neighbours(card) or bool(self.held(card)) or host.free_bytes(card) > 2 * room

    def _may_use(self, card: str, others: list[str]) -> bool:
        """Whether Auto may use a second card. It evicts nothing if all models and activations fit the cards."""
        neighbours = {each: self._neighbours(each) for each in others}
        in_all = self._nbytes + sum(each.model_loaded_memory() for found in neighbours.values() for each in found)
        in_all += sum(each._nbytes for each in PLACED.values() if each._is_another_denoiser(self))
        in_all += (self._rooms[self.home] or host.least_room()) * (1 + len(others))
        if not neighbours[card] or (in_all > _ALL_FIT * sum(self._totals.values()) and self.asks[card]):
            return True
        self.asks[card] = 0
        return self._evicts_nothing(card)

    def _is_another_denoiser(self, other: PlacedModel) -> bool:
        """Whether this is another denoiser of the same workflow: it ran in this run, or in the other's last."""
        is_beside = self.run.has_begun and self.run.key in (host.current_run(), other.run.key)
        return is_beside and self.model is not other.model and self.network is not self.model

    def _neighbours(self, card: str) -> list[Any]:
        return [each for each in host.loaded_on(card) if getattr(each.model, "share_of", None) != id(self.model)]

    def offer(self, card: str, extra: float, held: int | None = None) -> None:
        """Note a card's cap and room. ComfyUI allows ``extra`` beyond what is held, after activations and reserve."""
        if extra >= _NO_LIMIT and not self._reserve:
            self._offers[card] = None
            return
        free = host.free_bytes(card)
        held = self.held(card) if held is None else held
        room = max(0, free - extra) if extra < _NO_LIMIT else host.least_room()
        neighbours = self._neighbours(card) if card in self._shares else []
        if card not in self._computing and not any(each.currently_used for each in neighbours):
            room = min(room, host.least_room())  # a donor has no activations
        elif card in self._shares and not self.asks[card] and neighbours:
            room *= 2  # or ComfyUI, which frees room for two rows, would shrink them a little at every load
        cap = free + held - room
        strategy = self.engine.strategy
        if isinstance(strategy, Auto) and strategy.workload.activations is not None:
            # ComfyUI's guess is generous, and may leave a card nothing. Auto takes off what it has measured.
            cap = max(cap, min(self._least_bytes, free + held - host.least_room()))
        self._offers[card] = max(0, int(cap - self._reserve)), int(room + self._reserve)

    def _grant(self) -> None:
        for card in self._cards:
            if card not in self._offers and self.asks[card]:
                # ComfyUI does not load the shares of a model that is itself only named by another's patch.
                self._ask_for(card, self.asks[card] - self.held(card))
                self._offers[card] = None
        offers = {card: self._offers.get(card, (self.held(card), 0)) for card in self._cards}
        caps = {card: offer[0] for card, offer in offers.items() if offer}
        self._rooms = Counter({card: offer[1] for card, offer in offers.items() if offer})
        self.engine.grantee.grant(caps, self._rooms)
        # It was evicted and must evict in its turn, so that will go on. See Note [Resident and kept weights].
        self.engine.limits.resident.update(dict.fromkeys(self._crowded, 0))
        self._offers = {}
        self._crowded = []

    def _ask_for(self, card: str, nbytes: int) -> None:
        try:
            if nbytes > 0:
                host.management().free_memory(nbytes + host.least_room(), torch.device(card))
        except Exception as error:
            if host.loaded_on(card):
                self._events.emit("probe_failed", what=f"what ComfyUI can free on {card}", reason=summary(error))

    def _batch_ranks(self) -> int:
        """Return over how many cards a batch may be split."""
        strategy = self.engine.strategy
        splits = isinstance(strategy, (Auto, Chain, Replicate)) or getattr(strategy, "micro_batches", 1) > 1
        if not splits or "batch" in self.engine.refused_splits:
            return 1
        return len([card for card in self._computing if self.engine.limits.caps.get(card, 1)])

    def room_for_a_batch(self) -> int:
        """Return the bytes of activations that the cards can take together, or 0 if a batch would not be split."""
        ranks = self._batch_ranks()
        rooms = [self._rooms[card] for card in self._computing if self._rooms[card]]
        return ranks * min(rooms) if ranks > 1 and rooms else 0

    def expect_a_pair(self) -> None:
        """Keep the room for a pair's other rows easy to free, since one that cannot be split after all runs whole."""
        limits = self.engine.limits
        ranks = self._batch_ranks()
        lead = self.home if isinstance(self.engine.strategy, Auto) else next(iter(self._cards), CPU)
        if ranks < 2 or lead not in limits.caps:
            return
        most = max(0, limits.caps[lead] - (ranks - 1) * self._rooms[lead])
        if most < limits.resident.get(lead, math.inf):
            limits.planned_caps = None
            limits.resident[lead] = most
            self.engine.grantee.settle(is_patched_otherwise=False)

    def _begin_run(self) -> None:
        """Begin a new run's figures, unless this prompt has begun one. Without ComfyUI's server, each load is a run."""
        key = host.current_run()
        if key is not None and key == self.run.key:
            return
        self.run = WorkflowRun(key, has_begun=True)
        self.run.counts.subtract(self.engine.counts())
        self.engine.activity.clear()
        if self.engine.session:
            self.engine.session.config.listener.forget(_OF_ONE_RUN)
            self.engine.session.usage.has_split = False

    def figures(self) -> dict[str, Any]:
        """Return its latest run's figures. Cards show the most that they held, since a VAE may have emptied them."""
        found: dict[str, Any] = self.report() or {"devices": {}, "mode": "", "warnings": [], "moved_last_call": {}}
        counts = self.run.counts + self.engine.counts()
        seconds, busy = self.engine.activity.totals()
        is_shown = self.is_loaded or host.current_run() in (None, self.run.key)
        kinds = "weight_bytes", "copy_bytes", "buffer_bytes"
        held = {name: sum(row[kind] for kind in kinds) for name, row in found["devices"].items()}
        if host.current_run() in (None, self.run.key):
            held |= +self.run.held
        placement = self.engine.latest.placement if self.engine.latest else None
        return {
            "mode": placement.mode if placement else "",
            "prediction": placement.prediction if placement else None,
            "is_loaded": self.is_loaded,
            "calls": counts.pop("", 0),
            "blocks": dict(counts),
            "was_split": self.run.was_split or bool(self.engine.session and self.engine.session.usage.has_split),
            "held": held if is_shown else {},
            "seconds": seconds,
            "busy": busy,
            "moved": found["moved_last_call"],
            "warnings": [warning["message"] for warning in found["warnings"]],
        }

    def load(self, patcher: Any, device: torch.device) -> None:
        """Install the model within what was offered or, if it is installed for a like patcher, bring it up to date."""
        structure = patcher.force_cast_weights, bool(patcher.injections), loading.network_patches(patcher)
        self.owner = id(patcher)
        options = getattr(patcher, "model_options", {})
        self._batch_spec.is_patched = any(structure[1:]) or "model_function_wrapper" in options
        code = loading.code_in(options)
        self._begin_run()
        self._grant()
        if self.is_loaded and structure == self._structure:
            patcher.unpatch_model(unpatch_weights=False)  # the branches may differ in other objects
            patcher.patch_model(load_weights=False)
            patcher.unpatch_hooks()
            self.patches.update(patcher)
            self.engine.runtime.store.pinned.cap = host.PINS.cap(self.options.get("pin", True))
            self.engine.grantee.settle(is_patched_otherwise=code != self._code)
        else:
            patcher.unload()
            self._install(patcher, device)
            self._structure = structure
        self._code = code
        self.model.current_weight_patches_uuid = uuid.uuid4()  # see Note [Plain branches]
        self.publish()

    @collector_paused()
    def _install(self, patcher: Any, device: torch.device) -> None:
        patcher.patch_model(load_weights=False)
        loading.repair_inference_tensors(self.network)
        self.engine.runtime.store.lend(loading.mapped_tensors(self.network))
        stores = self.engine.preview() if patcher.patches else {}

        def store_of(key: str) -> torch.device:
            store = stores.get(loading.path_in_network(self.model, key), (CPU, CPU))[1]
            return backend.CPU if store == DISK else torch.device(store)

        _Claim(self)
        self.patches.merge_all(patcher, store_of)
        loading.prepare_layers(patcher, device)
        config = Config(
            **{**self.options, "pin": host.PINS.cap(self.options.get("pin", True))},
            batch_spec=self._batch_spec,
            remedied=loading.remedied(self.network, self.home),
            # Packing takes seconds. That is lost on a model that runs once for each prompt, or that is evicted often.
            pins_weights=self.network is not self.model and 0 not in self.engine.limits.resident.values(),
        )
        session = self.engine.install(self.engine.strategy, config)
        session.installation = Installation(self.engine, session)
        strategy = self.engine.strategy
        if len(shares := getattr(strategy, "shares", ())) == 1 == getattr(strategy, "slices", 1):
            self.engine.runtime.events.emit("one_device", device=next(iter(shares)))
        self.model.device = device
        self.model.model_lowvram = False
        for callback in patcher.get_all_callbacks("on_load_after"):
            callback(patcher, device, 0, False, True)

    def publish(self) -> None:
        """Tell ComfyUI of the pinned RAM, and of the memory that a plain branch would take over."""
        self.model.model_loaded_weight_memory = self.held(self.home)
        host.PINS.update()
        self.run.held |= Counter({card: self.held(card) for card in self._cards})

    def take_back(self, card: str, nbytes: float) -> int:
        self.is_unlisted = self.is_in_a_call
        if not self.is_loaded or self.is_unlisted or nbytes <= 0:
            return 0
        freed = self.engine.grantee.take_back(card, math.ceil(nbytes), at_once=False)
        self.publish()
        return freed

    def report(self) -> Report | None:
        return self.engine.report(self.engine.session) if self.engine.session else self.last_report

    def unload(self) -> None:
        self.engine.make_idle("unloaded")
        with loading.mode_of_the_weights(self.model, self.backup):
            if self.is_loaded:
                self.last_report = self.report()
                self.run.counts.update(self.engine.counts())
                self.run.was_split |= self.engine.runtime.session.usage.has_split
                self.patches.undo(self.backup, self.backup.keys() - {_CLAIM_KEY})
                self.engine.uninstall(self._offload_device)
        vars(self.model).pop(_CLAIM, None)
        self.backup.pop(_CLAIM_KEY, None)
        self.patches.forget_deferred()
        loading.reset_layers(self.model)
        self.publish()


class _Claim:
    """Stands on a model while it is placed, and first in the backups that all its patchers share.

    Note [Plain branches]
    A plain clone shares the module, and loading it calls nothing of ours that a reload would not call too. But it
    compares the id of the patches in the model with its own, and restores every backup if they differ. So a placed
    model carries an id that no patcher has, and restoring the first backup ends the placement.
    """

    def __init__(self, placed: PlacedModel) -> None:
        self._placed = lambda: placed  # which nothing that searches or copies the model looks into
        setattr(placed.model, _CLAIM, self)
        placed.backup[_CLAIM_KEY] = Backup(torch.empty(0))

    @property
    def placement(self) -> PlacedModel:
        return self._placed()

    @placement.setter
    def placement(self, _: object) -> None:
        placed = self._placed()
        listed = dict(placed.backup)
        placed.unload()
        placed.backup.update(listed)  # ComfyUI is going through these keys


def loaded_placement(model: nn.Module) -> PlacedModel | None:
    """Return the placement that holds the model now, if any."""
    placed = getattr(vars(model).get(_CLAIM), "placement", None)
    return placed if placed and placed.model is model else None  # a copy of the model has the attribute too
