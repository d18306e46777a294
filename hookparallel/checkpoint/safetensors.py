"""Safetensors checkpoints: their headers, plain reads of their tensors, and mappings of them."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import io
import math
import mmap
import os
import queue
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from ..devices.backend import CPU
from ..errors import HookParallelError, quoted
from ..utils.text import parse_json, read_file

_SMALLEST_SHARE = 4 << 20  # of a read, for a thread of its own
_LONGEST_READ = 64 << 20
READERS, _MOST_HANDLES = min(4, os.cpu_count() or 1), 64
_SAMPLES, _SAMPLE_BYTES = 64, 64 << 10

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class CheckpointFile:
    """One open file."""

    def __init__(self, path: Path, readers: int) -> None:
        self.path, self._readers = path.absolute(), readers
        handles = contextlib.ExitStack()
        self.close = weakref.finalize(self, handles.close)
        self._file = handles.enter_context(path.open("rb", buffering=0))
        self._opened = os.fstat(self._file.fileno())
        self._change_time = self._opened.st_ctime_ns
        self._digest: bytes | None = None  # from when its tensors are first used
        self._idle: queue.SimpleQueue[io.FileIO] = queue.SimpleQueue()  # a handle each, since Windows has no pread
        self._idle.put(self._file)
        for _ in range(1, readers):
            self._idle.put(handles.enter_context(path.open("rb", buffering=0)))
        self.check()  # all the handles are of one file

    def infos(self) -> dict[str, TensorInfo]:
        """The format allows no gaps, so offsets follow from the order and sizes that safetensors has validated."""
        with safetensors.safe_open(self.path, framework="pt", backend="pread") as header:
            slices = {key: header.get_slice(key) for key in header.offset_keys()}
            described = {key: (found.get_dtype(), found.get_shape()) for key, found in slices.items()}
        infos, end = {}, self._opened.st_size
        for key, (name, shape) in reversed(described.items()):
            if name not in _DTYPES:
                raise HookParallelError(f"{quoted(key)} has the dtype {name}, which torch lacks. Convert the file.")
            if name == "F4":
                shape[-1] //= 2  # torch counts pairs
            end -= math.prod(shape) * _DTYPES[name].itemsize
            infos[key] = TensorInfo(self, key, end, tuple(shape), _DTYPES[name])
        return dict(reversed(infos.items()))

    def is_intact(self) -> bool:
        """Whether the file that was opened, wherever it is now, is as it was."""
        now = os.fstat(self._file.fileno())
        if _identity(now) != _identity(self._opened):
            return False
        # A rewrite can restore the modification time, but not the change time. chmod and unlinking alter that too.
        if now.st_ctime_ns != self._change_time and self._digest not in (None, self._sample()):
            return False
        self._change_time = now.st_ctime_ns
        return True

    def _sample(self) -> bytes:
        """A digest of evenly spaced stretches, from the first byte to the last. They cover a small file whole."""
        length = min(_SAMPLE_BYTES, self._opened.st_size)
        starts = {(self._opened.st_size - length) * index // (_SAMPLES - 1) for index in range(_SAMPLES)}
        digest, buffer = hashlib.sha256(), memoryview(bytearray(length))
        for start in sorted(starts):
            self._read([(start, buffer)])
            digest.update(buffer)
        return digest.digest()

    def check(self) -> None:
        try:
            unchanged = self.is_intact() and _identity(self.path.stat()) == _identity(self._opened)
        except OSError:
            unchanged = False
        if not unchanged:
            raise self._changed()

    def _changed(self) -> HookParallelError:
        return HookParallelError(
            f"The checkpoint {quoted(str(self.path))} was changed, replaced or removed while weights rest in it. "
            "Install again with weights=."
        )

    def read_into(self, offset: int, target: torch.Tensor) -> None:
        self.read_all([(offset, target)])

    def read_all(self, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Fill contiguous CPU tensors from offsets. Unlike touching a mapping, a read survives a file that has shrunk.

        One thread cannot copy as fast as the file cache or an NVMe drive delivers. Each gets a run in the file's order,
        which the system then reads ahead of.
        """
        self._digest = self._digest or self._sample()
        pending = sorted(targets, key=lambda pair: pair[0])
        quota = max(-(-sum(target.nbytes for _, target in pending) // self._readers), _SMALLEST_SHARE)
        runs: list[list[tuple[int, memoryview]]] = [[] for _ in range(self._readers)]
        dealt = 0
        for offset, target in pending:
            buffer = _bytes_of(target)
            while part := buffer[: quota - dealt % quota]:
                runs[dealt // quota].append((offset, part))
                offset, dealt, buffer = offset + len(part), dealt + len(part), buffer[len(part) :]
        # A pool for each read costs little beside it, and leaves no thread for a dropped model to hold.
        with ThreadPoolExecutor(self._readers, "hookparallel reads") as pool:
            others = [pool.submit(self._read, run) for run in runs[1:] if run]
            self._read(runs[0])
        for other in others:
            other.result()
        self.require_intact()

    def read_on(self, pool: ThreadPoolExecutor, offset: int, target: torch.Tensor) -> list[Future[None]]:
        """Begin to fill a contiguous CPU tensor. Keep it alive until all are done, and then call ``require_intact``."""
        buffer = _bytes_of(target)
        starts = range(0, len(buffer), _LONGEST_READ)
        futures = [pool.submit(self._read, [(offset + at, buffer[at : at + _LONGEST_READ])]) for at in starts]
        self._digest = self._digest or self._sample()
        return futures

    def require_intact(self) -> None:
        if not self.is_intact():
            raise self._changed()

    def _read(self, run: list[tuple[int, memoryview]]) -> None:
        file = self._idle.get()
        try:
            for offset, buffer in run:
                file.seek(offset)
                while buffer and (count := file.readinto(buffer)):
                    buffer = buffer[count:]
                if buffer:
                    raise self._changed()
        except OSError as error:
            raise HookParallelError(f"Cannot read {quoted(str(self.path))}: {error}. Check the drive.") from error
        finally:
            self._idle.put(file)

    def map(self) -> mmap.mmap:
        """A private mapping: edits never reach the file."""
        self._digest = self._digest or self._sample()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)


@dataclass(frozen=True)
class TensorInfo:
    file: CheckpointFile
    key: str
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def mapped(self, mapping: mmap.mmap) -> torch.Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device=CPU)
        return torch.frombuffer(mapping, dtype=self.dtype, count=math.prod(self.shape), offset=self.offset).view(
            self.shape
        )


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
                self.files.append(file := CheckpointFile(path, readers))
                found = file.infos()
            except (OSError, ValueError, safetensors.SafetensorError) as error:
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
