"""Where a tensor's values come from: reads and mappings of a file whose changes are noticed, or a computation."""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
import math
import mmap
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..devices.backend import CPU
from ..devices.transfer import bytes_of
from ..errors import HookParallelError, quoted
from ..model.aliases import Window

_SMALLEST_SHARE = 4 << 20  # of a read, for a thread of its own
_LONGEST_READ = 1 << 30  # macOS refuses one of 2 GiB
_READERS = min(4, os.cpu_count() or 1)
_SAMPLES = 64
_SAMPLE_BYTES = 64 << 10
CHUNK = 16 << 20  # of RAM, for reading to a GPU, casting and comparing
# Windows charges a private mapping to the commit limit, so only what is needed is mapped. Elsewhere each mapping holds
# a file descriptor, so there is one.
_WINDOW = 64 << 20 if sys.platform == "win32" else 1 << 62
_MAP_NORESERVE = 0x4000  # Linux otherwise refuses a private mapping that is larger than RAM plus swap


class Identity(NamedTuple):
    """What tells a file from another, and from itself after a write."""

    inode: int
    size: int
    modified: int

    @staticmethod
    def of(file: str | Path | int) -> Identity | None:
        """Return the identity of a path or a descriptor, or None if there is no such file."""
        try:
            status = os.stat(file)
        except OSError:
            return None
        return Identity(status.st_ino, status.st_size, status.st_mtime_ns)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    assert tensor.is_cpu and tensor.is_contiguous()  # a read into any other would overwrite foreign memory
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class CheckpointFile:
    """One open file. Each format is a subclass, which reads the header."""

    FORMAT: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._file = path.open("rb", buffering=0)
        self.close = weakref.finalize(self, self._file.close)
        self._identity = Identity.of(self._file.fileno())
        status = os.fstat(self._file.fileno())
        self.size = status.st_size
        self._change_time = status.st_ctime_ns
        self.metadata: Mapping[str, str] = {}  # the texts in its header
        self._digest: bytes | None = None  # from when its tensors are first used

    def sources(self) -> Mapping[str, Source]:
        """Return each tensor's source by its key. Raises ``ValueError`` for a bad file."""
        raise NotImplementedError

    def is_intact(self) -> bool:
        """Whether the file that was opened, wherever it is now, is as it was."""
        now = os.fstat(self._file.fileno())
        if Identity.of(self._file.fileno()) != self._identity:
            return False
        # A rewrite can restore the modification time, but not the change time. chmod and unlinking alter that too.
        if now.st_ctime_ns != self._change_time and self._digest not in (None, self._sample()):
            return False
        self._change_time = now.st_ctime_ns
        return True

    def _sample(self) -> bytes:
        """Return a digest of evenly spaced stretches, from the first byte to the last: all of a small file."""
        length = min(_SAMPLE_BYTES, self.size)
        starts = {(self.size - length) * index // (_SAMPLES - 1) for index in range(_SAMPLES)}
        digest = hashlib.sha256()
        buffer = memoryview(bytearray(length))
        for start in sorted(starts):
            self._read([(start, buffer)])
            digest.update(buffer)
        return digest.digest()

    def check(self) -> None:
        if Identity.of(self.path) != self._identity or not self.is_intact():
            raise self._changed()

    def _changed(self) -> HookParallelError:
        return HookParallelError(
            f"The checkpoint {quoted(str(self.path))} was changed, replaced or removed while weights rest in it. "
            "Install again with weights=."
        )

    def read_bytes(self, offset: int, count: int) -> bytearray:
        buffer = bytearray(count)
        self._read([(offset, memoryview(buffer))])
        return buffer

    def read_into(self, offset: int, target: torch.Tensor) -> None:
        self.read_all([(offset, target)])

    def read_all(self, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Fill contiguous CPU tensors from offsets. Unlike touching a mapping, a read survives a file that has shrunk.

        One thread cannot copy as fast as the file cache or an NVMe drive delivers. Each gets a run in the file's order,
        which the system then reads ahead of.
        """
        self._digest = self._digest or self._sample()
        pending = sorted(targets, key=lambda pair: pair[0])
        quota = max(-(-sum(target.nbytes for _, target in pending) // _READERS), _SMALLEST_SHARE)
        runs: list[list[tuple[int, memoryview]]] = [[] for _ in range(_READERS)]
        dealt = 0
        for offset, target in pending:
            buffer = _bytes_of(target)
            while part := buffer[: quota - dealt % quota]:
                runs[dealt // quota].append((offset, part))
                offset = offset + len(part)
                dealt = dealt + len(part)
                buffer = buffer[len(part) :]
        # A pool for each read costs little beside it, and leaves no thread for a dropped model to hold.
        with ThreadPoolExecutor(_READERS, "hookparallel reads") as pool:
            others = [pool.submit(self._read, run) for run in runs[1:] if run]
            self._read(runs[0])
        for other in others:
            other.result()
        if not self.is_intact():
            raise self._changed()

    def _read(self, run: list[tuple[int, memoryview]]) -> None:
        try:
            for offset, buffer in run:
                while buffer and (count := self._read_at(offset, buffer)):
                    offset += count
                    buffer = buffer[count:]
                if buffer:
                    raise self._changed()
        except OSError as error:
            raise HookParallelError(f"Cannot read {quoted(str(self.path))}: {error}. Check the drive.") from error

    def _read_at(self, offset: int, buffer: memoryview) -> int:
        """Read without the file's own position, which threads and forked children share."""
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer[:_LONGEST_READ]], offset)
        with self.path.open("rb", buffering=0) as file:  # Windows lets nothing replace a file that is open
            file.seek(offset)
            return file.readinto(buffer)

    def map(self, start: int, end: int) -> mmap.mmap:
        """Map a part of the file privately, so that edits never reach it."""
        self._digest = self._digest or self._sample()
        try:
            if sys.platform == "linux":
                return mmap.mmap(self._file.fileno(), end - start, mmap.MAP_PRIVATE | _MAP_NORESERVE, offset=start)
            return mmap.mmap(self._file.fileno(), end - start, access=mmap.ACCESS_COPY, offset=start)
        except OSError as error:
            raise HookParallelError(
                f"Cannot map {quoted(str(self.path))}: {error}. Enlarge the page file or swap, or rest less on disk."
            ) from error


