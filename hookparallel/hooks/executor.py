"""One pass through the model or a replica of it: entering and leaving each hooked module."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import backend
from ..devices.backend import CPU, Moment
from ..devices.trace import Span
from ..memory.prefetch import Streamer
from ..model import traits
from ..model.formats import storages_of
from ..model.index import Inventory
from ..placement.layout import Layout
from ..placement.values import DISK
from ..utils import trees
from ..utils.arguments import by_name
from ..utils.fqn import title
from .backward import graph_position, refuse_backward
from .blocks.activations import Mover, Visit, home_of
from .blocks.param_groups import Copies, Loan
from .blocks.safe_attention import SafeAttention
from .context import Context
from .glue import Aligner
from .modes import remove_dead_modes
from .sites import Site, build_sites

_LENGTH_WORDS = frozenset({"len", "lens", "length", "lengths", "seqlen", "seqlens", "size", "sizes", "split", "splits"})

_CACHE_NAME = re.compile(r"(\w+_)?caches?(_params)?|past|(layer_)?past(_key_values?|_kvs?)?|kvs?", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class _Frame:
    module: nn.Module
    site: Site
    visit: Visit
    bound: list[Loan]
    arguments: Any = None
    aligns: bool = False
    previous_device: int | None = None
    attention: SafeAttention | None = None
    start: Moment | None = None
    graph_position: int = 0


class Lane:
    def __init__(
        self,
        index: int,
        modules: Mapping[str, nn.Module],
        inventory: Inventory,
        layout: Layout,
        buffers: int,
        spare_ram: float,
        context: Context,
    ) -> None:
        self.context = context
        self.copies = Copies(context)
        self.copies_bound = False  # a replica keeps its copies in their slots between calls
        self.is_live: Callable[[], bool] = lambda: False
        self.on_shared_write: Callable[[], None] = lambda: None  # a weight that some lane streams is about to be edited
        self.frames: list[_Frame] = []
        self.entries = 0
        by_path = build_sites(index, modules, inventory, layout, self.copies, self._before_write, context)
        self.root = by_path[""]
        self.sites = {site.module: site for site in by_path.values()}
        self.copied = [loan for site in by_path.values() for loan in site.copied]
        streamed = [site.streamed for site in by_path.values() if site.streamed]
        self.loans: list[Loan] = [*self.copied, *streamed]
        self._streamed_memory = {
            leaf.tensor.untyped_storage() for leaf in inventory.leaves if layout.readers.get(leaf.key)
        }
        self.streamers: list[Streamer] = []
        for device in dict.fromkeys(loan.device for loan in streamed):
            here = [loan for loan in streamed if loan.device == device]
            self.streamers.append(Streamer(device, [loan.feed for loan in here], buffers, context, spare_ram))
            for loan in here:
                loan.streamer = self.streamers[-1]
        self._unprepared = [loan for loan in streamed if loan.device == CPU]
        self.computing = {torch.device(use.compute) for use in layout.uses[index]} | {
            s.device for s in by_path.values()
        }
        self.borrows = bool(streamed or self.copied)
        self._aligns = self.borrows or len(self.computing) > 1
        self._aligns_in_blocks = False
        self._mover = Mover(context.links, weights_in_ram=not {"cpu", DISK}.isdisjoint(layout.homes.values()))
        borrowed = {id(weight.value) for loan in streamed for weight in loan.weights}
        self._aligner = Aligner(
            self._in_call, self._mover, context.links, context.events, self.computing, borrowed, self._before_write
        )
        self._starts_in_ram = any(parameter.is_cpu for parameter in itertools.islice(self.root.module.parameters(), 1))
        self._home = self.root.device
        self._given: dict[int, Tensor] = {}
        self._containers: list[Any] = []
        self._uses_cards = any(map(backend.has_streams, self.computing))
        self._callers_device: int | None = None

    def _in_call(self) -> bool:
        return bool(self.frames) and self.is_live()

    def _before_write(self, tensors: Sequence[Tensor]) -> None:
        if self._streamed_memory and not self._streamed_memory.isdisjoint(storages_of(tensors)):
            self.on_shared_write()
            for streamer in self.streamers:
                streamer.drain()

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before the outermost ``enter``."""
        remove_dead_modes()
        if self._uses_cards:
            self._callers_device = torch.accelerator.current_device_index()
        site = self.sites.get(module, self.root)
        arguments = by_name(module, args, kwargs)
        inputs = trees.tensors(arguments)
        self._home = home_of(inputs) or site.device
        rows, spread = self.context.options.rows, len(self.computing | {self._home}) > 1
        self._aligns_in_blocks = spread and rows is not None and rows.brings_code(arguments)
        self._mover.cpu_computes = self._home == CPU or CPU in self.computing
        if not self._mover.cpu_computes:
            # Callers send inputs to the first parameter's device, so if that is RAM, being there means nothing.
            on_purpose = [v for name, v in arguments.items() if not self._starts_in_ram or _names_lengths(name)]
            self._mover.staying = {
                id(t): t for t in trees.tensors(on_purpose) if t.is_cpu and not t.is_floating_point()
            }
        self._containers = [
            value
            for name, value in arguments.items()
            if trees.kind_of(type(value)) not in (trees.OPAQUE, trees.TENSOR) and not _CACHE_NAME.fullmatch(name)
        ]
        self._given = {id(tensor): tensor for tensor in trees.tensors(self._containers)}
        while self._unprepared:
            self._unprepared.pop().prepare(turn=len(self._unprepared))
        for streamer in self.streamers:
            streamer.begin(prefetch=site.encloses)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = self.sites.get(module)
        if site is None:
            if self.frames:
                return None
            site = self.root  # a module above the blocks, such as an encoder, that is called by itself
        self._aligner.switch(False)
        visit = Visit(site.device, site.layer, [], [], set())
        self.frames.append(frame := _Frame(module, site, visit, []))
        if args and (lent := self._mover.lend(args, visit)):
            args = tuple(lent)
        if kwargs and (lent := self._mover.lend(kwargs.values(), visit)):
            kwargs = dict(zip(kwargs, lent))
        if site.card is not None and (previous := backend.select(site.card)) != site.card:
            frame.previous_device = previous
        if site.quantized:
            site.check_units()
        if site.copied and not self.copies_bound:
            for loan in site.copied:
                frame.bound.append(loan)
                loan.bind()
        if site.streamed:
            frame.arguments = [*args, *kwargs.values()] if visit.seen else None
            frame.bound.append(site.streamed)
            site.streamed.bind()
            frame.graph_position = graph_position()
        for transient in site.transients:
            transient.note()
        if site.widened:
            site.widened.bind((args, kwargs))
        if site.safe_attention:
            frame.attention = SafeAttention(self._in_call)
            frame.attention.switch(True)
        if self.context.tracer.recordings and not site.encloses:
            frame.start = backend.now(site.device, timed=True)
        site.calls += 1
        self.entries += 1
        # A replaced forward is a tool's, such as a step cache that hands tensors from block to block.
        frame.aligns = (
            visit.needs_aligning
            or self._aligns_in_blocks
            or (site.encloses and self._aligns)
            or ("forward" in module.__dict__ and len(self.computing) > 1 and not traits.is_compiled(module))
        )
        self._aligner.focus = site.device
        if frame.aligns:
            self._aligner.switch(True)
        return args, kwargs

    def leave(self, module: nn.Module, output: Any) -> Any:
        frames = self.frames
        if not frames or frames[-1].module is not module:
            if all(frame.module is not module for frame in frames):
                return output
            while frames[-1].module is not module:  # the model caught an interrupt from one of its blocks
                self._close_top()
        if self._aligner.entered:
            self._aligner.switch(False)
        frame = frames[-1]
        site = frame.site
        try:
            try:
                if frame.start:
                    end = backend.now(site.device, timed=True)
                    self.context.tracer.add(Span("compute", title(site.path), site.device, frame.start, end))
                if site.streamed:
                    if torch.is_grad_enabled():
                        refuse_backward(output, frame.graph_position)
                    output = site.streamed.detach_views(module, frame.arguments, output)
                if self._mover.has_copies:
                    self._mover.reconcile(frame.visit.originals, output)
            finally:
                self._close_top()
            if not frames:
                return self._send_home(output)
            if not frames[-1].aligns or self.context.options.send_home:
                self._aligner.focus = frames[-1].site.device
                return self._mover.deliver(output, frames[-1].site.device) if self._aligns else output
            return output
        finally:
            self._aligner.switch(bool(frames) and frames[-1].aligns)

    def _close_top(self) -> None:
        frame = self.frames[-1]
        try:
            self._put_back(frame)
        finally:
            self.frames.pop()
            self._release(frame)

    def _put_back(self, frame: _Frame) -> None:
        if frame.attention:
            frame.attention.switch(False)
        if frame.site.widened:
            frame.site.widened.release()
        for transient in frame.site.transients:
            transient.undo()
        if frame.visit.swaps:
            trees.unswap(frame.visit.swaps)

    def _release(self, frame: _Frame) -> None:
        try:
            while frame.bound:
                frame.bound.pop().release()
        finally:
            if frame.bound:
                self._release(frame)
            elif frame.previous_device is not None:
                torch.accelerator.set_device_index(frame.previous_device)

    def _send_home(self, output: Any) -> Any:
        if self._aligns or self._home != self.root.device:
            self._mover.move_inside(self._containers, self._home, self._given)
            output = self._mover.deliver(output, self._home)
        return output

    def end(self, completed: bool) -> None:
        """After the outermost ``leave``, or in its place."""
        self._aligner.switch(False)
        try:
            while self.frames:
                self._close_top()
        finally:
            self._mover.reset()
            self._given, self._containers = {}, []
            for streamer in self.streamers:
                streamer.end(learn=completed)
            remove_dead_modes()

    def recover(self) -> None:
        """End a call that was interrupted, perhaps inside a hook. So every loan is ended, not only those on record."""
        self._aligner.switch(False)
        for frame in reversed(self.frames):
            self._put_back(frame)
        self.frames.clear()
        for site in self.sites.values():
            self._put_back(_Frame(site.module, site, Visit(site.device, None, [], [], set()), []))
        for streamer in self.streamers:
            streamer.stop_prefetching()
        for loan in self.loans:
            loan.release(interrupted=True)
        for streamer in self.streamers:
            streamer.end(learn=False, interrupted=True)
        if self._callers_device is not None:
            backend.select(self._callers_device)
        self.end(completed=False)

    def keep_on_cpu(self, arguments: Any) -> None:
        """For copies and cuts of the root's arguments: those that are still on the CPU were left there on purpose."""
        if not self._mover.cpu_computes:
            self._mover.staying.update({id(tensor): tensor for tensor in trees.tensors(arguments) if tensor.is_cpu})

    def start_over(self) -> None:
        """Inside a call: close what a trial run left open, and prefetch from the first block again."""
        while len(self.frames) > 1:
            self._close_top()
        for streamer in self.streamers:
            streamer.end(learn=False)
            streamer.begin(prefetch=True)

    @contextlib.contextmanager
    def aligning(self, on: bool) -> Iterator[None]:
        """Off for the library's own work in the middle of a call, and on again for the model's code within that."""
        was = self._aligner.entered
        self._aligner.switch(on and self._aligns)
        try:
            yield
        finally:
            self._aligner.switch(was)

    def close(self) -> None:
        for streamer in self.streamers:
            streamer.close()
        for site in self.sites.values():
            site.copied, site.streamed, site.quantized, site.transients = [], None, [], []
        self.sites, self.copied, self.streamers, self._unprepared = {}, [], [], []
        self.loans, self._streamed_memory = [], set()
        self.copies.drop(list(self.copies.memory))


def _names_lengths(name: str) -> bool:
    return not _LENGTH_WORDS.isdisjoint(name.lower().split("_"))
