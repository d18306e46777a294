"""The cost model: the time of one step under each strategy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .machine import Machine
from .outline import Outline
from .shares import deal
from .values import CPU

DEFAULT_TOKENS = 4096  # a one-megapixel image
_EXCHANGE_LATENCY = 5e-5  # seconds; assumed, not measured
_CUTS = 64  # places at which a pipeline may be cut
_SEARCHED_CARDS = 5  # among this many of the fastest, every combination is tried


@dataclass(frozen=True)
class Workload:
    batch: int = 1
    tokens: int = DEFAULT_TOKENS
    flops: Mapping[str, float] | None = None  # of one sample, by block, with "" for the rest; None until measured
    activations: int | None = None  # bytes, for the whole batch
    room: int = 0  # at least this is kept free on each card
    squeezed: bool = False  # after running out of memory, all that can be is kept free, until a call is measured
    unsplittable: frozenset[str] = frozenset()  # "batch", "tokens"


@dataclass(frozen=True)
class Strategy:
    name: str
    seconds: float
    bottleneck: str
    kind: Literal["single", "batch", "tokens"] = "single"
    shares: Mapping[str, float] = field(default_factory=dict)  # by computing device, the lead first
    blocks: Mapping[str, str] = field(default_factory=dict)  # for a pipeline
    stream_seconds: float = 0.0


class Costs:
    def __init__(self, outline: Outline, machine: Machine, budgets: Mapping[str, int], workload: Workload) -> None:
        self.outline, self.machine, self.budgets, self.workload = outline, machine, budgets, workload
        sizes = {path: outline.subtree_bytes.get(path, 0) for path in outline.blocks}
        self._bytes = {"": outline.nbytes - sum(sizes.values()), **sizes}
        guess = {path: 2 * workload.tokens * nbytes / outline.itemsize for path, nbytes in self._bytes.items()}
        attending = outline.attention.intersection(outline.blocks)
        one_attention = 4 * workload.tokens**2 * outline.width
        guess.update({path: guess[path] + one_attention for path in attending})
        self._attention_part = len(attending) * one_attention / max(sum(guess.values()), 1)
        self._flops = {path: workload.flops.get(path, 0.0) for path in guess} if workload.flops else guess
        self._sample_flops = sum(self._flops.values())
        self._activation = workload.batch * workload.tokens * outline.width * outline.itemsize
        self._cards = sorted((n for n in budgets if n in machine.cards), key=lambda name: -machine[name].flops)

    def strategies(self, has_token_plan: bool) -> Iterator[Strategy]:
        for name in [n for n in self.budgets if n in self._cards] or [CPU]:
            yield self._lanes("single", {name: 1}, [self._seconds(name, self.workload.batch)])
        yield from self._pipelines()
        for team in self._teams():
            if "batch" not in self.workload.unsplittable and len(team) <= self.workload.batch:
                yield from self._batch_split(team)
            if "tokens" not in self.workload.unsplittable and has_token_plan:
                yield self.token_split(team)

    def stores_for(self, computing: Iterable[str]) -> list[str]:
        """The other devices, fastest first. RAM wins a near tie, since a donor is then free for other work."""
        lead, *_ = busy = list(computing)
        stores = [name for name in self.budgets if name not in busy]
        return sorted(stores, key=lambda name: -self.machine.bandwidth(name, lead) * (1.05 if name == CPU else 1))

    def _seconds(self, device: str, samples: float) -> float:
        return samples * self._sample_flops / self.machine[device].flops

    def _streaming(self, device: str, nbytes: int, blocks: int, stores: Sequence[str]) -> tuple[float, str]:
        """The time that a device's link is busy, and its slowest store. Infinite if the weights do not fit."""
        overflow: float = nbytes - self.budgets[device]
        if overflow <= 0:
            return 0.0, ""
        overflow += min(2 * overflow / max(blocks - 2, 1), self.budgets[device])  # what the buffers displace
        seconds = 0.0
        for store in stores:
            taken = min(overflow, self.budgets[store])
            seconds += taken / self.machine.bandwidth(store, device)
            if (overflow := overflow - taken) <= 0:
                return seconds, store
        return math.inf, ""

    @staticmethod
    def _overlapped(computing: float, streaming: float, blocks: int) -> float:
        """The longer of the two, and one block's worth of the shorter, which nothing hides."""
        return max(computing, streaming) + min(computing, streaming) / max(blocks, 1)

    def _lanes(
        self, kind: Literal["single", "batch", "tokens"], shares: Mapping[str, float], computing: Sequence[float]
    ) -> Strategy:
        blocks, stores = len(self.outline.blocks), self.stores_for(shares)
        lanes = []
        for device, busy in zip(shares, computing):
            streaming, store = self._streaming(device, self.outline.nbytes, blocks, stores)
            limit = f"copies from {store} to {device}" if streaming > busy else f"computing on {device}"
            # An exchange queues behind the weights on the same link, so there the two add up.
            seconds = busy + streaming if kind == "tokens" else self._overlapped(busy, streaming, blocks)
            lanes.append((seconds, limit, streaming, store))
        seconds, limit, streaming, _ = max(lanes)
        name = {"single": "{} alone", "batch": "a batch split over {}", "tokens": "a token split over {}"}[kind]
        source = next((f", streaming from {store}" for *_, store in lanes if store), "")
        return Strategy(name.format(" and ".join(shares)) + source, seconds, limit, kind, shares, {}, streaming)

    def _teams(self) -> list[tuple[str, ...]]:
        searched = self._cards[:_SEARCHED_CARDS]
        teams = [team for size in range(2, len(searched) + 1) for team in itertools.combinations(searched, size)]
        return teams + [tuple(self._cards[:size]) for size in range(len(searched) + 1, len(self._cards) + 1)]

    def _batch_split(self, team: Sequence[str]) -> Iterator[Strategy]:
        rows = deal(self.workload.batch, [self.machine[name].flops for name in team])
        if all(rows):
            yield self._lanes("batch", dict(zip(team, rows)), [self._seconds(*lane) for lane in zip(team, rows)])

    def token_split(self, team: Sequence[str]) -> Strategy:
        speeds = {name: self.machine[name].flops for name in team}
        total = sum(speeds.values())
        link = min(self.machine.bandwidth(a, b) for a, b in itertools.permutations(team[:_SEARCHED_CARDS], 2))
        # Queries, keys, values and results each cross once; the overlap hides about half of that.
        crossing = max(4 * (speed / total) * (1 - speed / total) for speed in speeds.values()) * self._activation
        exchanging = len(self.outline.blocks) * (crossing / link / 2 + 4 * _EXCHANGE_LATENCY)
        attending = 1 / total
        if heads := self.outline.heads:  # they are dealt whole
            dealt = deal(heads, list(speeds.values()), least=())
            attending = max(count / heads / speed for count, speed in zip(dealt, speeds.values()))
        per_flop = (1 - self._attention_part) / total + self._attention_part * attending
        busy = self.workload.batch * self._sample_flops * per_flop + exchanging
        return self._lanes("tokens", {name: speed / total for name, speed in speeds.items()}, [busy] * len(team))

    def _pipelines(self) -> Iterator[Strategy]:
        """The best order and cuts for each set of cards, by dynamic programming over (cards used, blocks done)."""
        blocks, cards = self.outline.blocks, self._cards[:_SEARCHED_CARDS]
        if len(cards) < 2 or not blocks:
            return
        cuts = sorted({round(len(blocks) * step / _CUTS) for step in range(_CUTS + 1)})
        sizes = [0, *itertools.accumulate(self._bytes[path] for path in blocks)]
        flops = [0.0, *itertools.accumulate(self._flops[path] for path in blocks)]
        stores = self.stores_for(self._cards)

        def stage(card: str, start: int, end: int) -> tuple[float, float]:
            nbytes = sizes[end] - sizes[start] + (0 if start else self._bytes[""])
            work = (flops[end] - flops[start] + (0 if start else self._flops[""])) * self.workload.batch
            streaming, _ = self._streaming(card, nbytes, end - start, stores)
            handover = 2 * self._activation / self.machine[card].link if start else 0.0
            return self._overlapped(work / self.machine[card].flops, streaming, end - start) + handover, streaming

        times = {(card, *span): stage(card, *span) for card in cards for span in itertools.combinations(cuts, 2)}
        Route = tuple[float, tuple[tuple[str, int, int], ...]]
        best: dict[frozenset[str], dict[int, Route]] = {frozenset(): {0: (0.0, ())}}
        for team in [*((card,) for card in cards), *(team for team in self._teams() if len(team) <= len(cards))]:
            routes: dict[int, Route] = {}
            for card in reversed(team):
                for start, (before, route) in best[frozenset(team) - {card}].items():
                    for end in cuts[cuts.index(start) + 1 :]:
                        seconds = before + times[card, start, end][0]
                        if seconds < routes.get(end, (math.inf,))[0]:
                            routes[end] = seconds, (*route, (card, start, end))
            best[frozenset(team)] = routes
            if len(team) > 1:
                seconds, route = routes.get(len(blocks), (math.inf, ()))
                order = [card for card, *_ in route] or list(team)
                streaming = sum(times[leg][1] for leg in route)
                yield Strategy(
                    f"a pipeline over {' and '.join(order)}" + (", streaming the overflow" if streaming else ""),
                    seconds,
                    f"the stage on {max(route, key=lambda leg: times[leg])[0]}" if route else "",
                    shares=dict.fromkeys(order, 1.0),
                    blocks={path: card for card, start, end in route for path in blocks[start:end]},
                    stream_seconds=streaming,
                )
