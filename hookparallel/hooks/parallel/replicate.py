"""A replica: its module tree, and the long-lived thread that calls it.

The tree is made without constructors: the model's classes and tensors, and a copy of all else.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import itertools
import traceback
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn

from ...devices import backend
from ...devices.backend import StreamEvent
from ...devices.transfer import TransferEngine
from ...errors import HookParallelError, Stopped, summary
from ...model import formats
from ...model.index import MODULE_FIELDS, TensorIndex
from ...utils import torch_compat, trees
from ...utils.arguments import Arguments, as_call, by_name
from ...utils.torch_compat import graph_position
from ..backward import refuse_backward
from ..executor import Executor
from ..registration import Hooks, Services, is_inner, ours
from .verify.state import HOOK_FLAGS, HOOK_TABLES, ModelState, is_generator, plain_tensors
from .verify.trial import copy_of

_Build = Callable[[Mapping[str, nn.Module]], Executor]  # given a rank's own modules, by path
Scope = Callable[[], contextlib.AbstractContextManager[Any]]


def can_reflect(forward: Any) -> bool:
    """Whether a replaced forward can be given a twin. A closure would go on using the model's own module."""
    is_bound = isinstance(forward, types.MethodType) and isinstance(forward.__self__, nn.Module)
    wraps_a_module = isinstance(getattr(forward, "__wrapped__", None), nn.Module)
    return is_bound or wraps_a_module or isinstance(forward, functools.partial) or _is_compiled(forward)


def _is_compiled(node: Any) -> bool:
    return isinstance(node, types.FunctionType) and torch_compat.original_of(node) is not None


class ReplicaTree:
    """A twin of each module. ``torch.nn.parallel.replicate`` would copy the weights, and keep methods bound to the
    original."""

    def __init__(self, model: nn.Module) -> None:
        self._root = model
        self.of: dict[nn.Module, nn.Module] = {}  # each module's twin
        self._copies: dict[int, Any] = {}  # by the id of the original, so that what the model shares stays shared
        self._compiled: dict[Any, Any] = {}
        self.follow()

    def follow(self) -> None:
        """Make every twin anew from its module, so that nothing of an earlier call is left. Twins keep our hooks."""
        modules = list(self._root.modules())
        for module in modules:
            if module not in self.of:
                self.of[module] = object.__new__(type(module))
            elif type(self.of[module]) is not type(module):
                self.of[module].__class__ = type(module)
        try:
            for module in modules:
                self._fill(module, vars(self.of[module]))
        finally:
            self._copies = {}

    def _fill(self, module: nn.Module, twin: dict[str, Any]) -> None:
        fields = dict(vars(module))
        # A replaced forward comes last, since it refers to what the other attributes hold.
        for name in sorted(fields, key="forward".__eq__):
            if name not in MODULE_FIELDS or name in ("_modules", "_compiled_call_impl"):
                fields[name] = self._reflect(fields[name])
            elif name in ("_parameters", "_buffers") or name not in twin:
                fields[name] = OrderedDict() if name in HOOK_TABLES else copy.copy(fields[name])
            elif name != "training":
                fields[name] = twin[name]
        for name in twin.keys() - fields.keys():
            del twin[name]
        twin.update(fields)
        for table in HOOK_TABLES:
            if twin[table] or vars(module)[table]:
                self._fill_hooks(module, twin, table)

    def _fill_hooks(self, module: nn.Module, twin: dict[str, Any], table: str) -> None:
        """The user's hooks run on each replica, in the model's order. Those on the root see the whole call instead."""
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

    def _reflect(self, node: Any, depth: int = 0) -> Any:
        kind = trees.kind_of(type(node))
        if kind is trees.TENSOR or isinstance(node, (int, float, str, types.NoneType)):
            return node
        if id(node) in self._copies:
            return self._copies[id(node)]
        if trees.is_flat_container(node):
            return self._copies.setdefault(id(node), node.copy())
        if kind is trees.OPAQUE or formats.is_weight(node) or trees.is_service(node) or is_generator(node):
            return self._reflect_code(node)
        trees.check_depth(depth)
        if kind is trees.TUPLE:
            items = [self._reflect(item, depth + 1) for item in node]
            return node if all(new is old for new, old in zip(items, node)) else trees.tuple_like(node, items)
        duplicate = self._copies[id(node)] = trees.remade(node, {})
        for key, child in trees.children(node):
            if (new := self._reflect(child, depth + 1)) is not child:
                trees.put(duplicate, key, new)
        return duplicate

    def _counterpart(self, node: Any) -> Any:
        """The twin of a module, or the copy of something that the model holds. Anything else is shared."""
        return self.of.get(node, node) if isinstance(node, nn.Module) else self._copies.get(id(node), node)

    def _reflect_code(self, node: Any) -> Any:
        if isinstance(node, types.MethodType):
            return types.MethodType(node.__func__, self._counterpart(node.__self__))
        if isinstance(node, functools.partial):
            function = self._reflect_closure(self._reflect_code(node.func))
            keywords = {name: self._reflect_code(value) for name, value in node.keywords.items()}
            reflected = functools.partial(function, *map(self._reflect_code, node.args), **keywords)
            vars(reflected).update(vars(node))
            return reflected
        if _is_compiled(node):
            if node not in self._compiled:
                # Compiled code is bound to the module that it was made for.
                original = self._reflect_code(torch_compat.original_of(node))
                self._compiled[node] = torch_compat.compile_like(node, original)
            return self._compiled[node]
        if isinstance(node, types.FunctionType) and isinstance(inner := getattr(node, "__wrapped__", None), nn.Module):
            return self._counterpart(inner).__call__
        return self._counterpart(node)

    def _reflect_closure(self, function: Any) -> Any:
        """diffusers chains its hooks through closures over objects that the module also holds."""
        if not isinstance(function, types.FunctionType) or not function.__closure__:
            return function
        cells = []
        for cell in function.__closure__:
            counterpart = self._counterpart(trees.contents_of(cell))
            cells.append(cell if counterpart is trees.contents_of(cell) else types.CellType(counterpart))
        twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin


