"""Taking any weight apart into plain tensors, and putting it together again over other memory.

Three kinds are known without being named: plain tensors, subclasses with ``__tensor_flatten__``, and subclasses that
hold their own bytes and keep the rest in attributes. Anything else is described with ``register_format``.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ..devices.transfer import TransferEngine
from ..errors import HookParallelError, quoted
from ..utils import torch_compat, trees
from ..utils.torch_compat import alias, set_data


def memory_of(value: Any) -> list[Tensor]:
    """Return the plain tensors that hold a weight's values and scales."""
    return [bare(tensor) for tensor in inner_tensors(value)]


def storages_of(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    found = []
    for tensor in tensors:
        if type(tensor) is not Tensor:
            found += [inner.untyped_storage() for inner in inner_tensors(tensor) if inner.layout is torch.strided]
        elif tensor.layout is torch.strided and not torch_compat.is_sharded(tensor):
            found.append(tensor.untyped_storage())
    return found


def addresses(tensors: list[Tensor]) -> list[int]:
    with unhooked():
        return list(map(Tensor.data_ptr, tensors))


def geometries(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    """Return each tensor's address, shape, strides and dtype, which tell it from a transpose or a first part."""
    with unhooked():
        return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def devices_of(tensors: list[Tensor]) -> list[torch.device]:
    with unhooked():
        return [tensor.device for tensor in tensors]


_Format = tuple[Callable[[Any], Sequence[Tensor]], Callable[[Any, Sequence[Tensor]], Any]]

_SMALL_BUFFER = 64 << 10
_registered: dict[type, _Format] = {}

unhooked = torch_compat.without_subclass_functions  # subclasses must not reinterpret what is done to their bytes


def register_format(
    cls: type, *, tensors: Callable[[Any], Sequence[Tensor]], rebuild: Callable[[Any, Sequence[Tensor]], Any]
) -> None:
    """Describe a weight class whose tensors cannot be found by looking, so that they are placed together.

    Args:
        cls: The class.
        tensors: Given a weight, lists its payload and its scales.
        rebuild: Given a weight and such a list, returns a weight like it over those tensors, without copying them.
    """
    if not (isinstance(cls, type) and callable(tensors) and callable(rebuild)) or cls in (Tensor, nn.Parameter):
        raise HookParallelError(f"register_format takes your own weight class and two functions; got {quoted(cls)}.")
    _registered[cls] = tensors, rebuild


def _place_of(tensor: Any) -> tuple[Any, ...]:
    """Return where and how a tensor lies, without asking for its address, which a split call takes for a write."""
    with torch_compat.without_functions():
        return (
            tensor.untyped_storage(),
            tensor.storage_offset() * tensor.itemsize,
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
        )


class _Watched:
    """A weight whose ``.data`` shares its version counter, so that no edit goes unseen."""

    __slots__ = ()

    @property
    def data(self) -> Tensor:
        return Tensor.detach(self)  # type: ignore[arg-type]

    @data.setter
    def data(self, value: Tensor) -> None:
        before = _place_of(self)
        set_data(self, value)
        after = _place_of(self)
        if after != before and after[:2] == before[:2]:  # any other change shows in the address
            torch.autograd.graph.increment_version(self)  # type: ignore[arg-type]

    def to(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Convert as usual, but stay in RAM under ``Module.to``: loaders call it, and the model may not fit."""
        if torch_compat.is_converting_a_module() and self.is_cpu and args[0] is not None and args[0].type != "meta":
            if isinstance(self, nn.Parameter):
                self.__class__ = SentToRam if args[0].type == "cpu" else WatchedParameter
            args = (None, *args[1:])
        return Tensor.to(self, *args, **kwargs)

    def cuda(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self if torch_compat.is_converting_a_module() and self.is_cpu else Tensor.cuda(self, *args, **kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        plain: Tensor = torch_compat.make_subclass(_UNWATCHED[type(self)], Tensor.detach(self), self.requires_grad)
        vars(plain).update(vars(self))
        return copy.deepcopy(plain, memo)

    def detach(self: Any) -> Tensor:
        plain = Tensor.detach(self)
        # nn.Parameter(weight) refuses a subclass whose detach() gives another class. Everyone else wants a plain one.
        if torch_compat.is_wrapping_a_parameter():
            plain.__class__ = type(self)
        return plain


class WatchedParameter(_Watched, nn.Parameter):
    pass


class SentToRam(WatchedParameter):
    """A watched parameter that was in RAM already when its module was moved there, which nothing else shows."""


class WatchedTensor(_Watched, Tensor):
    """A watched buffer or attribute."""

    __torch_function__ = torch_compat.no_torch_function  # type: ignore[assignment]


_WATCHED: dict[type, type] = {nn.Parameter: WatchedParameter, Tensor: WatchedTensor}
_UNWATCHED: dict[type, type] = {WatchedParameter: nn.Parameter, SentToRam: nn.Parameter, WatchedTensor: Tensor}


def watch(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = _WATCHED.get(type(tensor), type(tensor))


def unwatch(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = _UNWATCHED.get(type(tensor), type(tensor))


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def goes_by_version(value: Any) -> bool:
    """Whether a buffer is too large to copy at every call. Small ones are updated in ways that no version shows."""
    return is_plain(value) and value.nbytes > _SMALL_BUFFER and not value.is_inference()


def total_version(tensors: Sequence[Tensor]) -> int:
    """Return a number that changes when any of the tensors is edited in place."""
    return sum([tensor._version for tensor in tensors])


def point_at(inner_tensors: Sequence[Tensor], memory: Sequence[Tensor]) -> None:
    """Give each inner tensor other memory. It keeps its identity, class and version counter."""
    with unhooked(), torch_compat.without_subclass_dispatch():
        for inner_tensor, tensor in zip(inner_tensors, memory):
            set_data(inner_tensor, tensor)


def _format_of(value: object) -> _Format | None:
    return next((_registered[cls] for cls in type(value).__mro__ if cls in _registered), None) if _registered else None


def is_weight(value: object) -> bool:
    return isinstance(value, Tensor) or _format_of(value) is not None


def is_plain(value: object) -> bool:
    return type(value) in _WATCHED or type(value) in _UNWATCHED


def is_wrapper(value: object) -> bool:
    """Whether its memory is all in other tensors."""
    return not is_plain(value) and (_format_of(value) is not None or hasattr(value, "__tensor_flatten__"))


def named_inner_tensors(value: Any) -> list[tuple[str, Tensor]]:
    """Return the tensor objects that hold a weight's memory, each with its name inside the weight."""
    inner: list[tuple[str, Any]]
    if is_plain(value) and (not vars(value) or torch_compat.is_sharded(value)):
        return [("", value)]
    if found := _format_of(value):
        inner = [(str(index), tensor) for index, tensor in enumerate(found[0](value))]
    elif is_wrapper(value):
        inner = [(name, getattr(value, name)) for name in value.__tensor_flatten__()[0]]
    else:
        held = [
            (trees.dotted(path), t) for path, t in trees.walk(vars(value)) if isinstance(t, Tensor) and t is not value
        ]
        return [("", value), *((name, tensor) for name, tensor in held if not is_wrapper(tensor))]
    return [
        (f"{name}.{deeper}".rstrip("."), inner_tensor)
        for name, tensor in inner
        for deeper, inner_tensor in ([("", value)] if tensor is value else named_inner_tensors(tensor))
    ]


def inner_tensors(value: Any) -> list[Tensor]:
    if type(value) in _WATCHED and not value.__dict__:
        return [value]
    return [tensor for _, tensor in named_inner_tensors(value)]


def bare(inner_tensor: Tensor) -> Tensor:
    """Return a plain tensor over the same memory, with the same version counter."""
    if type(inner_tensor) in _WATCHED and inner_tensor.is_inference() == torch.is_inference_mode_enabled():
        return inner_tensor.detach()
    with unhooked(), torch.inference_mode(inner_tensor.is_inference()):
        return Tensor.detach(inner_tensor)


def with_memory(value: Any, memory: Sequence[Tensor], *, versioned: bool = False) -> Any:
    """Return a weight like ``value`` over other memory, given in the order of its inner tensors.

    It requires gradients and is an inference tensor if ``value`` does and is: kernel choice and torch.compile's
    guards both depend on that.
    """
    return _rebuild(value, iter(memory), versioned)


def _rebuild(value: Any, memory: Iterator[Tensor], versioned: bool) -> Any:
    inference = isinstance(value, Tensor) and value.is_inference() and not versioned
    with torch.inference_mode(inference), torch.no_grad():
        if found := _format_of(value):
            inner = [alias(next(memory)) if t is value else _rebuild(t, memory, versioned) for t in found[0](value)]
            rebuilt = found[1](value, inner)
        elif is_wrapper(value):
            names, context = value.__tensor_flatten__()
            named = {name: _rebuild(getattr(value, name), memory, versioned) for name in names}
            rebuilt = type(value).__tensor_unflatten__(named, context, value.size(), value.stride())
        else:
            return _rebuild_packed(value, memory, versioned)
        if isinstance(value, Tensor):
            for name, held in vars(value).items():
                if not isinstance(held, Tensor):
                    rebuilt.__dict__.setdefault(name, held)
            if rebuilt.requires_grad != value.requires_grad:
                with unhooked():
                    rebuilt.requires_grad_(value.requires_grad)
        return rebuilt


def _rebuild_packed(value: Tensor, memory: Iterator[Tensor], versioned: bool) -> Tensor:
    """Rebuild a tensor that holds its own bytes, and those in its attributes, over other memory."""
    cls = _UNWATCHED.get(type(value), type(value))
    with unhooked():
        rebuilt: Tensor = torch_compat.make_subclass(cls, alias(next(memory)), value.requires_grad)

    def replace(held: Tensor) -> Tensor:
        if held is value or is_wrapper(held):
            return rebuilt if held is value else held
        with torch.inference_mode(held.is_inference() and not versioned), unhooked():
            return torch_compat.make_subclass(type(held), alias(next(memory)), held.requires_grad)

    if vars(value):
        vars(rebuilt).update(trees.map_tensors(vars(value), replace))
    return rebuilt


def in_mode(value: Tensor, inference: bool) -> Tensor:
    """Return a plain weight over the same memory, in inference mode or outside it, where alone it has a version."""
    with torch.inference_mode(inference):
        return _rebuild_packed(value, iter([bare(value)]), not inference)


def become(value: Tensor, rebuilt: Tensor, *, watched: bool = False) -> Tensor:
    """Give ``value`` the memory of ``rebuilt``, keeping its identity, and return it.

    Assigning ``.data`` cannot cross to or from meta or inference mode. A swap can, but is refused for a tensor
    with views or weak references; a meta tensor is then replaced instead.
    """
    if watched:
        watch([rebuilt])
    crosses = value.is_meta != rebuilt.is_meta or value.is_inference() != rebuilt.is_inference()
    if not crosses and is_plain(value):
        value.__class__ = type(rebuilt)
    if crosses or type(value) is not type(rebuilt):
        try:
            torch.utils.swap_tensors(value, rebuilt)
            return value
        except RuntimeError:
            if crosses:
                return rebuilt
    with torch.inference_mode(value.is_inference()), unhooked(), torch_compat.without_subclass_dispatch():
        try:
            set_data(value, rebuilt)
        except RuntimeError:
            if value._base is None:
                raise
            return rebuilt  # autograd refuses to touch a view that was made under no_grad, once its base is edited
        grad = value.grad if value._base is None and value.is_leaf else None
        if grad is not None and grad.device != rebuilt.device:
            set_data(grad, grad.to(rebuilt.device))
    if not is_plain(value) or vars(value):
        stale = [name for name, held in vars(value).items() if isinstance(held, Tensor) and name not in vars(rebuilt)]
        for name in stale:
            del vars(value)[name]
        vars(value).update({name: value if held is rebuilt else held for name, held in vars(rebuilt).items()})
    return value


def is_watched(value: object) -> bool:
    return type(value) in _UNWATCHED


def copied_to(value: Any, device: torch.device, transfers: TransferEngine) -> Any:
    return moved(value, lambda tensor: transfers.move(tensor, device))


def moved(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    """Return a weight like ``value`` whose every tensor went through ``move``."""
    return with_memory(value, [move(tensor) for tensor in memory_of(value)])
