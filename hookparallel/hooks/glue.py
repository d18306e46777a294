"""Making a parent's own code work between blocks: each operation's operands are brought to one device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import backend
from ..utils import torch_compat, trees
from .activations import ActivationCache
from .modes import HookMode
from .registration import Services

_TRANSFERS = frozenset({"to", "type_as", "copy_", "cuda", "xpu"})
_CROSS_DEVICE = _TRANSFERS | {"__set__", "view_as", "reshape_as", "expand_as", "is_same_size", "is_set_to"}
_TAKE_CPU_LENGTHS = frozenset({"_pack_padded_sequence", "_pad_packed_sequence", "tensor_split", "lstm", "gru"})

_AUGMENTED = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "div", "mod", "pow", "and", "or", "xor")
) | {"__setitem__", "__ilshift__", "__irshift__"}


class AlignDevicesMode(HookMode):
    """Brings each operation's operands to one device, while a module above the blocks runs its own code.

    That code may add a residual from another card, for example. ``borrowed`` are the ids of weights that rest on a
    donor. An operation that uses one must not compute there.
    """

    def __init__(
        self,
        is_live: Callable[[], bool],
        cache: ActivationCache,
        services: Services,
        computing: Collection[torch.device],
        borrowed: Collection[int],
        before_write: Callable[[Sequence[Tensor]], None],
    ) -> None:
        super().__init__(is_live)
        self.focus = backend.CPU  # where the latest block ran
        self._cache = cache
        self._transfers = services.transfers
        self._events = services.events
        self._computing = computing
        self._borrowed = borrowed
        self._before_write = before_write

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return function(*args)
        operands = _operands(args, [])
        if kwargs:
            _operands(kwargs.values(), operands)
        written = _written(name, args, kwargs)
        if written and self.is_live():
            self._before_write(written)
        if name in _TRANSFERS and self._transfers.any_staged and self.is_live():
            args = self._staged(name, args, kwargs)
        places = {tensor.device for tensor in operands}
        if len(places) > 1 and name not in _CROSS_DEVICE and self.is_live():
            result = self._aligned(function, name, args, kwargs, operands, written)
        elif isinstance(function, torch_compat.OPERATORS) and operands:
            result = _on_device(operands[0].device, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if (name == "cpu" or (name == "to" and _names_cpu(args[1:], kwargs))) and self.is_live():
            self._cache.never_move(result)
        if written and self._cache.sources and self.is_live():
            self._cache.write_back(written, surely=True)
        return result

    def _aligned(
        self, function: Any, name: str, args: Any, kwargs: Any, operands: list[Tensor], written: list[Tensor]
    ) -> Any:
        lengths = name in _TAKE_CPU_LENGTHS
        movable = [
            t for t in operands if not (self._cache.stays(t) or (lengths and t.is_cpu and not t.is_floating_point()))
        ]
        target = written[0].device if written else self._target(movable)
        foreign = {id(tensor): tensor for tensor in movable if tensor.device != target}
        for tensor in foreign.values():
            if isinstance(tensor, nn.Parameter):
                self._events.emit("hook_bypassed", once=tensor.device, store=str(tensor.device), device=str(target))
        copies = {key: self._cache.fetch_operand(tensor, target) for key, tensor in foreign.items()}
        args, kwargs = trees.map_tensors((args, kwargs), lambda tensor: copies.get(id(tensor), tensor))
        return _on_device(target, function, args, kwargs)

    def _target(self, operands: list[Tensor]) -> torch.device:
        """Choose an operation's device: a resident weight's, else the latest block's if it has one of the operands."""
        candidates = [t for t in operands if t.device in self._computing and id(t) not in self._borrowed]
        weights = [tensor.device for tensor in candidates if isinstance(tensor, nn.Parameter)]
        if weights or not candidates:
            return weights[0] if weights else self.focus
        return self.focus if any(tensor.device == self.focus for tensor in candidates) else candidates[0].device

    def _staged(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Return the arguments of one of the model's own transfers, with the source in RAM if the link is untrusted."""
        position = 1 if name == "copy_" else 0
        others = [value for index, value in enumerate([*args, *kwargs.values()]) if index != position]
        target = next(
            (v.device if isinstance(v, Tensor) else v for v in others if isinstance(v, (Tensor, torch.device, str))),
            None,
        )
        if len(args) <= position or not isinstance(source := args[position], Tensor):
            return args
        if target is not None and self._transfers.is_direct(source.device, torch.empty(0, device=target).device):
            return args
        if target is None and name == "to":
            return args
        return (*args[:position], source.cpu(), *args[position + 1 :])


def _names_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments say "cpu" in words, as opposed to giving the device of a weight that rests there."""
    return any(type(value) is str and value == "cpu" for value in (*args, *kwargs.values()))


def _operands(values: Any, found: list[Tensor]) -> list[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            _operands(value, found)
    return found


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if kwargs.get("out") is not None:
        return _operands([kwargs["out"]], [])
    name = name.partition(".")[0]
    in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    return _operands(args[:1], []) if in_place and name != "requires_grad_" else []


def _on_device(device: torch.device, function: Any, args: Any, kwargs: Any) -> Any:
    """Call a function with this card current. Other libraries' kernels launch there, wherever their tensors are."""
    if not backend.has_streams(device):
        return function(*args, **kwargs)
    with torch.accelerator.device_index(device.index):
        return function(*args, **kwargs)
