"""Bringing a block's arguments to its device, as if there were one memory.

A tensor is copied once per device per call. The original stays the truth: an edit of a copy is written back as soon as
the block returns, and an edit of the original drops or refreshes its copies.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import devices, trees
from ..links import Links
from ..trees import OBJECT, OPAQUE, TENSOR, TUPLE, kind_of
from ..weights import formats


@dataclass(slots=True, eq=False)
class Copy:
    """Holds no reference to the original, which can then be freed as early as without hooks."""

    tensor: Tensor
    version: int
    original_version: int | None  # None if it is not known, as for an inference tensor
    geometry: tuple[Any, ...]
    escaped: bool = False  # a block returned it, so it stands for the original in the parent's code

    def original(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.tensor.dtype, device=storage.device).set_(storage, *self.geometry)


@dataclass(slots=True)
class Visit:
    """What one block was lent."""

    device: torch.device
    layer: int | None = None  # the block's index in a KV cache
    swaps: trees.Swaps = field(default_factory=list)
    originals: list[Tensor] = field(default_factory=list)  # which it may edit unseen
    seen: set[int] = field(default_factory=set)
    needs_aligning: bool = False


def _is_cache(cls: type) -> bool:
    """An object that each block keeps its own entries in. Moving it whole would move every block's, every time."""
    return kind_of(cls) is OBJECT and any(base.__name__.lower().endswith("cache") for base in cls.__mro__)


is_cache: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_cache)


