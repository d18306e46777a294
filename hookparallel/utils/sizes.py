"""Sizes in bytes, as people type and read them."""

from __future__ import annotations

import numbers
import re

from ..errors import HookParallelError, quoted

ALIGNMENT = 512  # as CUDA's allocator aligns, so that a streamed tensor gets the same kernels as a resident one
MAX_BYTES = 1 << 60
_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19})\s*(?:([kmgt])(i?)b|b)")


def parse_size(value: object, what: str = "size") -> int:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= value <= MAX_BYTES:  # type: ignore[operator]
        return int(value)  # type: ignore[call-overload]
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        power = " kmgt".index(match[2] or " ")
        return min(MAX_BYTES, round(float(match[1]) * (1024 if match[3] else 1000) ** power))
    raise HookParallelError(
        f"{quoted(value)} is not a valid {what}. Give a number of bytes, or a size like '14GiB' or '2.5GB'."
    )


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def readable(nbytes: float) -> str:
    from rich.filesize import decimal

    return decimal(int(nbytes), precision=2)
