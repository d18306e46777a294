"""What every command returns."""

from typing import Any, NamedTuple


class Result(NamedTuple):
    text: str
    data: dict[str, Any]
    ok: bool = True
