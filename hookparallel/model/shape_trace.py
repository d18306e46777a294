"""Finding out how much memory a call or an operation takes without computing it, from shapes alone."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..devices.meter import Ledger
from ..utils import torch_compat, trees
from . import formats
from .clone import Clone, is_generator
from .packed import PackedWeight

_META = torch.device("meta")
# These libraries' models keep their state in their modules. Anyone else's code may count, draw or write elsewhere.
_KNOWN_CODE = frozenset({"builtins", "collections", "diffusers", "numpy", "peft", "torch", "transformers"})


class Peaks(NamedTuple):
    """The peak bytes of a traced call's activations. Kernels' own are left out, so a real call needs at least this."""

    whole: int
    sliced: int  # what slices cannot shrink: the input of a block, and the keys and values of its attention
    largest: int = 0  # of its tensors
    work: int = 0  # of its convolutions, in operations on floats
    halos: tuple[int, ...] = ()  # for each of those, the bytes that two bands of its picture would exchange
    operations: int = 0


class Untraceable(Exception):
    """The model cannot be traced, since to run its code once more might have side effects."""


class Counting(TorchFunctionMode):
    """Counts a traced call's memory and work. Each function is one kernel, and attention holds no scores."""

    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.sliced = 0
        self.work = self.operations = 0
        self.halos: list[int] = []
        self._given = 0  # the bytes of the largest argument of the latest block

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = (_attention if func is functional.scaled_dot_product_attention else func)(*args, **kwargs)
        made = [tensor for tensor in trees.tensors(result) if tensor.is_meta]
        if func in (functional.conv2d, functional.conv3d) and len(args) > 1:
            self.work += 2 * result.numel() * args[1].shape[1:].numel()
            self.halos += [args[0].nbytes // args[0].shape[-2] * (args[1].shape[-2] - 1)] * (args[1].shape[-2] > 1)
        if made:
            self.operations += 1
            self.ledger.add(formats.storages_of(made), formats.storages_of(trees.tensors([args, kwargs])))
        if func is functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args)) | kwargs
            self.sliced = max(self.sliced, self._given + given["key"].nbytes + given["value"].nbytes)
        return result

    def enter_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        storages = formats.storages_of(trees.tensors([args, kwargs]))
        self._given = max((storage.nbytes() for storage in storages), default=0)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return an empty result of attention, laid out by tokens and then heads, as the fused kernels' results are."""
    *batch, heads, tokens, _ = query.shape
    return query.new_empty((*batch, tokens, heads, value.shape[-1])).transpose(-2, -3)


def trace(module: nn.Module, blocks: Collection[nn.Module], args: Any, kwargs: Any) -> Peaks:
    """Run a call on a meta clone that has none of the hooks. Raises whatever the model does if it needs values."""
    inside = set(module.modules())
    for each in inside:
        if "forward" in vars(each) or each._compiled_call_impl:
            raise Untraceable
        _require_known(type(each))
        _require_known(type(each).forward)
    clone = Clone(module, functools.partial(_shadow, inside))
    counting = Counting()
    for block in inside.intersection(blocks):
        clone.of[block].register_forward_pre_hook(counting.enter_block, with_kwargs=True)
    args, kwargs = clone.reflect((args, kwargs))
    with torch.no_grad(), counting:
        clone.of[module](*args, **kwargs)
    return Peaks(
        counting.ledger.peak,
        counting.sliced,
        counting.ledger.largest,
        counting.work,
        tuple(counting.halos),
        counting.operations,
    )


def result_bytes(operator: Any, args: Any, kwargs: Any) -> int:
    """Return the new memory that one operation's results will take; 0 if that cannot be told from shapes."""
    if not torch_compat.may_allocate(operator):
        return 0
    try:
        # A float among the arguments is a factor that differs from step to step, and changes no shape.
        given = tuple([0.0 if type(value) is float else _Form.of(value) for value in args])
        return _result_bytes(operator, given, tuple([(name, _Form.of(value)) for name, value in kwargs.items()]))
    except (TypeError, RuntimeError):  # an argument has no hash, or no strides
        return 0


class _Form(NamedTuple):
    """All of a tensor that its results' sizes depend on."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(value: Any) -> Any:
        if isinstance(value, Tensor):
            with formats.unhooked():
                return _Form(value.shape, value.stride(), value.dtype)
        if isinstance(value, (list, tuple)):
            return tuple(map(_Form.of, value))
        return None if isinstance(value, torch.Generator) else _META if isinstance(value, torch.device) else value

    @staticmethod
    def on_meta(value: Any) -> Any:
        if isinstance(value, _Form):
            return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=_META)
        return list(map(_Form.on_meta, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=8192)
def _result_bytes(operator: Any, args: Any, kwargs: Any) -> int:
    # Other modes, such as a user's that counts operations, must not see this run.
    with contextlib.suppress(Exception), torch_compat.without_subclass_dispatch(), torch_compat.without_functions():
        args = _Form.on_meta(args)
        kwargs = {name: _Form.on_meta(value) for name, value in kwargs}
        made = set(formats.storages_of(trees.tensors(operator(*args, **kwargs))))
        return sum(storage.nbytes() for storage in made.difference(formats.storages_of(trees.tensors([args, kwargs]))))
    return 0


def _require_known(code: Any) -> None:
    if (code.__module__ or "").partition(".")[0] not in _KNOWN_CODE:
        raise Untraceable


def _shadow(inside: Collection[nn.Module], node: Any) -> Any:
    """Return what stands for a value in the clone, or raise ``Untraceable`` if the trace could change the value."""
    owner = node.__self__ if isinstance(node, types.MethodType) else node
    if isinstance(owner, nn.Module):
        if owner not in inside:
            raise Untraceable
        return node
    if isinstance(node, Iterator) or is_generator(node) or trees.is_service(node):
        raise Untraceable
    if not isinstance(node, Tensor):
        _require_known(node if isinstance(node, (types.FunctionType, types.MethodType, type)) else type(node))
        return node
    if not (formats.is_plain(node) or isinstance(node, PackedWeight)):
        raise Untraceable
    if node.is_cpu and node.dim() < 2 and not node.is_floating_point():  # lengths, which the model will read
        return node.detach().clone()
    return torch.empty_strided(node.shape, node.stride(), dtype=node.dtype, device=_META)
