"""One split call: running a function on each part, and bringing values to where they are needed."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..devices import backend
from ..devices.timeline import Timeline
from ..devices.transfer import TransferEngine, is_raw
from ..errors import HookParallelError
from ..utils import torch_compat
from .collect import collect, copies, runs_for
from .mesh import Mesh
from .mirrors import Mirrors
from .overlap import HeldBack
from .paging import Pager
from .partition import Cut, Geometry, Partition, Ranges, ShardLayout, dense_layout, partition_of
from .seeds import Seeds
from .stages import Stages
from .tally import Tally
from .tape import Role, Tape, Thunk, now
from .tensor import Parts, Shard, Store, make_plain, shard_of, sharded, take, view_of

Rows = dict[int, list[Any]]  # by part, the arguments of an operation

_READS_OF_A_TABLE = 4
_AHEAD = 2  # parts, for prefetching. A band also reads the next one, for its halo.


class ShardedCall:
    """The state of one split call, and the means by which its steps cut, run and gather tensors."""

    def __init__(
        self,
        mesh: Mesh,
        seeds: Seeds,
        transfers: TransferEngine,
        timeline: Timeline,
        held: HeldBack | None,
        pager: Pager | None = None,
    ) -> None:
        """Start a call. Without ``held``, nothing runs beside an exchange. A ``pager`` lets parts rest in RAM."""
        self.mesh = mesh
        self.seeds = seeds
        self.transfers = transfers
        self.overlap = held is not None
        self.held = held or HeldBack(set())
        self.mirrors = Mirrors(transfers)
        self.tape = Tape(pager)
        self.tally = Tally()
        self.stages = Stages(self.tape, transfers, timeline)
        self.tensors: list[weakref.ref[Tensor]] = []  # every sharded one that may still be alive
        self.is_paused = False  # the library's own operations on plain tensors are running
        self.is_splitting = True  # until it ends, or a card is full
        self.may_seed = True
        self.mode: object = None  # the dispatch mode that serves it
        self.depth = 0  # of the blocks that are running
        self.last_convolution = 0  # its position on the tape
        self.after_exchange: Callable[[], None] = lambda: None
        self.after_flush: dict[Callable[[], None], int] = {}  # each with the turn that all parts must have finished
        self._stores = 0
        self._defers_all = False  # while the arguments of a held-back operation are dealt out

    def count_store(self) -> int:
        self._stores += 1
        if not self._stores % 4096:
            self.tensors = [reference for reference in self.tensors if reference() is not None]
        return self._stores

    @contextlib.contextmanager
    def direct(self) -> Iterator[None]:
        """Let code outside the dispatcher work on parts. As in the dispatcher, no mode or autocast applies to it."""
        was_paused = self.is_paused
        self.is_paused = True
        try:
            with torch_compat.like_a_handler(self.mode):
                yield
        finally:
            self.is_paused = was_paused
            if self.mirrors.used:
                self.mirrors.mark_again()

    @contextlib.contextmanager
    def unseeded(self) -> Iterator[None]:
        """Start no split meanwhile, for code whose results must be plain if its operands are."""
        before = self.may_seed
        self.may_seed = False
        try:
            yield
        finally:
            self.may_seed = before and self.is_splitting

    def local_parts(self, partition: Partition) -> list[int]:
        mesh = self.mesh
        if len(mesh.local) == mesh.size:
            return partition.parts
        return [part for part in partition.parts if mesh.site_of(part) == mesh.home]

    def can_run(self, partition: Partition) -> bool:
        """Whether every rank of a process group has a part, since each learns a result's shape from its own."""
        mesh = self.mesh
        if len(mesh.homes) == 1:
            return True
        firsts = {mesh.site_of(part): partition.counts[part] for part in reversed(partition.parts)}
        return len(firsts) == mesh.size and min(firsts.values()) > 1

    # Running on each part

    def rows(self, args: Sequence[Any], axes: Sequence[tuple[int, int | None]], cut: Cut, home: Any, name: str) -> Rows:
        """Return each part's arguments. ``axes`` has each tensor's position, and the axis to cut it on, if any."""
        rows = {part: list(args) for part in self.local_parts(cut.partition)}
        for index, axis in axes:
            if isinstance(args[index], Tensor):
                pieces = self.pieces(args[index], axis, cut.partition, home, name)
            else:
                each = [self.pieces(tensor, axis, cut.partition, home, name) for tensor in args[index]]
                pieces = {part: [own[part] for own in each] for part in rows}
            for part, row in rows.items():
                row[index] = pieces[part]
        return rows

    def pieces(
        self, tensor: Tensor, axis: int | None, partition: Partition, home: torch.device, name: str | None
    ) -> Parts:
        """Return for each part its own indices of one axis of the tensor or, with no axis, all of it."""
        shard = shard_of(tensor)
        mesh = self.mesh
        if shard is None:
            return self._plain_pieces(tensor, axis, partition, home)
        cut = shard.layout.cut
        if shard.store.whole is not None:
            return self._plain_pieces(self.whole_view(shard), axis, partition, home)
        if cut and cut.partition is partition and cut.axis == axis:
            return shard.parts()
        if name:
            self.tally.add_gather(name, tensor)
            shard.store.gathers += 1
        is_long = self.seeds.by_rows or self.seeds.is_long(shard.store.layout.geometry.size)
        if shard.store.gathers > (_READS_OF_A_TABLE if is_long else 1):
            # A table that was taken for tokens, and whose rows every block wants.
            return self._plain_pieces(self.whole_view(shard), axis, partition, home)
        self.mirrors.check_lent()
        if cut and cut.axis == axis:
            wanted = [(mesh.site_of(part), partition.ranges[part]) for part in partition.parts]
            return dict(zip(partition.parts, collect(mesh, shard, wanted)))
        sites = list(dict.fromkeys(map(mesh.site_of, partition.parts)))
        wholes = dict(zip(sites, copies(mesh, shard, sites)))
        pieces = {part: wholes[mesh.site_of(part)] for part in self.local_parts(partition)}
        return pieces if axis is None else {part: take(pieces[part], axis, partition.ranges[part]) for part in pieces}

    def runs(self, tensor: Tensor, axis: int, wanted: Mapping[int, Ranges]) -> dict[int, list[Any]]:
        """Return for each part the tensors that together have its ``wanted`` indices, which others may want too."""
        shard = shard_of(tensor)
        mesh = self.mesh
        if shard and shard.store.whole is None and shard.layout.cut and shard.layout.cut.axis == axis:
            return runs_for(mesh, self.tape, shard, wanted)
        partition = partition_of(tuple(wanted.get(part, ()) for part in range(mesh.size * mesh.slices)))
        return {part: [piece] for part, piece in self.pieces(tensor, axis, partition, tensor.device, None).items()}

    def _plain_pieces(self, tensor: Tensor, axis: int | None, partition: Partition, home: torch.device) -> Parts:
        mesh = self.mesh
        mirrors = self.mirrors
        pieces = {}
        lent = None
        memory = mirrors.of(tensor)
        device = tensor.device
        for part in self.local_parts(partition):
            site = mesh.site_of(part)
            is_deferred = self._defers_all or part % mesh.slices
            card = mesh.cards[site] if site != mesh.home and device == home else device
            if is_deferred and lent is None:
                lent = mirrors.lend(tensor, home, self.stages.turn)
            if is_deferred and card is device:
                pieces[part] = lent if axis is None else Thunk(take, lent, axis, partition.ranges[part])
            elif axis is None:
                pieces[part] = tensor if card is device else mirrors.on(card, tensor, memory)
            else:
                pieces[part] = mirrors.piece(card, tensor, memory, axis, partition.ranges[part])
        return pieces

    def launch(
        self,
        function: Callable[..., Any],
        rows: Rows,
        cut: Cut,
        home: torch.device,
        stride: tuple[int, ...] | None = None,
        role: Role = Role.CHEAP,
    ) -> Any:
        """Run a function on each part, and return a sharded tensor or several. ``stride`` overrules the parts' own."""
        slices = self.mesh.slices
        results: Parts = {}
        for part, row in rows.items():
            if not (results and part % slices):
                results[part] = function(*(self.computed(row) if slices > 1 or self.tape.pending else row))
        first = next(iter(results.values()))
        is_one = isinstance(first, Tensor)
        if is_one and slices == 1:  # the most common case by far
            layout = dense_layout(first.dtype, first.shape, stride or first.stride(), cut)
            for part, result in results.items():
                _, size, strides, _ = layout.pieces[part]
                if result.stride() != strides or result.shape != size or result.storage_offset():
                    results[part] = _conformed(result, [layout], part)
            return self.new_tensor(layout, results, home)
        layouts = [
            dense_layout(each.dtype, each.shape, stride or each.stride(), cut)
            for each in ([first] if is_one else first)
        ]
        for part, row in rows.items():
            if part in results:
                results[part] = _conformed(results[part], layouts, part)
            else:
                later = functools.partial(_run_conformed, function, layouts, part)
                results[part] = self.tape.record(part, later, *row, role=role)
        if is_one:
            return self.new_tensor(layouts[0], results, home)
        return tuple(
            self.new_tensor(layout, {part: self._item(part, each, index) for part, each in results.items()}, home)
            for index, layout in enumerate(layouts)
        )

    def hold_back(
        self, function: Callable[..., Any], deal: Callable[[], Rows], layout: ShardLayout, home: Any
    ) -> Tensor:
        """Defer every part of an operation whose result is known to have this layout. See Note [Held-back layers]."""
        self._defers_all = True
        try:
            rows = deal()
        finally:
            self._defers_all = False
        parts = {
            part: self.tape.record(part, _run_conformed, function, (layout,), part, *row) for part, row in rows.items()
        }
        self.held.stores.add(store := Store(self, layout, home, parts))
        return sharded(store, layout, home)

    def run_beside_exchange(self) -> None:
        self.held.restart()
        self.held.is_exchanging = True
        try:
            self.flush()
        finally:
            self.held.is_exchanging = False

    def _item(self, part: int, results: Any, index: int) -> Any:
        return self.tape.record(part, operator.getitem, results, index) if type(results) is Thunk else results[index]

    def new_tensor(self, layout: ShardLayout, parts: Parts, home: torch.device) -> Tensor:
        dtype, size, stride, _ = layout.geometry
        if 0 in size:
            return torch.empty_strided(size, stride, dtype=dtype, device=home)
        assert layout.cut is not None
        self.seeds.note(layout.cut.partition)
        store = Store(self, layout, home, parts)
        if self.mesh.slices > 1:
            self.tally.hold(store, math.prod(size) * dtype.itemsize)
        return sharded(store, layout, home)

    def write(self, function: Callable[..., Any], rows: Rows, targets: Mapping[int, Shard]) -> None:
        """Run an operation that writes to the arguments at these positions. See Note [Deferred parts]."""
        if self.tape.pending and self.mesh.slices == 1:  # what is held back may read the old values
            self.flush()
        home = next(iter(targets.values())).device
        buffers = {shard.store: shard.buffers() for shard in targets.values()}
        for store, own in buffers.items():
            store.buffers = {home: own}
            store.turn = self.stages.turn
        stores = list(buffers)
        for part, row in rows.items():
            if not part % self.mesh.slices:
                self.stages.finish_reads(home, part)
                function(*self.computed(row))
                continue
            views = {index: (stores.index(shard.store), shard.layout.pieces[part]) for index, shard in targets.items()}
            others = [None if index in targets else arg for index, arg in enumerate(row)]
            old = [own[part] for own in buffers.values()]
            new = self.tape.record(part, functools.partial(_write_to_copies, function, views), old, *others)
            for index, own in enumerate(buffers.values()):
                own[part] = self.tape.record(part, operator.getitem, new, index, role=Role.SUM)

    def computed(self, value: Any) -> Any:
        """Return a value, or a list of them, computing whatever was deferred."""
        if self.tape.pending and any(
            type(each) in (Thunk, list) for each in (value if type(value) is list else [value])
        ):
            self.mirrors.check_lent()
        return now(value)

    def flush(self) -> None:
        """Run all that is deferred."""
        if self.tape.pending:
            with self.direct():
                self.mirrors.check_lent()
                while self.tape.pending:
                    for part in sorted(self.tape.pending):
                        with self.tape.prefetching(part + _AHEAD):
                            self.stages.advance(part)
                self.held.settle()
        self.end_loans()

    def catch_up(self, position: int) -> None:
        """Run what was deferred up to this position on the tape, one part after another."""
        if self.tape.pending:
            self.mirrors.check_lent()
        for part in sorted(self.tape.pending):
            with self.tape.prefetching(part + _AHEAD, position):
                self.tape.run_through(part, position)

    def before_own_use(self, tensors: list[Tensor], writes: bool) -> None:
        """Prepare lent tensors for the library's own use, as when a block's edit of its argument goes home."""
        lent = list(filter(self.mirrors.is_read_later, tensors))
        for tensor in lent:
            self.mirrors.of(tensor)  # so that it is marked again
        if writes and lent and lent[0] is tensors[0]:
            self.flush()
            self.mirrors.forget(lent[0], self.mirrors.of(lent[0]))

    def before_unseen_use(self, tensor: Tensor) -> None:
        """Finish reading a plain tensor and drop its copies, before a use that its mark would not survive."""
        with self.direct():
            memory = self.mirrors.of(tensor)
            if not memory.weights:
                if memory.is_read_later:
                    self.flush()
                self.mirrors.forget(tensor, memory)
                memory.has_escaped = True

    def end_loans(self, through: float = math.inf) -> None:
        """Release the plain tensors that were lent up to this turn, since nothing deferred reads them any more."""
        self.mirrors.end_loans(through)
        for callback in [callback for callback, turn in self.after_flush.items() if turn <= through]:
            del self.after_flush[callback]
            callback()

    # Gathering

    def gathered(self, shard: Shard) -> Tensor:
        """Return a plain tensor with the shard's values, which is not to be written."""
        if shard.store.whole is not None:
            return self.whole_view(shard)
        self.mirrors.check_lent()
        found = copies(self.mesh, shard, self.mesh.homes)[self.mesh.home]
        self.mirrors.of(found).is_activation = True
        return found

    def whole_view(self, shard: Shard) -> Tensor:
        """Gather the store for good. The result shares its memory, unless that is on another card of a pipeline."""
        store = shard.store
        if store.whole is None:
            store.whole = self.gathered(Shard(store, store.layout, shard.device))
            store.buffers = {}
        whole = store.whole if store.whole.device == shard.device else self.transfers.move(store.whole, shard.device)
        return view_of(whole, shard.layout.geometry)

    def on_card(self, shard: Shard, card: torch.device) -> Tensor | None:
        """Return the same tensor on another card of a pipeline. Its parts follow when needed; None if they cannot."""
        if self.mesh.size > 1 or not backend.has_streams(card) or shard.store.whole is not None:
            return None
        self.stages.wanted.append(weakref.ref(moved := sharded(shard.store, shard.layout, card)))
        return moved

    def rows_on(self, card: torch.device, tensor: Tensor) -> Tensor | None:
        """Copy a plain tensor to another card of a pipeline, so that each of its micro-batches leaves by itself.

        One copy of it all would wait for all that its own card has queued. None if it has no rows.
        """
        is_between_cards = backend.has_streams(card) and backend.has_streams(tensor.device)
        if not (self.seeds.by_rows and self.mesh.size == 1 and is_between_cards and is_raw(tensor) and tensor.dim()):
            return None
        with self.direct():
            cut = self.seeds.cut(tensor.shape, tensor.dim() - 1) if tensor.is_contiguous() else None
            if cut is None:
                return None
            layout = dense_layout(tensor.dtype, tensor.shape, tensor.stride(), cut)
            store = Store(self, layout, tensor.device, self._plain_pieces(tensor, *cut, tensor.device))
            store.turn = self.mirrors.of(tensor).turn
            self.stages.carry(store, card)
            del store.buffers[tensor.device]
            return sharded(store, layout, card)

    # The end

    def survivors(self) -> list[Tensor]:
        return [tensor for reference in self.tensors if shard_of(tensor := reference()) and tensor is not None]

    def adopt(self, tensors: list[Tensor]) -> None:
        """Go on with the parts that an earlier call has left, if they lie as this call's do."""
        for tensor in tensors:
            store = vars(tensor)[torch_compat.SHARD].store
            if (store.call.mesh.cards, store.call.mesh.slices) == (self.mesh.cards, self.mesh.slices):
                store.call = self
                store.serial = self.count_store()
                store.gathers = 0
                self.tensors.append(weakref.ref(tensor))

    def finish(self, home: torch.device, lasting: Collection[Tensor] = ()) -> None:
        """Make every sharded tensor that is still alive an ordinary one: the results, and what caches have kept.

        Those that are ``lasting`` stay as they are, for the next call. Any other use gathers them.
        """
        self.flush()
        kept = set(map(id, lasting))
        survivors = {t: vars(t)[torch_compat.SHARD].store.serial for t in self.survivors() if id(t) not in kept}
        alive = set(survivors.values())
        with self.direct():  # a rank may keep what the others have freed
            is_alive = self.mesh.on_all([serial in alive for serial in range(self._stores + 1)], home)
        for tensor in sorted(survivors, key=survivors.__getitem__):
            if is_alive[survivors[tensor]]:
                make_plain(tensor)

    def close(self, completed: bool) -> None:
        self.tape.discard()
        self.mesh.drain()
        self.stages.close(completed)
        if self.tape.pager:
            self.tape.pager.finish()
        self.after_exchange = lambda: None
        self.mode = None
        self.is_splitting = self.may_seed = False
        self.end_loans()
        self.mirrors.close()
        if len(self.mesh.homes) > 1:
            self.mesh.send = _refuse_exchange  # type: ignore[method-assign]


