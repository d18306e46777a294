"""Running the model or a replica once more inside a call, to see what it does, and undoing that."""

from __future__ import annotations

import functools
import numbers
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ....devices import backend
from ....devices.backend import CPU
from ....devices.headroom import Headroom
from ....devices.transfer import TransferEngine, same_bytes
from ....model import formats
from ....model.formats import storages_of
from ....utils import torch_compat, trees
from ....utils.arguments import Arguments
from ....utils.fqn import display_name
from ....utils.trees import Path, Snapshot, Table, tables_in
from ...registration import ours
from .state import CODE, HOOK_TABLES, ModelState, State, display, held_by, plain_tensors

_DEPTH = 4


class HookState:
    """Watches the hooks of one module tree for one run, after which the tree's state must be restored, or ``unwatch``.

    Every rank runs the same objects for the user's own hooks, and so does every trial.
    A hook that returns nothing only looks on, and may count what it likes. One that returns a value steers the
    result: what it holds is put back, and it must not count, since each card's share would advance the count.
    """

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._steering: dict[int, _Held] = {}
        self._replaced: list[tuple[dict[int, Any], int, Any]] = []
        for path, module in state.modules.items():
            for table in (vars(module)[name] for name in HOOK_TABLES):
                for key, hook in list(table.items()):
                    if not ours(hook):
                        self._replaced.append((table, key, hook))
                        table[key] = self._watched(hook, _Held(path, list(self._below(hook, _DEPTH))))

    def _watched(self, hook: Any, held: _Held) -> Any:
        if not held.nodes:
            return hook

        @functools.wraps(hook, updated=())
        def watched(*args: Any) -> Any:
            result = hook(*args)
            if result is not None:
                self._steering[id(held)] = held
            return result

        return watched

    def _below(self, node: Any, depth: int) -> Iterator[Any]:
        """The cells and containers that are not part of the model's own state."""
        if not depth or isinstance(node, nn.Module) or self._state.holds(node) or trees.is_service(node):
            return
        if isinstance(node, types.FunctionType):
            yield from node.__closure__ or ()
        yield from tables_in(node)
        for child in held_by(node) if isinstance(node, CODE) else [child for _, child in trees.children(node)]:
            yield from self._below(child, depth - 1)

    def counter(self) -> str | None:
        """The path of a module with a steering hook that has changed a number."""
        return next((held.path for held in self._steering.values() if held.changed_a_number()), None)

    def restore(self) -> None:
        for held in self._steering.values():
            held.restore()

    def unwatch(self) -> None:
        for table, key, hook in self._replaced:
            if key in table:
                table[key] = hook


class _Held:
    def __init__(self, path: str, nodes: list[Any]) -> None:
        self.path, self.nodes = path, nodes
        self._cells = [(node, trees.contents_of(node)) for node in nodes if isinstance(node, types.CellType)]
        self._snapshot = Snapshot(Table(None, node) for node in nodes if not isinstance(node, types.CellType))

    def _assigned_cells(self) -> list[tuple[types.CellType, Any]]:
        return [(cell, before) for cell, before in self._cells if trees.contents_of(cell) is not before]

    def changed_a_number(self) -> bool:
        replaced = [before for _, before in self._assigned_cells()] + self._snapshot.replaced()
        return any(isinstance(value, numbers.Number) for value in replaced)

    def restore(self) -> None:
        self._snapshot.restore()
        for cell, before in self._assigned_cells():
            cell.cell_contents = before


class RandomState:
    """The global generators, those of the computing devices, and the given ones."""

    def __init__(self, computing: Iterable[torch.device], generators: Iterable[Any]) -> None:
        self._sources = list(map(_of_generator, [random, torch.default_generator, *generators]))
        self._sources += [_of_card(device) for device in computing if device.type != "cpu"]
        if numpy := sys.modules.get("numpy.random"):
            self._sources.append(_of_generator(numpy))
        self._saved = [read() for read, _ in self._sources]

    def was_used(self) -> bool:
        return any(_plain(read()) != _plain(saved) for (read, _), saved in zip(self._sources, self._saved))

    def restore(self) -> None:
        for (_, write), saved in zip(self._sources, self._saved):
            write(saved)


