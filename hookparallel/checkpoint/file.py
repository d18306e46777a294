"""Where a tensor's values come from: plain reads and mappings of a file of any format, whose changes are noticed.

Some tensors are not in a file as they are used, but are cast, fused, transposed or unpacked.
A model's own library renames, fuses, splits and casts a checkpoint's tensors as it loads them. Given ``Deferred`` ones,
it runs in a moment and takes no RAM, and what it leaves in the model says how to make each weight from the file.
"""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..devices.backend import CPU
from ..devices.transfer import bytes_of
from ..errors import HookParallelError, quoted
from ..model.aliases import Window
from ..utils import torch_compat
from ..utils.torch_compat import tree_leaves, tree_map

_SMALLEST_SHARE = 4 << 20  # of a read, for a thread of its own
_LONGEST_READ = 1 << 30  # macOS refuses one of 2 GiB
_READERS = min(4, os.cpu_count() or 1)
_SAMPLES, _SAMPLE_BYTES = 64, 64 << 10
CHUNK = 16 << 20  # of RAM, for reading to a GPU, casting and comparing
# Windows charges a private mapping to the commit limit, so only what is needed is mapped. Elsewhere each mapping holds
# a file descriptor, so there is one.
_WINDOW = 64 << 20 if sys.platform == "win32" else 1 << 62
_MAP_NORESERVE = 0x4000  # Linux otherwise refuses a private mapping that is larger than RAM plus swap

_aten = torch.ops.aten


