"""Bringing a block's arguments to its device, as if there were one memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage
from torch.nn.utils.rnn import PackedSequence

from ..devices import backend
from ..devices.transfer import TransferEngine, is_raw
from ..model import formats, traits
from ..model.formats import storages_of
from ..sharding.call import ShardedCall
from ..sharding.tensor import make_plain, shard_of
from ..utils import trees
from ..utils.trees import OBJECT, OPAQUE, TENSOR, TUPLE, kind_of


@dataclass(slots=True, eq=False)
class CachedCopy:
    """An activation's copy on another device. It holds the original weakly, so that is freed as without hooks."""

    tensor: Tensor
    version: int
    original_version: int | None  # None if it is not known, as for an inference tensor
    geometry: tuple[Any, ...]
    storage: UntypedStorage  # of the copy
    device: torch.device
    source: Callable[[], Any]  # a weak reference, which finds the copy faster than its geometry does
    escaped: bool = False  # a block returned it, so it stands for the original in the parent's code

    def matches(self, original: Tensor) -> bool:
        return self.original_version is None or formats.version(original) == self.original_version

    def original(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.tensor.dtype, device=storage.device).set_(storage, *self.geometry)


class BlockInputs:
    """What the cache must know about one call of a block."""

    __slots__ = ("aligns", "device", "layer", "originals", "seen", "swaps")

    device: torch.device
    layer: int | None  # the block's index in a KV cache
    aligns: bool  # the block's own operations may meet tensors from other devices
    swaps: trees.Swaps  # the copies that were put into its containers
    originals: list[Tensor]  # the tensors that it got as they are, and may edit
    seen: set[int]  # the containers among its arguments


_NONE: dict[object, CachedCopy] = {}


