"""Bounded reads and writes of small files, and tables for a terminal."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import HookParallelError, printable, quoted
from .sizes import readable


def columns(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, pad_edge=False)
    for line in lines:
        table.add_row(*(Text(printable(cell)) for cell in line))
    output = io.StringIO()
    Console(file=output, width=240, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


MAX_FILE_BYTES = 32 << 20


def read_file(path: str | os.PathLike[str], limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise HookParallelError(f"Cannot read {quoted(str(path))}: {error}. Check the path.") from error
    if len(data) > limit:
        raise HookParallelError(f"{quoted(str(path))} is larger than {readable(limit)}. Is it the right file?")
    return data


def write_file(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise HookParallelError(f"Cannot write {quoted(str(path))}: {error}. Name a writable file.") from error


def parse_json(text: str | bytes, what: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {quoted(key)} is given twice")
            found[key] = value
        return found

    if len(text) > MAX_FILE_BYTES:
        raise HookParallelError(f"{what} is larger than {readable(MAX_FILE_BYTES)}. Is it the right text?")
    try:
        # Given bytes, json finds the encoding and drops a byte-order mark.
        return json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise HookParallelError(f"{what} is not valid JSON: {error}. Correct it, or save it again.") from None
