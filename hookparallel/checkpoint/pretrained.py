"""Building a model or a pipeline without its weights, as its own library would with them."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import HookParallelError, quoted, summary
from ..utils import hf_compat
from ..utils.text import parse_json, read_file
from .comfy_quant import Packed
from .file import usual_dtype
from .keys import some
from .libraries import diffusers, transformers
from .loader import Loader
from .options import LoadOptions, parse_dtype
from .source import Checkpoint, Files, has_variant

# Options that only the library's own loader can honour, and those that ask it to place the model.
_FOR_THE_LIBRARY = ("quantization_config", "ignore_mismatched_sizes", "adapter_kwargs", "use_flashpack")
_FOR_PLACING = ("device_map", "max_memory", "offload_folder", "tp_plan")
_FOR_FINDING = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token", "subfolder")
_SIZE = re.compile(r"^(num|n|d)_|_(size|dim|heads|layers|channels|embeddings)$")  # of the fields of a config


@dataclass(frozen=True)
class LoadRequest:
    """What to build a model or a pipeline from, and with which options."""

    source: str | os.PathLike[str]  # a name on the hub, a folder or a file
    load: LoadOptions
    options: Mapping[str, Any] = field(default_factory=dict)  # for the library
    may_load: bool = True  # False for a mere plan

    def given(self, *wanted: str) -> dict[str, Any]:
        return {name: self.options[name] for name in wanted if self.options.get(name) is not None}

    def other_options(self, *taken: str) -> dict[str, Any]:
        skipped = (*_FOR_FINDING, *_FOR_THE_LIBRARY, "use_safetensors", "low_cpu_mem_usage", "config", *taken)
        return {name: value for name, value in self.options.items() if name not in skipped}

    def for_component(self, folder: Path) -> LoadRequest:
        """Return the request for one model of a pipeline. Only some may have the variant, and dtypes may differ."""
        is_there = bool(self.load.variant) and has_variant(folder, str(self.load.variant))
        load = self.load.for_component(folder.name, is_there, torch.float32)
        return LoadRequest(folder, load, self.given("use_safetensors", "low_cpu_mem_usage"), self.may_load)

    def for_file(self, name: str) -> LoadRequest:
        """Return the request for a pipeline's model whose weights are in the file that its own option names."""
        options = self.given(*_FOR_FINDING) | {"config": self.source, "subfolder": name}
        return checked(LoadRequest(self.options[name], self.load.for_component(name, False, torch.float32), options))


class OnlyByLibrary(HookParallelError):
    """The model cannot be built without reading its weights, or its library does not know it."""


class Built(NamedTuple):
    """A model with a loader, or else one that its library has loaded, with the reason."""

    model: nn.Module
    loader: Loader | None
    reason: str | None = None


def checked(request: LoadRequest) -> LoadRequest:
    if not isinstance(request.source, (str, os.PathLike)):
        raise HookParallelError(f"{quoted(request.source)} is no name or path. Give a model's name, folder or file.")
    if refused := [name for name in _FOR_PLACING if request.options.get(name) is not None]:
        raise HookParallelError(f"{refused[0]}= would have the model placed twice. Leave it to the placement.")
    options = dict(request.options)
    older = options.pop("torch_dtype", None)
    source = os.path.expanduser(request.source)
    if (isinstance(request.source, os.PathLike) or os.path.isabs(source)) and not os.path.exists(source):
        raise HookParallelError(f"{quoted(source)} does not exist. Check the path.")
    load = dataclasses.replace(request.load, dtype=request.load.dtype or older)
    return dataclasses.replace(request, source=source, load=load, options=options)


def build(cls: Any, request: LoadRequest) -> tuple[Any, dict[str | None, Built]]:
    """Build a model or a pipeline. Returns it, and its models by name."""
    with _as_our_error(request):
        if diffusers.is_pipeline_class(cls):
            return _build_pipeline(cls, request)
        request.load.require_names(())
        built = _build_model(cls, request)
        return built.model, {None: built}


def build_from_folder(request: LoadRequest, class_name: str | None) -> dict[str | None, Built]:
    """Build the models of a folder that says what they are. Returns them by name."""
    path = Path(request.source)
    with _as_our_error(request):
        if (path / "model_index.json").is_file():
            return _build_components(path, request)
        return {None: _build_model(_class_named(config_beside(path), class_name), request)}


