"""One pass through the model or a replica of it: entering and leaving each hooked module."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import devices, trees
from ..devices import CPU, Moment
from ..errors import HookParallelError
from ..placement.layout import Layout
from ..placement.outline import title
from ..placement.values import DISK
from ..weights.inventory import Inventory
from .align import Aligner
from .arguments import by_name
from .context import Context
from .loans import Copies, Loan
from .migrate import Mover, Visit, home_of
from .modes import remove_dead_modes
from .safe_attention import SafeAttention
from .sites import Site, build_sites
from .streaming import Streamer
from .tracing import Span

_LENGTHS_NAME = re.compile(r"len|size|split", re.IGNORECASE)
_CACHE_NAME = re.compile(r"cache|past|kv", re.IGNORECASE)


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
        self.frames: list[_Frame] = []
        self.entries = 0
        by_path = build_sites(index, modules, inventory, layout, self.copies, context)
        self.root = by_path[""]
        self.sites = {site.module: site for site in by_path.values()}
        self.copied = [loan for site in by_path.values() for loan in site.copied]
        streamed = [site.streamed for site in by_path.values() if site.streamed]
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
        self._aligner = Aligner(self._in_call, self._mover, context.links, context.events, self.computing, borrowed)
        self._starts_in_ram = any(parameter.is_cpu for parameter in itertools.islice(self.root.module.parameters(), 1))
        self._home = self.root.device
        self._given: dict[int, Tensor] = {}
        self._containers: list[Any] = []

    def _in_call(self) -> bool:
        return bool(self.frames) and self.is_live()

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before the outermost ``enter``."""
        remove_dead_modes()
        site = self.sites.get(module, self.root)
        arguments = by_name(module, args, kwargs)
        inputs = trees.tensors(arguments)
        self._home = home_of(inputs) or site.device
        rows, spread = self.context.options.rows, len(self.computing | {self._home}) > 1
        self._aligns_in_blocks = spread and rows is not None and rows.brings_code(arguments)
        self._mover.cpu_computes = self._home == CPU or CPU in self.computing
        if not self._mover.cpu_computes:
            # Callers send inputs to the first parameter's device, so if that is RAM, being there means nothing.
            on_purpose = [v for name, v in arguments.items() if not self._starts_in_ram or _LENGTHS_NAME.search(name)]
            self._mover.staying = {
                id(t): t for t in trees.tensors(on_purpose) if t.is_cpu and not t.is_floating_point()
            }
        self._containers = [
            value
            for name, value in arguments.items()
            if trees.kind_of(type(value)) not in (trees.OPAQUE, trees.TENSOR) and not _CACHE_NAME.search(name)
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
        if site.card is not None and (previous := devices.select(site.card)) != site.card:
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
        if site.widened:
            site.widened.bind((args, kwargs))
        if site.safe_attention:
            frame.attention = SafeAttention(self._in_call)
            frame.attention.switch(True)
        if self.context.tracer.recordings and not site.encloses:
            frame.start = devices.now(site.device, timed=True)
        site.calls += 1
        self.entries += 1
        frame.aligns = (
            visit.needs_aligning
            or self._aligns_in_blocks
            or (site.encloses and self._aligns)
            or ("forward" in module.__dict__ and len(self.computing) > 1 and not _is_compiled(module))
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
                self._close(frames.pop())
        if self._aligner.entered:
            self._aligner.switch(False)
        frame = frames.pop()
        site = frame.site
        try:
            try:
                if frame.start:
                    end = devices.now(site.device, timed=True)
                    self.context.tracer.add(Span("compute", title(site.path), site.device, frame.start, end))
                if site.streamed:
                    output = site.streamed.detached(output)
                    site.streamed.detach_kept_views(module, frame.arguments)
                if self._mover.has_copies:
                    self._mover.reconcile(frame.visit.originals, output)
            finally:
                self._close(frame)
            if not frames:
                return self._send_home(output)
            if not frames[-1].aligns or self.context.options.send_home:
                self._aligner.focus = frames[-1].site.device
                return self._mover.deliver(output, frames[-1].site.device) if self._aligns else output
            return output
        finally:
            self._aligner.switch(bool(frames) and frames[-1].aligns)

    def _close(self, frame: _Frame, interrupted: bool = False) -> None:
        if frame.attention:
            frame.attention.switch(False)
        if frame.site.widened:
            frame.site.widened.release()
        if frame.visit.swaps:
            trees.unswap(frame.visit.swaps)
        try:
            while frame.bound:
                frame.bound.pop().release(interrupted)
        finally:
            if frame.bound:
                self._close(frame, interrupted)
            elif frame.previous_device is not None:
                torch.accelerator.set_device_index(frame.previous_device)

    def _send_home(self, output: Any) -> Any:
        if self._aligns or self._home != self.root.device:
            self._mover.move_inside(self._containers, self._home, self._given)
            output = self._mover.deliver(output, self._home)
        return refusing_backward(output) if self.borrows and torch.is_grad_enabled() else output

    def end(self, completed: bool, interrupted: bool = False) -> None:
        """After the outermost ``leave``, or in its place."""
        self._aligner.switch(False)
        try:
            while self.frames:
                self._close(self.frames.pop(), interrupted)
        finally:
            self._mover.reset()
            self._given, self._containers = {}, []
            for streamer in self.streamers:
                streamer.end(learn=completed)
            remove_dead_modes()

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
            site.copied, site.streamed, site.quantized = [], None, []
        self.sites, self.copied, self.streamers, self._unprepared = {}, [], [], []
        self.copies.drop(list(self.copies.memory))


def _is_compiled(module: nn.Module) -> bool:
    """Any other replaced forward is a tool's, such as a step cache that hands tensors from block to block."""
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


def refusing_backward(output: Any) -> Any:
    """Gradients would go to stand-ins, and be computed from buffers that hold other weights by then."""

    def refuse(gradient: Tensor) -> None:
        raise HookParallelError(
            "Backward through streamed, copied or split weights would be wrong. Call hp.uninstall(model) to train."
        )

    for tensor in trees.tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(refuse)
    return output
