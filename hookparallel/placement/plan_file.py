"""Placement files: versioned JSON that a person can edit."""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Any

from ..errors import HookParallelError, quoted
from ..utils.text import parse_json
from .rows import Row, Split

VERSION = 1


@dataclasses.dataclass
class Content:
    version: int
    rows: tuple[Row, ...]
    split: Split | None = None
    budgets: dict[str, int | str] = dataclasses.field(default_factory=dict)
    buffers: int = 2

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


@functools.cache
def _schema() -> Any:
    import pydantic

    return pydantic.TypeAdapter(Content)


def dumps(content: Content) -> str:
    return json.dumps(dataclasses.asdict(content), indent=1, ensure_ascii=False) + "\n"


def loads(text: str | bytes) -> Content:
    import pydantic

    data = parse_json(text, "The placement")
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
    return content
