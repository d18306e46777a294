"""A replica and the long-lived thread that calls it, on a stream of its own."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn

from ...devices import backend
from ...devices.backend import StreamEvent
from ...errors import HookParallelError, summary
from ...model import formats
from ...model.index import TensorIndex
from ...utils import trees
from ...utils.arguments import Arguments, as_call
from ..base import Hooks
from ..context import Context
from ..executor import Executor
from .replicate import ReplicaTree
from .verify.state import ModelState, plain_tensors
from .verify.trial import copy_of

_Scope = Callable[[], contextlib.AbstractContextManager[Any]]


class Stopped(Exception):
    """A rank was told to stop, because the call has failed elsewhere."""


class SharedWrite(Stopped):
    """A rank was about to edit a weight that the others stream, and has stopped."""


class Replica:
    state: ModelState  # of its own module tree, as ``follow`` left it

    def __init__(
        self,
        tensor_index: TensorIndex,
        build: Callable[[dict[str, nn.Module]], Executor],
        primary: torch.device,
        context: Context,
    ) -> None:
        self._primary, self._context = primary, context
        self.tree = ReplicaTree(tensor_index.modules[""])
        self.modules = {path: self.tree.of[module] for path, module in tensor_index.modules.items()}
        self.executor = build(self.modules)
        self.executor.is_live = lambda: True  # its thread always cleans up after itself
        self.executor.on_shared_write = _refuse_shared_write
        self.device = self.executor.root.device
        self.busy: tuple[StreamEvent, StreamEvent] | None = None  # in its last call
        self._hooks = Hooks(context)
        for site in self.executor.sites.values():
            self._hooks.around(site.module, site.path, self._enter, self._leave)
        self._stream = backend.side_stream(self.device, "replica")
        self._caller_stream = backend.current_stream(self.device)
        self._worker = backend.worker(self.device, f"worker on {self.device}")
        self._job: Future[None] | None = None
        self._handed: list[Any] = []  # arguments, then the output: the pool would hold them a moment past the call
        self._stopping = self._cramped = False
        self._slots = tensor_index.slots_by_route()
        self._source: ModelState | None = None  # the model's state that the twins were made from
        self._extras: list[
            tuple[Tensor, Tensor]
        ] = []  # tensors that the model got since it was placed, and their copies
        self._updated = [
            key
            for group in self.executor.copied
            for key in group.keys
            if not all(slot.streams for weight in key[0].weights for slot in weight.slots)
        ]
        self._watches = context.watches
        self._bind_copies(True)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stopping:
            raise Stopped
        return self.executor.enter(module, args, kwargs)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self.executor.leave(module, output)

    def _bind_copies(self, on: bool) -> None:
        if on and self.executor.copies_bound:
            return
        self.executor.copies_bound = False
        for group in self.executor.copied:
            group.release()
        if on:
            for group in self.executor.copied:
                group.lasting = True
                group.prepare()
                group.bind()
            self.executor.copies_bound = True

    @contextlib.contextmanager
    def making_room(self) -> Iterator[None]:
        """Hold one block's weights at a time, to run a batch larger than this card was planned for."""
        backend.synchronize(self.device)  # the worker's stream may still be reading the copies that are freed here
        self.forget_source()
        self._bind_copies(False)
        for group in self.executor.copied:
            group.lasting = False
            group.forget()
        self._cramped = True
        try:
            yield
        finally:
            self._cramped = False
            self.forget_source()  # the next call brings the copies back
            backend.synchronize(self.device)

    def forget_source(self) -> None:
        self._source, self._extras = None, []

    def follow(self, model: ModelState) -> None:
        """Become what the model is now. Nothing of the replica's own earlier calls is kept, so it cannot drift."""
        StreamEvent(self._stream).make_wait(
            backend.current_stream(self.device)
        )  # its last result may still be read there
        unchanged = self._source is model and self._watches == self._context.watches and self.state.is_current()
        if unchanged and not any(group.was_edited for group in self.executor.copied):
            for source, copy in self._extras:
                self._context.transfers.overwrite(source, copy)
        else:
            self._rebuild(model)
        # Buffers and attributes are small, and are updated in ways that no version shows, so they are always copied.
        self.executor.copies.freshen([key for key in self._updated if key in self.executor.copies.memory], force=True)
        self.executor.copies.freshen()
        self.state.mark()

    def _rebuild(self, model: ModelState) -> None:
        self.forget_source()
        self._bind_copies(False)
        self.tree.follow()
        root, streamed = self.modules[""], model.streamed
        extras = {
            path: value
            for path, value in model.tensors.items()
            if path not in self._slots or self._slots[path].weight.value is not value
        }
        made: dict[int, Any] = {}
        for path, value in extras.items():
            if id(value) not in made:
                made[id(value)] = self._own_copy(value)
                self._extras += zip(plain_tensors(value), plain_tensors(made[id(value)]))
            trees.put_at(vars(self.tree.of[model.modules[path[0]]]), path[1:], made[id(value)])
        self._bind_copies(not self._cramped)
        self.state, self._watches, self._source = ModelState(root, streamed), self._context.watches, model

    def _own_copy(self, value: Any) -> Any:
        in_ram = formats.inner_tensors(value)[0].is_cpu and self._primary != backend.CPU
        return copy_of(
            value,
            backend.CPU if in_ram and not isinstance(value, nn.Parameter) else self.device,
            self._context.transfers,
        )

    def receive(self, arguments: Arguments) -> tuple[Arguments, dict[int, Tensor]]:
        """Copies of the arguments here, and each tensor's copy by the id of the original.

        The caller's thread makes them before it starts computing, or they would queue behind its work.
        """
        self._caller_stream = backend.current_stream(self.device)
        StreamEvent(self._caller_stream).make_wait(self._stream)  # the weights were copied there
        made: dict[int, Tensor] = {}

        def bring(path: trees.Path, node: Any) -> Any:
            if not isinstance(node, Tensor):
                return node.copy() if trees.is_flat_container(node) else node
            if id(node) not in made:
                target = self.device if node.device == self._primary else node.device
                made[id(node)] = copy_of(node, target, self._context.transfers)
            return made[id(node)]

        with self.on_stream():
            return trees.rebuild(arguments, bring, fresh=True), made

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return backend.using(self._stream)

    def start(self, arguments: Arguments, positional: int, within: _Scope = contextlib.nullcontext) -> None:
        """Call the replica on its thread, inside the context that ``within`` makes there."""
        self._stopping = False
        self._handed = [as_call(arguments, positional)]
        self._job = self._worker.submit(contextvars.copy_context().run, self._run, _caller_modes(self.device), within)

    def _run(self, modes: _Scope, within: _Scope) -> None:
        (args, kwargs), root, completed = self._handed.pop(), self.modules[""], False
        with within(), modes(), self.on_stream():
            started = StreamEvent(self._stream, timed=True)
            try:
                self.executor.begin(root, args, kwargs)
                self._handed.append(root(*args, **kwargs))
                completed = True
            finally:
                self.executor.end(completed)
                self.busy = started, StreamEvent(self._stream, timed=True)

    def stop(self) -> None:
        self._stopping = True

    def finish(self) -> tuple[Any, BaseException | None]:
        """Wait for the worker. Returns its output or its error."""
        job = self._job
        if job is None:
            return None, None
        error = job.exception()
        StreamEvent(self._stream).make_wait(self._caller_stream)
        if error:
            traceback.clear_frames(error.__traceback__)  # they hold its activations, in a cycle with the job
        output, self._handed, self._job = None if error else self._handed[0], [], None
        return output, error

    def recover(self) -> None:
        """After an interrupt, which may have come between starting a job and recording it."""
        self.stop()
        self._worker.submit(lambda: None).result()
        self._handed, self._job, self._cramped = [], None, False
        backend.synchronize(self.device)
        self.forget_source()

    def send(self, output: Any) -> Any:
        move = self._context.transfers.move
        with self.on_stream():
            return trees.map_tensors(output, lambda t: move(t, self._primary) if t.device == self.device else t)

    def close(self) -> None:
        self.stop()
        self.finish()
        self._worker.shutdown()
        self._hooks.remove()
        self._bind_copies(False)
        self.executor.close()
        self.forget_source()
        self._updated, self._slots = [], {}
        vars(self).pop("state", None)
        for twin in self.tree.of.values():
            vars(twin).clear()


def _refuse_shared_write() -> None:
    raise SharedWrite


def _caller_modes(device: torch.device) -> _Scope:
    """These belong to a thread, and a new one starts with none of them."""
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    kinds = {"cpu", device.type, *(name.partition(":")[0] for name in itertools.islice(backend.accelerators(), 1))}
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
