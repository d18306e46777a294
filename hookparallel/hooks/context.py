"""What the hooks of one installation share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..devices.trace import Tracer
from ..devices.transfer import Links
from ..events import Events
from ..memory.store import Residence
from ..model.batch_spec import Rows


@dataclass(frozen=True)
class Options:
    widen_fp8: bool = False
    safe_attention: bool = False
    send_home: bool = False
    rows: Rows | None = None  # a host's knowledge of its models' arguments


@dataclass(eq=False)
class Context:
    owner: object  # the installation
    events: Events
    links: Links
    residence: Residence
    options: Options
    capabilities: Mapping[str, tuple[int, int] | None] = field(default_factory=dict)
    tracer: Tracer = field(default_factory=Tracer)
    verdicts: dict[Any, Any] = field(default_factory=dict)  # of checked splits, by call signature
    trials: int = 0  # how many have run
    unsplittable: set[str] = field(default_factory=set)
    tolerant: bool = False  # the split was the planner's choice, so one that fails its check is dropped, not refused
    watches: bool = True  # weights show edits through .data; off under torch.compile, which would compile again
    outdated: bool = False  # the weights must be placed again before the next call