_Source = tuple[Callable[[], Any], Callable[[Any], Any]]  # reads and writes a generator's state


def _of_generator(found: Any) -> _Source:
    if hasattr(type(found), "bit_generator"):
        return lambda: found.bit_generator.state, lambda state: setattr(found.bit_generator, "state", state)
    return (found.getstate, found.setstate) if hasattr(found, "getstate") else (found.get_state, found.set_state)


def _of_card(device: torch.device) -> _Source:
    module = torch.get_device_module(device)
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)


def _plain(state: Any) -> Any:
    """A value that ``==`` can compare."""
    if isinstance(state, dict):
        return {key: _plain(part) for key, part in state.items()}
    parts = state if isinstance(state, tuple) else [state]
    return [part.tolist() if hasattr(part, "tolist") else part for part in parts]


class Baseline:
    """Weights are not backed up, nor the arguments in ``large``, nor large buffers unless ``thorough``.

    An edit of those cannot be undone.
    """

    def __init__(
        self,
        model: ModelState,
        arguments: State,
        large: Collection[Path],
        computing: Iterable[torch.device],
        transfers: TransferEngine,
        thorough: bool = True,
    ) -> None:
        self.model, self.arguments, self._large, self._transfers = model, arguments, large, transfers
        model.mark()
        self.random = RandomState(computing, [*model.generators.values(), *arguments.generators.values()])
        state = {path: value for path, value in model.tensors.items() if not model.is_weight(path)}
        self._saved = {path: value for path, value in state.items() if thorough or not formats.goes_by_version(value)}
        self._state = self._back_up(self._saved)
        self._given = self._back_up({p: t for p, t in arguments.tensors.items() if p not in large})

    def _back_up(self, values: dict[Path, Any]) -> list[tuple[Path, Tensor, Tensor]]:
        return [
            (path, tensor, self._transfers.move(tensor, tensor.device))
            for path, value in values.items()
            for tensor in plain_tensors(value)
            if not tensor.is_meta
        ]

    def updated(self) -> set[Path]:
        """The model's buffers and attributes whose bytes differ. Unlike a version, this waits for the device."""
        return {path for path, tensor, backup in self._state if not same_bytes(tensor, backup)}

    def can_undo(self) -> bool:
        return self.can_undo_state() and self.arguments.edited().isdisjoint(self._large)

    def can_undo_state(self) -> bool:
        return self.model.edited() <= self._saved.keys()

    def undo(self) -> None:
        self.undo_state()
        self.random.restore()
        self.arguments.restore()
        self._write_back(self._given)

    def undo_state(self) -> None:
        self.model.restore()
        self._write_back(self._state)

    def _write_back(self, backups: list[tuple[Path, Tensor, Tensor]]) -> None:
        for _, tensor, backup in backups:
            if not same_bytes(tensor, backup):
                self._transfers.overwrite(backup, tensor)


class Unsplittable(Exception):
    """A trial has shown why the call must run whole. The message completes "it was not split, because"."""


@dataclass
class Outcome:
    """All that a trial produced, on the CPU."""

    device: torch.device
    output: Any
    state: dict[Path, Any]  # what it changed in the model
    assigned: dict[Path, Any]  # what it stored in its arguments
    edited: dict[Path, Any]  # the arguments that it edited in place


