"""Placement files: versioned JSON that a person can edit."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

from ..errors import HookParallelError, quoted
from . import values
from .table import Placement, Row, Split

VERSION = 1
MAX_FILE_BYTES = 32 << 20


def read(path: str | os.PathLike[str], limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise HookParallelError(f"Cannot read {quoted(str(path))}: {error}. Check the path.") from error
    if len(data) > limit:
        raise HookParallelError(f"{quoted(str(path))} is larger than {values.readable(limit)}. Is it the right file?")
    return data


def write(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise HookParallelError(f"Cannot write {quoted(str(path))}: {error}. Name a writable file.") from error


def parse(text: str | bytes, what: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {quoted(key)} is given twice")
            found[key] = value
        return found

    if len(text) > MAX_FILE_BYTES:
        raise HookParallelError(f"{what} is larger than {values.readable(MAX_FILE_BYTES)}. Is it the right text?")
    try:
        # Given bytes, json finds the encoding and drops a byte-order mark.
        return json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise HookParallelError(f"{what} is not valid JSON: {error}. Correct it, or save it again.") from None


@dataclasses.dataclass
class _File:
    version: int
    rows: tuple[Row, ...]
    split: Split | None = None
    budgets: dict[str, int | str] = dataclasses.field(default_factory=dict)
    buffers: int = 2

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


@functools.cache
def _schema() -> Any:
    import pydantic

    return pydantic.TypeAdapter(_File)


def dumps(placement: Placement) -> str:
    if placement.group is not None:
        raise HookParallelError("A placement over a process group cannot be saved. Build it in each process instead.")
    content = _File(VERSION, placement.rows, placement.split, dict(placement.budgets), placement.buffers)
    return json.dumps(dataclasses.asdict(content), indent=1, ensure_ascii=False) + "\n"


def loads(text: str | bytes) -> Placement:
    import pydantic

    data = parse(text, "The placement")
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise HookParallelError(f'This is not a placement: it needs an object with "version": {VERSION} and "rows".')
    if version > VERSION:
        raise HookParallelError(
            f"The placement has version {version}, and this release reads up to {VERSION}. Upgrade hookparallel."
        )
    try:
        content = _schema().validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = "this key is unknown" if first["type"] == "unexpected_keyword_argument" else first["msg"]
        spot = quoted(".".join(map(str, first["loc"])))
        raise HookParallelError(f"In the placement, at {spot}: {problem}. Correct or remove it.") from None
    budgets = {values.device_name(k, storage=True): values.size(v, "budget") for k, v in content.budgets.items()}
    return checked(Placement(content.rows, content.split, tuple(budgets.items()), content.buffers))


def checked(placement: Placement) -> Placement:
    """A table from outside the planner, with its device names cleaned."""
    tables = [_checked_rows(rows) for rows in placement._tables]
    split = placement.split
    if not 1 <= placement.buffers <= 16:
        raise HookParallelError(f"The placement asks for {quoted(placement.buffers)} buffers. Give 1 to 16.")
    if split and placement.group is None:
        leads = [rows[0].compute for rows in tables]
        if len(split.shares) != len(tables) or len(set(leads)) != len(leads) or min(split.shares) <= 0:
            raise HookParallelError(
                "A split needs one share above zero, and one device, for the rows and each replica."
            )
        for lead, share in zip(leads, split.shares):
            values.shares({lead: share})
        if split.timeout <= 0 or (split.kind == "tokens" and split.plan is None):
            raise HookParallelError("A split needs a timeout above zero, and a split of tokens needs a plan.")
    return dataclasses.replace(
        placement, rows=tables[0], split=split and dataclasses.replace(split, replicas=(*tables[1:],))
    )


def _checked_rows(rows: tuple[Row, ...]) -> tuple[Row, ...]:
    by_module: dict[str, Row] = {}
    for row in rows:
        if row.module in by_module:
            raise HookParallelError(f"The placement has two rows for {quoted(row.module)}. Remove one.")
        compute, store = values.device_name(row.compute), values.device_name(row.store, storage=True)
        by_module[row.module] = Row(row.module, compute, store, values.size(row.nbytes), row.block)
    if "" not in by_module:
        raise HookParallelError('The placement has no row for the whole model. Add one with "module": "".')
    return (by_module.pop(""), *by_module.values())