class SharedWrite(Stopped):
    """A rank was about to edit a weight that the others stream, and has stopped."""


class Finished(Stopped):
    """A rank has done its part of a call, and the rest is the first rank's."""


class _Extra:
    """A tensor that the model got since it was placed, and the replica's copy of it."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self._source, self._copy = source, copy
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
        self._primary, self._transfers = primary, services.transfers
        self.tree = ReplicaTree(tensor_index.modules[""])
        self.modules = {path: self.tree.of[module] for path, module in tensor_index.modules.items()}
        self.executor = build(self.modules)
        self.device, self._weights = self.executor.root.device, self.executor.weights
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
        self._cramped = False  # inside ``making_room``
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

    @contextlib.contextmanager
    def making_room(self) -> Iterator[None]:
        """Hold one block's weights at a time, to run a batch larger than this card was planned for."""
        backend.synchronize(self.device)  # the worker's stream may still be reading the copies that are freed here
        self.forget_source()
        self._weights.unbind_copies(free=True)
        for prefetcher in self._weights.prefetchers.values():
            prefetcher.keep_at_most(0, may_grow=False)
        self._cramped = True
        try:
            yield
        finally:
            self._cramped = False
            self.forget_source()  # the next call brings the copies back
            backend.synchronize(self.device)

    def forget_source(self) -> None:
        self._source, self._extras = None, []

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
        self.state.mark()

    def _rebuild(self, model: ModelState, watches: bool) -> None:
        self.forget_source()
        self._weights.unbind_copies(free=self._cramped)
        self.tree.follow()
        root, streamed = self.modules[""], model.streamed
        extras = {path: value for path, value in model.tensors.items() if self._needs_own(model, path, value)}
        made: dict[int, Any] = {}
        for path, value in extras.items():
            if id(value) not in made:
                made[id(value)] = self._own_copy(value)
                self._extras += map(_Extra, plain_tensors(value), plain_tensors(made[id(value)]))
            trees.put_at(vars(self.tree.of[model.modules[path[0]]]), path[1:], made[id(value)])
        if not self._cramped:
            self._weights.bind_copies(watches)
        self.state, self._watches, self._source = ModelState(root, streamed), watches, model

    def _needs_own(self, model: ModelState, path: trees.Path, value: Any) -> bool:
        """The placed weights get their copies from the rank's groups."""
        return path not in self._slots or self._slots[path].weight.value is not value

    def _own_copy(self, value: Any) -> Any:
        in_ram = formats.inner_tensors(value)[0].is_cpu and self._primary != backend.CPU
        stays_in_ram = in_ram and not isinstance(value, nn.Parameter)
        return copy_of(value, backend.CPU if stays_in_ram else self.device, self._transfers)

    def receive(self, arguments: Arguments) -> tuple[Arguments, dict[int, Tensor]]:
        """Copies of the arguments here, and each tensor's copy by the id of the original.

        The caller's thread makes them before it starts computing, or they would queue behind its work.
        """
        self._caller_stream = backend.current_stream(self.device)
        StreamEvent(self._caller_stream).make_wait(self._stream)  # the weights were copied there

        def bring(tensor: Tensor) -> Tensor:
            return copy_of(tensor, self.device if tensor.device == self._primary else tensor.device, self._transfers)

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
        (args, kwargs), root, completed = self._handed.pop(), self.modules[""], False
        with within(), modes(), self.on_stream():
            started, position = StreamEvent(self._stream, timed=True), graph_position()
            try:
                # Its thread always cleans up after itself, so its call counts as running until then.
                self.executor.begin(root, by_name(root, args, kwargs), lambda: True, self._watches)
                self._handed.append(root(*args, **kwargs))
                completed = True
                refuse_backward(self._handed[-1], position)  # positions in the graph count for each thread
            except Finished:
                self._handed.append(None)
                completed = True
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
