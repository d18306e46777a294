"""What ``weights=`` names: one file, an index of several, or a folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ..errors import HookParallelError, quoted
from . import folders
from .file import CheckpointFile, Source, TensorInfo
from .gguf import GGUFFile
from .pickled import PickledFile
from .safetensors import SafetensorsFile

# By suffix; any other is tried as safetensors.
_FORMATS: dict[str, type[CheckpointFile]] = {".gguf": GGUFFile, **dict.fromkeys(folders.PICKLE_SUFFIXES, PickledFile)}


class Checkpoint:
    """The tensors of a file, a sharded index or a folder, by key. Only headers are read."""

    def __init__(self, source: str | os.PathLike[str], variant: str | None = None) -> None:
        if not isinstance(source, (str, os.PathLike)):
            raise HookParallelError(f"weights= takes the path of a checkpoint's file or folder; got {quoted(source)}.")
        self.path = Path(source).expanduser()
        self.sources: dict[str, Source] = {}
        self.files: list[CheckpointFile] = []
        self._found_in: dict[str, str] = {}
        is_folder = os.path.isdir(self.path)
        paths = folders.entries_of(self.path, variant) if is_folder else [self.path]
        self._siblings = folders.siblings_of(paths[0]) if is_folder and len(paths) == 1 and not variant else []
        index = folders.read_index(paths[0]) if paths[0].suffix.lower() == ".json" else {}
        self._add([paths[0].parent / name for name in dict.fromkeys(index.values())] or paths, index)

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
