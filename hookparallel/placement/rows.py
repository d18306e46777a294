"""What a plan is made of: its rows, its split, and what planning had to say."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ..utils.fqn import parent
from .model_spec import ModelSpec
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
    fields: Mapping[str, object]


@dataclass(frozen=True)
class Prediction:
    choice: str
    seconds: float
    bottleneck: str
    alternatives: tuple[tuple[str, str], ...]  # (choice, why it lost)
    by_replicas: bool = False  # the step is too short for sharded tensors


def resolve(spec: ModelSpec, rows: Iterable[Row]) -> dict[str, Where]:
    """Where every module is, inheriting from its parent."""
    given = {row.module: (row.compute, row.store) for row in rows}
    where = {"": given[""]}
    for path in spec.children:
        where[path] = given.get(path) or where[parent(path)]
    return where


def tabulate(spec: ModelSpec, where: Mapping[str, Where], blocks: Iterable[str]) -> tuple[Row, ...]:
    """The shortest table for a place per module: the root, the blocks, and whatever differs from its parent."""
    is_block = set(blocks)
    governor, sizes = {"": ""}, {"": 0}
    for path in spec.children:
        has_row = path in is_block or where[path] != where[parent(path)]
        row = governor[path] = path if has_row else governor[parent(path)]
        sizes[row] = sizes.get(row, 0) + spec.own_bytes.get(path, 0)
    return tuple(Row(path, *where[path], nbytes, path in is_block) for path, nbytes in sizes.items())
