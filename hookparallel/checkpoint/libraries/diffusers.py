"""diffusers' names for old and single-file checkpoints, its empty models, and its GGUF layers."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...model.index import TensorIndex
from ..file import Deferred, Source, held
from ..source import Files


def is_model_class(cls: type) -> bool:
    module = sys.modules.get("diffusers.models.modeling_utils")
    return module is not None and issubclass(cls, module.ModelMixin)


def is_pipeline_class(cls: type) -> bool:
    return getattr(cls, "config_name", None) == "model_index.json"


def component_class(entry: object) -> type | None:
    """The class that an entry of model_index.json names, if it is one of the two libraries' own."""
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
    """The files that ``from_pretrained`` would load, downloaded if need be. It takes the same steps."""
    from diffusers import utils
    from diffusers.models.model_loading_utils import _fetch_index_file, _fetch_index_file_legacy

    where: dict[str, Any] = dict.fromkeys(["cache_dir", "proxies", "local_files_only", "token", "revision"])
    where |= {"subfolder": "", "user_agent": None, **options}
    is_safe = where.pop("use_safetensors", None)
    gguf_file = where.pop("gguf_file", None)
    download = {**where, "force_download": where.pop("force_download", False), "commit_hash": None}
    if gguf_file:
        return Files([utils._get_model_file(source, weights_name=gguf_file, **download | {"subfolder": None})])
    for fetch in (_fetch_index_file, _fetch_index_file_legacy) if variant else (_fetch_index_file,):
        index = fetch(os.path.isdir(source), source, use_safetensors=is_safe is not False, variant=variant, **download)
        if index and index.is_file():
            paths, shards = utils._get_checkpoint_shard_files(source, index, **where)
            return Files(paths, shards["weight_map"])
    if is_safe is not False:
        with contextlib.nullcontext() if is_safe else contextlib.suppress(OSError):
            name = utils._add_variant(utils.SAFETENSORS_WEIGHTS_NAME, variant)
            return Files([utils._get_model_file(source, weights_name=name, **download)])
    name = utils._add_variant(utils.WEIGHTS_NAME, variant)
    return Files([utils._get_model_file(source, weights_name=name, **download)])


@contextlib.contextmanager
def _parameters_on_meta(dtype: torch.dtype) -> Iterator[None]:
    """Buffers keep their values, since some are never saved."""
    thread, earlier = threading.get_ident(), torch.get_default_dtype()

    def to_meta(module: nn.Module, name: str, value: Tensor) -> Any:
        if threading.get_ident() != thread or value.is_meta:
            return None
        return nn.Parameter(value.to("meta"), value.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.inference_mode(False):
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(earlier)


def build(cls: Any, config: Mapping[str, Any], dtype: torch.dtype, **options: Any) -> nn.Module:
    from diffusers.models import model_loading_utils

    if cls.__name__ in model_loading_utils._CLASS_REMAPPING_DICT:
        cls = model_loading_utils._fetch_remapped_cls_from_config(config, cls)
    with _parameters_on_meta(dtype):
        model: nn.Module = cls.from_config(config, **options)
    return model.eval()


def constants(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]):
        twin = TensorIndex(build(type(model), model.config, dtype))
    slots = [slot for slots in twin.slots.values() for slot in slots if not slot.is_saved]
    return {slot.full_name: slot.weight.value for slot in slots if not slot.weight.value.is_meta}


def with_current_names(model: Any, sources: Mapping[str, Source]) -> dict[str, Source]:
    renamed = dict(sources)
    model._fix_state_dict_keys_on_load(renamed)
    return renamed


def from_single_file(model: Any, sources: Mapping[str, Source]) -> dict[str, Source]:
    """A checkpoint in the layout of the model's makers, as ``from_single_file`` converts it. Empty if it cannot."""
    from diffusers.loaders import single_file_model

    name = single_file_model._get_single_file_loadable_mapping_class(type(model))
    if name is None:
        return {}
    convert = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
    with torch.inference_mode(False):
        converted = convert(config=dict(model.config), checkpoint={k: Deferred.of(v) for k, v in sources.items()})
    tensors = {key: value for key, value in converted.items() if isinstance(value, Tensor)}
    return {key: value.source if isinstance(value, Deferred) else held(value, (key,)) for key, value in tensors.items()}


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
    kept = list(model._keep_in_fp32_modules or ())
    quantizer.preprocess_model(model=model, device_map=None, state_dict=packed, keep_in_fp32_modules=kept)
    quantizer.postprocess_model(model)
    model.hf_quantizer = quantizer
