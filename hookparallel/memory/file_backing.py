"""Weights that are mappings of a file. They are real tensors that take no RAM, which is how a weight rests on disk."""

from __future__ import annotations

import bisect
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from ..checkpoint.file import CHUNK, CheckpointFile, Identity, TensorInfo
from ..devices.transfer import bytes_of
from ..errors import HookParallelError, quoted
from ..model import formats
from ..model.index import Region, Weight

_SAMPLES = 61


@dataclass(eq=False)
class Mapped:
    """A weight that was mapped from its checkpoint here. Until it is edited, streaming reads the file instead."""

    info: TensorInfo
    tensor: Tensor
    versions: list[tuple[Tensor, int]]
    edited: bool

    @property
    def is_clean(self) -> bool:
        return not self.edited and all(tensor._version == version for tensor, version in self.versions)


@dataclass(frozen=True)
class ForeignFile:
    """A file that the model's own loader mapped."""

    path: str
    is_writable: bool  # the mapping; an edit of a private one never reaches the file
    identity: Identity

    def is_changed(self) -> bool:
        """Whether the file was written to, which a mapping shows. A mapping outlives its removal or replacement."""
        now = Identity.of(self.path)
        return now is not None and now.inode == self.identity.inode and now != self.identity


class FileBacking:
    """Knows which of a model's tensors are mappings, and which are copies that can return to one.

    Its own mappings are private, and their place in the file is known. A foreign one may be read-only, and writing to
    it would kill the process, so nothing here is ever written.
    """

    def __init__(self) -> None:
        self.is_lent = False  # the weights belong to a host, which reports its edits and moves its models often
        self.files: set[CheckpointFile] = set()  # those that its own mappings are of
        self._own: dict[int, Mapped] = {}  # by address
        self._foreign: weakref.WeakKeyDictionary[torch.UntypedStorage, ForeignFile | None] = weakref.WeakKeyDictionary()
        self._foreign_files: set[ForeignFile] = set()
        self._by_copy: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, Tensor]] = weakref.WeakKeyDictionary()

    def own(self, tensor: Tensor) -> Mapped | None:
        found = self._own.get(tensor.data_ptr()) if tensor.is_cpu else None
        if found and (found.tensor.dtype, found.tensor.stride()) == (tensor.dtype, tensor.stride()):
            return found
        return None

    def readable(self, tensor: Tensor) -> TensorInfo | None:
        """Return where a read of the file gives this tensor's bytes, or None if it is edited or not mapped here."""
        mapped = self.own(tensor)
        return mapped.info if mapped and mapped.is_clean else None

    def add_own(self, region: Region, info: TensorInfo, edited: bool) -> None:
        editable = [tensor for weight in region.weights for tensor in _editable(weight, region)]
        versions = [(tensor, tensor._version) for tensor in editable if not tensor.is_inference()]
        unwatched = any(formats.is_plain(w.value) and not formats.is_watched(w.value) for w in region.weights)
        self._own[region.tensor.data_ptr()] = Mapped(info, region.tensor, versions, edited or unwatched)

    def keep_only(self, regions: Collection[Region]) -> None:
        """Forget its own mappings, apart from those that these regions rest in."""
        live = {region.tensor.data_ptr() for region in regions if region.tensor.is_cpu}
        self._own = {address: mapped for address, mapped in self._own.items() if address in live}
        self.files = {mapped.info.file for mapped in self._own.values()}

    def find_edits(self) -> None:
        """Compare its own mappings with their files, to find the edits that no version counter shows."""
        for mapped in self._own.values():
            mapped.edited = mapped.edited or not equals(mapped.tensor, mapped.info)

    def add_foreign(self, tensor: Tensor) -> None:
        self._foreign[tensor.untyped_storage()] = None

    def find_foreign(self, tensors: Iterable[Tensor]) -> None:
        for tensor, file in mapped_among(each for each in tensors if not (self.is_mapped(each) or self.own(each))):
            self._foreign[tensor.untyped_storage()] = file
            self._foreign_files.add(file)

    def is_mapped(self, tensor: Tensor) -> bool:
        """Whether it is a foreign mapping."""
        return bool(self._foreign) and tensor.untyped_storage() in self._foreign

    def is_writable(self, tensor: Tensor) -> bool:
        file = self._foreign.get(tensor.untyped_storage()) if self._foreign else None
        return file is not None and file.is_writable

    def require_writable(self, tensors: Sequence[Tensor]) -> None:
        storages = formats.storages_of(tensors) if self._foreign else ()
        files = [self._foreign[storage] for storage in storages if storage in self._foreign]
        if not all(file and file.is_writable for file in files):
            raise HookParallelError(
                "The model edits a weight that rests in its file, which may be read-only. Load it without mapping the "
                "file, or give it a budget that holds it."
            )

    def require_unchanged(self, resting: Callable[[], Iterable[Tensor]]) -> None:
        """Raise if a mapped file was written to. Its mapping would show other values, or kill the process."""
        for own in self.files:
            own.check()
        changed = {file for file in self._foreign_files if file.is_changed()}
        for tensor in resting() if changed else ():
            if (file := self._foreign.get(tensor.untyped_storage())) and file in changed:
                raise HookParallelError(
                    f"{quoted(file.path)} was changed while weights are mapped from it. Load the model again."
                )

    def of(self, tensor: Tensor) -> Tensor | None:
        """Return the foreign mapping that a tensor is, or was copied from."""
        if self.is_mapped(tensor):
            return tensor
        found = self._by_copy.get(tensor.untyped_storage(), {}).get(tensor.data_ptr()) if self._by_copy else None
        is_alike = found is not None and (found.shape, found.dtype) == (tensor.shape, tensor.dtype)
        return found if is_alike and tensor.is_contiguous() else None

    def unedited(self, tensor: Tensor) -> Tensor | None:
        """Return what ``of`` does, unless their bytes differ. Tools edit through ``.data``, which no version shows."""
        found = self.of(tensor)
        if found is None or found is tensor:
            return found
        file = self._foreign[found.untyped_storage()]
        if (file and file.is_changed()) or not torch.equal(_sample(tensor), _sample(found)):
            return None
        pieces = () if self.is_lent else zip(bytes_of(tensor).split(CHUNK), bytes_of(found).split(CHUNK))
        return found if all(torch.equal(own.cpu(), mapped) for own, mapped in pieces) else None

    def note_copy(self, source: Tensor, copy: Tensor) -> None:
        if (found := self.of(source)) is not None and found.is_contiguous():
            self._by_copy.setdefault(copy.untyped_storage(), {})[copy.data_ptr()] = found

    def forget(self, tensor: Tensor) -> None:
        self._by_copy.get(tensor.untyped_storage(), {}).pop(tensor.data_ptr(), None)