def config_beside(path: Path) -> dict[str, Any]:
    """Return the config.json of a local model's folder or file, or an empty dict if there is none."""
    file = (path if os.path.isdir(path) else path.parent) / "config.json"
    config = parse_json(read_file(file), "config.json") if os.path.isfile(file) else {}
    return config if isinstance(config, dict) else {}


@contextlib.contextmanager
def _as_our_error(request: LoadRequest) -> Iterator[None]:
    """Turn a library's error into ours. It may raise anything at a bad config, and often does not name the field."""
    try:
        yield
    except HookParallelError:
        raise
    except Exception as error:
        path = Path(request.source, str(request.options.get("subfolder") or ""))
        fix = "Check the name or path, the class and its options."
        if os.path.exists(path) and (odd := list(_odd_sizes(config_beside(path)))):
            fix = f"Sizes and counts must be whole numbers above 0, and config.json has {', '.join(odd[:5])}. {fix}"
        raise HookParallelError(
            f"Cannot build a model from {quoted(str(request.source))}: {summary(error).rstrip('.:')}. {fix} "
            f"This is {hf_compat.describe_versions()}."
        ) from error


def _odd_sizes(config: Mapping[str, Any]) -> Iterator[str]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _odd_sizes(value)
        elif _SIZE.search(name) and (type(value) in (str, float) or (type(value) is int and value < 1)):
            yield f"{name}: {quoted(value)}"


def _build_model(cls: Any, request: LoadRequest) -> Built:
    if getattr(cls, "__name__", "") == "AutoModel" and hasattr(cls, "load_config"):
        cls = _class_named(cls.load_config(request.source, **request.given(*_FOR_FINDING)))
    is_class = isinstance(cls, type)
    path = Path(request.source)
    try:
        if is_class and (transformers.is_model_class(cls) or transformers.is_auto_class(cls)):
            hf_compat.require("transformers")
            if path.is_file() and path.suffix.lower() == ".gguf":
                options = {**request.options, "gguf_file": path.name}
                request = dataclasses.replace(request, source=path.parent, options=options)
            return _build_transformers(cls, request)
        if is_class and diffusers.is_model_class(cls):
            hf_compat.require("diffusers")
            return _build_diffusers(cls, request)
    except OnlyByLibrary as reason:
        if not request.may_load:
            raise
        return _by_library(cls, request, str(reason))
    raise HookParallelError(
        f"{quoted(cls)} is no model or pipeline class of transformers or diffusers. Build the model on meta, and pass "
        "it to hp.install with weights=."
    )


def _class_named(config: Mapping[str, Any], given: str | None = None) -> Any:
    """Return the class that a model's config.json names. Only the two libraries are looked in."""
    library = "diffusers"
    name = config.get(hf_compat.CLASS_NAME)
    if name is None:
        library = "transformers"
        name = next(iter(config.get("architectures") or ["AutoModel"]))
    name = given or name
    found = getattr(importlib.import_module(library), str(name), None)
    if not isinstance(found, type):
        kind = HookParallelError if given else OnlyByLibrary
        raise kind(f"The installed {library} has no class {quoted(name)}. Check the name, or upgrade {library}.")
    return found


def _by_library(cls: Any, request: LoadRequest, reason: str) -> Built:
    load = request.load
    library = "diffusers" if diffusers.is_model_class(cls) else "transformers"
    if asked := [name for name in ("rename", "quantize") if getattr(load, name) is not None]:
        raise HookParallelError(f"{asked[0]}= cannot be applied, because {reason}. Leave it out.")
    dtype = {hf_compat.dtype_option(library): found} if (found := parse_dtype(load.dtype)) else {}
    variant = {"variant": load.variant} if load.variant else {}
    return Built(cls.from_pretrained(request.source, **dtype, **variant, **request.options), None, reason)


def _require_plain(request: LoadRequest, is_quantized: object) -> None:
    if is_quantized:
        raise OnlyByLibrary("it builds the quantized layers")
    if asked := [name for name in _FOR_THE_LIBRARY if request.options.get(name)]:
        raise OnlyByLibrary(f"{asked[0]}= is given")