class Identity(NamedTuple):
    """What tells a file from another, and from itself after a write."""

    inode: int
    size: int
    modified: int

    @staticmethod
    def of(file: str | Path | int) -> Identity | None:
        """For a path or a descriptor. None if there is no such file."""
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
        self._digest: bytes | None = None  # from when its tensors are first used

    def sources(self) -> Mapping[str, Source]:
        """Each tensor by its key. Raises ``ValueError`` for a bad file."""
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
        """A digest of evenly spaced stretches, from the first byte to the last. They cover a small file whole."""
        length = min(_SAMPLE_BYTES, self.size)
        starts = {(self.size - length) * index // (_SAMPLES - 1) for index in range(_SAMPLES)}
        digest, buffer = hashlib.sha256(), memoryview(bytearray(length))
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
                offset, dealt, buffer = offset + len(part), dealt + len(part), buffer[len(part) :]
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
        """A private mapping: edits never reach the file."""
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
        """In RAM, contiguous, and the caller's own."""
        raise NotImplementedError

    def chunks(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Its bytes in pieces, each with its offset, and each valid until the next."""
        yield 0, bytes_of(self.values())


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


class Mappings:
    """Makes tensors over mappings of their files. Each mapping lasts as long as a tensor over it does."""

    def __init__(self) -> None:
        self._made: dict[tuple[CheckpointFile, int, int], mmap.mmap] = {}

    def tensor(self, info: TensorInfo) -> torch.Tensor:
        if not info.nbytes:
            return torch.empty(info.shape, dtype=info.dtype, device=CPU)
        start, end = info.offset - info.offset % _WINDOW, info.offset + info.nbytes
        if end > start + _WINDOW:
            start = info.offset - info.offset % mmap.ALLOCATIONGRANULARITY
        else:
            end = min(start + _WINDOW, info.file.size)
        if (info.file, start, end) not in self._made:
            self._made[info.file, start, end] = info.file.map(start, end)
        mapping, count = self._made[info.file, start, end], math.prod(info.shape)
        return torch.frombuffer(mapping, dtype=info.dtype, count=count, offset=info.offset - start).view(info.shape)


@dataclass(frozen=True)
class Computed(Source):
    """It is computed when it is moved to its place, so that RAM holds one such tensor at a time."""

    compute: Callable[[], Tensor]  # returns memory that nothing else uses

    def values(self) -> Tensor:
        with torch.no_grad():
            return self.compute().contiguous()


@dataclass(frozen=True)
class Cast(Source):
    original: Source

    def values(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=CPU)
        for start, chunk in self.chunks():
            bytes_of(tensor)[start : start + len(chunk)] = chunk
        return tensor

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        before = self.original.dtype
        for start, chunk in self.original.chunks():
            yield start // before.itemsize * self.dtype.itemsize, bytes_of(chunk.view(before).to(self.dtype))


def cast(source: Source, dtype: torch.dtype) -> Source:
    return source if source.dtype == dtype else Cast(source.keys, source.shape, dtype, None, source)


def held(tensor: Tensor, keys: tuple[str, ...] = ()) -> Source:
    """For values that are in RAM already."""
    plain = tensor.detach()
    return Computed(keys, tuple(plain.shape), plain.dtype, None, plain.clone)


def view_of(source: Source, window: Window) -> Source:
    """A view of a source. A contiguous part of a tensor in a file is still in that file."""
    shape = tuple(window.shape)
    is_contiguous = torch.empty_strided(shape, window.stride, device="meta").is_contiguous()
    if is_contiguous and (window.offset, shape, window.dtype) == (0, source.shape, source.dtype):
        return source
    if is_contiguous and isinstance(source, TensorInfo):
        if window.offset + math.prod(shape) * window.dtype.itemsize > source.nbytes:
            raise ValueError("a tensor is larger than its storage")
        return dataclasses.replace(source, shape=shape, dtype=window.dtype, offset=source.offset + window.offset)
    return Computed(source.keys, shape, window.dtype, source.packing, lambda: window.onto(source.values()))


@dataclass
class _Memory:
    """What a tensor shares with its views. An edit in place replaces the source."""

    source: Source


class Deferred(Tensor):
    """Passes for a tensor in RAM, and notes what is done to it. It is read only if a result depends on its values."""

    memory: _Memory
    meta: Tensor  # with the same geometry

    __torch_function__ = torch_compat.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(source: Source) -> Deferred:
        return _over(_Memory(source), torch.empty(source.shape, dtype=source.dtype, device="meta"))

    @property
    def source(self) -> Source:
        return view_of(self.memory.source, self.window)

    @property
    def window(self) -> Window:
        meta = self.meta
        return Window(int(meta.storage_offset()) * meta.element_size(), meta.shape, meta.stride(), meta.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.memory.source.keys})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, Deferred) and func.is_view:
            views = func(first.meta, *args[1:], **kwargs)
            return tree_map(lambda view: _over(first.memory, view), views)
        if isinstance(first, Deferred) and func in (_aten._to_copy.default, _aten.clone.default):
            return Deferred.of(cast(first.source, kwargs.get("dtype") or first.dtype))
        inputs = [leaf.source for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Deferred)]
        keys = tuple(dict.fromkeys(key for source in inputs for key in source.keys))
        written = torch_compat.written_arguments(func, args, kwargs)
        if any(isinstance(target, Deferred) for target in written):
            return _edit(func, args, kwargs, written, keys)
        run = _recorded(func, args, kwargs)
        shapes = None if written else _on_meta(func, args, kwargs)
        if not isinstance(shapes, Tensor):
            return run()
        packing = inputs[0].packing if shapes.dtype == inputs[0].dtype else None
        return Deferred.of(Computed(keys, tuple(shapes.shape), shapes.dtype, packing, run))


def _over(memory: _Memory, meta: Tensor) -> Deferred:
    tensor: Deferred = torch_compat.make_wrapper(
        Deferred,
        meta.shape,
        strides=meta.stride(),
        storage_offset=meta.storage_offset(),
        dtype=meta.dtype,
        device="cpu",
    )
    tensor.memory, tensor.meta = memory, meta
    return tensor


def _recorded(func: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
    """The operation on its arguments as they are now. It can be given more, which go first."""
    noted = tree_map(lambda leaf: leaf.source if isinstance(leaf, Deferred) else leaf, (args, kwargs))

    def run(*leading: Tensor) -> Any:
        args, kwargs = tree_map(lambda leaf: leaf.values() if isinstance(leaf, Source) else leaf, noted)
        return func(*leading, *args, **kwargs)

    return run


def _on_meta(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """None if the shape of the result depends on values."""

    def meta(leaf: Any) -> Any:
        return leaf.meta if isinstance(leaf, Deferred) else leaf.to("meta") if isinstance(leaf, Tensor) else leaf

    args, kwargs = tree_map(meta, (args, kwargs))
    try:
        return func(*args, **{**kwargs, **({"device": torch.device("meta")} if "device" in kwargs else {})})
    except (RuntimeError, NotImplementedError):
        return None


def _edit(func: Any, args: Any, kwargs: Any, written: list[Any], keys: tuple[str, ...]) -> Deferred:
    target: Deferred = args[0]
    if len(written) > 1 or written[0] is not target or torch.Tag.inplace_view in func.tags:
        raise NotImplementedError(f"{func} cannot be deferred")
    before, window, run = target.memory.source, target.window, _recorded(func, args[1:], kwargs)

    def edited() -> Tensor:
        memory = before.values()
        run(window.onto(memory))
        return memory

    target.memory.source = Computed(keys, before.shape, before.dtype, before.packing, edited)
    return target