def equals(tensor: Tensor, info: TensorInfo) -> bool:
    if (tuple(tensor.shape), tensor.dtype) != (info.shape, info.dtype) or not info.file.is_intact():
        return False
    flat = bytes_of(tensor.contiguous())
    return all(torch.equal(flat[start : start + len(chunk)].cpu(), chunk) for start, chunk in info.chunks())


def _sample(tensor: Tensor) -> Tensor:
    return bytes_of(tensor)[:: tensor.nbytes // _SAMPLES | 1].contiguous().cpu()


def _editable(weight: Weight, region: Region) -> list[Tensor]:
    own = [tensor for other, tensor in zip(weight.regions, formats.inner_tensors(weight.value)) if other is region]
    return [*own, weight.value] if isinstance(weight.value, Tensor) else own


def mapped_among(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, ForeignFile]]:
    """Yield the tensors that anyone mapped from a file, each with its file. macOS lists no mappings, so has none."""
    # Memory that torch allocated can be resized, so most models cost no look at the mappings.
    foreign = [t for t in tensors if t.is_cpu and t.nbytes and not t.untyped_storage().resizable()]
    if not foreign or not hasattr(psutil.Process, "memory_maps"):
        return
    ranges = list(_ranges())
    starts = [start for start, *_ in ranges]
    identities = {path: Identity.of(path) for path in {path for _, _, path, _ in ranges} if os.path.isfile(path)}
    for tensor in foreign:
        start, end, path, is_writable = ranges[bisect.bisect(starts, tensor.data_ptr()) - 1]
        if start <= tensor.data_ptr() < end and (identity := identities.get(path)):
            yield tensor, ForeignFile(path, is_writable, identity)


def _ranges() -> Iterator[tuple[int, int, str, bool]]:
    """Yield the start, end and path of each mapping, and whether it is writable, in the order of their addresses."""
    listed = {int(found.addr.partition("-")[0], 16): found for found in psutil.Process().memory_maps(grouped=False)}
    for start, following in itertools.pairwise([*sorted(listed), sys.maxsize]):
        found = listed[start]
        if "-" in found.addr:
            end = int(found.addr.partition("-")[2], 16)
        else:  # Windows gives a size, of which psutil keeps 32 bits
            identity = Identity.of(found.path)
            most = min(following - start, (identity.size if identity else 0) + mmap.ALLOCATIONGRANULARITY)
            end = start + found.rss + max(0, most - found.rss) // 2**32 * 2**32
        yield start, end, found.path, "w" in found.perms
