"""From anything that may be given as a placement to a request."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from ..errors import HookParallelError, quoted
from . import files
from .auto import Auto
from .chains import Chain
from .distorch import Allocation
from .requests import Request, Table
from .rules import Rules
from .table import Placement


def as_request(placement: object) -> Request:
    if isinstance(placement, Request):
        return placement
    if isinstance(placement, Placement):
        return Table(files.checked(placement))
    if isinstance(placement, Mapping):
        return Rules(placement)
    if isinstance(placement, (list, tuple)):
        return Chain(placement)
    if isinstance(placement, os.PathLike):
        return Table(files.loads(files.read(placement)))
    if isinstance(placement, str) or type(placement).__name__ == "device":
        text = str(placement).strip()
        if text.lower() == "auto":
            return Auto()
        if text.lower().endswith(".json"):
            return Table(files.loads(files.read(text)))
        return Rules({"": text}) if re.fullmatch(r"[A-Za-z_]{1,31}(:[0-9]{1,3})?", text) else Allocation(text)
    raise HookParallelError(
        f"{quoted(placement)} is not a placement. Give 'auto', a dict of rules, hp.Pipeline, hp.Offload, hp.Replicate, "
        "hp.SequenceParallel, an allocation string, a device chain or the path of a saved placement."
    )
