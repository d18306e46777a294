"""The moves that bring weights to their places: their order, and the bar that shows their progress."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from ..model.index import Region
from ..placement.values import DISK


@dataclass(frozen=True)
class Move:
    """Some regions that go to one store together."""

    store: str
    regions: list[Region]
    packed: bool = False  # into one flat buffer

    @property
    def tensors(self) -> list[Tensor]:
        return [region.tensor for region in self.regions]


def within_memory(moves: list[Move]) -> Iterator[Move]:
    """Order the moves so as to fill the device furthest below its final load. Two that swap weights take turns.

    A move to disk frees memory, so it comes first.
    """
    queues: dict[str, deque[Move]] = defaultdict(deque)
    shortfall: Counter[str] = Counter()

    def count(move: Move, sign: int) -> None:
        for region in move.regions:
            shortfall[move.store] += sign * region.tensor.nbytes
            shortfall[str(region.tensor.device)] -= sign * region.tensor.nbytes

    # A card's flat buffer is freed only as a whole, so the moves out of one follow each other.
    sources = {id(move): {t.untyped_storage().data_ptr() for t in move.tensors if not t.is_cpu} - {0} for move in moves}
    leaving: dict[int, list[Move]] = defaultdict(list)
    for move in moves:
        queues[move.store].append(move)
        count(move, 1)
        for source in sources[id(move)]:
            leaving[source].append(move)
    next_up: deque[Move] = deque()
    while waiting := [store for store in queues if queues[store]]:
        neediest = max(waiting, key=lambda store: (store == DISK, shortfall[store]))
        move = (next_up or queues[neediest]).popleft()
        if id(move) in sources:
            for source in sources.pop(id(move)):
                next_up.extend(leaving.pop(source, ()))
            count(move, -1)
            yield move


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    if not (total and sys.stderr and sys.stderr.isatty()):
        yield lambda nbytes: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task("Loading weights", total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
