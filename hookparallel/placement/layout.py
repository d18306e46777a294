"""What a placement means for one model: which modules are hooked, where each tensor rests, and the memory taken."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..utils.fqn import lineage, parent, title
from ..utils.sizes import aligned
from .model_spec import Outline, Unit
from .plan import Placement
from .rows import Note, Row, resolve
from .values import CPU, DISK


@dataclass
class Stage:
    """A module that gets hooks. They serve the units below it that no nearer stage serves."""

    device: str
    is_block: bool
    encloses: bool = False  # other stages, or weights on another device, lie below it
    units: list[Unit] = field(default_factory=list)


class Use(NamedTuple):
    stage: str
    unit: Unit
    compute: str
    store: str


def blocks_of(outline: Outline, rows: Iterable[Row]) -> list[str]:
    """The blocks that a table names, and the model's own wherever the table names none."""
    named = {row.module for row in rows if row.block and row.module in outline.children}
    if others := [path for path in outline.blocks if path not in named]:
        above = {ancestor for path in named for ancestor in lineage(path)}
        named.update(path for path in others if path not in above and named.isdisjoint(lineage(path)))
    return [path for path in outline.children if path in named]


def stages_of(outline: Outline, compute: Mapping[str, str], blocks: Iterable[str]) -> dict[str, Stage]:
    """The planner asks for each lane, and again for the layout, so the last answer is kept."""
    changes = [child for path, below in outline.children.items() for child in below if compute[child] != compute[path]]
    is_block = set(blocks)
    question = is_block, [(path, compute[parent(path)], compute[path]) for path in changes]
    if outline.last_stages[0] != question:
        outline.last_stages = question, _find_stages(outline, compute, is_block, changes)
    stages = outline.last_stages[1]
    return {path: Stage(compute[path], s.is_block, s.encloses, s.units) for path, s in stages.items()}


def _find_stages(
    outline: Outline, compute: Mapping[str, str], is_block: set[str], changes: list[str]
) -> dict[str, Stage]:
    wanted = is_block | {path for change in changes for path in outline.called(change)}
    above = {ancestor for path in {parent(path) for path in wanted if path} for ancestor in lineage(path)}
    for ancestor in above:
        for child in outline.children[ancestor]:
            if child not in wanted or child in outline.containers:
                wanted.update(path for path in outline.called(child) if path not in above)
    wanted = {outline.aliases.get(path, path) for path in wanted} | {""}

    stages: dict[str, Stage] = {}
    serving: dict[str, Stage | None] = {}
    for path in outline.children:
        stage = serving.get(parent(path))
        if outline.aliases.get(path, path) in wanted:
            if stage:
                stage.encloses = True
            # A module has one set of hooks, so its later paths follow its first.
            stage = None if path in outline.aliases else Stage(compute[path], path in is_block)
            if stage:
                stages[path] = stage
        serving[path] = stage
        if stage and path in outline.units:
            stage.units.append(outline.units[path])
            stage.encloses |= compute[path] != stage.device
    return stages


class Layout:
    """A lane is the model or one replica of it. A tensor has one home, and other lanes and devices borrow from it."""

    def __init__(self, outline: Outline, placement: Placement, staged: Collection[tuple[str, str]] = ()) -> None:
        """``staged`` are the pairs of cards, in both orders, whose copies go through RAM."""
        self._staged = staged
        self.staging = 0  # the RAM that streamed weights pass through
        self.notes: list[Note] = []
        self.stages: list[dict[str, Stage]] = []
        self.uses: list[list[Use]] = []
        self.homes: dict[int, str] = {}  # by part
        self.readers: dict[int, set[tuple[int, str]]] = defaultdict(set)  # the (lane, stage) that stream a part
        self.footprint: Counter[str] = Counter()
        self._sizes = {part.key: part.nbytes for unit in outline.units.values() for part in unit.parts}
        resident = [self._add_lane(outline, rows, placement.buffers) for rows in placement._tables]
        for held in resident:
            for key, device in held:
                self.homes.setdefault(key, device)
                self.footprint[device] += self._sizes[key]

    def _add_lane(self, outline: Outline, rows: tuple[Row, ...], buffers: int) -> list[tuple[int, str]]:
        where = resolve(outline, rows)
        stages = stages_of(outline, {path: at[0] for path, at in where.items()}, blocks_of(outline, rows))
        uses = [
            self._use(path, stage, unit, *where[unit.path]) for path, stage in stages.items() for unit in stage.units
        ]
        resident = {
            (part.key, use.compute): None
            for use in uses
            for part in use.unit.parts
            if use.store == use.compute or not part.streams
        }
        lane = len(self.uses)
        slices: dict[str, Counter[str]] = defaultdict(Counter)
        through_ram = set()
        for use in uses:
            for key, nbytes, _, on_disk in use.unit.parts:
                if (key, use.compute) in resident or (lane, use.stage) in self.readers[key]:
                    continue
                if key not in self.homes:
                    self.homes[key] = use.store
                    if use.store == DISK:
                        self.footprint[DISK if on_disk else CPU] += nbytes
                    else:
                        self.footprint[use.store] += aligned(nbytes)
                self.readers[key].add((lane, use.stage))
                slices[use.compute][use.stage] += aligned(nbytes)
                if (self.homes[key] == DISK and use.compute != CPU) or (self.homes[key], use.compute) in self._staged:
                    through_ram.add(use.compute)
        for device, sizes in slices.items():
            ring = min(buffers, len(sizes)) * max(sizes.values())
            self.footprint[device] += ring
            if device in through_ram:
                self.footprint[CPU] += ring
                self.staging += ring
        self.stages.append(stages)
        self.uses.append(uses)
        return list(resident)

    def _use(self, path: str, stage: Stage, unit: Unit, compute: str, store: str) -> Use:
        if store != compute and stage.encloses:
            actual, reason = compute, f"it is in use for as long as {title(path)} runs"
        elif store == DISK and not unit.on_disk and unit.streamed_bytes:
            actual, reason = CPU, "the checkpoint does not have it"
        else:
            return Use(path, unit, compute, store)
        fields = {"block": title(unit.path), "device": actual, "store": store, "reason": reason}
        self.notes.append(Note("kept_resident", fields))
        return Use(path, unit, compute, actual)
