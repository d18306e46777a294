"""What ComfyUI's own ``load`` would do to a model, apart from moving it to one card."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import backend
from ..errors import HookParallelError
from ..model import formats
from ..placement.solver import validate
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.values import DISK

_PREFIX = "diffusion_model"


def network_of(model: nn.Module) -> nn.Module:
    """Return the module that is placed: a model's denoiser, or a text encoder as a whole."""
    network = model._modules.get(_PREFIX)
    return model if network is None else network


def file_name(patcher: Any) -> str | None:
    """Return the name of the file that one of ComfyUI's own loaders has read, without its suffix."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    return next((Path(each).stem for each in arguments[:1] if isinstance(each, str)), None)


def network_patches(patcher: Any) -> dict[str, int]:
    """Return the identities of the object patches and weight wrappers that reach the placed module."""
    whole = network_of(patcher.model) is patcher.model
    found = {key: id(new) for key, new in patcher.object_patches.items() if whole or key.startswith(_PREFIX)}
    return found | {f"{key}()": hash((*map(id, new),)) for key, new in patcher.weight_wrapper_patches.items()}


def code_in(options: Any) -> list[int]:
    """Return the identities of the patches and wrappers in a patcher's options."""
    if isinstance(options, (dict, list)):
        return [
            each for inner in (options.values() if isinstance(options, dict) else options) for each in code_in(inner)
        ]
    return [id(options)] * callable(options)


def path_in_network(model: nn.Module, key: str) -> str:
    """Return the path, within the placed module, of the layer that has the weight with this key."""
    owner = key.rpartition(".")[0]
    return owner if network_of(model) is model else owner.removeprefix(_PREFIX).lstrip(".")


def mapped_tensors(network: nn.Module) -> list[Tensor]:
    """Return the tensors over a mapping from dynamic VRAM, GGUF or safetensors, which torch cannot resize."""
    weights = itertools.chain(network.parameters(), network.buffers())
    tensors = [tensor for weight in weights for tensor in formats.memory_of(weight)]
    return [t for t in tensors if t.is_cpu and t.nbytes and not t.untyped_storage().resizable() and not t.is_pinned()]


def require_mapped_for_disk(model: nn.Module, strategy: Strategy) -> None:
    if DISK in strategy.device_names() and not isinstance(strategy, Auto) and not mapped_tensors(network_of(model)):
        raise HookParallelError(
            "The placement rests weights on 'disk', but this model's loader has copied them into RAM. Only dynamic "
            "VRAM and GGUF leave them in their file. Use 'cpu' instead."
        )


def remedied(network: nn.Module, home: str) -> list[str]:
    """Return the needs that ComfyUI's kernels for the home card remedy. Only "fast" layers multiply plain fp8."""
    is_fast = any("fp8_ops" in type(module).__qualname__ for module in network.modules())
    return validate.lacking(backend.capability(torch.device(home))) + ["plain fp8"] * (not is_fast)


def repair_inference_tensors(network: nn.Module) -> None:
    """Remake inference tensors that lack a version, from a move outside inference mode such as Unload Models."""
    repaired: dict[int, Tensor] = {}
    for module in network.modules():
        for name, weight in module._parameters.items():
            if weight is not None and not formats.is_wrapper(weight) and _lacks_a_version(weight):
                with torch.inference_mode():
                    memory = [formats.alias(tensor) for tensor in formats.inner_tensors(weight)]
                module._parameters[name] = repaired.setdefault(id(weight), formats.with_memory(weight, memory))  # type: ignore[assignment]


def _lacks_a_version(tensor: Tensor) -> bool:
    try:
        formats.version(tensor)
    except RuntimeError:
        return True
    return False


def prepare_layers(patcher: Any, device: torch.device) -> None:
    """Set the layers up as ComfyUI's ``load`` does, and move what is not placed. Call it after ``reset_layers``."""
    model = patcher.model
    for path, module in model.named_modules():
        if getattr(module, "graph_dynamic_vbar_blocks", False):  # or generating text would record around our calls
            module.graph_dynamic_vbar_blocks = False
        if not hasattr(module, "comfy_cast_weights"):
            continue
        module.comfy_patched_weights = True  # or ComfyUI would patch the layer again when it saves the model
        module.comfy_force_cast_weights = patcher.force_cast_weights
        if patcher.force_cast_weights:
            module.prev_comfy_cast_weights = module.comfy_cast_weights
            module.comfy_cast_weights = True
        for name in ("weight", "bias"):
            if wrappers := patcher.weight_wrapper_patches.get(f"{path}.{name}"):
                setattr(module, f"{name}_function", list(wrappers))  # the default list belongs to the class
    if network_of(model) is not model:
        for name, child in model.named_children():
            if name != _PREFIX:
                child.to(device)
        model._apply(lambda tensor: tensor.to(device), recurse=False)


def mode_of_the_weights(model: nn.Module, backup: dict[str, Any]) -> torch.inference_mode:
    """Return the inference mode that the quantized weights were made in.

    ComfyUI wraps each weight anew when it unloads. In the other mode, that copies a quantized one or fails.
    """
    weights = [*model.parameters(), *(each.weight for each in backup.values())]
    quantized = [weight.is_inference() for weight in weights if not formats.is_plain(weight)]
    return torch.inference_mode(all(quantized) if quantized else torch.is_inference_mode_enabled())


def reset_layers(model: nn.Module) -> None:
    import comfy.model_patcher

    for module in model.modules():
        if hasattr(module, "comfy_cast_weights"):
            comfy.model_patcher.wipe_lowvram_weight(module)
