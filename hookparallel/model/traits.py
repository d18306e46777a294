"""What a model declares about itself, and every guess that stands in where it declares nothing."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from ..placement.model_spec import ModelSpec
from ..utils import hf_compat, trees
from ..utils.fqn import ancestors

# Guesses.
_CACHE_ARGUMENT = re.compile(r"(\w+_)?caches?(_params)?|past|(layer_)?past(_key_values?|_kvs?)?|kvs?", re.IGNORECASE)
_LENGTH_WORDS = frozenset({"len", "lens", "length", "lengths", "seqlen", "seqlens", "size", "sizes", "split", "splits"})
_SCALE = re.compile(r"scale|quant|zero|absmax", re.IGNORECASE)
_LAYER_WRAPPERS = frozenset({"base_layer", "parametrizations"})
_PROJECTIONS = ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")
CODERS = ("encoder", "decoder")  # the parts of an autoencoder, which its methods call by themselves
CACHE_LAYERS = "layers"  # the attribute in which a KV cache lists an entry for each block

_MOSTLY = 0.75
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def declared_blocks(modules: Mapping[str, nn.Module]) -> list[str]:
    """Return the outermost modules whose class a module above them names as a block."""
    names = {path: found for path, module in modules.items() if (found := _declared(module, hf_compat.BLOCKS))}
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
    """Return the arguments that must not be moved whole, since each block keeps its own entries in them."""
    return frozenset(name for module in modules for name in _declared(module, hf_compat.CACHES))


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
    patterns = [*_declared(model, [hf_compat.IGNORED_KEYS]), r"\.comfy_quant$"]
    return any(re.search(pattern, key) for pattern in patterns)


def kept_in_float32(model: nn.Module) -> frozenset[str]:
    """Return the names of the modules and weights that a narrower dtype must spare."""
    return frozenset(_declared(model, hf_compat.IN_FLOAT32))


def gguf_type(weight: object) -> int | None:
    """Return a weight's GGML type, as diffusers' and ComfyUI-GGUF's weights state it, or None."""
    return getattr(weight, "quant_type", getattr(weight, "tensor_type", None))


def names_a_weight_scale(tensor: str) -> bool:
    return (names_a_scale(tensor) or tensor == "SCB") and "input" not in tensor and tensor != "comfy_quant"


@functools.lru_cache(maxsize=1024)
def names_a_cache(argument: str) -> bool:
    return _CACHE_ARGUMENT.fullmatch(argument) is not None


def describes_tokens(argument: str) -> bool:
    """Whether an argument is a mask, positions or labels for tokens that another argument holds."""
    return argument.endswith(("mask", "position_ids", "type_ids", "labels"))


def names_lengths(argument: str) -> bool:
    """Whether an argument's name says that it holds lengths, which kernels want on the CPU."""
    return not _LENGTH_WORDS.isdisjoint(argument.lower().split("_"))


@functools.lru_cache(maxsize=1024)
def names_a_scale(tensor: str) -> bool:
    return _SCALE.search(tensor) is not None


def is_cache(value: object) -> bool:
    cls = type(value)
    return trees.kind_of(cls) is trees.OBJECT and any(base.__name__.lower().endswith("cache") for base in cls.__mro__)


def cache_index(block: nn.Module) -> int | None:
    """Return which entry of a KV cache is the block's."""
    indexes = (vars(inner).get("layer_idx") for inner in block.modules())
    return next((index for index in indexes if isinstance(index, int)), None)


def wraps_a_layer(module: nn.Module) -> bool:
    """Whether it is a LoRA layer or a parametrization, which combines its children's tensors into one unit."""
    return not _LAYER_WRAPPERS.isdisjoint(module._modules)


def names_an_expert(path: str) -> bool:
    return "experts" in path.split(".")


def count_experts(module: nn.Module) -> int:
    """Return how many experts a transformers layer holds along its weights' first axis. 0 for any other module."""
    fields = vars(module)
    is_stacked = "has_gate" in fields and type(module).forward.__module__.startswith("transformers.")
    return int(fields.get("num_experts") or 0) if is_stacked else 0


def reads_only_chosen_experts(experts: nn.Module) -> bool:
    """Whether it runs one of transformers' own kernels, known to read only the experts in their second argument."""
    kernel = getattr(experts.config, hf_compat.EXPERTS_KERNEL, None)
    return "forward" not in vars(experts) and kernel in (None, "auto", "eager", "batched_mm", "grouped_mm")


def part_of_experts_used(experts: nn.Module) -> float:
    """Return the part of a layer's experts that one token uses."""
    chosen = getattr(experts.config, "num_experts_per_tok", None)
    return min(1.0, (chosen if type(chosen) is int else 2) / count_experts(experts))


