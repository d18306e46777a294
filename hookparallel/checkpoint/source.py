"""What ``weights=`` names: one file, an index of several, or a folder."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import HookParallelError, quoted
from ..utils.text import parse_json, read_file
from .file import READERS, CheckpointFile, TensorInfo
from .safetensors import SafetensorsFile

_FORMATS: dict[str, type[CheckpointFile]] = {".safetensors": SafetensorsFile}  # by suffix; any other is tried as that
_MOST_HANDLES = 64


class Checkpoint:
    """A safetensors file, a sharded index or a folder. Only headers are read."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, (str, os.PathLike)):
            raise HookParallelError(
                f"weights= takes the path of a safetensors file, index or folder; got {quoted(source)}."
            )
        self.path = Path(source).expanduser()
        self.infos: dict[str, TensorInfo] = {}
        self.files: list[CheckpointFile] = []
        paths = _shard_paths(self.path)
        readers = max(1, min(READERS, _MOST_HANDLES // len(paths)))
        for path in paths:
            try:
                file = _FORMATS.get(path.suffix.lower(), SafetensorsFile)(path, readers)
                self.files.append(file)
                found = file.infos()
            except (OSError, ValueError) as error:
                raise HookParallelError(
                    f"Cannot read {quoted(str(path))} as safetensors: {error}. "
                    "It is missing, truncated, corrupt or in another format; check the path, or download it again."
                ) from None
            if twice := found.keys() & self.infos.keys():
                raise HookParallelError(
                    f"{quoted(min(twice))} is in both {quoted(self.infos[min(twice)].file.path.name)} and "
                    f"{quoted(path.name)}. Name one file or index, not the folder."
                )
            self.infos.update(found)

    def close(self) -> None:
        for file in self.files:
            file.close()


def _shard_paths(path: Path) -> list[Path]:
    if os.path.isdir(path):
        indexes, files = (sorted(path.glob(f"[!.]*.safetensors{end}")) for end in (".index*.json", ""))
        if len(indexes) > 1 or not files:
            found = "several indexes" if files else "no .safetensors file"
            raise HookParallelError(f"The folder {quoted(str(path))} has {found}. Name the file or index to load.")
        return _shard_paths(indexes[0]) if indexes else files
    if path.suffix.lower() != ".json":
        return [path]
    index = parse_json(read_file(path), f"The index {quoted(str(path))}")
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(n, str) and not Path(n).anchor and ".." not in Path(n).parts for n in names):
        raise HookParallelError(
            f"{quoted(str(path))} is not a checkpoint index: its 'weight_map' must name files in its own folder."
        )
    return [path.parent / name for name in dict.fromkeys(names)]
