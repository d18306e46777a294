"""A replica, and the long-lived thread that calls it."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn

from ....devices import backend
from ....devices.backend import StreamEvent
from ....devices.transfer import TransferEngine
from ....errors import HookParallelError, Stopped, summary
from ....model import formats
from ....model.changes import ModelState
from ....model.clone import HOOK_FLAGS, HOOK_TABLES, Clone
from ....model.index import TensorIndex
from ....sharding.gradients import refuse_backward
from ....utils import trees
from ....utils.arguments import Arguments, as_call, by_name
from ....utils.torch_compat import graph_position
from ...executor import Executor
from ...registration import Hooks, Services, is_inner, ours

_Build = Callable[[Mapping[str, nn.Module]], Executor]  # given a rank's own modules, by path
Scope = Callable[[], contextlib.AbstractContextManager[Any]]


def _copy_of(value: Any, device: torch.device, transfers: TransferEngine) -> Any:
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        return value.to(device, copy=True)
    return transfers.move(value, device) if type(value) is Tensor else formats.copied_to(value, device, transfers)


def _strided(value: Any) -> list[Tensor]:
    return [formats.bare(tensor) for tensor in formats.inner_tensors(value) if tensor.layout is torch.strided]


class SharedWrite(Stopped):
    """A rank was about to edit a weight that the others stream, and has stopped."""


class ReplicaTree(Clone):
    """A clone whose modules have the user's hooks, and keep the hooks of their own rank."""

    def _fill(self, module: nn.Module, twin: dict[str, Any]) -> None:
        super()._fill(module, twin)
        for table in HOOK_TABLES:
            if twin[table] or vars(module)[table]:
                self._fill_hooks(module, twin, table)

    def _fill_hooks(self, module: nn.Module, twin: dict[str, Any], table: str) -> None:
        """Give a twin the user's hooks, in the model's order. Those on the root see the whole call instead."""
        own = [(key, hook) for key, hook in twin[table].items() if ours(hook)]
        hooks = []
        for key, hook in vars(module)[table].items():
            if not ours(hook):
                if module is not self._root or not own:
                    hooks.append((key, self._reflect_code(hook)))
            elif alike := [item for item in own if is_inner(item[1]) == is_inner(hook) and item not in hooks]:
                hooks.append(alike[0])
        twin[table].clear()
        twin[table].update([*hooks, *own])
        for flags in HOOK_FLAGS:
            twin[flags].update(vars(module)[flags])


