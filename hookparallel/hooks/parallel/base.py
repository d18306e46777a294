"""What the two ways of splitting a call have in common, such as dealing a batch's rows to the cards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...devices import backend
from ...devices.backend import StreamEvent
from ...events import Events
from ...model.call_size import BatchSpec
from ...model.index import TensorIndex
from ...placement.plan import Split
from ...sharding.tally import Tally
from ...utils import trees
from ...utils.arguments import Arguments
from ...utils.sizes import apportion
from ..executor import Executor
from ..interface import Options
from ..registration import Services


class RowBalancer:
    """Deals rows by speed, and gives fewer to a device that is short of memory. ``shapes`` is a call's signature."""

    def __init__(self, devices: Sequence[torch.device], speeds: Sequence[float], events: Events) -> None:
        self._devices = devices
        self._speeds = list(speeds)
        self._events = events
        self._caps: dict[Hashable, list[int]] = {}  # the most rows that each device can take
        self._measured: tuple[Hashable, list[int], list[int]] | None = None

    def counts(self, batch: int, shapes: Hashable) -> list[int]:
        return apportion(batch, self._speeds, most=self._caps.get(shapes, ())) if batch else [0]

    def lighten(self, shapes: Hashable, counts: list[int], rank: int) -> None:
        """Give fewer rows from now on to a rank that ran out of memory."""
        self._caps.setdefault(shapes, [sum(counts)] * len(counts))[rank] = counts[rank] * 2 // 3
        rows = str(self.counts(sum(counts), shapes))
        self._events.emit("shares_changed", rows=rows, reason=f"{self._devices[rank]} ran out of memory")

    def measure(self, shapes: Hashable, counts: list[int]) -> None:
        """Begin to measure this call, for ``adapt`` to go by."""
        self._measured = shapes, counts, [backend.peak_memory(device, restart=True) for device in self._devices]

    def discard_measurement(self) -> None:
        self._measured = None

    def adapt(self, read_busy_seconds: Callable[[], Mapping[str, float]]) -> None:
        """Follow the speed and the memory for each row that the measured call showed, if there was one."""
        if self._measured is None:
            return
        busy_seconds = read_busy_seconds()
        shapes, counts, floors = self._measured
        self._measured = None
        seconds = {rank: busy_seconds.get(str(device), 0) for rank, device in enumerate(self._devices) if counts[rank]}
        if len(seconds) < 2 or min(seconds.values()) <= 0:
            return
        rates = {rank: counts[rank] / busy for rank, busy in seconds.items()}
        scale = sum(self._speeds[rank] for rank in rates) / sum(rates.values())
        caps = self._caps.setdefault(shapes, [sum(counts)] * len(counts))
        for rank, rate in rates.items():
            self._speeds[rank] = (self._speeds[rank] + 3 * rate * scale) / 4
            taken = backend.peak_memory(self._devices[rank]) - floors[rank]
            if taken > 0:
                fitting = int(0.9 * backend.memory(self._devices[rank])[0] * counts[rank] / taken)
                caps[rank] = min(caps[rank], max(counts[rank], fitting))
        dealt = self.counts(sum(counts), shapes)
        if dealt != counts:
            self._events.emit("shares_changed", rows=str(dealt), reason="of measured speed and free memory")


@dataclass
class SplitRecord:
    """What one installation has found out about splitting its calls. It outlasts Auto's changes of plan."""

    is_chosen: bool  # by Auto, rather than asked for
    unsplittable: set[str] = field(default_factory=set)  # the kinds of split that did not suit a call
    checked: set[Hashable] = field(default_factory=set)  # the calls for which a user's token plan has been compared
    wants_replicas: bool = False  # a call had compiled blocks, which sharded tensors would run uncompiled
    refuses_replicas: bool = False  # a call has shown that they do not suit the model
    tally: Tally | None = None  # of the last call, for the tuner
    sliced_room: int = 0  # if that call fits only in slices: the bytes that a card needs to take part in them


