"""Every call into torch's private parts, so that a new torch release can break only this file."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._dynamo import eval_frame, external_utils, reset_code
from torch.nn import attention
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

# Tensor subclasses
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_functions = torch._C.DisableTorchFunction
without_subclass_dispatch = torch._C._DisableTorchDispatch
no_torch_function = torch._C._disabled_torch_function_impl
NO_DISPATCH = Tensor.__torch_dispatch__
FUNCTION_HOMES = {"torch", "torch._C", "torch._C._nn", "torch._tensor", "torch.functional", "torch.nn.functional"}
make_subclass = Tensor._make_subclass
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass

# The stacks of modes. The public context managers cannot span two hooks.
count_modes = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
push_mode = torch._C._push_on_torch_function_stack
pop_mode = torch._C._pop_torch_function_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
push_dispatch_mode = _python_dispatch._push_mode
pop_dispatch_mode = _python_dispatch._pop_mode
# These two are faster than the pair above.
pop_innermost = torch._C._pop_torch_dispatch_stack
push_innermost = torch._C._push_on_torch_dispatch_stack
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_autocast = torch._C._is_any_autocast_enabled

# Hooks make these calls all the time, and the public wrappers take longer than the calls.
inference_mode = torch._C._InferenceMode
current_device_index = torch._C._accelerator_getDeviceIndex
set_device_index = torch._C._accelerator_setDeviceIndex

WRAPPED = "_orig_mod"  # the child of a module that torch.compile has returned
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
attention_by_matmul = torch.ops.aten._scaled_dot_product_attention_math
is_under_functorch = torch._C._are_functorch_transforms_active
graph_position = torch.autograd._get_sequence_nr  # this thread's later autograd nodes have this number or a higher one
is_tracing = torch.compiler.is_dynamo_compiling
frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None outside code that torch.compile returned


# Sharded tensors
SHARD = "_hookparallel_shard"  # the attribute that only they have
below_autograd = torch._C._AutoDispatchBelowAutograd  # where a linear layer or an attention is still one operator
swap_implementations = torch._C._swap_tensor_impl
is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_as_when_called = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LAZY_BITS = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative


class _Wrapper(Tensor):
    """A class with ``__torch_dispatch__``, since torch makes a tensor without memory only for such a class."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def tensor_without_memory(size: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = make_wrapper(_Wrapper, size, stride, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor.__class__ = Tensor
    return tensor


def is_address_error(error: BaseException) -> bool:
    """Whether an extension has asked a sharded tensor for its address."""
    return "Cannot access data pointer" in str(error)


def is_sharded(value: object) -> bool:
    return hasattr(value, SHARD)


def alias(tensor: Tensor) -> Tensor:
    """Return the same memory under a new version counter, as an inference tensor exactly if that mode is on."""
    fresh = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return fresh.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def mark(tensor: Tensor) -> bool:
    """Give its storage the copy-on-write mark. False for memory that torch does not own, such as numpy's."""
    try:
        with without_subclass_dispatch():
            torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def unmark(storage: torch.UntypedStorage) -> None:
    storage.data_ptr()  # asking for a writable address clears the mark


def schema_of(operator: Any) -> Any:
    return operator._schema


set_data = Tensor.data.__set__  # type: ignore[attr-defined]


def kernel_of(operator: Any) -> Callable[..., Any]:
    return operator._op


@functools.cache
def names_of_written_arguments(operator: Any) -> list[str]:
    """Return the names of the arguments it may write to: unlike the schema, also a batch norm's running statistics."""
    info = torch._C._SchemaInfo(operator._schema)
    return [argument.name for argument in operator._schema.arguments if info.is_mutable(argument.name)]


def is_composite(operator: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)


def allow_lazy_conjugates() -> None:
    """Switch lazy conjugates back on in a mode's handler, since a composite operator may conjugate a view inside."""
    for key in _LAZY_BITS:
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)


