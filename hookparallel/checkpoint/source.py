"""What ``weights=`` names: one file, an index of several, or a folder. A format says only where tensors' bytes lie."""

from __future__ import annotations

import json
import os
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from ..errors import HookParallelError, quoted, summary
from ..model.aliases import Window
from ..utils import torch_compat
from ..utils.text import parse_json, read_file
from .file import CheckpointFile, Computed, Source, TensorInfo, held

_PLAIN = {  # GGUF has these too, by the same names
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
}
_DTYPES = {
    **_PLAIN,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}
# In a GGUF header. Large models have some thousand tensors, and their vocabularies under 1.5 million items.
_GGUF_LIMITS = {"tensors": 1 << 15, "fields": 1 << 15, "items": 4_000_000, "bytes": 64 << 20}
_MAX_NESTING = 16
_MAX_ENTRIES = 1_000_000


class SafetensorsFile(CheckpointFile):
    """A safetensors file."""

    FORMAT = "safetensors"

    def sources(self) -> dict[str, TensorInfo]:
        """Read the header, which safetensors validates but whose offsets it does not tell.

        Opened for torch, it would map the whole file writable, which fails for one that is larger than RAM.
        """
        try:
            with safetensors.safe_open(str(self.path), framework="numpy"):
                length = int.from_bytes(self.read_bytes(0, 8), "little")
        except safetensors.SafetensorError as error:
            raise ValueError(error) from None
        header = json.loads(self.read_bytes(8, length))
        self.metadata = header.pop("__metadata__", None) or {}
        infos = {}
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            name = entry["dtype"]
            shape = entry["shape"]
            if name not in _DTYPES:
                raise HookParallelError(f"{quoted(key)} has the dtype {name}, which torch lacks. Convert the file.")
            if name == "F4":
                shape[-1] //= 2  # torch counts pairs
            infos[key] = TensorInfo(
                (key,), tuple(shape), _DTYPES[name], None, self, 8 + length + entry["data_offsets"][0]
            )
        return infos


def _package() -> Any:
    try:
        import gguf
    except ImportError:
        raise HookParallelError('GGUF files need the gguf package. Run: pip install "hookparallel[gguf]"') from None
    return gguf


def _read_header(path: Path) -> Any:
    gguf = _package()

    counts: Counter[str] = Counter()

    def note(what: str, count: int) -> None:
        counts[what] += int(count)
        if counts[what] > _GGUF_LIMITS[what]:
            raise ValueError(f"its header has over {_GGUF_LIMITS[what]:,} {what}")

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        """Checks lengths and skips lists. The package believes any length, and makes arrays for each item."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            found = super()._get(offset, dtype, count, override_order)
            if len(found) != count:
                raise ValueError("it ends too early")
            if "data_offset" not in vars(self):
                note("bytes", found.nbytes)
            return found

        def _build_fields(self, offset: int, count: int) -> Any:
            if self.byte_order != "I":
                raise ValueError("it was written for a big-endian machine")
            note("tensors", self._get(8, "uint64")[0])
            note("fields", count)
            return super()._build_fields(offset, count)

        def _get_field_parts(self, offset: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(offset, raw_type)
            kind, count = struct.unpack_from("<IQ", self.data, offset)
            if kind == gguf.GGUFValueType.ARRAY:
                note("fields", count)
                return super()._get_field_parts(offset, raw_type)
            note("items", count)
            end = offset + 12
            data = memoryview(self.data)
            if kind == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", data, end)[0]
            else:
                end += count * self.gguf_scalar_to_np[kind]().itemsize
            note("bytes", end - offset)
            return end - offset, [], [], [gguf.GGUFValueType.ARRAY]

    try:
        return Reader(path)
    except (KeyError, IndexError, OverflowError, RecursionError, TypeError, struct.error) as error:
        raise ValueError(summary(error)) from None


class GGUFFile(CheckpointFile):
    """A GGUF file, whose quantized tensors are read as the bytes of their blocks."""

    FORMAT = "GGUF"

    def sources(self) -> dict[str, TensorInfo]:
        infos = {}
        for tensor in _read_header(self.path).tensors:
            dtype = _PLAIN.get(tensor.tensor_type.name)
            shape = tuple(reversed(tensor.shape.tolist())) if dtype else tensor.data.shape
            packing = None if dtype else int(tensor.tensor_type)
            infos[tensor.name] = TensorInfo(
                (tensor.name,), shape, dtype or torch.uint8, packing, self, tensor.data_offset
            )
        return infos


def unpacked(source: Source) -> Source:
    """Return a source of the values that GGUF's quantized blocks stand for."""
    gguf = _package()
    kind = gguf.GGMLQuantizationType(source.packing)

    def unpack() -> Tensor:
        try:
            return torch.from_numpy(gguf.dequantize(source.values().numpy(), kind))
        except NotImplementedError:
            raise HookParallelError(
                f"The gguf package cannot unpack {quoted(source.keys[0])}, which is {kind.name}. Use another file."
            ) from None

    return Computed(source.keys, gguf.quant_shape_from_byte_shape(source.shape, kind), torch.float32, None, unpack)


