"""The empty models that ``hookparallel plan`` plans for."""

from __future__ import annotations

import contextlib
import importlib.util
from pathlib import Path

from ..checkpoint import names, pretrained
from ..checkpoint.loader import Loader
from ..checkpoint.pretrained import Built, Request
from ..checkpoint.source import Checkpoint
from ..errors import HookParallelError, quoted
from .skeleton import skeleton


def request_for(path: Path, dtype: str, variant: str | None, rename: list[str]) -> Request:
    if wrong := [pair for pair in rename if "=" not in pair]:
        raise HookParallelError(f"--rename is {quoted(wrong[0])}. Write it like old.=new.")
    pairs = {old: new for old, _, new in (pair.partition("=") for pair in rename)}
    return Request(path.expanduser(), dtype, variant, pairs or None, may_load=False)


def models_in(request: Request, prefix: str | None = None, class_name: str | None = None) -> dict[str | None, Built]:
    """The empty models to plan for, by name in a pipeline, or under None. They are of the real classes, if known."""
    path = Path(request.source)
    is_pipeline = (path / "model_index.json").is_file()
    if class_name or is_pipeline or (prefix is None and _names_a_class(path)):
        with contextlib.suppress(pretrained.OnlyByLibrary):
            return pretrained.build_from_folder(request, class_name)
    if is_pipeline:
        folders = [config.parent for config in sorted(path.glob("*/config.json"))]
        return {folder.name: models_in(request.for_component(folder))[None] for folder in folders}
    checkpoint = Checkpoint(path, request.variant)
    sources = names.below(names.renamed(checkpoint.sources, request.rename), prefix or "")
    if not sources:
        under = f" under {quoted(prefix)}" if prefix else ""
        raise HookParallelError(f"{quoted(str(path))} has no tensors{under}. Check it.")
    return {None: Built(skeleton(sources), Loader(checkpoint, request.dtype, request.rename, prefix or ""))}


def _names_a_class(path: Path) -> bool:
    """Whether the checkpoint is a model's own, with a config.json for a library that is installed."""
    is_usual = path.is_dir() or path.name.startswith(("model.", "pytorch_model.", "diffusion_pytorch_model."))
    config = pretrained.config_beside(path) if is_usual else {}
    libraries = {"_class_name": "diffusers", "model_type": "transformers"}
    return any(key in config and importlib.util.find_spec(name) for key, name in libraries.items())