def had_autocast(device_type: str) -> bool:
    """Whether the operation that a mode's handler is serving was called under autocast."""
    with _as_when_called():
        return torch.is_autocast_enabled(device_type)


def decompose(mode: TorchDispatchMode, operator: Any, args: Any, kwargs: Any, with_autocast: bool) -> Any:
    """Run a composite operator, from the mode's handler, so that the mode sees the operators inside it."""
    push_dispatch_mode(mode)
    try:
        with _as_when_called() if with_autocast else contextlib.nullcontext():
            return operator._op_dk(_COMPOSITE, *args, **kwargs)
    finally:
        pop_dispatch_mode()


@contextlib.contextmanager
def like_a_handler(mode: object) -> Iterator[None]:
    """Run operations as a dispatch mode's handler does: without that mode, function modes, autocast or autograd."""
    is_innermost = _python_dispatch._get_current_dispatch_mode() is mode is not None
    if is_innermost:
        pop_dispatch_mode()
    try:
        with without_functions(), torch._C._DisableAutocast(), below_autograd():
            yield
    finally:
        if is_innermost:
            push_dispatch_mode(cast(TorchDispatchMode, mode))


def with_present_autocast(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    """Return the function under the autocast that is on now, to be called inside ``like_a_handler`` or later."""
    if not torch.is_autocast_enabled(device_type):
        return function
    return torch.autocast(device_type, torch.get_autocast_dtype(device_type), cache_enabled=False)(function)


def eager_stance() -> Any:
    return eval_frame.DynamoStance("force_eager")


def attention_kernels() -> list[Any]:
    return attention._cur_sdpa_kernel_backends(with_priority=True)


def global_hooks() -> list[Any]:
    """Return the hooks that run around every module."""
    return [*nn.modules.module._global_forward_pre_hooks.values(), *nn.modules.module._global_forward_hooks.values()]


def compiler_stance() -> Any:
    return eval_frame._stance


def restore_compiler_stance(stance: Any) -> None:
    eval_frame._stance = stance


def shared_settings() -> tuple[list[Any], dict[str, bool]]:
    """Return what torch's ``with`` blocks save and restore for all threads at once: attention kernels, modes' flags."""
    flags = {name: value for name, value in vars(_python_dispatch).items() if name.startswith("_is_in_")}
    return attention._cur_sdpa_kernel_backends(with_priority=True), flags


def restore_shared_settings(kernels: list[Any], flags: dict[str, bool]) -> None:
    if shared_settings() != (kernels, flags):
        attention._sdpa_kernel(kernels, set_priority=True)
        vars(_python_dispatch).update(flags)
        with TorchDispatchMode():  # leaving it copies the flags to torch's C++
            pass


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def count_users(storage: torch.UntypedStorage) -> int:
    """Return how many tensors use the storage, plus a constant."""
    return torch._C._storage_Use_Count(storage._cdata)


def record_offsets(path: os.PathLike[str]) -> dict[str, int]:
    """Return where each record of a ``torch.save`` archive starts."""
    with open(path, "rb") as file:
        reader: Any = torch._C.PyTorchFileReader(file)
        return {name: reader.get_record_offset(name) for name in reader.get_all_records()}


def offset_in_file(tensor: Tensor) -> int:
    """Return where the storage of a tensor that ``torch.load`` put on meta starts; -1 if this torch does not say."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", -1)


def empty_host_cache() -> None:
    """Empty CUDA's cache of pinned RAM. ``torch.accelerator.empty_host_cache`` crashes on a backend with none."""
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()


def card_with_a_context() -> int:
    """Return the index of a CUDA card that is in use already, so that asking it opens no context."""
    return next(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())), 0)  # type: ignore[attr-defined]


def remove_dispatch_modes(unwanted: Callable[[object], bool]) -> None:
    """Take the unwanted modes off the stack, even if other modes have been entered on top of them."""
    if any(map(unwanted, dispatch_modes())):
        for mode in reversed([pop_dispatch_mode() for _ in dispatch_modes()]):
            if not unwanted(mode):
                push_dispatch_mode(mode)


