"""A replica and the long-lived thread that calls it, on a stream of its own."""

from __future__ import annotations

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn

from .. import devices, trees
from ..devices import Moment
from ..errors import HookParallelError, summary
from ..weights import formats
from ..weights.inventory import Inventory
from ..weights.watch import Changes
from .arguments import Arguments, as_call
from .context import Context
from .guard import Hooks
from .lane import Lane
from .mirror import Mirror

_Scope = Callable[[], contextlib.AbstractContextManager[Any]]


class Stopped(Exception):
    """A lane was told to stop, because the call has failed elsewhere."""


class Replica:
    def __init__(self, inventory: Inventory, build: Callable[[dict[str, nn.Module]], Lane], context: Context) -> None:
        self._context = context
        self.mirror = Mirror(inventory.modules[""])
        self.modules = {path: self.mirror.of[module] for path, module in inventory.modules.items()}
        self.lane = build(self.modules)
        self.lane.is_live = lambda: True  # its thread always cleans up after itself
        self.device = self.lane.root.device
        self.busy: tuple[Moment, Moment] | None = None  # in its last call
        self._hooks = Hooks(context)
        for site in self.lane.sites.values():
            self._hooks.around(site.module, site.path, self._enter, self._leave)
        self._stream = devices.side_stream(self.device, "replica")
        self._caller_stream = devices.current_stream(self.device)
        self._worker = devices.worker(self.device, f"worker on {self.device}")
        self._job: Future[None] | None = None
        self._handed: list[Any] = []  # arguments, then the output: the pool would hold them a moment past the call
        self._stopping = self._cramped = False
        self._state = [
            key
            for loan in self.lane.copied
            for key in loan.keys
            if not all(s.streams for w in key[0].weights for s in w.slots)
        ]
        self._bind_copies(True)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stopping:
            raise Stopped
        return self.lane.enter(module, args, kwargs)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self.lane.leave(module, output)

    def _bind_copies(self, on: bool) -> None:
        if on == self.lane.copies_bound:
            return
        for loan in self.lane.copied if on else ():
            loan.lasting = True
            loan.prepare()
        self.lane.copies_bound = on
        for loan in self.lane.copied:
            loan.bind() if on else loan.release()

    @contextlib.contextmanager
    def making_room(self) -> Iterator[None]:
        """Hold one block's weights at a time, to run a batch larger than this card was planned for."""
        devices.synchronize(self.device)  # the worker's stream may still be reading the copies that are freed here
        self._bind_copies(False)
        for loan in self.lane.copied:
            loan.lasting = False
            loan.forget()
        self._cramped = True
        try:
            yield
        finally:
            self._cramped = False  # the next call brings the copies back
            devices.synchronize(self.device)

    def follow(self, changes: Changes) -> None:
        """Take over what the user changed in the model's attributes and hooks."""
        self._bind_copies(False)
        for module, names in changes.fields.items():
            self.mirror.follow(module, names)
        # A LoRA is fused through .data, which shows only in the bookkeeping of the layer around the weight.
        layers = {inner for module in changes.fields for inner in (module, *module.children())}
        for key in list(self.lane.copies.memory):
            if any(slot.module in layers and slot.streams for weight in key[0].weights for slot in weight.slots):
                self.lane.copies.freshen([key], force=True)
        self._bind_copies(True)
        for module, names in changes.fields.items():
            fields = vars(self.mirror.of[module])
            for name in (names & fields.keys()) - {"_forward_pre_hooks", "_forward_hooks"}:
                fields[name] = trees.map_tensors(fields[name], self._localized)

    def _localized(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device == self.device else formats.copied_to(tensor, self.device, self._context.links)

    def receive(self, arguments: Arguments, lead: torch.device) -> tuple[Arguments, list[tuple[Tensor, Tensor, int]]]:
        """Copies of the arguments here; also each original, its copy, and that copy's version.

        The caller's thread makes them before it starts computing, or they would queue behind its work.
        """
        self._bind_copies(not self._cramped)
        self.lane.copies.freshen()
        self._caller_stream = devices.current_stream(self.device)
        Moment(self._caller_stream).precede(self._stream)  # the weights were copied there
        made: dict[int, tuple[Tensor, Tensor, int]] = {}
        links = self._context.links

        def bring(tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                target = self.device if tensor.device == lead else tensor.device
                copy = (
                    links.move(tensor, target) if type(tensor) is Tensor else formats.copied_to(tensor, target, links)
                )
                made[id(tensor)] = tensor, copy, 0 if copy.is_inference() else copy._version
            return made[id(tensor)][1]

        with self.on_stream():
            return trees.map_tensors(arguments, bring, fresh=True), list(made.values())

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return devices.using(self._stream)

    def start(self, arguments: Arguments, positional: int, within: _Scope = contextlib.nullcontext) -> None:
        """Call the replica on its thread, inside the context that ``within`` makes there."""
        self._stopping = False
        self._handed = [as_call(arguments, positional)]
        self._job = self._worker.submit(self._run, _caller_modes(self.device), within)

    def _run(self, modes: _Scope, within: _Scope) -> None:
        (args, kwargs), root, completed = self._handed.pop(), self.modules[""], False
        with within(), modes(), self.on_stream():
            started = Moment(self._stream, timed=True)
            try:
                self.lane.begin(root, args, kwargs)
                self._handed.append(root(*args, **kwargs))
                completed = True
            finally:
                self.lane.end(completed)
                self.busy = started, Moment(self._stream, timed=True)

    def stop(self) -> None:
        self._stopping = True

    def finish(self) -> tuple[Any, BaseException | None]:
        """Wait for the worker. Returns its output or its error."""
        if self._job is None:
            return None, None
        error = self._job.exception()
        if error:
            traceback.clear_frames(error.__traceback__)  # they hold its activations, in a cycle with the job
        output, self._handed, self._job = None if error else self._handed[0], [], None
        Moment(self._stream).precede(self._caller_stream)
        self.lane.copies.accept([key for key in self._state if key in self.lane.copies.memory])
        return output, error

    def send(self, output: Any, lead: torch.device) -> Any:
        move = self._context.links.move
        with self.on_stream():
            return trees.map_tensors(output, lambda t: move(t, lead) if t.device == self.device else t)

    def close(self) -> None:
        self.stop()
        self.finish()
        self._worker.shutdown()
        self._hooks.remove()
        self._bind_copies(False)
        self.lane.close()
        self._state = []
        for twin in self.mirror.of.values():
            vars(twin).clear()


def _caller_modes(device: torch.device) -> _Scope:
    """These belong to a thread, and a new one starts with none of them."""
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    kinds = {"cpu", device.type, *(name.partition(":")[0] for name in itertools.islice(devices.accelerators(), 1))}
    casts = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)]

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(gradients))
            for kind, dtype in casts:
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return modes


def worker_error(device: torch.device, error: BaseException) -> BaseException:
    """An error that names the device, and that a handler for the original's class still catches."""
    if not isinstance(error, Exception):
        return error
    message = f"The replica on {device} failed: {summary(error)}"
    try:
        named = type(
            "WorkerError",
            (type(error), HookParallelError),
            {"__init__": Exception.__init__, "__str__": Exception.__str__},
        )(message)
    except TypeError:
        named = HookParallelError(message)
    named.__cause__ = error
    return named
