"""What ``weights=`` names: one file, an index of several, or a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import HookParallelError, quoted
from ..utils.text import parse_json, read_file
from .file import CheckpointFile, Source, TensorInfo
from .headers import GGUFFile, PickledFile, SafetensorsFile

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
# By suffix; any other is tried as safetensors.
_FORMATS: dict[str, type[CheckpointFile]] = {".gguf": GGUFFile, **dict.fromkeys(_PICKLE_SUFFIXES, PickledFile)}
# For a model that has no library to find its files. A variant's name may stand at any dot in them.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
_VARIANT = re.compile(r"(?:(?:diffusion_)?pytorch_)?model(?:-\d+-of-\d+)?\.(\w+)(?:-\d+-of-\d+)?\.(?:safetensors|bin)$")


class Files(NamedTuple):
    paths: list[str] | list[Path]
    weight_map: Mapping[str, str] = {}  # for shards, the name of the file that holds each key


class Checkpoint:
    """The tensors of a file, a sharded index or a folder, by key. Only headers are read."""

    def __init__(self, source: str | os.PathLike[str], variant: str | None = None, files: Files | None = None) -> None:
        """``files`` are those that the model's library has found there."""
        self.path = Path(source).expanduser()
        self.sources: dict[str, Source] = {}
        self.files: list[CheckpointFile] = []
        self._found_in: dict[str, str] = {}
        is_folder = os.path.isdir(self.path)
        files = files or _files_of(_entries_of(self.path, variant) if is_folder else [self.path])
        paths = list(map(Path, files.paths))
        may_have_more = is_folder and len(paths) == 1 and not (variant or files.weight_map)
        self._siblings = _siblings_of(paths[0]) if may_have_more else []
        self._add(paths, files.weight_map)

    def add_siblings(self) -> bool:
        """For a folder whose main file lacks keys. False if it has no other files."""
        siblings, self._siblings = self._siblings, []
        self._add(siblings, self._found_in)
        return bool(siblings)

    def _add(self, paths: list[Path], index: Mapping[str, str]) -> None:
        for path in paths:
            for key, source in self._open(path).items():
                if key in self.sources and key not in index:
                    raise HookParallelError(
                        f"{quoted(key)} is in both {quoted(self._found_in[key])} and {quoted(path.name)}. "
                        "Name one file or index, not the folder."
                    )
                if key not in self.sources or Path(index[key]).name == path.name:
                    self.sources[key], self._found_in[key] = source, path.name

    def _open(self, path: Path) -> Mapping[str, Source]:
        kind = _FORMATS.get(path.suffix.lower(), SafetensorsFile)
        try:
            self.files.append(kind(path))
            return self.files[-1].sources()
        except (OSError, ValueError) as error:
            self.close()
            raise HookParallelError(
                f"Cannot read {quoted(str(path))} as {kind.FORMAT}: {error}. "
                "It is missing, truncated, corrupt or in another format; check the path, or download it again."
            ) from None

    def forget_values(self) -> None:
        """Keep only the tensors that are in a file."""
        self.sources = {key: source for key, source in self.sources.items() if isinstance(source, TensorInfo)}

    def close(self) -> None:
        for file in self.files:
            file.close()


def has_variant(folder: object, variant: str) -> bool:
    """Whether any file in a folder is named for the variant, in whichever of the libraries' ways."""
    return isinstance(folder, (str, os.PathLike)) and bool(_named_for(Path(folder), variant, "*"))


def _named_for(folder: Path, variant: str | None, *patterns: str) -> list[Path]:
    files = sorted(path for pattern in patterns for path in folder.glob(f"[!.]{pattern}"))
    return [path for path in files if not variant or re.search(rf"\.{re.escape(str(variant))}[.-]", path.name)]


def _entries_of(folder: Path, variant: str | None) -> list[Path]:
    """One file or index, or several files that each hold a part."""
    infix = f".{variant}" if variant else ""
    by_name = {path.name.replace(infix, "", 1): path for path in _named_for(folder, variant, "*")}
    if usual := [by_name[name] for name in _USUAL_NAMES if name in by_name]:
        return usual[:1]
    where = quoted(str(folder))
    if (folder / "model_index.json").is_file():
        raise HookParallelError(f"{where} holds a whole pipeline. Name one model's folder in it, or pass the pipeline.")
    for patterns in (["*.safetensors.index*.json"], ["*.safetensors"], ["*.gguf"], [f"*{s}" for s in _PICKLE_SUFFIXES]):
        files = _named_for(folder, variant, *patterns)
        if len(files) > 1 and files[0].suffix != ".safetensors":
            names = " and ".join(quoted(path.name) for path in files[:2])
            raise HookParallelError(
                f"The folder {where} has several checkpoints, such as {names}. Name the one to load."
            )
        if files:
            return files
    if variant:
        others = ", ".join(sorted({match[1] for path in folder.iterdir() if (match := _VARIANT.match(path.name))}))
        raise HookParallelError(
            f"The folder {where} has no variant {quoted(variant)}. Leave variant= out"
            + (f", or choose from: {others}." if others else ".")
        )
    raise HookParallelError(f"The folder {where} has no .safetensors, .gguf, .bin or .pt file. Name the file to load.")


def _siblings_of(file: Path) -> list[Path]:
    """The files beside it that may hold more of the same model."""
    others = _named_for(file.parent, None, "*.safetensors") if file.suffix == ".safetensors" else []
    return [path for path in others if path != file and not _VARIANT.match(path.name)]


def _files_of(entries: list[Path]) -> Files:
    """The entries themselves, or the shards that an index names."""
    path = entries[0]
    if path.suffix.lower() != ".json":
        return Files(entries)
    content = parse_json(read_file(path), f"The index {quoted(str(path))}")
    index = content.get("weight_map") if isinstance(content, dict) else None
    names = list(index.values()) if isinstance(index, dict) else []
    if not names or not all(isinstance(n, str) and not Path(n).anchor and ".." not in Path(n).parts for n in names):
        raise HookParallelError(
            f"{quoted(str(path))} is not a checkpoint index: its 'weight_map' must name files in its own folder."
        )
    return Files([path.parent / name for name in dict.fromkeys(names)], index or {})
