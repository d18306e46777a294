"""The interface of a technique that runs around blocks, and the state that it is given.

What lasts as long as a plan is in the hook, in ``HookedModule`` and in ``RankPlan``. What lasts for one call of the
model is in ``ForwardState``, and what lasts for one call of a block is in ``BlockCall``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..memory.spill import Spill
from ..model.call_size import BatchSpec
from ..model.index import Region, Slot, TensorIndex
from ..placement.layout import Layout
from ..sharding.call import ShardedCall
from .activations import ActivationCache, BlockInputs
from .glue import AlignDevicesMode
from .rank_weights import RankWeights
from .registration import Services


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of ``install`` that hooks read."""

    widen_fp8: bool = False
    safe_attention: bool = False
    send_home: bool = False
    batch_spec: BatchSpec | None = None  # a host's knowledge of its models' arguments
    remedied: Collection[str] = ()  # the features of a card that a host makes up for


@dataclass(frozen=True)
class RankPlan:
    """What a plan means for one rank: the model itself, which is rank 0, or one of its replicas."""

    rank: int
    modules: Mapping[str, nn.Module]  # the rank's own, by path
    tensor_index: TensorIndex
    layout: Layout
    weights: RankWeights
    capabilities: Mapping[str, tuple[int, int] | None]
    cache_arguments: frozenset[str]
    options: Options
    services: Services
    spill: Spill | None  # if its weights may give way in the middle of a call

    def is_older(self, device: torch.device, since: tuple[int, int]) -> bool:
        """Whether a card's compute capability is below ``since``. One that states none is taken to be older.

        With sharded tensors, the model's own hooks serve the other ranks' cards too, so those count as well.
        """
        others = [points[""].device for points in self.layout.hook_points[1:] if self.rank == 0]
        capabilities = [self.capabilities.get(card) for card in (str(device), *others)]
        return any(capability is None or capability < since for capability in capabilities)


@dataclass(eq=False, slots=True)
class HookedModule:
    """A block, or another module that gets hooks. It serves the weights below it that no nearer one serves."""

    path: str
    module: nn.Module
    device: torch.device
    is_block: bool
    encloses: bool  # other hooked modules, or weights on another device, lie below it
    units: list[tuple[torch.device, list[Slot]]] = field(default_factory=list)  # each with the device that computes it
    regions: list[Region] = field(default_factory=list)  # of those units
    is_guest: bool = False  # it is hooked only for the sake of another rank
    calls: int = 0
    steps: Steps = field(init=False)
    measured_steps: Steps = field(init=False)  # in a call that is timed, or in which weights may give way
    sharded_steps: Steps = field(init=False)  # in a call with sharded tensors


class BlockCall(BlockInputs):
    """One call of a hooked module. A hook keeps in ``saved``, under itself, what it needs later in the call."""

    __slots__ = ("args", "hooked", "kwargs", "module", "output", "saved", "steps")

    def __init__(
        self, hooked: HookedModule, steps: Steps, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.steps = steps
        self.hooked = hooked
        self.module = module
        self.args = args
        self.kwargs = kwargs
        self.output: Any = None
        self.saved: dict[BlockHook, Any] = {}
        self.device = hooked.device
        self.layer = None
        self.aligns = False
        self.swaps = []
        self.originals = []
        self.seen = set()


class Sharding(Protocol):
    """What a call with sharded tensors does around each hooked module."""

    call: ShardedCall

    def go_to(self, block: BlockCall) -> None: ...
    def enter(self, block: BlockCall) -> None: ...
    def leave(self, block: BlockCall) -> None: ...
    def release(self, block: BlockCall) -> None: ...


@dataclass(eq=False, slots=True)
class ForwardState:
    """One call of the model on one rank. It is made when the call begins, and dropped when it ends."""

    calls: list[BlockCall]  # those in progress, outermost first
    is_live: Callable[[], bool]  # False once the call has ended, even if no hook has run since
    activations: ActivationCache
    align_mode: AlignDevicesMode
    io_device: torch.device  # where the inputs came from, and the results go
    containers: list[Any]  # the arguments that blocks may write into
    given: dict[int, Tensor]  # the tensors that those held at the start
    aligns_in_blocks: bool
    watches: bool  # weights show edits through .data; off under torch.compile, which would compile again
    interrupted: bool = False
    sharding: Sharding | None = None


class BlockHook:
    """One technique. To add one, write a subclass in ``blocks/`` and list it in ``blocks.TECHNIQUES``.

    Override only the steps that it needs, since the others are then never called.
    """

    only_while_measured = False  # it runs only in a call that is timed, or in which weights may give way
    only_while_sharded = False

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        """Return the hooks that this module needs, which is usually none. It is called once for a plan."""
        raise NotImplementedError

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        """Run before the module, in the order of ``TECHNIQUES``. It may replace ``call.args`` and ``call.kwargs``."""

    def post_forward(self, call: BlockCall, state: ForwardState) -> None:
        """Run after the module, in reverse order. It may replace ``call.output``, which is None after an error."""

    def release(self, call: BlockCall, state: ForwardState) -> None:
        """Undo ``pre_forward``, after every ``post_forward`` and in the reverse order too.

        It also runs after an error or an interrupt, which may have come at any line. So it must be harmless when it is
        repeated, and when ``pre_forward`` ran in part or not at all.
        """


Step = Callable[[BlockCall, ForwardState], None]


class Steps:
    """The methods that some hooks override, in the order in which they run."""

    def __init__(self, hooks: tuple[BlockHook, ...]) -> None:
        self.pre_forward = _overridden(hooks, "pre_forward")
        self.post_forward = _overridden(hooks[::-1], "post_forward")
        self.release = _overridden(hooks[::-1], "release")


def _overridden(hooks: tuple[BlockHook, ...], name: str) -> list[Step]:
    return [getattr(hook, name) for hook in hooks if getattr(type(hook), name) is not getattr(BlockHook, name)]
