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
from ..devices.backend import CPU, StreamEvent
from ..devices.trace import Span
from ..memory.prefetch import Prefetcher
from ..model import traits
from ..model.formats import storages_of
from ..model.index import TensorIndex
from ..placement.layout import Layout
from ..placement.values import DISK
from ..utils import trees
from ..utils.arguments import by_name
from ..utils.fqn import display_name
from .backward import graph_position, refuse_backward
from .blocks.activations import ActivationCache, Visit, home_of
from .blocks.param_groups import ParamGroup, WeightCopies
from .blocks.safe_attention import SafeAttention
from .context import Context
from .glue import AlignDevicesMode
from .modes import remove_dead_modes
from .sites import HookedModule, build_sites

_LENGTH_WORDS = frozenset({"len", "lens", "length", "lengths", "seqlen", "seqlens", "size", "sizes", "split", "splits"})

_CACHE_NAME = re.compile(r"(\w+_)?caches?(_params)?|past|(layer_)?past(_key_values?|_kvs?)?|kvs?", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class _Frame:
    module: nn.Module
    site: HookedModule
    visit: Visit
    bound: list[ParamGroup]
    arguments: Any = None
    aligns: bool = False
    previous_device: int | None = None
    attention: SafeAttention | None = None
    start: StreamEvent | None = None
    graph_position: int = 0


class Executor:
    def __init__(
        self,
        index: int,
        modules: Mapping[str, nn.Module],
        tensor_index: TensorIndex,
        layout: Layout,
        buffers: int,
        spare_ram: float,
        context: Context,
    ) -> None:
        self.context = context
        self.copies = WeightCopies(context)
        self.copies_bound = False  # a replica keeps its copies in their slots between calls
        self.is_live: Callable[[], bool] = lambda: False
        self.on_shared_write: Callable[[], None] = lambda: None  # a weight that some rank streams is about to be edited
        self.frames: list[_Frame] = []
        self.entries = 0
        by_path = build_sites(index, modules, tensor_index, layout, self.copies, self._before_write, context)
        self.root = by_path[""]
        self.sites = {site.module: site for site in by_path.values()}
        self.copied = [group for site in by_path.values() for group in site.copied]
        streamed = [site.streamed for site in by_path.values() if site.streamed]
        self.groups: list[ParamGroup] = [*self.copied, *streamed]
        self._streamed_memory = {
            region.tensor.untyped_storage() for region in tensor_index.regions if layout.readers.get(region.key)
        }
        self.prefetchers: list[Prefetcher] = []
        for device in dict.fromkeys(group.device for group in streamed):
            here = [group for group in streamed if group.device == device]
            self.prefetchers.append(
                Prefetcher(device, [group.copy_plan for group in here], buffers, context, spare_ram)
            )
            for group in here:
                group.prefetcher = self.prefetchers[-1]
        self._unprepared = [group for group in streamed if group.device == CPU]
        self.computing = {torch.device(use.compute) for use in layout.uses[index]} | {
            s.device for s in by_path.values()
        }
        self.borrows = bool(streamed or self.copied)
        self._aligns = self.borrows or len(self.computing) > 1
        self._aligns_in_blocks = False
        self._cache = ActivationCache(
            context.transfers, weights_in_ram=not {"cpu", DISK}.isdisjoint(layout.homes.values())
        )
        borrowed = {id(weight.value) for group in streamed for weight in group.weights}
        self._align_mode = AlignDevicesMode(
            self._in_call, self._cache, context.transfers, context.events, self.computing, borrowed, self._before_write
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
            for prefetcher in self.prefetchers:
                prefetcher.drain()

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
        self._cache.cpu_computes = self._home == CPU or CPU in self.computing
        if not self._cache.cpu_computes:
            # Callers send inputs to the first parameter's device, so if that is RAM, being there means nothing.
            on_purpose = [v for name, v in arguments.items() if not self._starts_in_ram or _names_lengths(name)]
            self._cache.staying = {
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
        for prefetcher in self.prefetchers:
            prefetcher.begin(prefetch=site.encloses)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = self.sites.get(module)
        if site is None:
            if self.frames:
                return None
            site = self.root  # a module above the blocks, such as an encoder, that is called by itself
        self._align_mode.switch(False)
        visit = Visit(site.device, site.layer, [], [], set())
        self.frames.append(frame := _Frame(module, site, visit, []))
        if args and (lent := self._cache.lend(args, visit)):
            args = tuple(lent)
        if kwargs and (lent := self._cache.lend(kwargs.values(), visit)):
            kwargs = dict(zip(kwargs, lent))
        if site.card is not None and (previous := backend.select(site.card)) != site.card:
            frame.previous_device = previous
        if site.quantized:
            site.check_units()
        if site.copied and not self.copies_bound:
            for group in site.copied:
                frame.bound.append(group)
                group.bind()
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
        self._align_mode.focus = site.device
        if frame.aligns:
            self._align_mode.switch(True)
        return args, kwargs

    def leave(self, module: nn.Module, output: Any) -> Any:
        frames = self.frames
        if not frames or frames[-1].module is not module:
            if all(frame.module is not module for frame in frames):
                return output
            while frames[-1].module is not module:  # the model caught an interrupt from one of its blocks
                self._close_top()
        if self._align_mode.entered:
            self._align_mode.switch(False)
        frame = frames[-1]
        site = frame.site
        try:
            try:
                if frame.start:
                    end = backend.now(site.device, timed=True)
                    self.context.tracer.add(Span("compute", display_name(site.path), site.device, frame.start, end))
                if site.streamed:
                    if torch.is_grad_enabled():
                        refuse_backward(output, frame.graph_position)
                    output = site.streamed.detach_views(module, frame.arguments, output)
                if self._cache.has_copies:
                    self._cache.write_back(frame.visit.originals, output)
            finally:
                self._close_top()
            if not frames:
                return self._send_home(output)
            if not frames[-1].aligns or self.context.options.send_home:
                self._align_mode.focus = frames[-1].site.device
                return self._cache.send_to_device(output, frames[-1].site.device) if self._aligns else output
            return output
        finally:
            self._align_mode.switch(bool(frames) and frames[-1].aligns)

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
            self._cache.move_inside(self._containers, self._home, self._given)
            output = self._cache.send_to_device(output, self._home)
        return output

    def end(self, completed: bool) -> None:
        """After the outermost ``leave``, or in its place."""
        self._align_mode.switch(False)
        try:
            while self.frames:
                self._close_top()
        finally:
            self._cache.reset()
            self._given, self._containers = {}, []
            for prefetcher in self.prefetchers:
                prefetcher.end(learn=completed)
            remove_dead_modes()

    def recover(self) -> None:
        """End a call that was interrupted, perhaps inside a hook. So every group is ended, not only those on record."""
        self._align_mode.switch(False)
        for frame in reversed(self.frames):
            self._put_back(frame)
        self.frames.clear()
        for site in self.sites.values():
            self._put_back(_Frame(site.module, site, Visit(site.device, None, [], [], set()), []))
        for prefetcher in self.prefetchers:
            prefetcher.stop_prefetching()
        for group in self.groups:
            group.release(interrupted=True)
        for prefetcher in self.prefetchers:
            prefetcher.end(learn=False, interrupted=True)
        if self._callers_device is not None:
            backend.select(self._callers_device)
        self.end(completed=False)

    def keep_on_cpu(self, arguments: Any) -> None:
        """For copies and cuts of the root's arguments: those that are still on the CPU were left there on purpose."""
        if not self._cache.cpu_computes:
            self._cache.staying.update({id(tensor): tensor for tensor in trees.tensors(arguments) if tensor.is_cpu})

    def start_over(self) -> None:
        """Inside a call: close what a trial run left open, and prefetch from the first block again."""
        while len(self.frames) > 1:
            self._close_top()
        for prefetcher in self.prefetchers:
            prefetcher.end(learn=False)
            prefetcher.begin(prefetch=True)

    @contextlib.contextmanager
    def aligning(self, on: bool) -> Iterator[None]:
        """Off for the library's own work in the middle of a call, and on again for the model's code within that."""
        was = self._align_mode.entered
        self._align_mode.switch(on and self._aligns)
        try:
            yield
        finally:
            self._align_mode.switch(was)

    def close(self) -> None:
        for prefetcher in self.prefetchers:
            prefetcher.close()
        for site in self.sites.values():
            site.copied, site.streamed, site.quantized, site.transients = [], None, [], []
        self.sites, self.copied, self.prefetchers, self._unprepared = {}, [], [], []
        self.groups, self._streamed_memory = [], set()
        self.copies.drop(list(self.copies.memory))


def _names_lengths(name: str) -> bool:
    return not _LENGTH_WORDS.isdisjoint(name.lower().split("_"))
