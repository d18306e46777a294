"""What must be copied, and from where, to fill a prefetch buffer for one hooked module."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from ..model import formats
from ..model.index import Region
from ..utils.sizes import aligned
from .flat import FlatBuffer, offsets_of


@dataclass(eq=False)
class Source:
    """A stretch of a buffer, filled by one copy of a flat buffer or, without one, by a read for each region."""

    start: int
    nbytes: int
    flat_buffer: FlatBuffer | None
    regions: list[tuple[int, Region]]


@dataclass(eq=False)
class CopyPlan:
    """Everything that one hooked module streams."""

    path: str
    sources: list[Source] = field(default_factory=list)
    offsets: dict[Region, int] = field(default_factory=dict)
    version_sources: list[Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # of its regions, with their padding
    nbytes: int = 0
    fetched_version: int = 0

    def add(self, regions: list[Region], flat_buffer: FlatBuffer | None) -> None:
        offsets, nbytes = offsets_of([region.tensor for region in regions])
        placed = [(self.nbytes + offset, region) for offset, region in zip(offsets, regions)]
        self.sources.append(Source(self.nbytes, nbytes, flat_buffer, placed))
        self.offsets.update({region: offset for offset, region in placed})
        self.version_sources += [
            tensor for region in regions for weight in region.weights for tensor in weight.version_sources()
        ]
        self.sizes += [aligned(region.tensor.nbytes) for region in regions]
        self.nbytes += nbytes
        self.fetched_version = self.version()

    def version(self) -> int:
        return formats.total_version(self.version_sources)