def _open(request: LoadRequest, find_weights: Callable[..., Files], **more: Any) -> Checkpoint:
    """Open the named file, or else those that the library finds. If that fails, its loader may yet know better."""
    if os.path.isfile(request.source):
        return Checkpoint(request.source)
    options = request.given(*_FOR_FINDING, "use_safetensors", "gguf_file")
    try:
        files = find_weights(str(request.source), request.load.variant or None, **more, **options)
        first = Path(files.paths[0])
    except Exception as error:
        raise OnlyByLibrary(f"the search for its files failed ({summary(error)})") from None
    return Checkpoint(first.parent if files.weight_map else first, files=files)


def _build_transformers(cls: Any, request: LoadRequest) -> Built:
    import transformers as library

    if request.options.get("gguf_file"):
        _open(request, transformers.find_weights).close()  # which refuses a bad file quickly
        raise OnlyByLibrary("it converts GGUF files as it loads them")
    home = str(Path(request.source).parent if os.path.isfile(request.source) else request.source)
    where = request.given(*_FOR_FINDING)
    if not os.path.isfile(request.source) and library.utils.find_adapter_config_file(home, **where):
        raise OnlyByLibrary("it adds the adapter")
    config = request.options.get("config")
    options = request.other_options()
    if not isinstance(config, library.PretrainedConfig):
        reader = getattr(cls, "config_class", None) or library.AutoConfig
        trust = {name: options.pop(name) for name in ["trust_remote_code"] if name in options}
        config, options = reader.from_pretrained(config or home, return_unused_kwargs=True, **where, **trust, **options)
        options = {name: value for name, value in options.items() if name in request.other_options()} | trust
    is_quantized = any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    _require_plain(request, is_quantized)
    if getattr(config, "extra_files", None):
        raise OnlyByLibrary("a part of the model is in a file of its own")
    if options.get("trust_remote_code") and getattr(config, "auto_map", None):
        raise OnlyByLibrary("it runs the checkpoint's own code")
    if transformers.is_auto_class(cls):
        cls, config = transformers.resolve_auto_class(cls, config)
    if reason := transformers.why_not_deferred():
        return _build_by_name(cls, config, request, reason)
    checkpoint = _open(request, transformers.find_weights, name=getattr(config, "transformers_weights", None))
    dtype = parse_dtype(request.load.dtype)
    model: Any
    model, reading = transformers.build(
        cls, config, request.load.sources(checkpoint, not dtype), dtype or "auto", **options
    )
    model.config.name_or_path = model.name_or_path = home
    if model.can_generate() and "generation_config" not in options:
        arguments = dict.fromkeys([*_FOR_FINDING, "trust_remote_code"]) | {"subfolder": ""} | where
        with contextlib.suppress(OSError):  # a lone file, whose config was given
            model.adjust_generation_fn(None, False, None, home, **arguments | request.other_options())
    return Built(model, Loader(checkpoint, request.load, model.dtype, reading))


def _build_by_name(cls: Any, config: Any, request: LoadRequest, reason: str) -> Built:
    """Build for an older transformers, whose own loader is used unless it would drop scales or ignore an option."""
    load = request.load
    path = Path(request.source)
    if not path.is_file():
        path /= request.options.get("subfolder") or ""
    try:
        checkpoint = Checkpoint(path, load.variant)
    except HookParallelError:
        if path.is_file():
            raise
        raise OnlyByLibrary(reason) from None
    sources = load.sources(checkpoint, not parse_dtype(load.dtype))
    if not (
        path.is_file() or load.quantize or load.rename or any(isinstance(each, Packed) for each in sources.values())
    ):
        checkpoint.close()
        raise OnlyByLibrary(reason)
    dtype = parse_dtype(load.dtype) or usual_dtype(sources.values())
    attention = request.given("attn_implementation")
    return Built(
        transformers.build_empty(cls, config, dtype, **attention),
        Loader(checkpoint, dataclasses.replace(load, dtype=load.dtype or "auto"), dtype),
    )


