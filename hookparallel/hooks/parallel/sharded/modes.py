"""The modes that hand a call's operations to the dispatcher, also those of kernels that bypass torch's operators."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....devices import backend
from ....model import formats
from ....sharding import shortcuts
from ....sharding.call import ShardedCall
from ....sharding.dispatch import Dispatcher, StepCache
from ....sharding.entry import IS_SPLIT, by_tokens, gather_all, split_attention
from ....sharding.gradients import unrecorded
from ....sharding.ops import Op
from ....sharding.tensor import shard_of
from ....utils import hf_compat, torch_compat, trees
from ....utils.hf_compat import ATTENTION_BACKEND
from ...modes import HookDispatchMode, HookMode

NATIVE_CALLER = hf_compat.NATIVE_ATTENTION  # the function of diffusers' that calls torch's attention

_DISPATCH = "diffusers.models.attention_dispatch"


def replaces_torchs_attention() -> bool:
    """Whether SageAttention or flash-attn has been assigned to torch's name, as SageAttention's instructions say."""
    function = functional.scaled_dot_product_attention
    is_foreign = not isinstance(function, types.BuiltinFunctionType) and not hasattr(function, IS_SPLIT)
    return is_foreign and function.__module__.partition(".")[0] in ("sageattention", "flash_attn")


def diffusers_backends(modules: Iterable[nn.Module]) -> dict[Any, list[Any]]:
    """Return diffusers' attention processors by their backend, or nothing if all of them call torch's attention."""
    dispatch = sys.modules.get(_DISPATCH)
    processors = [
        module.processor for module in modules if hasattr(getattr(module, "processor", None), ATTENTION_BACKEND)
    ]
    found: dict[Any, list[Any]] = {}
    for processor in processors if dispatch else ():
        registry = getattr(dispatch, hf_compat.BACKEND_REGISTRY)
        name = getattr(processor, ATTENTION_BACKEND) or registry.get_active_backend()[0]
        found.setdefault(name, []).append(processor)
    return found if any("native" not in name for name in found) else {}


def redirect(name: Any, processors: list[Any]) -> tuple[Callable[..., Tensor], Callable[[], None]]:
    """Have the processors call torch's attention for one call. Returns what stands in for that, and the undoing."""
    dispatch = sys.modules[_DISPATCH]
    before = [vars(processor).get(ATTENTION_BACKEND, processor) for processor in processors]

    def undo() -> None:
        for processor, own in zip(processors, before):
            vars(processor).pop(ATTENTION_BACKEND, None)
            if own is not processor:
                setattr(processor, ATTENTION_BACKEND, own)

    for processor in processors:
        setattr(processor, ATTENTION_BACKEND, dispatch.AttentionBackendName.NATIVE)
    kernel = split_attention(functools.partial(dispatch.dispatch_attention_fn, backend=name), tokens_first=True)

    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return kernel(*(each.transpose(1, 2) for each in (query, key, value)), **options).transpose(1, 2)

    return attention, undo


