"""What every command returns."""

from typing import Any, NamedTuple


class Result(NamedTuple):
    """A command's outcome, as text and as data, and whether all was well."""

    text: str
    data: dict[str, Any]
    ok: bool = True