def _build_diffusers(cls: Any, request: LoadRequest) -> Built:
    path = Path(request.source)
    home = request.options.get("config") or (path.parent if path.is_file() else request.source)
    subfolder = request.options.get("subfolder") or ""
    if path.is_file() and home == path.parent and not (path.parent / subfolder / "config.json").is_file():
        raise HookParallelError(
            f"{quoted(str(path))} has no config.json beside it. Pass config= with the model's folder or name, and "
            "subfolder= if that is a pipeline's."
        )
    config = cls.load_config(home, **request.given(*_FOR_FINDING))
    is_gguf = request.options.get("gguf_file") or (path.is_file() and path.suffix.lower() == ".gguf")
    if not is_gguf:
        _require_plain(request, config.get("quantization_config"))
    checkpoint = _open(request, diffusers.find_weights)
    load = request.load
    options = request.other_options("gguf_file")
    stored = usual_dtype(load.sources(checkpoint, keeps_fp8=True).values()) if load.dtype == "auto" else torch.float32
    dtype = parse_dtype(load.dtype) or getattr(request.options.get("quantization_config"), "compute_dtype", stored)
    model: Any = diffusers.build(cls, config, dtype, **options)
    model.register_to_config(**{hf_compat.NAME_OR_PATH: str(request.source)})
    loader = Loader(checkpoint, dataclasses.replace(load, for_converter=options), dtype)
    if is_gguf:
        diffusers.use_gguf_layers(model, loader.sources_for(model), dtype)
    fills_in = request.options.get("low_cpu_mem_usage") is False and not (is_gguf or path.is_file())
    if fills_in and (missing := sorted(model.state_dict().keys() - loader.sources_for(model).keys())):
        raise OnlyByLibrary(f"it gives initial values to {some(missing)}, which the checkpoint lacks")
    return Built(model, loader)


def _build_components(folder: Path, request: LoadRequest) -> dict[str | None, Built]:
    """Build the models of a pipeline, apart from those that the options supply."""
    index = parse_json(read_file(folder / "model_index.json"), "The pipeline's model_index.json")
    if not isinstance(index, dict):
        raise HookParallelError(f"{quoted(str(folder))} has a model_index.json that lists no components. Restore it.")
    built: dict[str | None, Built] = {}
    for name, entry in index.items():
        is_a_file = _names_a_file(request.options.get(name))
        if (name in request.options and not is_a_file) or Path(name).name != name:
            continue
        cls = diffusers.component_class(entry)
        if cls and (transformers.is_model_class(cls) or diffusers.is_model_class(cls)):
            with _as_our_error(own := request.for_file(name) if is_a_file else request.for_component(folder / name)):
                built[name] = _build_model(cls, own)
        elif is_a_file and isinstance(entry, list):
            raise HookParallelError(f"{name}= is a path, but {name} is no model of this pipeline. Pass the object.")
    request.load.require_names([name for name, entry in index.items() if isinstance(entry, list)])
    variant = request.load.variant
    if variant and built and not any(has_variant(folder / str(name), variant) for name in built):
        raise HookParallelError(f"No model in {quoted(str(folder))} has the variant {quoted(variant)}. Leave it out.")
    return built


def _names_a_file(option: object) -> bool:
    return isinstance(option, (str, os.PathLike))


def _build_pipeline(cls: Any, request: LoadRequest) -> tuple[Any, dict[str | None, Built]]:
    import diffusers as library

    folder = request.source
    if os.path.isfile(folder):
        raise HookParallelError(
            f"{quoted(str(folder))} is one file, and a pipeline is a folder. Load it with from_single_file, and pass "
            "the pipeline to hp.install."
        )
    hf_compat.require("diffusers")
    load = request.load
    by_library = request.options.get("quantization_config")
    if by_library and load.quantize:
        raise HookParallelError("quantize= and quantization_config= would both quantize the models. Leave one out.")
    if not os.path.isdir(folder):
        downloader = cls if hasattr(cls, "download") else library.DiffusionPipeline
        folder = downloader.download(folder, variant=load.variant, **request.options)
    built = {} if by_library else _build_components(Path(folder), request)
    dtype = load.dtype if isinstance(load.dtype, Mapping) else parse_dtype(load.dtype)
    options = {**request.options, **{str(name): each.model for name, each in built.items()}}
    pipeline = cls.from_pretrained(
        folder, variant=load.variant, **{hf_compat.dtype_option("diffusers"): dtype}, **options
    )
    pipeline.register_to_config(**{hf_compat.NAME_OR_PATH: str(request.source)})
    return pipeline, built
