"""Finding out how much memory a call or an operation takes without computing it, from shapes alone."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..devices.meter import Ledger
from ..utils import torch_compat, trees
from . import formats
from .index import MODULE_FIELDS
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
    """Run a call on a meta twin that has none of the hooks. Raises whatever the model does if it needs values."""
    twins: dict[int, Any] = {}
    twin = _twin(module, twins)
    counting = Counting()
    for block in blocks:
        if id(block) in twins:
            twins[id(block)].register_forward_pre_hook(counting.enter_block, with_kwargs=True)
    args, kwargs = trees.rebuild((args, kwargs), lambda _, node: _shadow(node, twins), fresh=True)
    with torch.no_grad(), counting:
        twin(*args, **kwargs)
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


def _twin(module: nn.Module, twins: dict[int, Any]) -> nn.Module:
    if id(module) not in twins:
        if "forward" in vars(module) or module._compiled_call_impl:
            raise Untraceable
        _require_known(type(module))
        _require_known(type(module).forward)
        twin = twins[id(module)] = object.__new__(type(module))
        for key, value in vars(module).items():
            if key in MODULE_FIELDS and "hooks" in key:
                vars(twin)[key] = OrderedDict()
            else:
                vars(twin)[key] = trees.rebuild(value, lambda _, node: _shadow(node, twins), fresh=True)
    return twins[id(module)]


def _require_known(code: Any) -> None:
    if (code.__module__ or "").partition(".")[0] not in _KNOWN_CODE:
        raise Untraceable


def _shadow(node: Any, twins: dict[int, Any]) -> Any:
    """Return what stands for a value in the twin, or raise ``Untraceable`` if nothing safely can."""
    if isinstance(node, nn.Module):
        return _twin(node, twins)
    if isinstance(node, types.MethodType) and isinstance(node.__self__, nn.Module):
        return types.MethodType(node.__func__, _twin(node.__self__, twins))
    if isinstance(node, (Iterator, torch.Generator)):
        raise Untraceable
    if not isinstance(node, Tensor):
        _require_known(node if isinstance(node, (types.FunctionType, types.MethodType, type)) else type(node))
        return node.copy() if trees.is_flat_container(node) else node
    if not (formats.is_plain(node) or isinstance(node, PackedWeight)):
        raise Untraceable
    if node.is_cpu and node.dim() < 2 and not node.is_floating_point():  # lengths, which the model will read
        return node.detach().clone()
    return torch.empty_strided(node.shape, node.stride(), dtype=node.dtype, device=_META)