@dataclass(frozen=True)
class SplitRequest:
    """How the coming call is to be run."""

    slices: int = 1
    is_alone: bool = False  # on the model's own cards and with the batch whole, as when it is being measured
    is_compiled: bool = False  # some of the model is
    is_inside_compiled: bool = False  # the call is made by compiled code
    least: int | None = None  # for a convolutional net: the bytes from which its pictures are cut into bands
    budgets: Mapping[torch.device, float] = field(default_factory=dict)  # beyond these, slices rest in RAM
    entry: str = ""  # the module that is called


@dataclass(frozen=True)
class Ranks:
    """All that a splitter is built from."""

    split: Split
    group: Any  # a process group, if the ranks are its processes
    tensor_index: TensorIndex
    width: int  # of the model's tokens
    executors: list[Executor]  # of each rank in this process, the model's own first
    options: Options
    record: SplitRecord
    services: Services


class Splitter:
    """Splits a call between ranks. ``scatter`` is the root's last pre-hook, and ``gather`` its first post-hook."""

    def __init__(self, ranks: Ranks) -> None:
        self.split = ranks.split
        self.primary = ranks.executors[0]
        self.splits = "tokens" if self.split.kind == "tokens" else "rows"  # as the report names it
        self.model = self.primary.root.module
        self.device = self.primary.root.device
        self.devices = [executor.root.device for executor in ranks.executors]
        self.batch_spec = ranks.options.batch_spec or BatchSpec(self.split.per_row)
        self.request = SplitRequest()
        self.tally: Tally | None = None  # of the last call, if it had sharded tensors
        self.dealt: Counter[torch.device] = Counter()  # rows or tokens, in the last call
        self.busy: dict[torch.device, tuple[StreamEvent, StreamEvent]] = {}
        self._record = ranks.record
        self._events = ranks.services.events
        self._transfers = ranks.services.transfers
        self._balancer = RowBalancer(self.devices, self.split.shares, self._events)

    def shares(self) -> dict[str, int]:
        return {str(device): count for device, count in self.dealt.items()}

    def busy_seconds(self) -> dict[str, float]:
        return {str(device): end.seconds_since(start) for device, (start, end) in self.busy.items()}

    def scatter(self, arguments: Arguments, positional: int) -> Arguments | None:
        """Begin the split. Returns the arguments that the model itself is to get, or None to keep them."""
        raise NotImplementedError

    def gather(self, output: Any, error: BaseException | None) -> Any:
        """End the split, and return the whole call's output."""
        raise NotImplementedError

    def give_way(self, card: torch.device) -> bool:
        """Move activations off a card that is full. Returns whether there were any that could go."""
        return False

    def abandon(self) -> None:
        """End the present call, wherever it has come to. It is harmless to repeat."""

    def recover(self) -> None:
        """Clean up after an interrupted call."""
        self.abandon()

    def close(self) -> None:
        """Free what the splitter holds, once its plan is no longer served."""

    def _deal_rows(self, batch: int, shapes: Hashable) -> list[int] | None:
        """Return each device's count of rows. If the first is to compute them all, report why and return None."""
        self._balancer.adapt(self.busy_seconds)
        counts = self._balancer.counts(batch, shapes)
        if counts[0] < batch:
            if self.split.adapt:
                self._balancer.measure(shapes, counts)
            return counts
        self.dealt = Counter({self.device: batch})
        self.busy = {}
        if batch > 1:
            self._not_split(f"{self.device} ends soonest alone, by the shares. Use a larger batch or other shares")
        elif self._record.is_chosen:  # Auto has kept the split for the larger batches
            self._events.emit("auto_rejected", once="one row", choice="a batch split", reason="the batch is 1")
        else:
            self._not_split(f"it has {batch} row, so {self.device} computes alone", "split_tokens")
        return None

    def _not_split(self, reason: str, remedy: str | None = None) -> None:
        if self.splits == "rows":
            self._events.emit("batch_not_split", reason=reason, remedy=remedy)
        else:
            self._events.emit("tokens_not_split", block="the model", reason=reason, remedy=remedy)


def shapes_of(arguments: Arguments) -> Hashable:
    return tuple((path, node.shape, node.dtype) for path, node in trees.walk(arguments) if isinstance(node, Tensor))