class PickledFile(CheckpointFile):
    """A file that ``torch.save`` wrote."""

    FORMAT = "a torch checkpoint"

    def sources(self) -> dict[str, Source]:
        """Find the tensors. A file from before torch 1.6, or one that was packed again, is read into RAM whole."""
        is_archive = zipfile.is_zipfile(self.path)
        records = self._records() if is_archive else {}
        tensors = self._load(map_location="meta") if records else {}
        offsets = {key: torch_compat.offset_in_file(tensor) for key, tensor in tensors.items()}
        if not records or any(offset not in records for offset in offsets.values()):
            return {key: held(tensor, (key,)) for key, tensor in self._load(map_location="cpu").items()}
        sources = {}
        for key, tensor in tensors.items():
            storage = TensorInfo((key,), (records[offsets[key]],), torch.uint8, None, self, offsets[key])
            if tensor.untyped_storage().nbytes() > storage.nbytes:
                raise ValueError(f"{quoted(key)} is larger than its storage")
            start = int(tensor.storage_offset()) * tensor.element_size()
            sources[key] = storage.view(Window(start, tensor.shape, tensor.stride(), tensor.dtype))
        return sources

    def _records(self) -> dict[int, int]:
        """Return the size of each record by its offset, if they all lie in the file as they would in RAM."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                entries = archive.infolist()
                if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
                    if sum(entry.file_size for entry in entries) > 100 * self.size:
                        raise ValueError("it would unpack to over 100 times its size")
                    return {}
                if any(entry.filename.endswith("/byteorder") and archive.read(entry) != b"little" for entry in entries):
                    return {}
            sizes = {entry.filename.partition("/")[2]: entry.file_size for entry in entries}
            records = {offset: sizes[name] for name, offset in torch_compat.record_offsets(self.path).items()}
        except (zipfile.BadZipFile, RuntimeError, KeyError) as error:
            raise ValueError(summary(error)) from None
        if any(offset + size > self.size for offset, size in records.items()):
            raise ValueError("a record ends after the file does")
        return records

    def _load(self, map_location: str) -> dict[str, Tensor]:
        try:
            content = torch.load(self.path, map_location=map_location, weights_only=True)
        except Exception as error:  # an unpickler may raise anything
            if "GLOBAL" in str(error):
                raise HookParallelError(
                    f"{quoted(str(self.path))} holds Python objects, and loading them could run any code. If you trust "
                    "it, load it yourself, and save its state_dict() as safetensors."
                ) from None
            if "not in the zipfile format" in str(error):
                raise ValueError("this torch cannot safely load the format from before torch 1.6") from None
            raise ValueError("torch cannot load it") from error
        tensors = dict(_tensors_in(content, (), iter(range(_MAX_ENTRIES))))
        if not tensors:
            raise ValueError("it holds no dict of tensors")
        return tensors


def _tensors_in(node: Any, route: tuple[str, ...], allowance: Iterator[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested dicts. A trainer's nesting, as under "state_dict", becomes a prefix of keys."""
    if len(route) > _MAX_NESTING or next(allowance, None) is None:
        raise ValueError(f"it has over {_MAX_ENTRIES} entries, or nests them over {_MAX_NESTING} deep")
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from _tensors_in(child, (*route, str(key)), allowance)
    elif route and isinstance(node, Tensor):
        if hasattr(node, "__tensor_flatten__") or node.layout is not torch.strided or node.is_quantized:
            raise HookParallelError(
                f"{quoted('.'.join(route))} is no plain tensor. Load the file with torch.load(mmap=True) and "
                "load_state_dict(assign=True), and install without weights=."
            )
        yield ".".join(route), node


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
    """The files of one checkpoint."""

    paths: list[str] | list[Path]
    weight_map: Mapping[str, str] = {}  # for shards, the name of the file that holds each key


class Checkpoint:
    """The tensors of a file, a sharded index or a folder, by key. Only headers are read."""

    def __init__(self, source: str | os.PathLike[str], variant: str | None = None, files: Files | None = None) -> None:
        """Open a checkpoint. ``files`` are those that the model's library has found there."""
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
        """Open a folder's other files, for when its main one lacks keys. Returns whether there were any."""
        siblings = self._siblings
        self._siblings = []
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
                    self.sources[key] = source
                    self._found_in[key] = path.name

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
    """Choose what to load from a folder: one file or index, or several files that each hold a part."""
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
    """Return the files beside this one that may hold more of the same model."""
    others = _named_for(file.parent, None, "*.safetensors") if file.suffix == ".safetensors" else []
    return [path for path in others if path != file and not _VARIANT.match(path.name)]


def _files_of(entries: list[Path]) -> Files:
    """Return the entries themselves, or the shards that an index names."""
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