def _refuse_exchange(*_: Any, **__: Any) -> Any:
    raise HookParallelError(
        "Only some ranks kept this tensor until the end of its call, so it cannot be gathered. Run the same hooks and "
        "caches on every rank."
    )


def _conformed(result: Any, layouts: Sequence[ShardLayout], part: int) -> Any:
    """Return a part's result in the promised layout, which views go by. A kernel's own may differ between cards."""
    if not isinstance(result, Tensor):
        return [_conformed(each, [layout], part) for each, layout in zip(result, layouts)]
    dtype, size, stride, _ = layouts[0].pieces[part]
    if result.shape != size:
        raise HookParallelError(
            f"A kernel returned {tuple(result.shape)} where its split rule promised {size}. Correct the rule."
        )
    if result.stride() == stride and not result.storage_offset():
        return result
    if not result.storage_offset() and all(a == b or n == 1 for a, b, n in zip(result.stride(), stride, size)):
        return result.as_strided(size, stride)
    return torch.empty_strided(size, stride, dtype=dtype, device=result.device).copy_(result)


def _run_conformed(function: Callable[..., Any], layouts: Sequence[ShardLayout], part: int, *args: Any) -> Any:
    return _conformed(function(*args), layouts, part)


def _write_to_copies(
    function: Callable[..., Any], views: Mapping[int, tuple[int, Geometry]], buffers: list[Tensor], *args: Any
) -> tuple[Tensor, ...]:
    new = tuple(buffer.clone() for buffer in buffers)
    function(*[view_of(new[views[at][0]], views[at][1]) if at in views else arg for at, arg in enumerate(args)])
    return new
