"""The placement table."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .outline import Outline, lineage, parent
from .token_plans import TokenPlan

Where = tuple[str, str]  # (compute, store)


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
    """How the work of one call is shared. The model's own rows take the first share, and each replica another."""

    kind: Literal["batch", "tokens"]
    shares: tuple[float, ...]
    replicas: tuple[tuple[Row, ...], ...] = ()
    per_row: tuple[str, ...] | None = None
    adapt: bool = False
    overlap: bool = True
    plan: TokenPlan | None = None
    timeout: float = 60.0


@dataclass(frozen=True)
class Note:
    """An event from planning, sent when the plan is used."""

    event: str
    fields: Mapping[str, object]


@dataclass(frozen=True)
class Prediction:
    choice: str
    seconds: float
    bottleneck: str
    alternatives: tuple[tuple[str, str], ...]  # (choice, why it lost)


@dataclass(frozen=True, repr=False)
class Placement:
    """An immutable table of where each module computes and where its weights rest."""

    rows: tuple[Row, ...]
    split: Split | None = None
    budgets: tuple[tuple[str, int], ...] = ()
    buffers: int = 2  # streaming buffers on each device that computes
    notes: tuple[Note, ...] = field(default=(), compare=False)
    prediction: Prediction | None = field(default=None, compare=False)
    group: Any = field(default=None, compare=False)  # a process group, which no file can hold

    @property
    def _tables(self) -> tuple[tuple[Row, ...], ...]:
        return (self.rows, *(self.split.replicas if self.split else ()))

    @property
    def mode(self) -> str:
        """``"resident"``, or those of ``batch split``, ``token split``, ``pipeline`` and ``offload`` that apply."""
        applies = {
            "batch split": self.split and self.split.kind == "batch",
            "token split": self.split and self.split.kind == "tokens",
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
        row = next(by_path[path] for path in lineage(module) if path in by_path)
        return row.compute, row.store

    def to_json(self) -> str:
        from . import files

        return files.dumps(self)

    @staticmethod
    def from_json(text: str | bytes) -> Placement:
        from . import files

        return files.loads(text)

    def save(self, path: str | os.PathLike[str]) -> None:
        from . import files

        files.write(path, self.to_json())

    def __repr__(self) -> str:
        from . import printing

        return printing.describe(self)


def resolve(outline: Outline, rows: Iterable[Row]) -> dict[str, Where]:
    """Where every module is, inheriting from its parent."""
    given = {row.module: (row.compute, row.store) for row in rows}
    where = {"": given[""]}
    for path in outline.children:
        where[path] = given.get(path) or where[parent(path)]
    return where


def tabulate(outline: Outline, where: Mapping[str, Where], blocks: Iterable[str]) -> tuple[Row, ...]:
    """The shortest table for a place per module: the root, the blocks, and whatever differs from its parent."""
    is_block = set(blocks)
    governor, sizes = {"": ""}, {"": 0}
    for path in outline.children:
        has_row = path in is_block or where[path] != where[parent(path)]
        row = governor[path] = path if has_row else governor[parent(path)]
        sizes[row] = sizes.get(row, 0) + outline.own_bytes.get(path, 0)
    return tuple(Row(path, *where[path], nbytes, path in is_block) for path, nbytes in sizes.items())
