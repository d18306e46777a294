"""Beginning and ending a call with sharded tensors."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....devices import backend
from ....model import traits
from ....model.index import attributes
from ....placement.values import AS_NEEDED
from ....sharding.call import ShardedCall
from ....sharding.dispatch import StepCache
from ....sharding.gradients import refuse_backward
from ....sharding.mesh import Mesh, ProcessMesh
from ....sharding.overlap import HeldBack
from ....sharding.paging import Pager
from ....sharding.seeds import Seeds
from ....sharding.tally import Tally
from ....sharding.tensor import make_plain
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments
from ....utils.sizes import apportion
from ..base import Ranks, SplitRequest, Splitter, shapes_of
from . import modes
from .modes import FunctionMode, ShardingMode
from .modules import ShardedModules

_WORTH_IT = 0.5  # of the work; a call of which less was split gets a warning
_NEEDS_ADDRESSES = (
    "A compiled kernel asked for the address of a tensor that is split. Wrap an attention function in "
    "hookparallel.split_attention, and call any other kernel through torch.library. Auto does not split the next call."
)


def banded_caches(arguments: Arguments) -> list[Tensor]:
    """Return the sharded tensors in the arguments that are caches."""
    caches = [value for name, value in arguments.items() if traits.names_a_cache(str(name))]
    return list(filter(torch_compat.is_sharded, trees.tensors(caches)))


@dataclass
class _OpenCall:
    """A sharded call that is in progress, with what undoes its setup."""

    modules: ShardedModules
    arguments: Arguments
    rows: list[int] | None
    shapes: Hashable
    position: int = field(default_factory=torch_compat.graph_position)
    undo: list[Callable[[], object]] = field(default_factory=list)  # each is harmless to repeat


class ShardedSplitter(Splitter):
    """Runs the model's code once, on activations with a part on each card, or parts that one card takes in turn."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._executors = ranks.executors
        self._group = ranks.group
        self._timeline = ranks.services.timeline
        self._all_modules = list(ranks.tensor_index.modules.values())
        self._attention_modules = [module for module in self._all_modules if hasattr(module, "processor")]
        self._width = ranks.width
        self._steps: StepCache = {}
        self._needed_sooner: set[Hashable] = set()
        self._open: _OpenCall | None = None
        self._mode: ShardingMode | None = None
        self._pager = Pager(self._transfers, lambda nbytes: ranks.services.store.pinned.buffer(nbytes, 0)[0])
        for executor in self._executors if self.split.kind == "tokens" and len(self.devices) > 1 else ():
            executor.weights.expect_exchanges()

    def expect(self, request: SplitRequest, arguments: Arguments) -> None:
        """Take the request for the coming call, before its first prefetches. See Note [Activations first]."""
        self.request = request
        if self.split.kind == "micro-batches":
            self.primary.weights.defer_prefetching(not request.is_alone and self.batch_spec.batch(arguments) > 1)

    def scatter(self, arguments: Arguments, positional: int) -> Arguments | None:
        request = self.request
        kind = self.split.kind
        shapes = shapes_of(arguments)
        self.dealt = Counter()
        self.tally = None
        executors = self._executors[: 1 if request.is_alone else None]
        slices = request.slices
        rows = None
        if kind != "tokens" and not request.is_alone:
            rows = self._rows(self.batch_spec.batch(arguments), shapes)
            executors, slices = (executors[:1], len(rows)) if rows and kind == "micro-batches" else (executors, 1)
            if rows is None:
                return None
        self.busy = {}
        if len(executors) == slices == 1 and self._group is None:
            return None
        chosen = modes.diffusers_backends(self._attention_modules)
        if obstacle := self._obstacle(chosen):
            self._record.unsplittable.add("slices" if len(self.split.shares) == 1 else "batch" if rows else "tokens")
            self.primary.weights.defer_prefetching(False)
            self._not_split(obstacle)
            return None
        if request.is_compiled:
            self._events.emit("compile_skipped", once=True)
        mesh = self._mesh([executor.root.device for executor in executors], slices)
        shares = self.split.shares if mesh.size > 1 else (1.0,)
        held = HeldBack(self._needed_sooner) if self.split.overlap else None
        seeds = Seeds(mesh, shares, rows, self._width, None if rows else request.least)
        self._pager.budgets = request.budgets
        self._pager.moved = Counter()
        call = ShardedCall(mesh, seeds, self._transfers, self._timeline, held, self._pager if request.budgets else None)
        call.adopt(banded_caches(arguments))
        modules = ShardedModules(call, executors, self._timeline, rows)
        self._begin(_OpenCall(modules, arguments, rows, shapes), chosen)
        return self.batch_spec.for_a_split(arguments)

    def _rows(self, batch: int, shapes: Hashable) -> list[int] | None:
        if self.split.kind == "batch":
            return self._deal_rows(batch, shapes)
        self.dealt = Counter(dict.fromkeys(self.primary.computing if batch > 1 else [self.device], batch))
        return apportion(batch, self.split.shares) if batch > 1 else None

    def _obstacle(self, chosen: dict[Any, list[Any]]) -> str | None:
        if self.request.is_inside_compiled:
            return "the whole model is compiled. Compile its blocks instead"
        if modes.replaces_torchs_attention():
            return "scaled_dot_product_attention was replaced. Wrap the replacement in hookparallel.split_attention"
        return "its attention layers use different backends. Select one for all" if len(chosen) > 1 else None

    def _mesh(self, cards: list[torch.device], slices: int) -> Mesh:
        if self._group is None:
            return Mesh(cards, slices, self._transfers, self._timeline)
        mesh = ProcessMesh(self._group, self.split.timeout, self.device, slices, self._transfers, self._timeline)
        if self.split.slices == AS_NEEDED:  # each rank has gone by its own memory
            counts = [1 << power for power in range(8)]
            mesh.slices = counts[mesh.on_all([slices <= count for count in counts], self.device).index(True)]
        return mesh

    def _begin(self, opened: _OpenCall, chosen: dict[Any, list[Any]]) -> None:
        self._open = opened
        modules = opened.modules
        call = opened.modules.call
        stance = torch_compat.compiler_stance()
        restore_stance = lambda: torch_compat.restore_compiler_stance(stance)  # noqa: E731
        mode = call.mode = self._mode = ShardingMode(self.primary.is_live, call, self._steps, restore_stance)
        functions = FunctionMode(self.primary.is_live, mode.dispatcher)
        opened.undo += [restore_stance, mode.stop, functions.stop]
        for executor in self._executors[1 : len(call.mesh.local)]:
            executor.weights.begin(self.request.entry, False)
            executor.weights.refresh_copies()
        for name, processors in chosen.items():
            functions.caller = modes.NATIVE_CALLER
            functions.attention, undo = modes.redirect(name, processors)
            opened.undo.append(undo)
        self.primary.weights.on_shared_write = self._before_shared_write
        self.primary.shard(modules)
        modules.enter(self.primary.calls[0])
        for tensor in trees.tensors(opened.arguments):
            if memory := call.mirrors.note_input(tensor):
                memory.turn = 0
        torch.clear_autocast_cache()  # the other cards have no copy of what it kept from an earlier call
        torch_compat.restore_compiler_stance(torch_compat.eager_stance())
        mode.start()
        functions.switch(True)

    def _before_shared_write(self) -> None:
        for executor in self._executors[1:]:
            for prefetcher in executor.weights.prefetchers.values():
                prefetcher.drain()

    def gather(self, output: Any, error: BaseException | None) -> Any:
        opened = self._open
        completed = False
        if opened is None:
            return output
        call = opened.modules.call
        full = self._mode and self._mode.dispatcher and self._mode.dispatcher.full_card
        try:
            if error is None:
                call.is_paused = True
                refuse_backward(output, opened.position)  # first, since that frees what autograd has saved
                call.finish(self.device, self._lasting(opened))
                completed = True
        finally:
            self._end(opened, completed)
        if error and torch_compat.is_address_error(error):
            self._record.unsplittable.update(("slices", "tokens", "batch", "micro-batches"))
            error.args = (_NEEDS_ADDRESSES,)
        if full:
            self._after_running_out(opened, full, completed)
        if completed:
            self._account(opened, call)
        return output

    def _lasting(self, opened: _OpenCall) -> list[Tensor]:
        """Return the caches that stay in bands after the call.

        A video's frames are decoded call by call, and what one leaves for the next may be most of the card.
        """
        return banded_caches(opened.arguments) if opened.modules.call.seeds.by_bands and self._group is None else []

    def give_way(self, card: torch.device) -> bool:
        return self._open is not None and self._pager.give_way(card)

    def _after_running_out(self, opened: _OpenCall, card: torch.device, completed: bool) -> None:
        self._balancer.discard_measurement()
        if opened.rows:
            self._balancer.lighten(opened.shapes, opened.rows, self.devices.index(card))
        if completed:
            self._events.emit("split_abandoned", device=str(card), target=str(self.device))

    def _account(self, opened: _OpenCall, call: ShardedCall) -> None:
        """Record how a completed call was dealt, and report its slices, its gathers and a split that was in vain."""
        tally = call.tally
        mesh = call.mesh
        self.tally = tally
        self._record.tally = tally
        self.busy = opened.modules.busy
        if not tally.split_work:
            self.dealt = Counter({self.device: sum(opened.rows or ())})
        elif opened.rows is None:
            longest = call.seeds.partition(call.seeds.longest).counts
            counts = [sum(longest[site * mesh.slices : (site + 1) * mesh.slices]) for site in mesh.local]
            self.dealt = Counter(dict(zip(self.devices, counts)))
        elif mesh.size > 1:
            self.dealt = +Counter(dict(zip(self.devices, opened.rows)))
        for card, nbytes in self._pager.moved.items():
            self._events.emit("activations_in_ram", once=card, device=str(card), nbytes=nbytes)
        if call.seeds.by_bands and mesh.slices > 1 and tally.split_work:
            self._events.emit("picture_banded", once=mesh.slices, device=str(self.device), bands=mesh.slices)
        elif opened.rows is None and mesh.slices > 1 and tally.split_work:
            reason = "that was asked for" if self.split.slices > 1 else "the whole call may not fit"
            self._events.emit(
                "tokens_sliced", once=mesh.slices, device=str(self.device), slices=mesh.slices, reason=reason
            )
        for name, count in tally.gathers.items():
            nbytes = tally.gathered_bytes[name]
            self._events.emit(
                "gathered", once=name, operation=name, count=count, nbytes=nbytes, device=str(self.device)
            )
        has_worked = bool(opened.modules.latest or tally.whole_work)  # a step cache may have skipped it all
        is_optional = opened.rows is None and mesh.size == 1 and self.split.slices == AS_NEEDED
        if is_optional and not (tally.split_work or call.seeds.by_bands) and has_worked:
            self._record.unsplittable.add("slices")
        is_priced = self._record.is_chosen and mesh.size > 1
        if has_worked and not (is_optional or is_priced) and (why := self._why_in_vain(tally)):
            self._not_split(why)

    def _why_in_vain(self, tally: Tally) -> str | None:
        if tally.split_share >= _WORTH_IT:
            return None
        if not tally.gathers:
            return f"{1 - tally.split_share:.0%} of its work has too few {self.splits} to share, or no rule for that"
        return (
            f"{tally.gathered_bytes.most_common(1)[0][0]} needs whole tensors, so most of the work ran on {self.device}"
        )

    def _end(self, opened: _OpenCall, completed: bool) -> None:
        call = opened.modules.call
        for undo in reversed(opened.undo):
            undo()
        call.tape.discard()
        if not completed and self._group is None:
            self._keep_state(opened)
        call.close(completed)
        opened.modules.close()
        self.primary.shard(None)
        self.primary.weights.on_shared_write = lambda: None
        for executor in self._executors[1 : len(call.mesh.local)]:
            executor.weights.end(learn=completed)
        self._open = self._mode = None

    def _keep_state(self, opened: _OpenCall) -> None:
        """Gather what a failed call has left in the model or in its arguments. The rest goes with the error."""
        kept = [value for module in self._all_modules for _, value in attributes(module)]
        buffers = [value for module in self._all_modules for value in module._buffers.values()]
        lasting = set(map(id, self._lasting(opened)))
        for tensor in [each for each in trees.tensors([kept, buffers, opened.arguments]) if id(each) not in lasting]:
            with contextlib.suppress(Exception):
                make_plain(tensor)

    def abandon(self) -> None:
        if self._open:
            self._balancer.discard_measurement()
            self._end(self._open, completed=False)

    def recover(self) -> None:
        for device in {*self.devices, *self.primary.computing}:  # any record of a copy may be missing
            backend.synchronize(device)
        for executor in self._executors:
            executor.weights.stop_prefetching()
        self.abandon()
        for executor in self._executors[1:]:
            executor.weights.forget_readers()