@contextlib.contextmanager
def outside_the_dispatcher(mode: TorchDispatchMode) -> Iterator[None]:
    """Bring back, in a mode's handler, version counters and the rest of what the dispatcher has switched off."""
    with torch.overrides.enable_reentrant_dispatch():
        push_dispatch_mode(mode)  # that also restores the flag that a mode is on, which only a pop clears
        pop_dispatch_mode()
        yield


@functools.cache
def may_allocate(operator: Any) -> bool:
    """Whether it is one of torch's own operators, and writes to none of its arguments."""
    return (
        isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten" and not operator._schema.is_mutable
    )


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    schema = getattr(operator, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    given = {**{formal.name: value for formal, value in zip(schema.arguments, args)}, **kwargs}
    return [given.get(name) for name in names_of_written_arguments(operator)]


def position_of(node: Any) -> int:
    return node._sequence_nr()


def drop_saved_tensors(node: Any, on_use: Callable[[Any], Tensor]) -> None:
    """Free what an autograd node has saved for its backward, which then calls ``on_use``."""
    for name in _saved_names(node.__class__):
        with contextlib.suppress(RuntimeError):  # nothing was saved, or it is hooked already
            saved = getattr(node, name)
            for tensor in saved if isinstance(saved, tuple) else [saved]:
                tensor.register_hooks(lambda tensor: None, on_use)


@functools.lru_cache(maxsize=1024)
def _saved_names(node_class: Any) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def is_wrapping_a_parameter() -> bool:
    """Whether the caller was itself called by ``nn.Parameter(...)``."""
    return sys._getframe(2).f_code is nn.Parameter.__new__.__code__


def is_converting_a_module() -> bool:
    """Whether the caller was itself called for ``Module.to`` or one of its kin."""
    above = sys._getframe(2).f_back
    return above is not None and above.f_code is nn.Module._apply.__code__


def module_call_frame() -> FrameType:
    """Return the frame of the module call that is running this hook."""
    return _enclosing(sys._getframe(), "_call_impl") or sys._getframe()


def is_executing(frame: FrameType) -> bool:
    try:
        frame.clear()  # refused for a frame that is executing, in any thread
    except RuntimeError:
        return True
    return False


def is_inside_compiled_function(frame: FrameType) -> bool:
    return _enclosing(frame, "compile_wrapper") is not None


def _enclosing(frame: FrameType | None, function: str) -> FrameType | None:
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame


def never_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep dynamo from starting a graph at this function. Unlike ``torch.compiler.disable``, it adds no wrapper."""
    eval_frame.skip_code(function.__code__)
    return function


def original_of(function: Any) -> Any:
    """Return what a function from torch.compile was made from, or None for any other function."""
    return getattr(function, "_torchdynamo_orig_callable", None)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or original_of(module.forward) is not None


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module inside torch.compile's wrapper, or any other module as it is."""
    return cast(nn.Module, module._modules[WRAPPED]) if WRAPPED in module._modules else module


def compile_like(compiled: Any, function: Any) -> Any:
    """Compile a function with the settings of another."""
    cells = (cell.cell_contents for cell in compiled.__closure__ or ())
    compiler = next((found for found in cells if isinstance(found, eval_frame._TorchDynamoContext)), None)
    return compiler(function) if compiler else function


def forget_compiled_code(modules: Iterable[nn.Module]) -> None:
    """Drop these modules' compiled code. A whole class shares it, and it has no guard that would notice new hooks."""
    classes = {cls for module in modules for cls in type(module).__mro__} | {nn.Sequential}
    for function in [*(vars(cls).get("forward") for cls in classes), external_utils.wrap_inline(print)]:
        while function is not None:
            if hasattr(function, "__code__"):
                reset_code(function.__code__)
            function = getattr(function, "__wrapped__", None)
