"""The versions of diffusers and transformers that loading needs, and every private name of theirs that is used.

Importing this imports neither library. A test looks for each name in the installed ones.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from torch.torch_version import TorchVersion

from ..errors import HookParallelError

OLDEST = {"diffusers": "0.35", "transformers": "4.50"}
DEFERRING_SINCE = "5.8"  # the transformers whose loader runs on tensors that have not been read yet
_DTYPE_SINCE = {"diffusers": "0.40", "transformers": "4.56"}  # before these, the option is torch_dtype=

FUNCTIONS: list[tuple[str, str]] = []  # each with its module
ATTRIBUTES: list[tuple[str, str]] = []  # each with a module that reads or sets it


def version(library: str) -> str:
    return str(importlib.import_module(library).__version__)


def is_at_least(library: str, least: str) -> bool:
    return TorchVersion(version(library).partition(".dev")[0]) >= least


def require(library: str) -> None:
    if not is_at_least(library, OLDEST[library]):
        raise HookParallelError(
            f"Loading needs {library} {OLDEST[library]} or later, and this is {version(library)}. Upgrade it, or load "
            f"the model with {library} and pass it to hp.install."
        )


def describe_versions() -> str:
    """Name the loaded libraries' versions and those that are needed, for an error that one of them has raised."""
    loaded = [library for library in OLDEST if library in sys.modules]
    return " and ".join(f"{name} {version(name)} ({OLDEST[name]} or later is needed)" for name in loaded)


def dtype_option(library: str) -> str:
    return "dtype" if is_at_least(library, _DTYPE_SINCE[library]) else "torch_dtype"


def _function(module: str, name: str) -> Callable[..., Any]:
    FUNCTIONS.append((module, name))
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)


def _attribute(module: str, name: str) -> str:
    ATTRIBUTES.append((module, name))
    return name


_MODELS = "diffusers.models.modeling_utils"
_LOADING = "diffusers.models.model_loading_utils"
_SINGLE_FILE = "diffusers.loaders.single_file_model"
_ATTENTION = "diffusers.models.attention_dispatch"
_PRETRAINED = "transformers.modeling_utils"
_AUTO = "transformers.models.auto.auto_factory"

# Loading a diffusers model.
add_variant = _function("diffusers.utils", "_add_variant")
get_model_file = _function("diffusers.utils", "_get_model_file")
get_shard_files = _function("diffusers.utils", "_get_checkpoint_shard_files")
fetch_index_file = _function(_LOADING, "_fetch_index_file")
fetch_legacy_index_file = _function(_LOADING, "_fetch_index_file_legacy")
remapped_class = _function(_LOADING, "_fetch_remapped_cls_from_config")
single_file_class = _function(_SINGLE_FILE, "_get_single_file_loadable_mapping_class")
converter_options = _function(_SINGLE_FILE, "_get_mapping_function_kwargs")
REMAPPED_CLASSES = _attribute(_LOADING, "_CLASS_REMAPPING_DICT")
FIX_KEYS = _attribute(_MODELS, "_fix_state_dict_keys_on_load")
CLASS_NAME = _attribute("diffusers.configuration_utils", "_class_name")
NAME_OR_PATH = _attribute(_MODELS, "_name_or_path")

# Loading a transformers model.
get_model_class = _function(_AUTO, "_get_model_class")
get_checkpoint_files = _function(_PRETRAINED, "_get_resolved_checkpoint_files")
MODEL_MAPPING = _attribute(_AUTO, "_model_mapping")
FROM_CONFIG = _attribute(_PRETRAINED, "_from_config")
IS_INITIALIZED = _attribute(_PRETRAINED, "_is_hf_initialized")
CONVERSIONS = _attribute("transformers.core_model_loading", "_weight_conversions")

# What models declare. These are read with a default, so only the test would notice a new name.
BLOCKS = _attribute(_MODELS, "_no_split_modules"), _attribute(_MODELS, "_repeated_blocks")
CACHES = _attribute(_MODELS, "_skip_keys"), _attribute(_PRETRAINED, "_skip_keys_device_placement")
IN_FLOAT32 = _attribute(_MODELS, "_keep_in_fp32_modules"), _attribute(_PRETRAINED, "_keep_in_fp32_modules_strict")
IGNORED_KEYS = _attribute(_PRETRAINED, "_keys_to_ignore_on_load_unexpected")
EXPERTS_KERNEL = _attribute("transformers.integrations.moe", "_experts_implementation")

# Their hooks, and attention.
HOOKS = _attribute("diffusers.hooks.hooks", "_diffusers_hook")
IS_STATEFUL = _attribute("diffusers.hooks.hooks", "_is_stateful")
SKIPPING_HOOKS = (
    _attribute("diffusers.hooks.first_block_cache", "fbc_block_hook"),
    _attribute("diffusers.hooks.mag_cache", "mag_cache_block_hook"),
)
ACCELERATE_HOOK = _attribute("accelerate.hooks", "_hf_hook")
ATTENTION_BACKEND = _attribute(_MODELS, "_attention_backend")
BACKEND_REGISTRY = _attribute(_ATTENTION, "_AttentionBackendRegistry")
NATIVE_ATTENTION = _attribute(_ATTENTION, "_native_attention")
