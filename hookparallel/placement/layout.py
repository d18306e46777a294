"""What a placement means for one model: which modules are hooked, where each tensor rests, and the memory taken."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..utils.fqn import ancestors, display_name, parent
from ..utils.sizes import aligned
from .model_spec import ModelSpec, Unit
from .plan import Diagnostic, Placement, Row, resolve
from .values import CPU, DISK


@dataclass
class HookPoint:
    """A module that gets hooks. They serve the units below it that no nearer one serves."""

    device: str
    is_block: bool
    encloses: bool = False  # other hook points, or weights on another device, lie below it
    units: list[Unit] = field(default_factory=list)


class Use(NamedTuple):
    """One rank's use of a unit: the hook point that serves it, where it computes, and where it rests."""

    point: str
    unit: Unit
    compute: str
    store: str


def blocks_of(spec: ModelSpec, rows: Iterable[Row]) -> list[str]:
    """Return the blocks that a table names, and the model's own wherever the table names none."""
    named = {row.module for row in rows if row.block and row.module in spec.children}
    if others := [path for path in spec.blocks if path not in named]:
        above = {ancestor for path in named for ancestor in ancestors(path)}
        named.update(path for path in others if path not in above and named.isdisjoint(ancestors(path)))
    return [path for path in spec.children if path in named]


def hook_points_of(spec: ModelSpec, compute: Mapping[str, str], blocks: Iterable[str]) -> dict[str, HookPoint]:
    """Choose what to hook: the blocks, modules on another device than their parent, their siblings, and the root."""
    changes = [child for path, below in spec.children.items() for child in below if compute[child] != compute[path]]
    is_block = set(blocks)
    wanted = is_block | {path for change in changes for path in spec.called(change)}
    above = {ancestor for path in {parent(path) for path in wanted if path} for ancestor in ancestors(path)}
    for ancestor in above:
        for child in spec.children[ancestor]:
            if child not in wanted or child in spec.containers:
                wanted.update(path for path in spec.called(child) if path not in above)
    wanted = {spec.aliases.get(path, path) for path in wanted} | {""}

    hook_points: dict[str, HookPoint] = {}
    serving: dict[str, HookPoint | None] = {}
    for path in spec.children:
        point = serving.get(parent(path))
        if spec.aliases.get(path, path) in wanted:
            if point:
                point.encloses = True
            # A module has one set of hooks, so its later paths follow its first.
            point = None if path in spec.aliases else HookPoint(compute[path], path in is_block)
            if point:
                hook_points[path] = point
        serving[path] = point
        if point and path in spec.units:
            point.units.append(spec.units[path])
            point.encloses |= compute[path] != point.device
    return hook_points


class Layout:
    """A placement worked out for one model: the hook points of each rank, each tensor's home, and the bytes taken.

    A rank is the model or one replica of it. A tensor has one home, and other ranks and devices copy from there.
    """

    def __init__(self, spec: ModelSpec, placement: Placement, staged: Collection[tuple[str, str]] = ()) -> None:
        """Lay out each rank. ``staged`` are the pairs of cards, in both orders, whose copies go through RAM."""
        self._staged = staged
        self.buffers = placement.buffers
        self.staging = 0  # the RAM that streamed weights pass through
        self.notes: list[Diagnostic] = []
        self.hook_points: list[dict[str, HookPoint]] = []
        self.uses: list[list[Use]] = []
        self.homes: dict[int, str] = {}  # by part
        self.readers: dict[int, set[tuple[int, str]]] = defaultdict(set)  # the (rank, hook point) that stream a part
        self.copied: set[int] = set()  # the parts that have a lasting copy away from their home
        self.footprint: Counter[str] = Counter()
        self.rings: Counter[str] = Counter()  # the part of that which is prefetch buffers
        self.sizes = {part.key: part.nbytes for unit in spec.units.values() for part in unit.parts}
        self._converted: list[str] = []  # the units that should rest on disk, and cannot
        resident = [self._add_rank(spec, rows, placement.buffers) for rows in placement._tables]
        for held in resident:
            for key, device in held:
                if self.homes.setdefault(key, device) != device:
                    self.copied.add(key)
                self.footprint[device] += self.sizes[key]
        if units := list(dict.fromkeys(self._converted)):
            self.notes.append(Diagnostic("converted_in_ram", {"count": len(units), "block": display_name(units[0])}))

    @property
    def streamed(self) -> list[int]:
        return [key for key, readers in self.readers.items() if readers]

    @cached_property
    def is_on_one_device(self) -> bool:
        """Whether the model itself, replicas aside, computes and rests on one device."""
        return len({device for use in self.uses[0] for device in (use.compute, use.store)}) < 2

    def _add_rank(self, spec: ModelSpec, rows: tuple[Row, ...], buffers: int) -> list[tuple[int, str]]:
        """Add a rank's hook points, streamed tensors and buffers. Returns the (key, device) of its resident ones."""
        where = resolve(spec, rows)
        streaming = [path for path in spec.experts if where[path][0] != where[path][1]]
        blocks = spec.around(streaming, blocks_of(spec, rows))  # so that a hook sees which experts are chosen
        hook_points = hook_points_of(spec, {path: at[0] for path, at in where.items()}, blocks)
        uses = [
            self._use(path, point, unit, *where[unit.path])
            for path, point in hook_points.items()
            for unit in point.units
        ]
        resident = {
            (part.key, use.compute): None
            for use in uses
            for part in use.unit.parts
            if use.store == use.compute or not part.streams
        }
        rank = len(self.uses)
        portions: dict[str, Counter[str]] = defaultdict(Counter)
        through_ram = set()
        for use in uses:
            for key, nbytes, _, on_disk in use.unit.parts:
                if (key, use.compute) in resident or (rank, use.point) in self.readers[key]:
                    continue
                if key not in self.homes:
                    self.homes[key] = use.store
                    if use.store == DISK:
                        self.footprint[DISK if on_disk else CPU] += nbytes
                    else:
                        self.footprint[use.store] += aligned(nbytes)
                self.readers[key].add((rank, use.point))
                portions[use.compute][use.point] += aligned(nbytes)
                if (self.homes[key] == DISK and use.compute != CPU) or (self.homes[key], use.compute) in self._staged:
                    through_ram.add(use.compute)
        for device, sizes in portions.items():
            ring = min(buffers, len(sizes)) * max(sizes.values())
            self.footprint[device] += ring
            self.rings[device] += ring
            if device in through_ram:
                self.footprint[CPU] += ring
                self.staging += ring
        self.hook_points.append(hook_points)
        self.uses.append(uses)
        return list(resident)

    def _use(self, path: str, point: HookPoint, unit: Unit, compute: str, store: str) -> Use:
        """Return a unit's use, with another store than was asked for if it cannot stream from there."""
        if store != compute and point.encloses:
            actual = compute
            reason = f"it is in use for as long as {display_name(path)} runs"
        elif store == DISK and unit.converted:
            self._converted.append(unit.path)
            return Use(path, unit, compute, store if unit.on_disk else CPU)
        elif store == DISK and not unit.on_disk and unit.streamed_bytes:
            actual = CPU
            reason = "the checkpoint does not have it"
        else:
            return Use(path, unit, compute, store)
        fields = {"block": display_name(unit.path), "device": actual, "store": store, "reason": reason}
        self.notes.append(Diagnostic("kept_resident", fields))
        return Use(path, unit, compute, actual)
