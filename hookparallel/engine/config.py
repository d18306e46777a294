"""The options of one ``install``, checked."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint.loader import Loader
from ..devices import backend
from ..errors import REMEDIES
from ..events import Event, Listener
from ..hooks.interface import Options
from ..utils.sizes import parse_size

StrPath = str | os.PathLike[str]
_PINNED_SHARE = 0.4  # of RAM by default; Windows refuses at about half


@dataclass(frozen=True, kw_only=True)
class Config(Options):
    """The options of one ``install``, whose docstring describes each field."""

    loader: Loader | None = None  # for weights=, and the options that go with it
    pin: bool | int | str = True
    extras: Mapping[str, Any] | None = None
    strict: bool = False
    on_event: Callable[[Event], object] | None = None
    log: StrPath | None = None
    name: str | None = None  # of the model, in a job
    pins_weights: bool = True  # or only the buffers that they pass through
    remedies: Mapping[str, str] = field(default_factory=lambda: REMEDIES)
    listener: Listener = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "listener", Listener(self.on_event, self.strict, self.log, self.name, self.remedies))

    @property
    def pin_cap(self) -> int:
        if isinstance(self.pin, bool):
            cap = int(self.pin * _PINNED_SHARE * backend.memory(backend.CPU)[1])
        else:
            cap = parse_size(self.pin, "cap on pinned memory")
        return cap if backend.can_pin() else 0
