"""The starting point of a call: enough to tell what the call did, and to undo it."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ....devices.transfer import TransferEngine, same_bytes
from ....model import formats
from ....utils.trees import Path
from .state import ModelState, State, plain_tensors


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