def cache_values_per_token(model: nn.Module) -> int:
    """Estimate what a token adds to a transformers model's KV cache, if every layer keeps it. 0 for any other model."""
    config: Any = getattr(model, "config", None)
    if not hasattr(type(config), "get_text_config"):
        return 0
    layers = heads = width = 1
    with contextlib.suppress(Exception):  # some have no attention, and some differ by layer. Weights then give way.
        text = config.get_text_config(decoder=True)
        layers = int(text.num_hidden_layers)
        heads = int(getattr(text, "num_key_value_heads", None) or text.num_attention_heads)
        width = int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
    return 2 * layers * heads * width


def fused_together(module: nn.Module) -> list[list[str]]:
    """Return the children whose weights diffusers' ``fuse_qkv_projections`` joins, and so needs on one device."""
    groups = _PROJECTIONS if hasattr(type(module), "fuse_projections") else ()
    return [[name for name in group if name in module._modules] for group in groups]


def tells_its_device(model: nn.Module) -> bool:
    """Whether it has ``model.device``, where inputs go. diffusers and transformers give the first parameter's."""
    return isinstance(getattr(type(model), "device", None), property)


def can_tile(model: nn.Module) -> bool:
    """Whether the model can work in tiles, as diffusers' VAEs can."""
    return callable(getattr(type(model), "enable_tiling", None))


def is_tiling(model: nn.Module) -> bool:
    return bool(vars(model).get("use_tiling"))


def is_convolutional(module: nn.Module) -> bool:
    """Whether its work is on pictures or videos, as a VAE's is. A UNet with attention has more of other layers."""
    sizes = [(weight.dim() > 3, weight.numel()) for weight in module.parameters()]
    return sum(size for is_kernel, size in sizes if is_kernel) > _MOSTLY * sum(size for _, size in sizes) > 0


def is_attention(path: str, module: nn.Module) -> bool:
    """Whether a module is attention, by its class or its path. A model made from a file's header has only paths."""
    return "attention" in type(module).__name__.lower() or path.endswith(("attn", "attention"))


def count_heads(attention: nn.Module) -> int:
    counts = (vars(attention).get(name) for name in ("heads", "num_heads"))
    return max((count for count in counts if type(count) is int), default=0)


def is_container(module: nn.Module) -> bool:
    """Whether it may never be called. UNets walk the children of their Sequentials themselves."""
    return isinstance(module, _LISTS) or (type(module).forward is nn.Module.forward and "forward" not in vars(module))


def find_blocks(spec: ModelSpec, modules: Mapping[str, nn.Module]) -> list[str]:
    """Find the modules that are placed, streamed and timed as one.

    They are those that the model declares, and those that its structure suggests wherever it declares none.
    """
    declared = {path for path in declared_blocks(modules) if path in spec.subtree_bytes}
    declared -= spec.containers
    above = {ancestor for path in declared for ancestor in ancestors(path)}
    guessed = {path for path in _guess(spec, modules) if path not in above and declared.isdisjoint(ancestors(path))}
    return [path for path in spec.children if (path in declared or path in guessed) and path not in spec.aliases]


def _guess(spec: ModelSpec, modules: Mapping[str, nn.Module]) -> list[str]:
    """Guess the blocks: the members of the main lists of layers or, failing that, the model's children."""
    sizes = spec.subtree_bytes
    tree = _Tree(spec, modules)
    lists = list(tree.lists_below("")) if sizes else []
    heaviest = max((sizes[path] for path in lists), default=0)
    main = [path for path in lists if tree.is_stack(path) or 4 * sizes[path] >= heaviest]
    blocks = [block for path in main for block in tree.members(path)]
    if 4 * sum(sizes[path] for path in blocks) < spec.nbytes and not any(map(tree.is_stack, lists)):
        blocks = list(tree.without_lists("")) or [""]
    return blocks


class _Tree:
    """The modules that have weights in or below them."""

    def __init__(self, spec: ModelSpec, modules: Mapping[str, nn.Module]) -> None:
        self._spec = spec
        self._modules = modules
        self._sizes = spec.subtree_bytes

    def children(self, path: str) -> list[str]:
        return [child for child in self._spec.children[path] if child in self._sizes]

    def is_stack(self, path: str) -> bool:
        """Whether it is a list of layers that each have layers, as opposed to the Sequential of an MLP."""
        members = self.children(path)
        return len(members) > 1 and all(map(self.children, members))

    def lists_below(self, path: str) -> Iterator[str]:
        if isinstance(self._modules[path], _LISTS):
            yield path
        else:
            for child in self.children(path):
                yield from self.lists_below(child)

    def members(self, path: str) -> Iterator[str]:
        for child in self.children(path):
            if child in self._spec.containers:
                yield from self.members(child)
                continue
            lists = list(self.lists_below(child))
            if 2 * sum(self._sizes[inner] for inner in lists if self.is_stack(inner)) > self._sizes[child]:
                yield from (block for inner in lists for block in self.members(inner))  # a stage of blocks
            else:
                yield child

    def without_lists(self, path: str) -> Iterator[str]:
        spec = self._spec
        for child in (found for below in self.children(path) for found in spec.called(below)):
            dominant = 2 * self._sizes[child] > spec.nbytes and child not in spec.units
            yield from self.without_lists(child) if dominant else [child]
