"""transformers' own loader, run on deferred tensors."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import HookParallelError, quoted
from ...placement.plan import Diagnostic
from ...utils import hf_compat
from ..deferred import Deferred
from ..file import Computed, Source, held
from ..keys import Reading
from ..source import Files
from . import parameters_on_meta

_NOTED_ON_THE_MODEL = ("all_tied_weights_keys", hf_compat.CONVERSIONS)  # tie_weights and save_pretrained go by them


def is_model_class(cls: type) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and issubclass(cls, module.PreTrainedModel)


def why_not_deferred() -> str | None:
    """Return why its loader cannot run on deferred tensors, or None. Keys are then matched by name alone."""
    if hf_compat.is_at_least("transformers", hf_compat.DEFERRING_SINCE):
        return None
    return f"this is transformers {hf_compat.version('transformers')}, and not {hf_compat.DEFERRING_SINCE} or later"


def build_empty(cls: Any, config: Any, dtype: torch.dtype, **options: Any) -> nn.Module:
    options[hf_compat.dtype_option("transformers")] = dtype
    with parameters_on_meta(dtype):
        model: nn.Module = getattr(cls, hf_compat.FROM_CONFIG)(copy.deepcopy(config), **options)
    return model.eval()


def is_auto_class(cls: type) -> bool:
    return hasattr(cls, hf_compat.MODEL_MAPPING) and hasattr(cls, "from_config")


def resolve_auto_class(cls: Any, config: Any) -> tuple[Any, Any]:
    """Return the model's own class, and its part of the config."""
    mapping = getattr(cls, hf_compat.MODEL_MAPPING)
    if type(config) not in mapping:
        raise HookParallelError(f"{cls.__name__} has no model for a {type(config).__name__}. Name another class.")
    found = hf_compat.get_model_class(config, mapping)
    return found, config.get_text_config() if found.config_class is config.sub_configs.get("text_config") else config


def find_weights(source: str, variant: str | None = None, name: str | None = None, **options: Any) -> Files:
    """Return the files that ``from_pretrained`` would load, downloaded if need be. ``name`` is from the config."""
    paths, shards = hf_compat.get_checkpoint_files(
        source,
        variant=variant,
        gguf_file=options.pop("gguf_file", None),
        use_safetensors=options.pop("use_safetensors", None),
        user_agent=None,
        is_remote_code=True,  # or it would ask the hub to convert the model
        transformers_explicit_filename=name,
        download_kwargs=options,
    )
    return Files(paths, shards["weight_map"] if shards else {})


class _MissingWeightsTakeNoRam(TorchFunctionMode):
    """Defers the missing weights, which transformers fills at random. For the wrong file, that is the whole model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty_like and isinstance(args[0], nn.Parameter) and args[0].is_meta:
            shape = tuple(args[0].shape)
            dtype = args[0].dtype
            return Deferred.of(Computed((), shape, dtype, None, lambda: torch.zeros(shape, dtype=dtype, device="cpu")))
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers, whose progress bar and report would describe a load that has not happened."""
    from transformers.utils import logging as its_logging

    logger = logging.getLogger("transformers")
    earlier = logging.getLogger("transformers").level
    set_hook = getattr(its_logging, "set_tqdm_hook", lambda hook: None)  # an older one has none, for GGUF files
    hook = set_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    logger.setLevel(logging.ERROR)
    try:
        with torch.inference_mode(False):
            yield
    finally:
        logger.setLevel(earlier)
        set_hook(hook)


