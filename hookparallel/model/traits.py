"""What a model declares about itself, and every guess by name that stands in where it declares nothing."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping

from torch import nn

from ..utils import trees
from ..utils.fqn import ancestors

# What diffusers' and transformers' models declare.
_BLOCK_DECLARATIONS = ("_no_split_modules", "_repeated_blocks")
_CACHE_DECLARATIONS = ("_skip_keys", "_skip_keys_device_placement")

# Guesses.
_CACHE_ARGUMENT = re.compile(r"(\w+_)?caches?(_params)?|past|(layer_)?past(_key_values?|_kvs?)?|kvs?", re.IGNORECASE)
_LENGTH_WORDS = frozenset({"len", "lens", "length", "lengths", "seqlen", "seqlens", "size", "sizes", "split", "splits"})
_SCALE = re.compile(r"scale|quant|zero|absmax", re.IGNORECASE)
_LAYER_WRAPPERS = frozenset({"base_layer", "parametrizations"})
_PROJECTIONS = ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")
CACHE_LAYERS = "layers"  # the attribute in which a KV cache lists an entry for each block


def declared_blocks(modules: Mapping[str, nn.Module]) -> list[str]:
    """The outermost modules whose class a module above them names as a block."""
    names = {path: found for path, module in modules.items() if (found := _declared(module, _BLOCK_DECLARATIONS))}
    if not names:
        return []
    blocks: dict[str, None] = {}
    for path, module in modules.items():
        above = list(ancestors(path))[1:]
        is_named = any(type(module).__name__ in names.get(ancestor, ()) for ancestor in above)
        if is_named and blocks.keys().isdisjoint(above):
            blocks[path] = None
    return list(blocks)


def declared_caches(modules: Iterable[nn.Module]) -> frozenset[str]:
    """The arguments that must not be moved whole, since each block keeps its own entries in them."""
    return frozenset(name for module in modules for name in _declared(module, _CACHE_DECLARATIONS))


def declared_token_axes(model: nn.Module) -> dict[str, int]:
    """By argument, the axis along which diffusers' own plan for context parallelism cuts it."""
    plan = getattr(model, "_cp_plan", None)
    entries = [each for each in plan.values() if isinstance(each, Mapping)] if isinstance(plan, Mapping) else []
    axes = {name: getattr(cut, "split_dim", None) for entry in entries for name, cut in entry.items()}
    return {name: axis for name, axis in axes.items() if isinstance(name, str) and isinstance(axis, int)}


def _declared(module: nn.Module, attributes: Iterable[str]) -> list[str]:
    names: list[str] = []
    for attribute in attributes:
        value = vars(module).get(attribute) or getattr(type(module), attribute, None)
        if isinstance(value, str):
            names.append(value)
        elif isinstance(value, (list, tuple, set, frozenset)):
            names += value
    return names


def is_ignored_key(model: nn.Module, key: str) -> bool:
    """Whether a checkpoint may have this key although the model lacks it."""
    # ComfyUI's marker describes a layer's format, which a quantized weight in the model already knows.
    patterns = [*_declared(model, ["_keys_to_ignore_on_load_unexpected"]), r"\.comfy_quant$"]
    return any(re.search(pattern, key) for pattern in patterns)


def kept_in_float32(model: nn.Module) -> frozenset[str]:
    """The names of the modules and weights that a narrower dtype must spare."""
    return frozenset(_declared(model, ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"]))


def gguf_type(weight: object) -> int | None:
    """As diffusers' and ComfyUI-GGUF's weights state it."""
    return getattr(weight, "quant_type", getattr(weight, "tensor_type", None))


def names_a_weight_scale(tensor: str) -> bool:
    return (names_a_scale(tensor) or tensor == "SCB") and "input" not in tensor and tensor != "comfy_quant"


@functools.lru_cache(maxsize=1024)
def names_a_cache(argument: str) -> bool:
    return _CACHE_ARGUMENT.fullmatch(argument) is not None


def describes_tokens(argument: str) -> bool:
    """A mask, positions or labels for tokens that another argument holds."""
    return argument.endswith(("mask", "position_ids", "type_ids", "labels"))


def names_lengths(argument: str) -> bool:
    """Kernels want such an argument on the CPU."""
    return not _LENGTH_WORDS.isdisjoint(argument.lower().split("_"))


@functools.lru_cache(maxsize=1024)
def names_a_scale(tensor: str) -> bool:
    return _SCALE.search(tensor) is not None


def is_cache(value: object) -> bool:
    cls = type(value)
    return trees.kind_of(cls) is trees.OBJECT and any(base.__name__.lower().endswith("cache") for base in cls.__mro__)


def cache_index(block: nn.Module) -> int | None:
    """Which entry of a KV cache is the block's."""
    indexes = (vars(inner).get("layer_idx") for inner in block.modules())
    return next((index for index in indexes if isinstance(index, int)), None)


def wraps_a_layer(module: nn.Module) -> bool:
    """A LoRA layer or a parametrization combines its children's tensors, so they are all one unit."""
    return not _LAYER_WRAPPERS.isdisjoint(module._modules)


def names_an_expert(path: str) -> bool:
    return "experts" in path.split(".")


def fused_together(module: nn.Module) -> list[list[str]]:
    """The children whose weights diffusers' ``fuse_qkv_projections`` joins, and so must find on one device."""
    groups = _PROJECTIONS if hasattr(type(module), "fuse_projections") else ()
    return [[name for name in group if name in module._modules] for group in groups]


def tells_its_device(model: nn.Module) -> bool:
    """diffusers' and transformers' models answer ``model.device`` with their first parameter's, and inputs go there."""
    return isinstance(getattr(type(model), "device", None), property)


def can_tile(model: nn.Module) -> bool:
    """As diffusers' VAEs can."""
    return callable(getattr(type(model), "enable_tiling", None))


def is_attention(path: str, module: nn.Module) -> bool:
    """A model that was made from a checkpoint's header has only its paths."""
    return "attention" in type(module).__name__.lower() or path.endswith(("attn", "attention"))


def count_heads(attention: nn.Module) -> int:
    counts = (vars(attention).get(name) for name in ("heads", "num_heads"))
    return max((count for count in counts if type(count) is int), default=0)
