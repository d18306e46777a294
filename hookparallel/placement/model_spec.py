"""A model as the planner sees it: module paths, blocks and sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..utils.fqn import ancestors, parent
from ..utils.sizes import aligned

_LEAST_BLOCKS = 3  # two buffers, and room to spare so that no block is cut finer


class TensorSpec(NamedTuple):
    """One stretch of memory. Units that are tied list the same key."""

    key: int
    nbytes: int
    streams: bool  # False for state that a block updates, which stays where the block computes
    on_disk: bool = False  # a checkpoint has it


@dataclass(eq=False)
class Unit:
    """All the tensors that one module owns, such as a weight with its scales and bias. Never parted."""

    path: str
    parts: tuple[TensorSpec, ...]
    tensor_names: tuple[str, ...] = ()
    tied: bool = False
    needs: frozenset[str] = frozenset()  # "fp8", "fp4", "bf16"
    converted: bool = False  # as it is loaded, so that a checkpoint cannot stand for all of it
    members: tuple[str, ...] = ()  # if it stands for several
    streamed_bytes: int = field(init=False, default=0)
    packed_bytes: int = field(init=False, default=0)  # in a flat buffer
    on_disk: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        for _, nbytes, streams, on_disk in self.parts:
            if streams:
                self.streamed_bytes += nbytes
                self.packed_bytes += aligned(nbytes)
                self.on_disk |= on_disk


@dataclass(eq=False)
class ModelSpec:
    """All that planning knows about a model. It holds no tensor."""

    children: dict[str, list[str]]  # every module by path, parents first; the root is ""
    units: dict[str, Unit]
    blocks: list[str]
    containers: frozenset[str] = frozenset()  # modules that are never called
    aliases: dict[str, str] = field(default_factory=dict)  # a module's later paths, to its first
    attention: frozenset[str] = frozenset()
    classes: tuple[str, ...] = ()  # the root's class and its bases
    width: int = 1  # the typical hidden size
    itemsize: int = 2  # of an activation
    heads: int | None = None  # of its attention, if the modules say
    anchor: str | None = None  # the unit whose device callers take for the model's, so that it should not stream
    bundles: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for a unit, all those that should rest with it
    table: tuple[str, ...] = ()  # if that is a table of tokens: it, and the units that are tied to it
    cache_per_token: int = 0  # the bytes that a token adds to a language model's KV cache
    experts: tuple[str, ...] = ()  # the units that hold a layer's experts side by side
    experts_used: float = 1.0  # the part of those that one token reads

    @cached_property
    def own_bytes(self) -> dict[str, int]:
        """Bytes by unit, with a tied tensor counted at its first owner."""
        counted: set[int] = set()
        sizes = {}
        for path, unit in self.units.items():
            sizes[path] = 0
            for key, nbytes, _, _ in unit.parts:
                if key not in counted:
                    counted.add(key)
                    sizes[path] += nbytes
        return sizes

    @cached_property
    def subtree_bytes(self) -> dict[str, int]:
        """Bytes by module, for the modules that have a unit in or below them."""
        sizes = dict(self.own_bytes)
        for path in reversed(self.children):
            if path and path in sizes:
                sizes[parent(path)] = sizes.get(parent(path), 0) + sizes[path]
        return sizes

    @property
    def nbytes(self) -> int:
        return self.subtree_bytes.get("", 0)

    @property
    def least_bytes(self) -> int:
        """What a card needs to stream the model at full speed."""
        blocks = [self.subtree_bytes.get(path, 0) for path in self.blocks]
        return self.nbytes - sum(blocks) + _LEAST_BLOCKS * max(blocks, default=0)

    @property
    def on_disk(self) -> bool:
        return any(unit.on_disk for unit in self.units.values())

    def bundled(self, units: list[Unit]) -> list[Unit]:
        """Return these units, with each whole bundle among them as one, under the path of its first."""
        paths = {unit.path for unit in units}
        found = []
        for unit in units:
            bundle = self.bundles.get(unit.path, ())
            if not (bundle and paths.issuperset(bundle)):
                found.append(unit)
            elif unit.path == bundle[0]:
                parts = tuple(part for path in bundle for part in self.units[path].parts)
                found.append(
                    Unit(unit.path, parts, converted=any(self.units[path].converted for path in bundle), members=bundle)
                )
        return found

    @property
    def experts_bytes(self) -> int:
        return sum(self.own_bytes[path] for path in self.experts)

    def parts_of(self, path: str) -> list[str]:
        """Return the modules into which a block can be cut."""
        return [part for child in self.children[path] for part in self.called(child)]

    def around(self, units: Iterable[str], blocks: list[str]) -> list[str]:
        """Return the blocks, cut until each of these units is a block of its own."""
        above = {ancestor for path in units for ancestor in ancestors(parent(path))}
        while not above.isdisjoint(blocks):
            blocks = [part for path in blocks for part in (self.parts_of(path) if path in above else [path])]
        return blocks

    def called(self, path: str) -> Iterator[str]:
        """Yield the module if it has weights and can be called, or else the nearest such modules below it."""
        if path in self.containers:
            for child in self.children[path]:
                yield from self.called(child)
        elif path in self.subtree_bytes:
            yield path