class _Extra:
    """A tensor that the model got since it was placed, and the replica's copy of it."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self._source = source
        self._copy = copy
        self._versions = formats.version(source), formats.version(copy)

    def refresh(self, transfers: TransferEngine) -> None:
        versions = formats.version(self._source), formats.version(self._copy)
        if versions != self._versions or not formats.goes_by_version(self._source):
            transfers.overwrite(self._source, self._copy)
            self._versions = versions[0], formats.version(self._copy)


class Replica:
    """A second module tree over copies of the weights on another card. ``follow`` makes it what the model is now."""

    state: ModelState  # of its own module tree, as ``follow`` left it

    def __init__(self, tensor_index: TensorIndex, build: _Build, primary: torch.device, services: Services) -> None:
        self._primary = primary
        self._transfers = services.transfers
        self.tree = ReplicaTree(tensor_index.modules[""])
        self.modules = {path: self.tree.of[module] for path, module in tensor_index.modules.items()}
        self.executor = build(self.modules)
        self.device = self.executor.root.device
        self._weights = self.executor.weights
        self._weights.on_shared_write = _refuse_shared_write
        self.busy: tuple[StreamEvent, StreamEvent] | None = None  # in its last call
        self._hooks = Hooks(services.owner)
        for hooked in self.executor.hooked.values():
            self._hooks.around(hooked.module, hooked.path, self._enter, self._leave)
        self._caller_stream = backend.current_stream(self.device)
        self._worker = backend.worker(self.device, f"worker on {self.device}")
        # The card's default stream, which a new thread starts on. Kernels such as SageAttention's launch on no other.
        self._stream = self._worker.submit(backend.current_stream, self.device).result()
        self._job: Future[None] | None = None
        self._handed: list[Any] = []  # arguments, then the output: the pool would hold them a moment past the call
        self._stopping = False
        self._watches = False
        self._slots = tensor_index.slots_by_route()
        self._source: ModelState | None = None  # the model's state that the twins were made from
        self._extras: list[_Extra] = []

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stopping:
            raise Stopped
        return self.executor.enter(module, args, kwargs)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self.executor.leave(module, output)

    def forget_source(self) -> None:
        self._source = None
        self._extras = []

    def follow(self, model: ModelState, watches: bool) -> None:
        """Become what the model is now. Nothing of the replica's own earlier calls is kept, so it cannot drift."""
        # Its last result may still be read on its own stream.
        StreamEvent(self._stream).make_wait(backend.current_stream(self.device))
        unchanged = self._source is model and self._watches == watches and self.state.is_current()
        if unchanged and not self._weights.copies_were_edited:
            for extra in self._extras:
                extra.refresh(self._transfers)
        else:
            self._rebuild(model, watches)
        self._weights.refresh_copies()

    def _rebuild(self, model: ModelState, watches: bool) -> None:
        self.forget_source()
        self._weights.unbind_copies()
        self.tree.follow()
        extras = {path: value for path, value in model.tensors.items() if self._needs_own(path, value)}
        made: dict[int, Any] = {}
        for path, value in extras.items():
            if id(value) not in made:
                made[id(value)] = self._own_copy(value)
                self._extras += map(_Extra, _strided(value), _strided(made[id(value)]))
            trees.put_at(vars(self.tree.of[model.modules[path[0]]]), path[1:], made[id(value)])
        self._weights.bind_copies(watches)
        self.state = ModelState(self.modules[""])
        self._watches = watches
        self._source = model

    def _needs_own(self, path: trees.Path, value: Any) -> bool:
        """Whether the replica must copy this value itself. Placed weights get their copies from the rank's groups."""
        return path not in self._slots or self._slots[path].weight.value is not value

    def _own_copy(self, value: Any) -> Any:
        in_ram = formats.inner_tensors(value)[0].is_cpu and self._primary != backend.CPU
        stays_in_ram = in_ram and not isinstance(value, nn.Parameter)
        return _copy_of(value, backend.CPU if stays_in_ram else self.device, self._transfers)

    def receive(self, arguments: Arguments) -> tuple[Arguments, dict[int, Tensor]]:
        """Copy the arguments to this card. Returns them, and each tensor's copy by the id of the original.

        The caller's thread makes them before it starts computing, or they would queue behind its work.
        """
        self._caller_stream = backend.current_stream(self.device)
        StreamEvent(self._caller_stream).make_wait(self._stream)  # the weights were copied there

        def bring(tensor: Tensor) -> Tensor:
            return _copy_of(tensor, self.device if tensor.device == self._primary else tensor.device, self._transfers)

        with self.on_stream():
            return trees.deep_copy(arguments, bring)

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return backend.using(self._stream)

    def start(self, arguments: Arguments, positional: int, within: Scope = contextlib.nullcontext) -> None:
        """Call the replica on its thread, inside the context that ``within`` makes there."""
        self._stopping = False
        self._handed = [as_call(arguments, positional)]
        self._job = self._worker.submit(contextvars.copy_context().run, self._run, _caller_modes(self.device), within)

    def _run(self, modes: Scope, within: Scope) -> None:
        args, kwargs = self._handed.pop()
        root = self.modules[""]
        completed = False
        with within(), modes(), self.on_stream():
            started = StreamEvent(self._stream, timed=True)
            position = graph_position()
            try:
                # Its thread always cleans up after itself, so its call counts as running until then.
                self.executor.begin(root, by_name(root, args, kwargs), lambda: True, self._watches)
                self._handed.append(root(*args, **kwargs))
                completed = True
                refuse_backward(self._handed[-1], position)  # positions in the graph count for each thread
            finally:
                self.executor.end(completed)
                self.busy = started, StreamEvent(self._stream, timed=True)

    def stop(self) -> None:
        self._stopping = True

    def wait(self) -> None:
        if self._job:
            self._job.exception()

    def finish(self) -> tuple[Any, BaseException | None]:
        """Wait for the worker. Returns its output or its error."""
        job = self._job
        if job is None:
            return None, None
        error = job.exception()
        StreamEvent(self._stream).make_wait(self._caller_stream)
        if error:
            traceback.clear_frames(error.__traceback__)  # they hold its activations, in a cycle with the job
        output = None if error else self._handed[0]
        self._handed = []
        self._job = None
        return output, error

    def recover(self) -> None:
        """Stop and empty the worker after an interrupt, which may have come between starting a job and recording it."""
        self.stop()
        self._worker.submit(lambda: None).result()
        self._handed = []
        self._job = None
        backend.synchronize(self.device)
        self.forget_source()

    def send(self, output: Any) -> Any:
        move = self._transfers.move
        with self.on_stream():
            return trees.map_tensors(output, lambda t: move(t, self._primary) if t.device == self.device else t)

    def close(self) -> None:
        self.stop()
        self.finish()
        self._worker.shutdown()
        self._hooks.remove()
        self.executor.close()
        self.forget_source()
        self._slots = {}
        vars(self).pop("state", None)
        for twin in self.tree.of.values():
            vars(twin).clear()


def _refuse_shared_write() -> None:
    raise SharedWrite


def _caller_modes(device: torch.device) -> Scope:
    """Capture the caller's inference, gradient and autocast modes for a worker, since a new thread starts with none."""
    inference = torch.is_inference_mode_enabled()
    gradients = torch.is_grad_enabled()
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
    """Return an error that names the device, and that a handler for the original's class still catches."""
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
