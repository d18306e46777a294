"""diffusers' names for old and single-file checkpoints, its empty models, and its GGUF layers."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...model import traits
from ...model.index import TensorIndex
from ...utils import hf_compat
from ..deferred import Deferred
from ..file import Source, held
from ..keys import below
from ..source import Files
from . import parameters_on_meta


def is_model_class(cls: type) -> bool:
    module = sys.modules.get("diffusers.models.modeling_utils")
    return module is not None and issubclass(cls, module.ModelMixin)


def is_pipeline_class(cls: type) -> bool:
    return getattr(cls, "config_name", None) == "model_index.json"


def component_class(entry: object) -> type | None:
    """Return the class that an entry of model_index.json names, if it is one of the two libraries' own."""
    import diffusers
    from diffusers.pipelines.pipeline_loading_utils import get_class_obj_and_candidates

    if not (isinstance(entry, list) and len(entry) > 1 and all(isinstance(part, str) for part in entry[:2])):
        return None
    is_a_pipelines = hasattr(diffusers.pipelines, entry[0])
    if not (is_a_pipelines or entry[0] in ("diffusers", "transformers")):
        return None
    found: type = get_class_obj_and_candidates(entry[0], entry[1], {}, diffusers.pipelines, is_a_pipelines)[0]
    return found


def find_weights(source: str, variant: str | None = None, **options: Any) -> Files:
    """Return the files that ``from_pretrained`` would load, by the same steps, and download them if need be."""
    from diffusers import utils

    where: dict[str, Any] = dict.fromkeys(["cache_dir", "proxies", "local_files_only", "token", "revision"])
    where |= {"subfolder": "", "user_agent": None, **options}
    is_safe = where.pop("use_safetensors", None)
    gguf_file = where.pop("gguf_file", None)
    download = {**where, "force_download": where.pop("force_download", False), "commit_hash": None}
    if gguf_file:
        return Files([hf_compat.get_model_file(source, weights_name=gguf_file, **download | {"subfolder": None})])
    for fetch in (hf_compat.fetch_index_file, hf_compat.fetch_legacy_index_file)[: 2 if variant else 1]:
        index = fetch(os.path.isdir(source), source, use_safetensors=is_safe is not False, variant=variant, **download)
        if index and index.is_file():
            paths, shards = hf_compat.get_shard_files(source, index, **where)
            return Files(paths, shards["weight_map"])
    if is_safe is not False:
        with contextlib.nullcontext() if is_safe else contextlib.suppress(OSError):
            name = hf_compat.add_variant(utils.SAFETENSORS_WEIGHTS_NAME, variant)
            return Files([hf_compat.get_model_file(source, weights_name=name, **download)])
    name = hf_compat.add_variant(utils.WEIGHTS_NAME, variant)
    return Files([hf_compat.get_model_file(source, weights_name=name, **download)])


def build(cls: Any, config: Mapping[str, Any], dtype: torch.dtype, **options: Any) -> nn.Module:
    from diffusers.models import model_loading_utils

    if cls.__name__ in getattr(model_loading_utils, hf_compat.REMAPPED_CLASSES):
        cls = hf_compat.remapped_class(config, cls)
    with parameters_on_meta(dtype):
        model: nn.Module = cls.from_config(config, **options)
    return model.eval()


def constants(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]):
        twin = TensorIndex(build(type(model), model.config, dtype))
    slots = [slot for slots in twin.slots.values() for slot in slots if not slot.is_saved]
    return {slot.full_name: slot.weight.value for slot in slots if not slot.weight.value.is_meta}


def with_current_names(model: Any, sources: Mapping[str, Source]) -> dict[str, Source]:
    renamed = dict(sources)
    getattr(model, hf_compat.FIX_KEYS)(renamed)
    return renamed


def from_single_file(model: Any, sources: Mapping[str, Source], options: Mapping[str, Any]) -> dict[str, Source]:
    """Convert a checkpoint from the layout of the model's makers, as ``from_single_file`` does. Empty if it cannot."""
    from diffusers.loaders import single_file_model

    name = hf_compat.single_file_class(type(model))
    if name is None:
        return {}
    convert = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
    with torch.inference_mode(False):
        checkpoint = {key: Deferred.of(source) for key, source in sources.items()}
        own = hf_compat.converter_options(convert, **options)
        converted = convert(**own | {"config": dict(model.config), "checkpoint": checkpoint})
    tensors = {key: value for key, value in converted.items() if isinstance(value, Tensor)}
    return {key: value.source if isinstance(value, Deferred) else held(value, (key,)) for key, value in tensors.items()}


def without_comfyuis_changes(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Drop ComfyUI's prefix, and undo its renaming of Flux's norms. Only some conversions expect those."""
    own = below(sources, "model.diffusion_model") or sources
    return {re.sub(r"\.(query|key)_norm\.weight$", r".\1_norm.scale", key): source for key, source in own.items()}


def takes_gguf(layer: nn.Module) -> bool:
    module = sys.modules.get("diffusers.quantizers.gguf.utils")
    return module is not None and isinstance(layer, module.GGUFLinear)


def gguf_parameter(source: Source) -> Tensor:
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFParameter

    empty = torch.empty(source.shape, dtype=source.dtype, device="meta")
    parameter: Tensor = GGUFParameter(empty, quant_type=gguf.GGMLQuantizationType(source.packing))
    return parameter


def use_gguf_layers(model: Any, sources: Mapping[str, Source], dtype: torch.dtype) -> None:
    """Give an empty model the layers that compute on quantized blocks, wherever the checkpoint has those."""
    import diffusers
    from diffusers.quantizers import DiffusersAutoQuantizer

    quantizer = DiffusersAutoQuantizer.from_config(diffusers.GGUFQuantizationConfig(compute_dtype=dtype))
    packed = {key: gguf_parameter(source) for key, source in sources.items() if source.packing is not None}
    kept = list(traits.kept_in_float32(model))
    quantizer.preprocess_model(model=model, device_map=None, state_dict=packed, keep_in_fp32_modules=kept)
    quantizer.postprocess_model(model)
    model.hf_quantizer = quantizer
