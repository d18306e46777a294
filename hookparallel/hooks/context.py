"""What the hooks of one installation share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..devices.trace import Tracer
from ..devices.transfer import TransferEngine
from ..events import Events
from ..memory.store import WeightStore
from ..model.batch_spec import BatchSpec


@dataclass(frozen=True)
class Options:
    widen_fp8: bool = False
    safe_attention: bool = False
    send_home: bool = False
    rows: BatchSpec | None = None  # a host's knowledge of its models' arguments


@dataclass(eq=False)
class Context:
    owner: object  # the installation
    events: Events
    transfers: TransferEngine
    weight_store: WeightStore
    options: Options
    capabilities: Mapping[str, tuple[int, int] | None] = field(default_factory=dict)
    tracer: Tracer = field(default_factory=Tracer)
    verdicts: dict[Any, Any] = field(default_factory=dict)  # of checked splits, by call signature
    trials: int = 0  # how many have run
    unsplittable: set[str] = field(default_factory=set)
    allow_fallback: bool = (
        False  # the split was the planner's choice, so one that fails its check is dropped, not refused
    )
    watches: bool = True  # weights show edits through .data; off under torch.compile, which would compile again
    outdated: bool = False  # the weights must be placed again before the next call