class _WeightGuard(torch_compat.ThreadDispatchMode):
    """Ends a trial before it writes to a weight. Backing the weights up would take a second copy of the model."""

    supports_higher_order_operators = True

    def __init__(self, weights: dict[torch.UntypedStorage, Path], paging: list[Headroom]) -> None:
        super().__init__()
        self._weights, self._paging = weights, paging
        self.refused: Unsplittable | None = None  # kept, since the model may catch it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for storage in storages_of(trees.tensors(torch_compat.written_arguments(func, args, kwargs))):
            if storage in self._weights:
                self.refused = _edits_a_weight(self._weights[storage])
                raise _edits_a_weight(self._weights[storage])
        try:
            with formats.unhooked():  # a subclass has had its say already, above the dispatcher
                result = func(*args, **kwargs)
        except RuntimeError as error:
            if backend.is_out_of_memory(error) and not isinstance(error, torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(str(error)) from error
            raise
        for headroom in self._paging:
            if headroom.is_overfull_with(result):  # a trial that crawls would take longer than the split saves
                raise torch.OutOfMemoryError(f"{headroom.card} is out of memory, and would spill into RAM.")
        return result


def _edits_a_weight(path: Path) -> Unsplittable:
    return Unsplittable(f"the model edits its weight {display(path)} in this call")


class Trial:
    """A context for one run. ``model`` is the user's, which is put back whichever rank runs."""

    def __init__(self, model: ModelState, computing: list[torch.device], transfers: TransferEngine) -> None:
        self._model, self._computing, self._transfers = model, computing, transfers
        self._paging = [Headroom(card, 0) for card in set(computing) if backend.PAGES_OUT and backend.has_streams(card)]
        self._guards: list[_WeightGuard] = []
        self._weights = dict(model.weight_storages)

    def guard(self, must_fit: bool = True) -> _WeightGuard:
        """For each thread that takes part."""
        self._guards.append(_WeightGuard(self._weights, self._paging if must_fit else []))
        return self._guards[-1]

    def run(
        self,
        state: ModelState,
        device: torch.device,
        arguments: Arguments,
        call: Callable[[], Any],
        only_weights: bool = False,
    ) -> Outcome:
        """``state`` is that of the rank that ``call`` runs, and ``arguments`` are the copies that it is given.

        With ``only_weights``, nothing but an edit of a weight is refused.
        """
        given = State(dict(arguments))
        baselines = [
            Baseline(each, given, given.tensors, self._computing, self._transfers)
            for each in dict.fromkeys([self._model, state])
        ]
        hooks = HookState(state)
        try:
            # Compiled code would skip the guard, and be compiled for shapes that no real call has.
            with torch.compiler.set_stance("force_eager"), torch.no_grad():
                output = call()
            if not only_weights and (hooked := hooks.counter()) is not None:
                raise Unsplittable(f"a hook on {display_name(hooked)} counts its calls, and every card would call it")
            changed = state.assigned() | state.edited() | baselines[-1].updated()
            if weight := next(filter(state.is_weight, changed), None):
                raise _edits_a_weight(weight)
            if not only_weights and baselines[0].random.was_used():
                raise Unsplittable("the model draws random numbers, and each card would draw others")
            assigned, edited = self._on_cpu(given, given.assigned()), self._on_cpu(given, given.edited())
            return Outcome(device, copied(output, self._transfers, CPU), self._on_cpu(state, changed), assigned, edited)
        finally:
            for baseline in baselines:
                baseline.undo()
            hooks.restore()
            self._weights.clear()  # an interrupt may have left a guard on
            self._paging.clear()
            for guard in self._guards:
                if guard.refused:
                    raise guard.refused

    def _on_cpu(self, state: State, paths: set[Path]) -> dict[Path, Any]:
        return {path: copied(state.at(path), self._transfers, CPU) for path in paths}


def copied(value: Any, transfers: TransferEngine, device: torch.device | None = None) -> Any:
    """A copy that shares nothing that a model could edit. Its tensors are on ``device``, or each where it was."""
    return trees.deep_copy(value, lambda tensor: copy_of(tensor, device or tensor.device, transfers))[0]


def copy_of(tensor: Any, device: torch.device, transfers: TransferEngine) -> Any:
    if isinstance(tensor, Tensor) and tensor.layout is not torch.strided:
        return tensor.to(device, copy=True)
    return transfers.move(tensor, device) if type(tensor) is Tensor else formats.copied_to(tensor, device, transfers)
