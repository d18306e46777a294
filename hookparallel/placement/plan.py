"""The finished plan that every strategy produces, its text, and its file: versioned JSON that a person can edit."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import HookParallelError, quoted
from ..utils.fqn import ancestors, parent
from ..utils.sizes import parse_size, readable
from ..utils.text import columns, parse_json, write_file
from . import values
from .model_spec import ModelSpec
from .token_plans import TokenPlan
from .values import CPU, DISK, MAX_BUFFERS, MAX_MICRO_BATCHES

Where = tuple[str, str]  # (compute, store)
# Version 2 adds "pool", "models" for a job, micro-batches, slices, and token splits with no plan. A file that needs
# none of these is written as version 1.
VERSION = 2


@dataclass(frozen=True)
class Row:
    """Where a module computes and its weights rest. It holds for the module's children unless they have a row."""

    module: str
    compute: str
    store: str
    nbytes: int = 0
    block: bool = False


@dataclass(frozen=True)
class Split:
    """How the work of one call is shared. The model's own rows take the first share, and each replica another.

    Micro-batches have a share each, and no replicas.
    """

    kind: Literal["batch", "tokens", "micro-batches"]
    shares: tuple[float, ...]
    replicas: tuple[tuple[Row, ...], ...] = ()
    per_row: tuple[str, ...] | None = None
    adapt: bool = False
    overlap: bool = True
    plan: TokenPlan | None = None
    timeout: float = 60.0
    slices: int = 1  # of each rank's tokens


@dataclass(frozen=True, eq=False)
class CardPool:
    """A card's memory, which several models share as a cache of their weights."""

    card: str
    limit: int | None  # in bytes, for all of them; None for whatever is free


@dataclass(frozen=True)
class Diagnostic:
    """An event from planning, sent when the plan is used."""

    event: str
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class Prediction:
    """What ``Auto`` chose, the time that it expects of a step, and why the other choices lost."""

    choice: str
    seconds: float
    bottleneck: str
    alternatives: tuple[tuple[str, str], ...]  # (choice, why it lost)
    by_replicas: bool = False  # the step is too short for sharded tensors


def resolve(spec: ModelSpec, rows: Iterable[Row]) -> dict[str, Where]:
    """Return where every module is. One without a row inherits from its parent."""
    given = {row.module: (row.compute, row.store) for row in rows}
    where = {"": given[""]}
    for path in spec.children:
        where[path] = given.get(path) or where[parent(path)]
    return where


def tabulate(spec: ModelSpec, where: Mapping[str, Where], blocks: Iterable[str]) -> tuple[Row, ...]:
    """Return the shortest table for these places: the root, the blocks, and whatever differs from its parent."""
    is_block = set(blocks)
    governor = {"": ""}
    sizes = {"": 0}
    for path in spec.children:
        has_row = path in is_block or where[path] != where[parent(path)]
        row = governor[path] = path if has_row else governor[parent(path)]
        sizes[row] = sizes.get(row, 0) + spec.own_bytes.get(path, 0)
    return tuple(Row(path, *where[path], nbytes, path in is_block) for path, nbytes in sizes.items())


