"""Where a plain tensor starts to be split. Any choice is right, and only speed and memory depend on it."""

from __future__ import annotations

from collections.abc import Sequence

from ..utils.sizes import apportion
from .mesh import Mesh
from .partition import Cut, Partition, in_turn

FEWEST_TOKENS = 8
_THINNEST = 2  # rows of a band, so that a picture can be mirrored at its edge
_FINER = 8  # steps for each card, so that it gets about its share of a picture
_MINOR = 16  # a run of tokens that is this many times shorter than the longest is not worth splitting


class Seeds:
    """Deals tokens by ``shares``, or with ``rows`` gives each part so many rows of the batch."""

    def __init__(
        self,
        mesh: Mesh,
        shares: Sequence[float],
        rows: Sequence[int] | None = None,
        width: int = 0,
        least: int | None = None,
    ) -> None:
        """Start with nothing dealt. With ``least``, only pictures of at least so many bytes are split, into bands."""
        self.by_rows = rows is not None
        self.by_bands = least is not None
        self.least = least or 0
        self.longest = 0  # of the axes that were dealt
        self.dealt = [0] * mesh.size  # by site, over all those axes
        self.widths = {width}  # of the model's tokens, and of those that layers have made
        self._mesh = mesh
        self._shares = shares
        self._rows = rows
        self._known: dict[int, Partition] = {}

    def note(self, partition: Partition) -> None:
        """Remember a partition, to deal the next axis of its length alike. Tensors of one length are likely to meet."""
        if self._known.get(partition.length) is not partition and not self.by_rows:
            sites = {self._mesh.site_of(part) for part in partition.parts}
            if len(sites) == self._mesh.size and len(partition.parts) > 1:
                self._known[partition.length] = partition
                self.longest = max(self.longest, partition.length)

    def knows(self, length: int) -> bool:
        return length == sum(self._rows) if self._rows else length in self._known

    def is_long(self, size: Sequence[int]) -> bool:
        return 2 * max(size[:-1], default=0) > self.longest if self.longest else len(size) > 2

    def is_hidden_state(self, size: Sequence[int]) -> bool:
        """Whether a tensor has the shape of the tokens that pass from block to block."""
        return len(size) > 1 and size[-1] in self.widths and self.is_long(size)

    def cut(self, size: Sequence[int], core: int) -> Cut | None:
        """Choose the cut for a tensor whose last ``core`` axes must stay whole, or None to leave it plain."""
        axes = range(-len(size), -core)
        if not axes or 0 in size or self.by_bands:
            return None
        if self._rows:
            batch = sum(self._rows)
            axis = next((axis for axis in axes if size[axis] == batch), axes[0])
            return None if size[axis] % batch else Cut(axis, in_turn([n * size[axis] // batch for n in self._rows]))
        axis = max(axes, key=size.__getitem__)
        # Each card computes a short prompt for itself. To exchange its keys would wait behind a block's weights.
        if _MINOR * size[axis] < self.longest and size[axis] not in self._known:
            return None
        return Cut(axis, self.partition(size[axis])) if size[axis] >= max(FEWEST_TOKENS, 2 * self._mesh.size) else None

    def bands(self, rows: int, nbytes: int) -> Partition | None:
        """Deal a picture's rows into bands, whose edges stay whole when it is halved, if that costs little balance."""
        mesh = self._mesh
        if nbytes < self.least or rows < _THINNEST * max(2, mesh.size):
            return None
        step = _THINNEST
        while rows // step >= 2 * mesh.size * mesh.slices * (_FINER if mesh.size > 1 else 1):
            step *= 2
        counts = []
        for count in apportion(rows // step, self._shares, [1] * mesh.size):
            used = min(count, mesh.slices)
            counts += [each * step for each in apportion(count, [1] * used)] + [0] * (mesh.slices - used)
        counts[max(index for index, count in enumerate(counts) if count)] += rows % step
        return in_turn(counts)

    def partition(self, length: int) -> Partition:
        if length in self._known:
            return self._known[length]
        # What a site was given too much of one run, it gets less of the next: a prompt and a picture are later joined.
        least = [dealt + min(2, length // len(self.dealt)) for dealt in self.dealt]
        totals = apportion(sum(self.dealt) + length, self._shares, least)
        counts = [total - dealt for total, dealt in zip(totals, self.dealt)]
        self.dealt = totals
        slices = self._mesh.slices
        parts = []
        for count in counts:
            used = 1 if _MINOR * length < self.longest else max(1, min(slices, count // 2))
            # The first slice's temporaries stay while the others' keys are computed, so it is smaller.
            parts += apportion(count, [1] + [used] * (used - 1), [min(count, 2)] * used) + [0] * (slices - used)
        self.note(partition := in_turn(parts))
        return partition
