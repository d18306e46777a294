"""The dispatcher. An operation with a rule runs on every part; any other gathers, runs whole, and is counted."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..devices import backend
from ..errors import HookParallelError
from ..utils import torch_compat
from ..utils.torch_compat import SHARD
from .call import ShardedCall
from .ops import CONVOLUTIONS, Op, op_of
from .partition import Cut
from .plain import run_plain
from .rules import entry_for, pictures
from .rules.shape import View, view
from .rules.table import RuleEntry
from .steps import CannotSplit, Signature, Step
from .tensor import Shard, shard_of, tensors_in, view_of, viewed, with_tensors

StepCache = dict[Hashable, Any]  # by signature. They last from call to call.

_MOST_STEPS = 16384
_UNKNOWN: Any = object()
_FACTORIES = {"empty", "zeros", "ones", "full"}
_FACTORIES |= {f"new_{name}" for name in _FACTORIES}

Decompose = Callable[[Op, Sequence[Any], dict[str, Any]], Any]


class Leaf(NamedTuple):
    """An operation that was not taken apart into others."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    step: Step | None  # if it ran by a rule, and wrote nothing
    is_view: bool  # it computed nothing


class Dispatcher:
    """Runs each operation of one call: by a rule's step, as the start of a split, gathered, or on plain tensors."""

    def __init__(self, call: ShardedCall, steps: StepCache, decompose: Decompose) -> None:
        self.call = call
        self.full_card: torch.device | None = None  # the fullest, when an operation ran out of memory
        self.steps = steps
        self._decompose = decompose
        self.leaves: list[Leaf] | None = None  # while a shortcut is being learned
        self._ran: Step | None = None
        self._entry_for = functools.cache(entry_for)

    def run(self, func: Any, has_sharded: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op = op_of(func)
        call = self.call
        call.tally.operations += 1
        if op.is_composite:
            torch_compat.allow_lazy_conjugates()
        try:
            if self.leaves is not None:
                return self._noting(self.leaves, op, args, kwargs)
            return self._with_sharded(op, args, kwargs) if has_sharded else self._with_plain(op, args, kwargs)
        except RuntimeError as error:
            if not self._may_retreat(error, op, args, kwargs):
                raise
        finally:
            if call.mirrors.used:
                call.mirrors.mark_again()
        self._retreat()
        return self.run(func, has_sharded, args, kwargs)

    def _noting(self, leaves: list[Leaf], op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the operation, and add it to ``leaves`` unless it was taken apart into others."""
        before = len(leaves)
        self._ran = None
        leaves.append(Leaf(args, kwargs, None, None, False))  # in case it raises, and the function goes on
        result = self._with_sharded(op, args, kwargs)
        if len(leaves) > before + 1:
            del leaves[before]
        elif not (op.written(args, kwargs) or op.reshapes or (op.is_random and not op.is_composite)):
            made = tensors_in([result])
            is_view = op.is_view or (bool(made) and all(_shares_memory(each, args[0]) for each in made))
            is_view = is_view or isinstance(result, torch.dtype)
            leaves[before] = Leaf(args, kwargs, result, self._ran, is_view)
        return result

    def _with_sharded(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation by the step for its signature. Without one, take it apart, or else gather."""
        shards: list[Shard] = []
        key = op, _signature(args, shards), (kwargs and (*kwargs, _signature(kwargs.values(), shards))) or None
        call = self.call
        if not shards:
            return self._with_plain(op, args, kwargs)
        step = self.steps.get(key, _UNKNOWN)
        if step is _UNKNOWN:
            step = self.remember(key, self._plan(op, args, kwargs))
        for shard in shards:
            # A view of a gathered store stays one of that store, which knows of all the cards that use it.
            if shard.store.call is not call or (shard.store.whole is not None and type(step) is not View):
                return self._with_gathered_stores(op, args, kwargs)
        if step is not None:
            try:
                result = step(call, args, kwargs, shards[0].device)
            except CannotSplit:
                return self._gather(op, args, kwargs)
            self._ran = step
            return _reshape(args[0], result) if op.reshapes else result
        if op.name in _FACTORIES:  # it needs only the dtype and the device of its tensor
            return self._with_plain(op, [torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:]], kwargs)
        card = _indexed(kwargs.get("device") or shards[0].device)
        if op.name == "_to_copy" and card != shards[0].device and (moved := call.on_card(shards[0], card)) is not None:
            result = self._with_sharded(op, [moved], {**kwargs, "device": card})
            self._ran = None
            return result
        if op.is_composite and not (self._entry_for(op) and op.name != "to" and op.name != "matmul"):
            return self._decompose(op, args, kwargs)
        return self._gather(op, args, kwargs)

    def remember(self, key: Hashable, step: Any) -> Any:
        if len(self.steps) > _MOST_STEPS:
            self.steps.clear()
        self.steps[key] = step
        return step

    def _plan(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Step | None:
        """Return the step for a signature that is new, or None if no rule serves it."""
        if op.reshapes:
            return (
                view(op, args, kwargs) if op.name in ("squeeze_", "unsqueeze_", "transpose_", "t_", "detach_") else None
            )
        if op.may_view and (step := view(op, args, kwargs)):
            return step
        entry = self._entry_for(op)
        if entry is None or tensors_in(kwargs.values()):
            return None
        # The others follow the largest operand, if the rule allows.
        operands = [(index, each) for index, arg in enumerate(args) for each in tensors_in([arg]) if shard_of(each)]
        for index, tensor in sorted(operands, key=lambda operand: -operand[1].numel()):
            cut = vars(tensor)[SHARD].layout.cut
            if (
                cut
                and self.call.can_run(cut.partition)
                and (step := entry.rule(Signature(op, args, kwargs, index, cut)))
            ):
                return step
        return None

    def _with_plain(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = self.call
        if op.is_view:
            return op.call(*args, **kwargs)
        if call.is_paused:
            if call.tape.pending:
                call.before_own_use(tensors_in(args), writes=bool(op.written(args, kwargs)))
            return op.func(*args, **kwargs)
        entry = self._entry_for(op)
        if entry and entry.seeding and call.may_seed and (result := self._seed(op, entry, args, kwargs)) is not None:
            return result
        if op.name in _FACTORIES and call.may_seed and (result := self._new_hidden_state(op, args, kwargs)) is not None:
            return result
        if op.is_composite and not entry and (op.written(args, kwargs) or self._has_autocast(args)):
            return self._decompose(op, args, kwargs)
        if op.name == "record_stream":
            call.before_unseen_use(args[0])
        return run_plain(call, op, args, kwargs, may_repeat=call.is_splitting)

    @staticmethod
    def _has_autocast(args: Sequence[Any]) -> bool:
        return any(torch_compat.had_autocast(each.device.type) for each in tensors_in(args)[:1])

    # Starting to split

    def _can_seed_on(self, device: torch.device) -> bool:
        mesh = self.call.mesh
        return device == mesh.cards[0] or (mesh.size == 1 and backend.has_streams(device))

    def _seed(self, op: Op, entry: RuleEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the operation on each part of one plain operand. Its fresh result is the first thing to be sharded."""
        call = self.call
        seeds = self.call.seeds
        position = entry.position
        size = None
        seeding = entry.seeding
        if seeds.by_bands or seeding == "picture":
            return self._seed_bands(op, entry, args, kwargs) if seeds.by_bands else None
        if entry.broadcasts:  # such as a modulation for each token, which a mask picks from two
            given = [(index, arg) for index, arg in enumerate(args) if isinstance(arg, Tensor) and not arg.is_nested]
            position = next((index for index, arg in given if seeds.is_long(arg.shape)), len(args))
            size = position < len(args) and _broadcast([arg.shape for _, arg in given])
        tensor = next(iter(tensors_in(args[position : position + 1])), None)
        if (
            tensor is None
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or not self._can_seed_on(tensor.device)
        ):
            return None
        size = size or tensor.shape
        if seeding == "rows" and not seeds.by_rows:
            return self._split_patches(op, args, kwargs)
        if seeding == "hidden" and not seeds.is_hidden_state(size):
            return None
        is_spread = tuple(size) != tensor.shape  # from a mask or the like, so it is no weight
        if seeding in ("hidden", "product") and not (
            is_spread or any(map(call.mirrors.is_activation, tensors_in(args)))
        ):
            return None
        if seeding == "lookup" and not any(map(seeds.knows, size)):
            return None
        cut = seeds.cut(size, len(size) - 1 if seeding == "rows" else entry.core)
        if cut is None or tensors_in(kwargs.values()) or not call.can_run(cut.partition):
            return None
        key = op, cut, _signature(args, []), (kwargs and (*kwargs, _signature(kwargs.values(), []))) or None
        step = self.steps.get(key, _UNKNOWN)
        if step is _UNKNOWN:
            step = self.remember(key, entry.rule(Signature(op, args, kwargs, position, cut)))
        try:
            return step and step(call, args, kwargs, tensor.device)
        except CannotSplit:
            return None

    def _seed_bands(self, op: Op, entry: RuleEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        picture = next(iter(tensors_in(args[:1])), None)
        if picture is None or entry.seeding not in ("rows", "picture") or not self._can_seed_on(picture.device):
            return None
        if not (self.call.mirrors.is_activation(picture) and picture.dim() > 3):
            return None
        try:
            return pictures.seed(self.call, op, entry.rule, args, kwargs)
        except CannotSplit:
            return None

    def _split_patches(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Run a patch embedding whole, since it is cheap, and split at once the tokens that it makes."""
        picture, weight = args[:2]
        stride, padding = (op.get(args, kwargs, name) for name in ("stride", "padding"))
        is_patchwise = list(stride) == list(weight.shape[2:]) and not isinstance(padding, str) and not any(padding)
        if op.name not in CONVOLUTIONS or not is_patchwise or picture.dim() != weight.dim() or self.call.depth:
            return None
        patches = run_plain(self.call, op, args, kwargs, may_repeat=False)
        tokens = patches.flatten(2).transpose(1, 2)
        cut = self.call.seeds.cut(tokens.shape[1:], 1)
        if cut is None or not (self.call.can_run(cut.partition) and patches.is_contiguous()):
            return patches
        cut = Cut(-1, cut.partition)
        rows = self.call.rows([patches.flatten(2)], [(0, -1)], cut, patches.device, op.name)
        split = self.call.launch(_compact_copy, rows, cut, patches.device)
        self.call.flush()  # so that the whole is freed
        return viewed(split, lambda meta: meta.view(patches.shape))

    def _new_hidden_state(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Make a sharded blank for the model to fill with tokens. It is split from the start, or it never can be."""
        call = self.call
        at = op.positions["size"]
        if call.depth or not (call.seeds.longest and call.seeds.is_hidden_state(size := args[at])):
            return None
        home = _indexed(kwargs.get("device") or (args[0].device if at else backend.CPU))
        cut = call.seeds.cut(size, 1) if self._can_seed_on(home) and kwargs.get("memory_format") is None else None
        if cut is None or not call.can_run(cut.partition) or kwargs.get("layout") not in (None, torch.strided):
            return None

        def make(card: torch.device, length: int) -> Tensor:
            own = [length if dim - len(size) == cut.axis else each for dim, each in enumerate(size)]
            return op.call(*args[:at], own, *args[at + 1 :], **{**kwargs, "device": card})

        mesh = call.mesh
        parts = call.local_parts(cut.partition)
        rows = {part: [mesh.card(mesh.site_of(part), home), cut.partition.counts[part]] for part in parts}
        return call.launch(make, rows, cut, home)

    # Gathering

    def _with_gathered_stores(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation some of whose operands are plain by now, or were left over from a call that failed."""
        if op.reshapes or op.outs:
            return self._gather(op, args, kwargs)
        used: dict[Tensor, tuple[Tensor, Shard]] = {}

        def plain(tensor: Tensor) -> Tensor:
            shard = shard_of(tensor)
            if shard is None or (shard.store.call is self.call and shard.store.whole is None):
                return tensor
            whole = shard.store.call.whole_view(shard)
            used[whole] = tensor, shard
            return whole

        args = with_tensors(args, plain)
        kwargs = dict(zip(kwargs, with_tensors(kwargs.values(), plain)))
        return self._as_given(op, args, kwargs, self._with_sharded(op, args, kwargs), used)

    def _gather(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation whole. What it may write to or return a view of is gathered for good, the rest copied."""
        call = self.call
        used = {}
        names = op.written(args, kwargs)
        for_good = args if op.may_view or not op.is_aten else [op.get(args, kwargs, name) for name in names]
        for tensor in tensors_in((*args, *kwargs.values())):
            if (shard := shard_of(tensor)) and shard.store.whole is None and not _is_leaving(op, kwargs, call):
                call.tally.add_gather(op.name, tensor)
        for shard in filter(None, map(shard_of, tensors_in(for_good))):
            shard.store.call.whole_view(shard)

        def plain(tensor: Tensor) -> Tensor:
            if not (shard := shard_of(tensor)):
                return tensor
            whole = shard.store.call.gathered(shard)
            used[whole] = tensor, shard
            return whole

        args = with_tensors(args, plain)
        kwargs = dict(zip(kwargs, with_tensors(kwargs.values(), plain)))
        result = op.func(*args, **kwargs) if op.is_view else run_plain(call, op, args, kwargs, may_repeat=False)
        return self._as_given(op, args, kwargs, result, used)

    def _as_given(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], result: Any, used: dict[Tensor, tuple[Tensor, Shard]]
    ) -> Any:
        """Carry what an operator did to the plain stand-ins over to the tensors that they were ``used`` for."""
        written = tensors_in([op.get(args, kwargs, name) for name in op.written(args, kwargs)])
        for whole in (each for each in written if each in used):
            tensor, shard = used[whole]
            if (whole.shape, whole.stride()) != (tensor.shape, tensor.stride()):
                raise HookParallelError(
                    f"{op.name} would change the shape of a split tensor in place. Let it return a new tensor instead."
                )
            assert shard.store.whole is not None
            if shard.store.whole.device != whole.device:  # it stood for memory on another card of a pipeline
                self.call.before_unseen_use(shard.store.whole)
                self.call.transfers.overwrite(whole, view_of(shard.store.whole, shard.layout.geometry))
        if not written:
            return result
        return used[result][0] if isinstance(result, Tensor) and result in used else result

    # Running out of memory

    def _may_retreat(self, error: BaseException, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a card is full, the operation can run again, and the first card might have room for the rest."""
        call = self.call
        mesh = self.call.mesh
        if not (backend.is_out_of_memory(error) and call.is_splitting and len(mesh.local) > 1 and mesh.slices == 1):
            return False
        self.full_card = min(reversed(mesh.cards), key=lambda card: backend.memory(card)[0])
        return not (call.is_paused or op.written(args, kwargs))

    def _retreat(self) -> None:
        """Gather every sharded tensor, so that the first card does the rest of the call alone."""
        self.call.is_splitting = self.call.may_seed = self.call.held.is_worthwhile = False
        self.call.mesh.drain()
        for shard in filter(None, map(shard_of, self.call.survivors())):
            self.call.whole_view(shard)


def _indexed(device: torch.device) -> torch.device:
    return torch.device(backend.current_card()) if device.index is None and device.type != "cpu" else device


def _is_leaving(op: Op, kwargs: dict[str, Any], call: ShardedCall) -> bool:
    """Whether a result goes to the CPU after the last block, and so would have to be gathered anyway."""
    return op.name == "_to_copy" and not call.depth and kwargs.get("device") == backend.CPU


def _signature(values: Any, shards: list[Shard]) -> tuple[Any, ...]:
    """Return a key of all that a rule may depend on. The sharded tensors that it meets are added to ``shards``."""
    key = []
    for value in values:
        kind = type(value)
        if kind is int:
            key.append(value)
        elif isinstance(value, Tensor):
            shard = value.__dict__.get(SHARD)
            if shard is None:
                is_dense = value.layout is torch.strided and not value.is_nested
                key.append((value.shape, value.stride(), value.dtype, value.device) if is_dense else id(value))
            else:
                shards.append(shard)
                key.append((shard.layout, shard.device))
        elif kind is list or kind is tuple:
            key.append(_signature(value, shards))
        else:
            key.append((float, value == 0) if kind is float else value)
    return tuple(key)


def _shares_memory(result: Tensor, given: Any) -> bool:
    if result is given or not isinstance(given, Tensor):
        return result is given
    is_plain = not (torch_compat.is_sharded(result) or torch_compat.is_sharded(given))
    return (
        is_plain
        and result.layout is given.layout is torch.strided
        and result.untyped_storage() is given.untyped_storage()
    )


def _broadcast(sizes: list[torch.Size]) -> tuple[int, ...]:
    return tuple(map(max, itertools.zip_longest(*(size[::-1] for size in sizes), fillvalue=1)))[::-1]


def _compact_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _reshape(tensor: Tensor, new: Tensor) -> Tensor:
    """Give a sharded tensor the geometry of ``new`` in place, for an operator such as ``squeeze_``."""
    shard = vars(new)[SHARD]
    with torch_compat.without_subclass_dispatch():
        tensor.as_strided_(*shard.layout.geometry[1:])
    vars(tensor)[SHARD] = shard
    return tensor