class ActivationCache:
    """The copies of activations on other devices, for one call of the model.

    Note [Keeping copies coherent]
    A tensor is copied once to each device, and the original stays the truth. After each block, and each in-place
    operation between blocks, ``write_back`` compares version counters:
    - An edited copy is written to its original at once.
    - The copies of an edited original are dropped. One that a block has returned is still in use, so it is refreshed.
    An inference tensor has no counter, so it counts as edited whenever a block was given it.
    """

    def __init__(self, transfers: TransferEngine, weights_in_ram: bool, cpu_computes: bool) -> None:
        self.sources: set[torch.device] = set()  # where the originals are
        self.sharded_call: ShardedCall | None = None
        self._transfers = transfers
        self._cpu_computes = cpu_computes
        self._weights_in_ram = weights_in_ram  # code that asks for a weight's device then makes tensors there too
        # By the original's storage. Not a WeakKeyDictionary, whose lookups and iteration run in Python.
        self._copies: dict[ref[UntypedStorage], dict[object, CachedCopy]] = {}
        self._latest: dict[int, CachedCopy] = {}  # by the id of the original: side inputs come to every block
        self._all: list[CachedCopy] = []  # every block looks at them all
        self._on_cpu: dict[int, Tensor] = {}
        self._declared_caches: dict[int, Any] = {}

    def clear(self) -> None:
        self._copies.clear()
        self._latest = {}
        self._all = []
        self._on_cpu = {}
        self._declared_caches = {}
        self.sources = set()

    def keep_on_cpu(self, tensors: Iterable[Tensor]) -> None:
        """Leave tensors such as lengths on the CPU. Where the CPU computes, being there means nothing, so they move."""
        if not self._cpu_computes:
            self._on_cpu.update((id(tensor), tensor) for tensor in tensors if tensor.is_cpu)

    def never_move(self, tensor: Tensor) -> None:
        """Leave this tensor on the CPU, even where that computes."""
        self._on_cpu[id(tensor)] = tensor

    def declare_caches(self, values: Iterable[Any]) -> None:
        self._declared_caches.update((id(value), value) for value in values if trees.is_container(value))

    def _is_cache(self, value: Any) -> bool:
        """Whether it is a cache, with entries of each block. Moving it whole would move every block's, every time."""
        return id(value) in self._declared_caches or traits.is_cache(value)

    def stays(self, tensor: Tensor) -> bool:
        """Whether the tensor is left where it is, whichever device the block or operation that gets it is on."""
        if not tensor.is_cpu or self._cpu_computes:
            return tensor.is_meta or id(tensor) in self._on_cpu
        return id(tensor) in self._on_cpu or not (tensor.dim() and (self._weights_in_ram or tensor.is_floating_point()))

    def _stays_in_output(self, tensor: Tensor) -> bool:
        """Whether an output is left where it is, as when the model seems to have put it on the CPU on purpose."""
        by_accident = self._cpu_computes or (self._weights_in_ram and tensor.is_floating_point())
        return self.stays(tensor) or (tensor.is_cpu and not by_accident)

    def move_inputs(self, nodes: Collection[Any], block: BlockInputs, depth: int = 0) -> list[Any] | None:
        """Bring the nodes to the block's device. Returns what it gets for each, or None if that is the same nodes."""
        moved = None
        device = block.device
        for index, node in enumerate(nodes):
            kind = TENSOR if type(node) is Tensor else kind_of(type(node))
            if kind is TENSOR:
                copy = self._latest.get(id(node))
                if copy and copy.device == device and copy.source() is node and copy.matches(node):
                    new = copy.tensor
                elif (place := node.device) == device or self.stays(node):
                    if place not in self.sources or (new := self._expose(node, block)) is node:
                        continue
                else:
                    new = self.fetch(node, device)
            elif kind is OPAQUE or (new := self._move_container(node, kind, block, depth + 1)) is node:
                continue
            moved = moved or list(nodes)
            moved[index] = new
        return moved

    def _expose(self, tensor: Tensor, block: BlockInputs) -> Tensor:
        """Return what a block gets for a tensor that is on its device, and may have copies on others."""
        if self.sharded_call and tensor.is_inference() and self._is_raw(tensor) and self._copies_of(tensor):
            # It would count as edited, and be copied again in every stage. A copy has a version to tell.
            return self.fetch(tensor, block.device)
        block.originals.append(tensor)
        return tensor

    @staticmethod
    def _is_raw(tensor: Tensor) -> bool:
        return is_raw(tensor) and not shard_of(tensor)

    def _move_container(self, node: Any, kind: trees.NodeKind, block: BlockInputs, depth: int) -> Any:
        """Move a container's tensors. Only a tuple is remade, so that what a block writes into any other is kept."""
        if depth > trees.MAX_DEPTH:
            trees.check_depth(depth)
        if kind is TUPLE:
            if type(node) is PackedSequence:
                self.never_move(node.batch_sizes)
            items = self.move_inputs(node, block, depth)
            return trees.tuple_like(node, items) if items else node
        if id(node) in block.seen:
            return node
        block.seen.add(id(node))
        if id(node) in self._declared_caches or (kind is OBJECT and traits.is_cache(node)):
            self._serve_cache(node, block)
            return node
        fields = node if type(node) is dict else dict(trees.children(node))
        if trees.SCALARS.issuperset(map(type, fields.values())):
            return node
        if moved := self.move_inputs(fields.values(), block, depth):
            for (key, old), new in zip(list(fields.items()), moved):
                if new is not old:
                    trees.put_at(node, (key,), new, block.swaps)
        return node

    def _serve_cache(self, cache: Any, block: BlockInputs) -> None:
        """Move the block's own layer of a KV cache to its device. If other entries lie elsewhere, the block aligns."""
        for key, child in trees.children(cache):
            if key == traits.CACHE_LAYERS and isinstance(child, list) and block.layer is not None:
                if block.layer < len(child):
                    self.move_inside(layer := child[block.layer], block.device, {})
                    if isinstance(trees.vars_of(layer).get("device"), (torch.device, str)):
                        layer.device = block.device  # where a preallocated layer makes its indexes
            elif self._is_cache(child):
                self.move_inputs([child], block)
            elif any(tensor.device != block.device for tensor in trees.tensors(child)):
                block.aligns = True

    def move_inside(self, node: Any, device: torch.device, leaving: dict[int, Tensor]) -> None:
        """Move the tensors in a container for good."""
        for path, found in list(trees.walk(node)):
            if path and isinstance(found, Tensor) and found.device != device and id(found) not in leaving:
                in_cache = any(self._is_cache(trees.get_at(node, path[:end])) for end in range(1, len(path)))
                if not in_cache and not self.stays(found):
                    trees.put_at(node, path, self.fetch(found, device, remember=False))

    def send_to_device(self, output: Any, device: torch.device) -> Any:
        """Return the output with its tensors on the device. A cache in it stays with its blocks."""
        caches: list[trees.Path] = []

        def replace(path: trees.Path, node: Any) -> Any:
            if isinstance(node, Tensor):
                stays = node.device == device or trees.is_below(path, caches) or self._stays_in_output(node)
                return node if stays else self.fetch(node, device)
            if self._is_cache(node):
                caches.append(path)
            return node

        return trees.rebuild(output, replace)

    def fetch(self, tensor: Tensor, device: torch.device, remember: bool = True) -> Tensor:
        """Return the tensor on the device, by a current copy if there is one. ``remember`` keeps a new copy."""
        if shard := shard_of(tensor):
            if (
                shard.store.call is self.sharded_call
                and (moved := self.sharded_call.on_card(shard, device)) is not None
            ):
                return moved
            make_plain(tensor)
        if type(tensor) is not Tensor:
            return formats.moved(tensor, lambda inner: self.fetch(inner, device, remember))
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return (tensor if self._transfers.is_direct(tensor.device, device) else tensor.cpu()).to(device)
        if copy := self._copy_of(tensor, device):
            if copy.source() is tensor:
                self._latest[id(tensor)] = copy
            return copy.tensor
        moved = self._move(tensor, device)
        if remember:
            self._remember(tensor, moved)
        return moved

    def fetch_operand(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Fetch a tensor for one operation, and keep no copy: a residual is used once, and a weight has a budget."""
        rows = self.sharded_call.rows_on(device, tensor) if self.sharded_call and not shard_of(tensor) else None
        return self.fetch(tensor, device, remember=False) if rows is None else rows

    def _move(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Copy a tensor. Micro-batches take it from the card that they are leaving, as its own is busy with others."""
        card = self.sharded_call and self.sharded_call.stages.card
        near = self._copy_of(tensor, card) if card and device not in (card, tensor.device) else None
        return self._transfers.move(near.tensor if near else tensor, device)

    def _copies_of(self, tensor: Tensor) -> dict[object, CachedCopy]:
        return self._copies.get(ref(tensor.untyped_storage()), _NONE)

    def _copy_of(self, tensor: Tensor, device: torch.device) -> CachedCopy | None:
        known = self._copies_of(tensor)
        copy = known.get(_key(tensor, device)) if known else None
        return copy if copy and copy.matches(tensor) else None

    def _remember(self, tensor: Tensor, moved: Tensor) -> None:
        key = _key(tensor, moved.device)
        version = None if tensor.is_inference() else tensor._version
        copy = CachedCopy(moved, moved._version, version, key[1], moved.untyped_storage(), key[0], ref(tensor))
        self._copies.setdefault(ref(tensor.untyped_storage(), self._forget), {})[key] = copy
        self._latest[id(tensor)] = copy
        self.sources.add(tensor.device)
        self._all = []

    def _forget(self, original: ref[UntypedStorage]) -> None:
        self._copies.pop(original, None)
        self._latest = {}
        self._all = []

    def write_back(self, exposed: list[Tensor], output: Any = None, surely: bool = False) -> None:
        """After a block or an in-place operation: carry edits of copies home, and edits of originals out.

        The ``exposed`` tensors may have been edited, or with ``surely`` were.
        """
        returned = storages_of(trees.tensors(output))
        for copy in self._every_copy():
            if copy.storage in returned:
                copy.escaped = True
        for copy in self._every_copy():
            if copy.tensor._version != copy.version:
                self._spread(copy.storage, homeward=True)
        if exposed:
            self._check_originals(exposed, surely)

    def _every_copy(self) -> list[CachedCopy]:
        if not self._all:
            self._all = [copy for known in [*self._copies.values()] for copy in known.values()]
        return self._all

    def _check_originals(self, exposed: list[Tensor], surely: bool) -> None:
        for storage in storages_of(exposed):
            if known := self._copies.get(ref(storage), _NONE):
                versions = {formats.version(each) for each in exposed if storage in storages_of((each,))}
                if surely or None in versions or any({copy.original_version} != versions for copy in known.values()):
                    self._spread(storage, homeward=False)

    def _spread(self, storage: UntypedStorage, homeward: bool, source: CachedCopy | None = None) -> None:
        """Update the copies of memory that has changed and, with ``homeward``, the original that it is a copy of."""
        known = self._copies.get(ref(storage), _NONE)
        self._latest = {}
        self._all = []
        for key, copy in list(known.items()):
            copy.source = lambda: None  # the edit may have been one of shape
            has_own_edit = copy.tensor._version != copy.version  # which it has yet to bring home
            if copy is source or has_own_edit:
                continue
            if copy.escaped or ref(copy.storage) in self._copies:
                self._transfers.overwrite(copy.original(storage), copy.tensor)
                copy.version = copy.tensor._version
                copy.original_version = None
                self._spread(copy.storage, homeward=False)
            else:
                del known[key]
        if not homeward:
            return
        for reference, copies in list(self._copies.items()):
            for copy in list(copies.values()):
                if copy.storage is storage and (original := reference()) is not None:
                    self._transfers.overwrite(copy.tensor, copy.original(original))
                    copy.version = copy.tensor._version
                    self._spread(original, homeward=True, source=copy)


def _key(tensor: Tensor, device: torch.device) -> tuple[Any, ...]:
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return device, geometry, tensor.dtype, tensor.is_conj(), tensor.grad_fn or tensor.requires_grad


def home_of(tensors: list[Tensor]) -> torch.device | None:
    """Return the device that a call's inputs came from. Scalars and lengths beside them may be on the CPU."""
    found = [tensor.device for tensor in tensors if not tensor.is_meta]
    return next((device for device in found if device != backend.CPU), found[0] if found else None)
