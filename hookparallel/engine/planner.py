"""From a model and a strategy to a checked plan, or to a refusal with its cause and its fix. Nothing moves here."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from ..checkpoint.loader import Loader
from ..checkpoint.source import Checkpoint
from ..devices import backend
from ..devices.transfer import TransferEngine
from ..errors import HookParallelError, quoted
from ..events import Events
from ..hooks.interface import Options
from ..hooks.registration import owner_of
from ..memory import probe
from ..memory.file_backing import mapped_among
from ..memory.manager import MANAGER
from ..memory.moves import Loading
from ..memory.store import spec_after_loading
from ..model import foreign_hooks
from ..model.call_size import size_of_example
from ..model.index import Region, TensorIndex
from ..placement.layout import Layout
from ..placement.limits import Limits
from ..placement.machine import Machine
from ..placement.model_spec import ModelSpec
from ..placement.plan import Placement, by_device
from ..placement.solver import validate
from ..placement.strategies.base import Host, Strategy
from ..placement.strategies.parse import as_strategy
from ..placement.values import ALL, CPU, DISK
from ..utils.fqn import display_name
from ..utils.sizes import MAX_BYTES


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Planning makes many small objects, and collections would be half its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class Plan:
    """A placement, with what it means for the model as it is now."""

    placement: Placement
    tensor_index: TensorIndex
    spec: ModelSpec
    layout: Layout

    @property
    def needs_hooks(self) -> bool:
        return self.placement.split is not None or not self.layout.is_on_one_device


class Description(NamedTuple):
    """A model as it is now, in the form that planning takes."""

    tensor_index: TensorIndex
    spec: ModelSpec
    held: Counter[str]  # the bytes that the model holds now, which a plan may use again


def resolve_strategy(placement: object, described: Machine | None = None) -> Strategy:
    """Return the strategy for whatever the user gave, with its defaults for this machine or a described one."""
    cards = described.cards if described else backend.accelerators()
    return as_strategy(placement).resolve(Host(cards, backend.current_card, size_of_example))


def prepare_load(
    loader: Loader | None,
    strategy: Strategy,
    tensor_index: TensorIndex,
    index_again: Callable[[], TensorIndex],
    events: Events | None,
) -> tuple[TensorIndex, Loading]:
    """Reshape the model as the checkpoint needs it. Returns its index, and where each tensor comes from."""
    if loader is None:
        return tensor_index, {}
    budget = (strategy.budgets or {}).get(CPU, 0) if DISK in strategy.device_names() else MAX_BYTES
    ram = backend.memory(backend.CPU)[0] if budget == ALL else int(budget)
    if loader.prepare(tensor_index, 0.8 * ram):  # the rest is for buffers and working room
        tensor_index = index_again()
    loading, notes = loader.match(tensor_index)
    for note in notes:
        if events:
            events.emit(note.event, **note.fields)
    return tensor_index, loading


def describe(model: nn.Module, strategy: Strategy, loader: Loader | None, events: Events | None) -> Description:
    """Describe a model that is not placed, or that is about to be loaded anew."""
    tensor_index = TensorIndex(model)
    held = tensor_index.bytes_by_device()
    tensors = [region.tensor for region in tensor_index.regions]
    mapped = {id(t): t.nbytes for t, _ in mapped_among(tensors)} if DISK in strategy.device_names() else {}
    held[CPU] -= sum(mapped.values())
    tensor_index, loading = prepare_load(loader, strategy, tensor_index, lambda: TensorIndex(model), events)
    if loading:
        return Description(tensor_index, spec_after_loading(tensor_index, loading), held)
    spec = tensor_index.spec(lambda region: region.tensor.is_meta or id(region.tensor) in mapped)
    return Description(tensor_index, spec, held)


class Planner:
    """Plans for this machine, whose free memory it reads anew each time, or for a described one."""

    def __init__(
        self,
        events: Events,
        transfers: TransferEngine,
        speeds: probe.Speeds,
        options: Options,
        may_pin: bool = True,
        described: Machine | None = None,
    ) -> None:
        self.machine = described or Machine({})  # as of the last plan
        self._events = events
        self._transfers = transfers
        self._speeds = speeds
        self._options = options
        self._may_pin = may_pin
        self._is_described = self._has_speeds = described is not None

    @staticmethod
    def without_a_model(events: Events, described: Machine | None = None) -> Planner:
        """Return a planner that belongs to no placed model, for a plan that is only shown."""
        measurements = MANAGER.measurements()
        transfers = TransferEngine(events, measurements.links)
        return Planner(events, transfers, measurements.speeds, Options(), described=described)

    def look_at_machine(
        self, strategy: Strategy, tensor_index: TensorIndex, held: Mapping[str, int], checkpoint: Checkpoint | None
    ) -> Machine:
        """Read free memory, and speeds once if needed. ``held`` bytes are the model's own, and count as free."""
        if not self._is_described:
            self.machine = probe.read_memory(
                strategy.device_names(), MANAGER.cached_bytes() + Counter(held), self.machine
            )
        if strategy.needs_speeds and not self._has_speeds:
            prober = probe.Prober(self._speeds, self._transfers, self._events)
            self.machine = prober.measure(self.machine, tensor_index.usual_dtype(), self._may_pin, checkpoint)
            self.machine = validate.slowed_by_missing_features(self.machine, tensor_index.needs())
            self._has_speeds = True
        return self.machine

    def plan(
        self,
        strategy: Strategy,
        tensor_index: TensorIndex,
        spec: ModelSpec,
        held: Mapping[str, int],
        checkpoint: Checkpoint | None = None,
        limits: Limits | None = None,
    ) -> Plan:
        """Make a plan, check it against the machine, and emit its notes. Without ``limits``, it is only shown."""
        lenient = limits is None and strategy.shown_if_overfull
        limits = limits or Limits()
        devices = self.look_at_machine(strategy, tensor_index, held, checkpoint).devices
        machine = self.machine = Machine(devices, limits.rooms)
        placement = limits.plan(strategy, spec, machine)
        layout = Layout(spec, placement)
        asked = {"plain fp8": self._options.widen_fp8, "attention": self._options.safe_attention}
        remedied = [*self._options.remedied, *filter(asked.get, asked)]
        notes = [
            *placement.notes,
            *layout.notes,
            *validate.check_memory(layout, machine, lenient, lambda: MANAGER.held_by_others(tensor_index.modules[""])),
            *validate.check_features(spec, layout, machine, remedied),
        ]
        for note in notes:
            if note.event == "low_headroom" and (placement.pool or limits.caps):
                continue  # others give way to it, or the host has left the room
            self._events.emit(note.event, once=repr(note.fields), **note.fields)
        if found := placement.prediction:
            seconds = float(f"{found.seconds:.4g}")
            self._events.emit("auto_chose", choice=found.choice, seconds=seconds, bottleneck=found.bottleneck)
            for choice, reason in found.alternatives:
                self._events.emit("auto_rejected", choice=choice, reason=reason)
        self._events.emit("planned", mode=placement.mode, summary=by_device(layout.footprint))
        return Plan(placement, tensor_index, spec, layout)