@dataclass(frozen=True, repr=False)
class Placement:
    """An immutable table of where each module computes and where its weights rest."""

    rows: tuple[Row, ...]
    split: Split | None = None
    budgets: tuple[tuple[str, int], ...] = ()
    buffers: int = 2  # streaming buffers on each device that computes
    notes: tuple[Diagnostic, ...] = field(default=(), compare=False)
    prediction: Prediction | None = field(default=None, compare=False)
    group: Any = field(default=None, compare=False)  # a process group, which no file can hold
    pool: CardPool | None = field(default=None, compare=False)  # keeps some of the streamed weights on the card

    @property
    def _tables(self) -> tuple[tuple[Row, ...], ...]:
        return (self.rows, *(self.split.replicas if self.split else ()))

    @property
    def mode(self) -> str:
        """``"resident"``, or the techniques that apply, like ``"token split + offload"``."""
        is_only_sliced = self.split and self.split.slices != 1 and len(self.split.shares) == 1
        applies = {
            "batch split": self.split and self.split.kind == "batch",
            "token split": self.split and self.split.kind == "tokens" and not is_only_sliced,
            "token slices": self.split and self.split.slices != 1,
            "micro-batches": self.split and self.split.kind == "micro-batches",
            "pipeline": len({row.compute for row in self.rows}) > 1,
            "offload": any(row.store != row.compute for rows in self._tables for row in rows),
        }
        return " + ".join(name for name, found in applies.items() if found) or "resident"

    @property
    def devices(self) -> list[str]:
        """Every device that computes or stores."""
        rows = [row for rows in self._tables for row in rows]
        return list(dict.fromkeys([*(row.compute for row in rows), *(row.store for row in rows)]))

    def where(self, module: str) -> Where:
        """The device that computes a module, and the one on which its weights rest."""
        by_path = {row.module: row for row in self.rows}
        row = next(by_path[path] for path in ancestors(module) if path in by_path)
        return row.compute, row.store

    def to_json(self) -> str:
        """The text of a placement file."""
        return _dumps(_as_data(self))

    @staticmethod
    def from_json(text: str | bytes) -> Placement:
        """Read the text of a placement file. Raises ``HookParallelError`` if it is not a valid one."""
        found = read(text)
        if isinstance(found, dict):
            raise HookParallelError(
                f"This placement is for a job of {quoted(list(found))}. Install it on the whole job."
            )
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a placement file, which ``install`` accepts by its path."""
        write_file(path, self.to_json())

    def __repr__(self) -> str:
        split = self.split
        lines = [line for rows in self._tables for line in _lines(rows)]
        text = [f"Placement: {self.mode}", columns(("modules", "compute", "weights rest"), lines)]
        if split and split.kind == "micro-batches":
            text.append(f"Micro-batches: {len(split.shares)}")
        elif split:
            text.append("Shares: " + " : ".join(f"{share:.3g}" for share in split.shares))
            text += [f"Slices: {split.slices or 'as needed'}"] if split.slices != 1 else []
        if found := self.prediction:
            text.append(f"Chose {found.choice}: {found.seconds:.3g} s a step predicted, limited by {found.bottleneck}.")
            text += [f"  Not {choice}: {reason}." for choice, reason in found.alternatives]
        if self.pool:
            text.append(f"Streamed weights stay on {self.pool.card} while there is room.")
        return "\n".join(text)


def _as_data(placement: Placement) -> dict[str, Any]:
    if placement.group is not None:
        raise HookParallelError("A placement over a process group cannot be saved. Build it in each process instead.")
    pool = Pool(placement.pool.card, placement.pool.limit) if placement.pool else None
    budgets: dict[str, int | str] = dict(placement.budgets)
    split = placement.split
    is_planless = split and split.kind == "tokens" and (split.plan is None or split.slices != 1)
    version = 2 if pool or is_planless or (split and split.kind == "micro-batches") else 1
    content = Content(version, placement.rows, split, budgets, placement.buffers, pool)
    data = {key: value for key, value in dataclasses.asdict(content).items() if key != "pool" or value}
    if split and split.slices == 1:
        del data["split"]["slices"]
    return data


def job_to_json(placements: Mapping[str, Placement]) -> str:
    return _dumps({"version": 2, "models": {name: _as_data(each) for name, each in placements.items()}})


def read(text: str | bytes) -> Placement | dict[str, Placement]:
    """Parse a file's text into its placement, or a job's placements by name."""
    data = parse_json(text, "The placement")
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise HookParallelError('This is not a placement: it needs an object with "version": 1 and "rows".')
    if version > VERSION:
        raise HookParallelError(
            f"The placement has version {version}, and this release reads up to {VERSION}. Upgrade hookparallel."
        )
    pool_of = functools.cache(CardPool)  # models that name the same card and limit share one

    def placement_of(content: Content) -> Placement:
        budgets = {
            values.device_name(name, storage=True): parse_size(size, "budget") for name, size in content.budgets.items()
        }
        pool = None
        if content.pool:
            limit = None if content.pool.limit is None else parse_size(content.pool.limit, "limit of the pool")
            pool = pool_of(values.device_name(content.pool.card), limit)
        return checked(Placement(content.rows, content.split, tuple(budgets.items()), content.buffers, pool=pool))

    if data.keys() == {"version", "models"} and isinstance(data["models"], dict):
        contents = {name: _validated(each) for name, each in data["models"].items()}
        return {name: placement_of(content) for name, content in contents.items()}
    return placement_of(_validated(data))


def checked(placement: Placement) -> Placement:
    """Check a table from outside the planner, and return it with its device names cleaned."""
    tables = [_checked_rows(rows) for rows in placement._tables]
    split = placement.split
    if not 1 <= placement.buffers <= MAX_BUFFERS:
        raise HookParallelError(f"The placement asks for {quoted(placement.buffers)} buffers. Give 1 to {MAX_BUFFERS}.")
    if (pool := placement.pool) and (
        split or any(r.compute != pool.card or r.store not in (pool.card, CPU, DISK) for r in tables[0])
    ):
        raise HookParallelError(
            f"A placement that shares {pool.card} must compute there, and stream from RAM or disk. Remove its pool."
        )
    if split and split.kind == "micro-batches":
        if split.replicas or split.adapt or set(split.shares) != {1} or not 1 < len(split.shares) <= MAX_MICRO_BATCHES:
            raise HookParallelError(
                f"Micro-batches need 2 to {MAX_MICRO_BATCHES} shares of 1, no replicas and no adapt. Correct the split."
            )
    elif split and placement.group is None:
        primaries = [rows[0].compute for rows in tables]
        if len(split.shares) != len(tables) or len(set(primaries)) != len(primaries) or min(split.shares) <= 0:
            raise HookParallelError(
                "A split needs one share above zero, and one device, for the rows and each replica."
            )
        for primary, share in zip(primaries, split.shares):
            values.shares({primary: share})
        if split.timeout <= 0:
            raise HookParallelError("A split needs a timeout above zero.")
    if split and not (0 <= split.slices <= values.MAX_SLICES if split.kind == "tokens" else split.slices == 1):
        raise HookParallelError(f"Only a split of tokens has slices: 1 to {values.MAX_SLICES}, or 0 for as needed.")
    return dataclasses.replace(
        placement, rows=tables[0], split=split and dataclasses.replace(split, replicas=(*tables[1:],))
    )


def _checked_rows(rows: tuple[Row, ...]) -> tuple[Row, ...]:
    by_module: dict[str, Row] = {}
    for row in rows:
        if row.module in by_module:
            raise HookParallelError(f"The placement has two rows for {quoted(row.module)}. Remove one.")
        compute = values.device_name(row.compute)
        store = values.device_name(row.store, storage=True)
        by_module[row.module] = Row(row.module, compute, store, parse_size(row.nbytes), row.block)
    if "" not in by_module:
        raise HookParallelError('The placement has no row for the whole model. Add one with "module": "".')
    return (by_module.pop(""), *by_module.values())


@dataclasses.dataclass
class Pool:
    """A ``CardPool`` as a placement file has it."""

    card: str
    limit: int | str | None = None


@dataclasses.dataclass
class Content:
    """The schema of one placement in a file."""

    version: int
    rows: tuple[Row, ...]
    split: Split | None = None
    budgets: dict[str, int | str] = dataclasses.field(default_factory=dict)
    buffers: int = 2
    pool: Pool | None = None

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


@functools.cache
def _schema() -> Any:
    import pydantic

    return pydantic.TypeAdapter(Content)


def _dumps(data: Mapping[str, Any]) -> str:
    return json.dumps(data, indent=1, ensure_ascii=False) + "\n"


def _validated(data: object) -> Content:
    import pydantic

    try:
        return _schema().validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = "this key is unknown" if first["type"] == "unexpected_keyword_argument" else first["msg"]
        spot = quoted(".".join(map(str, first["loc"])))
        raise HookParallelError(f"In the placement, at {spot}: {problem}. Correct or remove it.") from None


def by_device(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{readable(nbytes)} on {device}" for device, nbytes in sizes.items() if nbytes) or "no weights"


def _lines(rows: Sequence[Row]) -> Iterable[tuple[str, str, str]]:
    """Yield one line for each run of neighbouring blocks that are placed alike."""
    heads: dict[str, tuple[Row, Counter[str]]] = {}
    for row in rows:
        head = next((heads[path] for path in ancestors(row.module) if path in heads and heads[path][0].block), None)
        if head is None or head[0].compute != row.compute:
            head = heads[row.module] = row, Counter()
        head[1][row.store] += row.nbytes

    def likeness(head: tuple[Row, Counter[str]]) -> object:
        row, sizes = head
        numbered = row.block and row.module.rpartition(".")[2].isdigit()
        return (parent(row.module), row.compute, set(+sizes)) if numbered else row

    for _, group in itertools.groupby(heads.values(), likeness):
        run = list(group)
        first = run[0][0]
        last = run[-1][0]
        name = first.module + ("-" + last.module.rpartition(".")[2] if len(run) > 1 else "")
        yield name or "(the rest)", first.compute, by_device(sum((sizes for _, sizes in run), Counter()))