def build(
    cls: Any, config: Any, sources: Mapping[str, Source], dtype: Any, **options: Any
) -> tuple[nn.Module, Reading]:
    """Return a model whose weights are on meta, and how ``from_pretrained`` would have made each of them."""
    options |= {"config": config, "dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}

    @_quietly()
    def load() -> Any:
        return cls.from_pretrained(None, state_dict={k: Deferred.of(v) for k, v in sources.items()}, **options)

    with torch.random.fork_rng(devices=[]), _MissingWeightsTakeNoRam():
        model, report = load()
    reading = _reading_of(model, report["missing_keys"])
    # Loading again, only when a value is needed, draws the random numbers that the library would.
    filled = functools.cache(lambda: load()[0].state_dict())
    by_tensor: dict[int, Source] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        if key in report["missing_keys"] and isinstance(value, Tensor):
            source = Computed((), tuple(value.shape), value.dtype, None, lambda key=key: filled()[key])  # type: ignore[misc]
            reading.made_up[key] = by_tensor.setdefault(id(value), source)
    # The model at hand may have more or other layers than its class builds. If not, these get the usual messages.
    for key, shape, _ in report["mismatched_keys"]:
        unusable = Computed((key,), tuple(shape), reading.sources[key].dtype, None, functools.partial(_refuse, key))
        reading.sources[key] = sources.get(key, unusable)
    for key in sorted(report["unexpected_keys"]):
        if key in sources:
            reading.sources[key] = sources[key]
        else:
            reading.surplus.append(key)
    _empty(model)
    return model, reading


def read_by_name(model: nn.Module, sources: Mapping[str, Source], dtype: torch.dtype) -> Reading:
    """Match keys by name, without its loader. A second model shows the unsaved buffers, and what is tied."""
    with torch.random.fork_rng(devices=[]):
        twin = _reading_of(build_empty(type(model), model.config, dtype), set())
    ties = {key: first for key, first in twin.ties.items() if key not in sources and first in sources}
    return Reading({**sources, **{key: sources[first] for key, first in ties.items()}}, twin.constants, ties=ties)


def _refuse(key: str) -> Tensor:
    raise HookParallelError(f"{quoted(key)} has another shape than the model's config gives it. Correct the config.")


def read_gguf(model: nn.Module, path: Path, dtype: torch.dtype) -> Reading:
    """Load a language model's GGUF file unpacked, since only then does transformers convert its names and layouts."""
    import transformers

    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    options = {hf_compat.dtype_option("transformers"): dtype}
    if hasattr(transformers, "GgufConfig"):  # before there was one, it always unpacked
        options["quantization_config"] = transformers.GgufConfig(dequantize=True)
    with _quietly(), torch.random.fork_rng(devices=[]):
        twin, report = type(model).from_pretrained(  # type: ignore[attr-defined]
            path.parent, gguf_file=path.name, config=config, output_loading_info=True, **options
        )
    reading = _reading_of(twin, report["missing_keys"])
    reading.notes.append(Diagnostic("dequantized", {"count": len(reading.sources), "block": min(reading.sources)}))
    return reading


def _reading_of(model: nn.Module, missing: set[str]) -> Reading:
    state = model.state_dict(keep_vars=True)
    sources = {
        key: value.source if isinstance(value, Deferred) else held(value, (key,))
        for key, value in state.items()
        if key not in missing and isinstance(value, Tensor) and not value.is_meta
    }
    buffers = model.named_buffers(remove_duplicate=False)
    constants = {key: value for key, value in buffers if key not in state and not value.is_meta}
    firsts: dict[int, str] = {}
    ties = {key: firsts.setdefault(id(value), key) for key, value in model.named_parameters(remove_duplicate=False)}
    is_converted = any(source.keys not in ((key,), (ties.get(key),)) for key, source in sources.items())
    attributes = {name: vars(model)[name] for name in _NOTED_ON_THE_MODEL if name in vars(model) and is_converted}
    ties = {key: first for key, first in ties.items() if key != first}
    return Reading(sources, constants, has_dtypes=True, ties=ties, attributes=attributes)


def _empty(model: nn.Module) -> None:
    """Replace the model's deferred tensors by meta ones, and keep their ties."""
    replaced: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        holders: list[dict[str, Any]] = [module._parameters, module._buffers]
        for held_in in holders:
            for name, value in held_in.items():
                if isinstance(value, Deferred):
                    empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
                    if held_in is module._parameters:
                        empty = nn.Parameter(empty, value.requires_grad)
                    vars(empty)[hf_compat.IS_INITIALIZED] = True  # or resizing the embeddings would draw it anew
                    held_in[name] = replaced.setdefault(id(value), (value, empty))[1]