def refuse_other_owners(tensor_index: TensorIndex, engine: object) -> None:
    """Raise if something else places any of these weights, since each would move them from the other's place."""
    for path, module in tensor_index.modules.items():
        if owner_of(module) not in (None, engine):
            raise HookParallelError(
                f"{quoted(path)} already has a placement of its own. Call hp.uninstall on it first."
            )
        if offloader := foreign_hooks.offloader(module):
            owner, fix = offloader
            raise HookParallelError(
                f"The weights of {display_name(path)} are managed by {owner}. Remove that first, by {fix}."
            )
    own = {id(weight.value): weight for weight in tensor_index.weights if not weight.is_attribute}
    for other in MANAGER.others(tensor_index.modules[""]):
        for tensor in itertools.chain(other.model.parameters(), other.model.buffers()):
            if id(tensor) in own:
                raise HookParallelError(
                    f"{quoted(own[id(tensor)].name)} also belongs to a {type(other.model).__name__} that is placed "
                    "already. Uninstall that one, or put both in an nn.ModuleDict and install that."
                )


def require_sources(
    tensor_index: TensorIndex, placement: Placement, loading: Collection[Region], has_file: bool
) -> None:
    for region in tensor_index.regions:
        if region.tensor.is_meta and region not in loading:
            raise HookParallelError(
                f"{quoted(region.weights[0].name)} is on meta, so it has no values. Pass weights= with the model's "
                "checkpoint."
            )
    if DISK in placement.devices and not has_file:
        raise HookParallelError(
            "The placement rests weights on 'disk', which streams from a checkpoint, and nothing is written unasked. "
            "Pass weights= with the model's checkpoint, or load the model so that its weights stay mapped from it."
        )