@dataclass(frozen=True)
class Source:
    """Where the values of one tensor come from."""

    keys: tuple[str, ...]  # of the file's tensors that it is made from; none for a model's own constant
    shape: tuple[int, ...]
    dtype: torch.dtype
    packing: int | None  # the GGML type, if these are the bytes of quantized blocks

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_converted(self) -> bool:
        """Whether it comes from a file that does not hold it as it is used."""
        return bool(self.keys) and not isinstance(self, TensorInfo)

    def values(self) -> torch.Tensor:
        """Return the values in RAM, contiguous, and the caller's own. A subclass defines this or ``chunks``."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device=CPU)
        for start, chunk in self.chunks():
            bytes_of(tensor)[start : start + len(chunk)] = chunk
        return tensor

    def chunks(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield its bytes in pieces, each with its offset, and each valid until the next."""
        yield 0, bytes_of(self.values())

    def cast(self, dtype: torch.dtype) -> Source:
        return self if self.dtype == dtype else Cast(self.keys, self.shape, dtype, None, self)

    def view(self, window: Window) -> Source:
        if self.is_all(window):
            return self
        return Computed(self.keys, tuple(window.shape), window.dtype, self.packing, lambda: window.onto(self.values()))

    def is_all(self, window: Window) -> bool:
        return _is_contiguous(window) and (window.offset, window.shape, window.dtype) == (0, self.shape, self.dtype)

    def joined(self, others: Sequence[Source]) -> Source | None:
        """Return a source of its rows followed by those of the others, or None if that must be computed."""
        return None if others else self


def _is_contiguous(window: Window) -> bool:
    return torch.empty_strided(window.shape, window.stride, device="meta").is_contiguous()


@dataclass(frozen=True)
class TensorInfo(Source):
    """A tensor whose bytes lie in a file just as they are used. Only such a one can rest on disk."""

    file: CheckpointFile
    offset: int

    def values(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=CPU)
        self.file.read_into(self.offset, tensor)
        return tensor

    def chunks(self) -> Iterator[tuple[int, torch.Tensor]]:
        buffer = torch.empty(min(CHUNK, self.nbytes), dtype=torch.uint8, device=CPU)
        for start in range(0, self.nbytes, CHUNK):
            chunk = buffer[: self.nbytes - start]
            self.file.read_into(self.offset + start, chunk)
            yield start, chunk

    def view(self, window: Window) -> Source:
        """Return a source for a view. A contiguous part is still in the file."""
        if not _is_contiguous(window):
            return super().view(window)
        if window.offset + math.prod(window.shape) * window.dtype.itemsize > self.nbytes:
            raise ValueError("a tensor is larger than its storage")
        offset = self.offset + window.offset
        return dataclasses.replace(self, shape=tuple(window.shape), dtype=window.dtype, offset=offset)


class Mappings:
    """Makes tensors over mappings of their files. Each mapping lasts as long as a tensor over it does."""

    def __init__(self) -> None:
        self._made: dict[tuple[CheckpointFile, int, int], mmap.mmap] = {}

    def tensor(self, info: TensorInfo) -> torch.Tensor:
        if not info.nbytes:
            return torch.empty(info.shape, dtype=info.dtype, device=CPU)
        start = info.offset - info.offset % _WINDOW
        end = info.offset + info.nbytes
        if end > start + _WINDOW:
            start = info.offset - info.offset % mmap.ALLOCATIONGRANULARITY
        else:
            end = min(start + _WINDOW, info.file.size)
        if (info.file, start, end) not in self._made:
            self._made[info.file, start, end] = info.file.map(start, end)
        mapping = self._made[info.file, start, end]
        count = math.prod(info.shape)
        return torch.frombuffer(mapping, dtype=info.dtype, count=count, offset=info.offset - start).view(info.shape)


@dataclass(frozen=True)
class Computed(Source):
    """A tensor that is computed when it is moved to its place, so that RAM holds one such at a time."""

    compute: Callable[[], Tensor]  # returns memory that nothing else uses
    rows: tuple[tuple[Source, ...], ...] = ()  # if it only stacks some tensors: those at each index of its first axis

    def values(self) -> Tensor:
        with torch.no_grad():
            return self.compute().contiguous()


@dataclass(frozen=True)
class Cast(Source):
    """Another source in another dtype, which is cast piece by piece as it is read."""

    original: Source

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        before = self.original.dtype
        for start, chunk in self.original.chunks():
            yield start // before.itemsize * self.dtype.itemsize, bytes_of(chunk.view(before).to(self.dtype))


def held(tensor: Tensor, keys: tuple[str, ...] = ()) -> Source:
    """Return a source for values that are in RAM already."""
    plain = tensor.detach()
    return Computed(keys, tuple(plain.shape), plain.dtype, None, plain.clone)


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def usual_dtype(sources: Iterable[Source], otherwise: torch.dtype = torch.float32) -> torch.dtype:
    """Return the dtype that a model with these weights most likely computes in."""
    sizes: Counter[torch.dtype] = Counter()
    for source in sources:
        if is_wide_float(source.dtype):
            sizes[source.dtype] += math.prod(source.shape)
    return sizes.most_common(1)[0][0] if sizes else otherwise