def linear_in_parts(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run a linear layer whose quantized weight calls a compiled kernel. Each card remakes it from its own copies."""

    def layer(rows: Tensor, own_bias: Tensor | None, *memory: Tensor) -> Tensor:
        return functional.linear(rows, formats.with_memory(weight, memory), own_bias)

    return by_tokens(layer, input, bias, *formats.memory_of(weight))


class ShardingMode(HookDispatchMode):
    """Hands every operation to the dispatcher. A subclass alone would never see a weight being unpacked."""

    def __init__(
        self, is_live: Callable[[], bool], call: ShardedCall, steps: StepCache, on_dead: Callable[[], None]
    ) -> None:
        super().__init__(is_live)
        self.dispatcher: Dispatcher | None = Dispatcher(call, steps, self._decompose)
        self._on_dead = on_dead

    def stop(self) -> None:
        self.dispatcher = None
        self._on_dead = lambda: None
        super().stop()

    def _decompose(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        has_autocast = any(torch_compat.had_autocast(each.device.type) for each in trees.tensors(list(args))[:1])
        return torch_compat.decompose(self, op.func, args, kwargs, has_autocast)

    @torch_compat.never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dispatcher = self.dispatcher
        kwargs = kwargs or {}
        if dispatcher is None or not self.is_live():
            self._on_dead()
            return func(*args, **kwargs)
        if type(func) is not torch_compat.OPERATORS[0]:  # it takes functions, as flex_attention does
            gather_all(trees.tensors([args, kwargs]), func.name())
            return func(*args, **kwargs)
        for kind in types:
            if kind is not Tensor and kind.__torch_dispatch__ is not torch_compat.NO_DISPATCH:
                return NotImplemented  # a quantized weight turns the operation into plain ones, which come back here
        try:
            with torch_compat.without_functions():  # a subclass has had its say already, above the dispatcher
                return dispatcher.run(func, bool(types), args, kwargs)
        except (KeyboardInterrupt, SystemExit):
            backend.leave_streams_after_interrupt()
            raise


# Autograd would take these apart into operators that are harder to split, or slower.
_KEPT_WHOLE = {
    *(functional.linear, functional.scaled_dot_product_attention, functional.multi_head_attention_forward),
    *(functional.layer_norm, functional.rms_norm, functional.group_norm, functional.batch_norm),
    *(torch.layer_norm, torch.rms_norm, torch.group_norm, torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.matmul, Tensor.matmul, Tensor.__matmul__),
}
# These hand out a tensor's memory, or replace it.
_TAKE_ADDRESSES = {
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.__cuda_array_interface__.__get__, Tensor.share_memory_, Tensor.resize_, Tensor.resize_as_),
    getattr(Tensor, "const_data_ptr", Tensor.data_ptr),
}
_NEED_MEMORY = {
    *(Tensor.tolist, Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.__repr__, Tensor.__format__, Tensor.set_),
    *(Tensor.as_strided_, Tensor.is_set_to, Tensor.is_shared, torch_compat.set_data, torch.tensor),
}
_QUERIES = {Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel, Tensor.is_contiguous, Tensor.__len__}
_READS_A_PROPERTY = "property"
_HANDLES_MEMORY = "memory"
_COMPUTES = "computes"
_IS_FOREIGN = "foreign"
_PLAIN = (Tensor,)
_kinds: dict[Any, str] = {}


def _classify(func: Any) -> str:
    home = getattr(func, "__module__", None) or getattr(getattr(func, "__objclass__", None), "__module__", "")
    if func in _TAKE_ADDRESSES or func in _NEED_MEMORY:
        kind = _HANDLES_MEMORY
    elif func in _QUERIES or getattr(func, "__name__", "") == "__get__":
        kind = _READS_A_PROPERTY
    elif home in torch_compat.FUNCTION_HOMES:
        kind = _COMPUTES
    else:
        return _IS_FOREIGN  # and not kept, since it may be a closure
    return _kinds.setdefault(func, kind)


def _converts(kind: type[Tensor]) -> bool:
    inherited = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return kind is not Tensor and getattr(kind.__torch_function__, "__func__", None) is inherited


class FunctionMode(HookMode):
    """Sees what never reaches the dispatcher. ``attention`` stands in for torch's, when ``caller`` calls that."""

    def __init__(self, is_live: Callable[[], bool], dispatcher: Dispatcher | None) -> None:
        super().__init__(is_live)
        self._dispatcher = dispatcher
        self.attention: Callable[..., Any] | None = None
        self.caller = ""

    def stop(self) -> None:
        self._dispatcher = None
        self.switch(False)

    @torch_compat.never_compile
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = _kinds.get(func) or _classify(func)
        dispatcher = self._dispatcher
        if kind is _READS_A_PROPERTY or dispatcher is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        call = dispatcher.call
        if types and types != _PLAIN:
            if any(_converts(each) for each in types) and self.is_live():
                return self._for_a_subclass(call, func, args, kwargs)
        elif kind is _COMPUTES and not (call.is_paused or torch.is_grad_enabled() or torch_compat.has_autocast()):
            is_ordinary = call.may_seed and dispatcher.leaves is None and not self.attention
            if is_ordinary and torch_compat.count_dispatch_modes():
                return shortcuts.run(dispatcher, func, self._through_the_dispatcher, args, kwargs)
        if kind is not _HANDLES_MEMORY or not self.is_live():
            return self._through_the_dispatcher(func, args, kwargs)
        if args and isinstance(args[0], Tensor) and not shard_of(args[0]) and func is not Tensor.untyped_storage:
            with torch_compat.without_functions():
                is_lent = call.mirrors.is_read_later(args[0])
            if is_lent or (func in _TAKE_ADDRESSES and not call.is_paused):
                call.before_unseen_use(args[0])
        sharded = [each for each in args if shard_of(each)]
        gather_all(sharded, getattr(func, "__name__", ""))
        for tensor in sharded if func in _TAKE_ADDRESSES else ():
            call.before_unseen_use(tensor)
        return func(*args, **kwargs)

    def _through_the_dispatcher(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func not in _KEPT_WHOLE or not self.is_live():
            return func(*args, **kwargs)
        if self.attention and func is functional.scaled_dot_product_attention and _is_called_by(self.caller):
            return self.attention(*args, **kwargs)
        try:
            with torch_compat.below_autograd():
                result = func(*args, **kwargs)
        except RuntimeError as error:
            if not (func is functional.linear and torch_compat.is_address_error(error)):
                raise
            result = linear_in_parts(*args, **kwargs)
        if torch.is_grad_enabled() and (
            given := [each for each in trees.tensors([args, kwargs]) if each.requires_grad]
        ):
            return trees.map_tensors(result, lambda tensor: unrecorded(tensor, given[0]))
        return result

    def _for_a_subclass(self, call: ShardedCall, func: Any, args: Any, kwargs: Any) -> Any:
        """Gather, and run unsplit for a subclass that casts each result to itself, which needs a plain tensor."""
        gather_all(trees.tensors([args, kwargs]), "a tensor subclass")
        with call.unseeded():
            return func(*args, **kwargs)


def _is_called_by(function: str) -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].partition(".")[0] in ("hookparallel", "torch"):
        frame = frame.f_back
    return frame.f_code.co_name == function