class Mover:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._copies: weakref.WeakKeyDictionary[UntypedStorage, dict[object, Copy]] = weakref.WeakKeyDictionary()
        self.has_copies = False
        self.cpu_computes = False
        self.staying: dict[int, Tensor] = {}  # lengths and the like, which the caller keeps on the CPU on purpose

    def reset(self) -> None:
        self._copies.clear()
        self.has_copies = False
        self.staying = {}

    def stays(self, tensor: Tensor) -> bool:
        if tensor.is_cpu:
            return id(tensor) in self.staying or not (tensor.dim() or self.cpu_computes)
        return tensor.is_meta

    def lend(self, node: Any, visit: Visit, depth: int = 0) -> Any:
        """Containers keep their identity, so that what a block writes into them is kept."""
        kind = kind_of(type(node))
        if kind is TENSOR:
            if node.device != visit.device and not self.stays(node):
                return self.fetch(node, visit.device)
            if self.has_copies:
                visit.originals.append(node)
            return node
        if kind is OPAQUE or id(node) in visit.seen:
            return node
        trees.check_depth(depth)
        if kind is TUPLE:
            lent = {i: new for i, old in enumerate(node) if (new := self.lend(old, visit, depth + 1)) is not old}
            return trees.remade(node, lent) if lent else node
        visit.seen.add(id(node))
        if is_cache(type(node)):
            self._serve_cache(node, visit)
            return node
        for key, old in trees.children(node):
            if (new := self.lend(old, visit, depth + 1)) is not old:
                trees.put_at(node, (key,), new, visit.swaps)
        return node

    def _serve_cache(self, cache: Any, visit: Visit) -> None:
        for key, child in trees.children(cache):
            if key == "layers" and isinstance(child, list) and visit.layer is not None:
                if visit.layer < len(child):
                    self.move_inside(child[visit.layer], visit.device, {})
            elif is_cache(type(child)):
                self.lend(child, visit)
            elif any(tensor.device != visit.device for tensor in trees.tensors(child)):
                visit.needs_aligning = True

    def move_inside(self, node: Any, device: torch.device, leaving: dict[int, Tensor]) -> None:
        """Move the tensors in a container for good."""
        for path, found in list(trees.walk(node)):
            if path and isinstance(found, Tensor) and found.device != device and id(found) not in leaving:
                in_cache = any(is_cache(type(trees.get_at(node, path[:end]))) for end in range(1, len(path)))
                if not in_cache and not self.stays(found):
                    trees.put_at(node, path, self.fetch(found, device, remember=False))

    def deliver(self, output: Any, device: torch.device) -> Any:
        """The output on a device. A cache in it stays with its blocks."""
        caches: list[trees.Path] = []

        def replace(path: trees.Path, node: Any) -> Any:
            if isinstance(node, Tensor):
                cached = any(path[: len(start)] == start for start in caches)
                return node if node.device == device or cached or self.stays(node) else self.fetch(node, device)
            if is_cache(type(node)):
                caches.append(path)
            return node

        return trees.rebuild(output, replace)

    def fetch(self, tensor: Tensor, device: torch.device, remember: bool = True) -> Tensor:
        if type(tensor) is not Tensor:
            return formats.moved(tensor, lambda inner: self.fetch(inner, device, remember))
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return (tensor if self._links.is_direct(tensor.device, device) else tensor.cpu()).to(device)
        storage, geometry = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
        key = device, geometry, tensor.dtype, tensor.is_conj(), tensor.grad_fn or tensor.requires_grad
        version = None if tensor.is_inference() else tensor._version
        known = self._copies.get(storage, {}).get(key)
        if known and known.original_version in (None, version):
            return known.tensor
        copy = self._links.move(tensor, device)
        if remember:
            self._copies.setdefault(storage, {})[key] = Copy(copy, copy._version, version, geometry)
            self.has_copies = True
        return copy

    def reconcile(self, exposed: list[Tensor], output: Any = None, surely: bool = False) -> None:
        """After a block or an in-place operation: carry edits of copies home, and edits of originals out.

        The ``exposed`` tensors may have been edited, or with ``surely`` were.
        """
        returned = _storages(trees.tensors(output))
        copies = [copy for known in self._copies.values() for copy in known.values()]
        for copy in copies:
            copy.escaped = copy.escaped or copy.tensor.untyped_storage() in returned
        for copy in copies:
            if copy.tensor._version != copy.version:
                self._spread(copy.tensor.untyped_storage(), homeward=True)
        for tensor in exposed:
            version = None if surely or tensor.is_inference() else tensor._version
            for storage in _storages([tensor]):
                if any(
                    version is None or version != c.original_version for c in self._copies.get(storage, {}).values()
                ):
                    self._spread(storage, homeward=False)

    def _spread(self, storage: UntypedStorage, homeward: bool, source: Copy | None = None) -> None:
        """Some memory has changed. Update its copies and, if it is itself one, its original."""
        known = self._copies.get(storage, {})
        for key, copy in list(known.items()):
            if (
                copy is source or copy.tensor._version != copy.version
            ):  # the latter has an edit of its own to bring home
                continue
            if copy.escaped or copy.tensor.untyped_storage() in self._copies:
                self._links.overwrite(copy.original(storage), copy.tensor)
                copy.version, copy.original_version = copy.tensor._version, None
                self._spread(copy.tensor.untyped_storage(), homeward=False)
            else:
                del known[key]
        for original, copies in list(self._copies.items()) if homeward else ():
            for copy in list(copies.values()):
                if copy.tensor.untyped_storage() is storage:
                    self._links.overwrite(copy.tensor, copy.original(original))
                    copy.version = copy.tensor._version
                    self._spread(original, homeward=True, source=copy)


def _storages(tensors: list[Tensor]) -> list[UntypedStorage]:
    plain = [
        inner for tensor in tensors for inner in ([tensor] if type(tensor) is Tensor else formats.carriers(tensor))
    ]
    return [tensor.untyped_storage() for tensor in plain if tensor.layout is torch.strided]


def home_of(tensors: list[Tensor]) -> torch.device | None:
    """The device that a call's inputs came from. Scalars and lengths beside them may be on the CPU."""
    found = [tensor.device for tensor in tensors if not tensor.is_meta]
    return next((device for device in found if device != devices.CPU), found[0] if found else None)
