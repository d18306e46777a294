"""The cost model: the time of one step under each strategy."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ...utils.sizes import apportion
from .. import token_plans
from ..machine import Machine
from ..model_spec import ModelSpec
from ..token_plans import head_groups
from ..values import CPU

DEFAULT_TOKENS = 4096  # a one-megapixel image
_MOSTLY = 0.8  # of the computing
_CUTS = 64  # places at which a pipeline may be cut
_SEARCHED_CARDS = 5  # among this many of the fastest, every combination is tried
_OPERATIONS_A_LAYER = 7  # in a call, for each module that has weights
_LAUNCHES = 5, 2.5  # the host's time for an operation on sharded tensors, in launches: once, and for each part
_TOO_LITTLE_ROOM = 1000  # times the seconds that it would take to stream what is lacking
_LAUNCHES_A_REPLICA = 3  # their threads take turns at the interpreter


class SplitOverhead(NamedTuple):
    """What one kind of split was seen to lose in a call."""

    unsplit: float  # the part of the work
    gathered: int  # bytes
    operations: int  # that the host dispatched


def guess_operations(spec: ModelSpec) -> int:
    return _OPERATIONS_A_LAYER * len(spec.units)


def seconds_in_bands(machine: Machine, cards: Sequence[str], work: int, halos: Sequence[int], operations: int) -> float:
    """Predict a convolutional net's call with a band on each card. ``halos`` has the bytes each layer exchanges."""
    seconds = work / sum(machine[name].flops for name in cards)
    if len(cards) == 1:
        return max(seconds, operations * machine[cards[0]].launch)
    link = cards[0], cards[-1]
    seconds += sum(2 * machine.latency(*link, nbytes / 2) + nbytes / machine.bandwidth(*link) for nbytes in halos)
    return max(seconds, operations * machine[cards[0]].launch * (_LAUNCHES[0] + _LAUNCHES[1] * len(cards)))


@dataclass(frozen=True)
class Workload:
    """What a model's calls are expected to be like, and what has been measured of them."""

    batch: int = 1
    tokens: int = DEFAULT_TOKENS
    flops: Mapping[str, float] | None = None  # of one sample, by block, with "" for the rest; None until measured
    activations: int | None = None  # bytes, for the whole batch
    room: int = 0  # at least this is kept free on each card
    for_others: int = 0  # and this besides, for the buffers of the models that it takes turns with
    is_lean: bool = False  # no more weights stay on a card than streaming at full speed needs
    after_oom: bool = False  # after running out of memory, all that can be is kept free, until a call is measured
    unsplittable: frozenset[str] = frozenset()  # "batch", "tokens", "micro-batches", "replicas"
    overhead: Mapping[str, SplitOverhead] = field(default_factory=dict)  # by the kind of split
    has_latents: bool = False  # as a denoiser's calls have, and a language model's have not
    least: int = 0  # the bytes of activations that a card must have room for to lead a call, however it is run
    sliced: int = 0  # if calls fit only in slices: the bytes of activations that a card needs to help with them
    lead: str = ""  # for a model that generates: the card that has its first layer, and must keep it
    cache: int = 0  # the bytes of its KV cache, which lies beside the blocks

    def scaled(self, batch: int, tokens: int) -> Workload:
        """What to expect of calls of another size."""
        scale = tokens / self.tokens
        flops = self.flops and {path: flops * scale for path, flops in self.flops.items()}
        activations = self.activations and int(self.activations * scale * batch / self.batch)
        return replace(self, batch=batch, tokens=tokens, flops=flops, activations=activations, least=0, sliced=0)


@dataclass(frozen=True)
class Candidate:
    """One way to run a workload, with the predicted seconds of a step."""

    name: str
    seconds: float
    bottleneck: str
    kind: Literal["single", "batch", "tokens", "micro-batches"] = "single"
    shares: Mapping[str, float] = field(default_factory=dict)  # by computing device, the lead first
    blocks: Mapping[str, str] = field(default_factory=dict)  # for a pipeline
    stream_seconds: float = 0.0
    micro_batches: int = 1
    buffers: int = 2
    by_replicas: bool = False  # its step is too short for sharded tensors


class StageTime(NamedTuple):
    """One device's part of a step, in seconds."""

    seconds: float  # infinite if the weights do not fit
    computing: float
    streaming: float
    store: str  # the slowest one that it streams from


class _Exchanging(NamedTuple):
    """One rank of a token split, in seconds a step."""

    busy: float  # computing, or waiting for an exchange
    link: float  # receiving exchanges


class _Blocks(NamedTuple):
    """The totals of some blocks."""

    number: int
    nbytes: int
    flops: float


def _running_sums(blocks: Sequence[_Blocks]) -> list[list[_Blocks]]:
    """Return each kind of block's running totals, smallest kind first. A kind is a size, within about 40%."""
    kinds = [(block.nbytes**2).bit_length() for block in blocks]
    sums = {kind: [_Blocks(0, 0, 0.0)] for kind in sorted(set(kinds))}
    for own, block in zip(kinds, blocks):
        for kind, totals in sums.items():
            totals.append(_Blocks(*map(operator.add, totals[-1], block)) if kind == own else totals[-1])
    return list(sums.values())


def _portions(kinds: Sequence[_Blocks], overflow: float, buffers: int) -> list[float]:
    """Return the bytes that each kind streams: an equal portion of every block, which also frees the buffers."""
    sharing = sum(kind.number for kind in kinds) - buffers
    cap = math.inf
    for kind in kinds:
        if sharing > 0 and overflow / sharing <= kind.nbytes / kind.number:
            cap = overflow / sharing
            break
        overflow = overflow - kind.nbytes
        sharing = sharing - kind.number
    return [min(kind.nbytes, cap * kind.number) for kind in kinds]


class Costs:
    """Predicts the step time of each way to run a workload within some budgets."""

    def __init__(
        self,
        spec: ModelSpec,
        machine: Machine,
        budgets: Mapping[str, int],
        workload: Workload,
        rooms: Mapping[str, int] | None = None,
    ) -> None:
        """Sum the blocks' costs. If the model generates, a step is a token, and budgets still include ``rooms``."""
        workload = replace(workload, tokens=1, flops=None) if workload.lead else workload
        self._rooms = rooms or {}
        self.spec = spec
        self.machine = machine
        self.budgets = budgets
        self.workload = workload
        sizes = {path: spec.subtree_bytes.get(path, 0) for path in spec.blocks}
        self.bytes = {"": spec.nbytes - sum(sizes.values()), **sizes}
        guess = {path: 2 * workload.tokens * nbytes / spec.itemsize for path, nbytes in self.bytes.items()}
        attending = spec.attention.intersection(spec.blocks)
        one_attention = 4 * workload.tokens**2 * spec.width
        guess.update({path: guess[path] + one_attention for path in attending})
        self._attention_part = len(attending) * one_attention / max(sum(guess.values()), 1)
        self.flops = {path: workload.flops.get(path, 0.0) for path in guess} if workload.flops else guess
        self.sample_flops = sum(self.flops.values())
        self._sums = _running_sums([_Blocks(1, self.bytes[path], self.flops[path]) for path in spec.blocks])
        self._activation = workload.batch * workload.tokens * spec.width * spec.itemsize
        self.crossing = functools.cache(self._crossing)  # the seconds that so many rows take from card to card
        self._cards = sorted((n for n in budgets if n in machine.cards), key=lambda name: -machine[name].flops)
        self._lead = workload.lead or self._first_for_text()

    def _first_for_text(self) -> str:
        """Choose where a language model begins, since that never changes: the fastest card that is not small."""
        most = max((self.budgets[name] for name in self._cards), default=0)
        roomy = [
            name
            for name in self._cards
            if 2 * self.budgets[name] >= most and self.machine[name].free >= self.workload.least
        ]
        return roomy[0] if roomy and self.spec.cache_per_token and self.spec.table else ""

    def with_overheads(self, candidate: Candidate) -> Candidate:
        """Add what a split leaves whole or gathers, and make it no faster than the host can dispatch operations."""
        if candidate.kind == "single":
            return candidate
        cards = list(candidate.shares)
        parts = max(len(candidate.shares), candidate.micro_batches)
        overhead = self.workload.overhead.get(candidate.kind) or SplitOverhead(0.0, 0, guess_operations(self.spec))
        alone = self.workload.batch * self.sample_flops / self.machine[cards[0]].flops
        gathering = overhead.gathered / self.machine.bandwidth(cards[-1], cards[0]) if len(cards) > 1 else 0.0
        lost = overhead.unsplit * max(0.0, alone - candidate.seconds) + gathering
        launching = overhead.operations * self.machine[cards[0]].launch
        host = launching * (_LAUNCHES[0] + _LAUNCHES[1] * parts)
        may_replicate = candidate.kind == "batch" and "replicas" not in self.workload.unsplittable
        if host > candidate.seconds and may_replicate and token_plans.find_per_row(self.spec.classes):
            candidate = replace(candidate, by_replicas=True)
            host = launching * _LAUNCHES_A_REPLICA * parts
            lost = 0.0
        if host > candidate.seconds + lost:
            return replace(
                candidate, seconds=host, bottleneck="the host, which dispatches each operation to every part"
            )
        bottleneck = "operations that need whole tensors" if lost > candidate.seconds / 4 else candidate.bottleneck
        return replace(candidate, seconds=candidate.seconds + lost, bottleneck=bottleneck)

    def why_no_token_split(self) -> str | None:
        """Return why no token split is tried, or None. It is tried only on what looks like a diffusion transformer."""
        workload = self.workload
        if workload.lead:
            return "the model generates, and every card would read all the weights for each token"
        if "tokens" in workload.unsplittable:
            return "it did not suit the call"
        if workload.sliced or token_plans.find(self.spec.classes):
            return None
        attending = sum(self.flops[path] for path in self.spec.attention.intersection(self.spec.blocks))
        if attending < _MOSTLY * self.sample_flops or (workload.flops and not workload.has_latents):
            return "the model is no diffusion transformer"
        return None if workload.flops else "no call has been measured yet"

    def candidates(self) -> Iterator[Candidate]:
        """Yield the candidates whose cards have room for the activations, or all if no card has."""
        workload = self.workload
        free = {name: self.machine[name].free for name in self._cards}
        able = {name for name in free if free[name] >= workload.least}
        for candidate in self._all():
            lead, *others = candidate.shares
            if candidate.kind == "tokens" and workload.sliced:
                others = [name for name in others if free[name] < workload.sliced]
            if (not able or able.issuperset([lead, *others])) and (
                self._lead in ("", lead) or candidate.kind != "single"
            ):
                yield candidate

    def _all(self) -> Iterator[Candidate]:
        workload = self.workload
        for name in [n for n in self.budgets if n in self._cards] or [CPU]:
            yield self._ranks("single", {name: workload.batch})
        yield from self._pipelines()
        for group in () if workload.lead else self._teams():
            if "batch" not in workload.unsplittable and len(group) <= workload.batch and not workload.sliced:
                yield from self._batch_split(group)
            if not self.why_no_token_split():
                yield self.token_split(sorted(group, key=lambda name: self.machine[name].free < workload.least))

    def stores_for(self, computing: Iterable[str]) -> list[str]:
        """Return the other devices, fastest first. RAM wins a near tie, since a donor is then free for other work."""
        primary, *_ = busy = list(computing)
        stores = [name for name in self.budgets if name not in busy]
        return sorted(stores, key=lambda name: -self.machine.bandwidth(name, primary) * (1.05 if name == CPU else 1))

    def _kinds(self, spans: Sequence[tuple[int, int]]) -> list[_Blocks]:
        totals = ([map(operator.sub, sums[end], sums[start]) for start, end in spans] for sums in self._sums)
        return [kind for parts in totals if (kind := _Blocks(*map(sum, zip(*parts)))).number]

    def _from_stores(self, device: str, stores: Sequence[str], nbytes: float) -> tuple[float, str]:
        """Return the seconds that so many bytes stream for, and the slowest store that they come from."""
        seconds = 0.0
        for store in stores:
            taken = min(nbytes, self.budgets[store])
            seconds += taken / self.machine.bandwidth(store, device)
            if (nbytes := nbytes - taken) <= 0:
                return seconds, store
        return math.inf, ""

    def streaming(self, device: str, stores: Sequence[str], spans: Sequence[tuple[int, int]], buffers: int) -> float:
        """Return the seconds that one pass over these blocks streams for. Infinite if the buffers have no room."""
        kinds = self._kinds(spans)
        overflow = sum(kind.nbytes for kind in kinds) + (0 if spans[0][0] else self.bytes[""]) - self.budgets[device]
        portions = _portions(kinds, overflow, buffers)
        ring = buffers * max(part / kind.number for kind, part in zip(kinds, portions))
        if buffers > 2 and sum(portions) < overflow + 0.99 * ring:
            return math.inf
        return self._from_stores(device, stores, max(overflow, min(sum(portions), overflow + self.budgets[device])))[0]

    def _crossing(self, source: str, target: str, rows: int) -> float:
        nbytes = self._activation * rows / self.workload.batch
        return nbytes / self.machine.bandwidth(source, target) + self.machine.latency(source, target, nbytes)

    def pairs_and_fastest(self) -> list[tuple[str, ...]]:
        """Return every pair of cards, and the fastest three, four and so on."""
        return [group for group in self._teams() if len(group) == 2 or group == tuple(self._cards[: len(group)])]

    def load(
        self,
        device: str,
        samples: float,
        stores: Sequence[str],
        spans: Sequence[tuple[int, int]],
        exchanging: _Exchanging | None = None,
    ) -> StageTime:
        """Predict one device's time for some stretches of blocks. Whoever has the first also runs what is in none."""
        kinds = self._kinds(spans)
        rest = _Blocks(0, 0, 0.0) if spans[0][0] else _Blocks(0, self.bytes[""], self.flops[""])
        if self.workload.lead:
            return self._one_token(device, stores, _Blocks(*map(sum, zip(rest, *kinds))))
        blocks = max(1, sum(kind.number for kind in kinds))
        pace = samples / self.machine[device].flops
        computing = pace * (rest.flops + sum(kind.flops for kind in kinds))
        nbytes = rest.nbytes + sum(kind.nbytes for kind in kinds)
        # A step reads every weight once. For a few tokens that takes longer than the arithmetic.
        computing = max(computing, nbytes / self.machine[device].bandwidth)
        if exchanging:
            computing = exchanging.busy
            pace = computing / max(self.sample_flops, 1e-30)
        overflow = nbytes - self.budgets[device]
        if overflow <= 0:
            return StageTime(computing, computing, 0.0, "")
        portions = _portions(kinds, overflow, 3 if exchanging else 2)
        streamed = max(overflow, min(sum(portions), overflow + self.budgets[device]))
        streaming, store = self._from_stores(device, stores, streamed)
        if math.isinf(streaming):
            return StageTime(math.inf, computing, math.inf, "")
        # A copy hides only behind the block before it, so large blocks may wait for the link while small ones do not.
        sharing = exchanging.link / blocks if exchanging else 0.0
        overlapped = sum(
            max(pace * kind.flops, streaming * part / streamed + sharing * kind.number)
            for kind, part in zip(kinds, portions)
        )
        unhidden = min(computing, streaming) / blocks
        return StageTime(max(overlapped, computing, streaming) + unhidden, computing, streaming, store)

    def beside_the_cache(self, device: str, blocks: int) -> tuple[int, float]:
        """Return the budget of a device with so many blocks and their KV cache, and a penalty in seconds if short.

        A cache that does not fit is worse than any streaming, but some plan is needed all the same.
        """
        if device not in self._rooms:
            return self.budgets[device], 0
        left = (
            self.machine[device].free
            - self._rooms[device]
            - self.workload.cache * blocks // max(1, len(self.spec.blocks))
        )
        largest = max((self.bytes[path] for path in self.spec.blocks), default=0)
        least = min(blocks, 3) * largest + self.bytes[""] * (device == self.workload.lead)
        return min(self.budgets[device], max(left, least)), _TOO_LITTLE_ROOM * max(0, least - left) / self.machine[
            device
        ].link

    def stages_of(self, candidate: Candidate) -> dict[str, tuple[int, float]]:
        """Return ``beside_the_cache`` for each device of a candidate that is no split."""
        lead = next(iter(candidate.shares))
        counts = Counter(candidate.blocks.get(path, lead) for path in self.spec.blocks)
        return {name: self.beside_the_cache(name, count) for name, count in counts.items()}

    def _one_token(self, device: str, stores: Sequence[str], stage: _Blocks) -> StageTime:
        """Predict one token. It reads each weight once, but only some experts, whose copies on demand nothing hides."""
        spec = self.spec
        card = self.machine[device]
        budget, penalty = self.beside_the_cache(device, stage.number)
        experts = spec.experts_bytes * stage.number / max(1, len(spec.blocks))
        used = min(1.0, self.workload.batch * spec.experts_used)
        read = 1 - (1 - used) * experts / max(1, stage.nbytes)
        arithmetic = self.workload.batch * stage.flops / card.flops
        # Of cards that read equally fast, the one that computes faster is better for the prompt.
        computing = read * max(stage.nbytes / card.bandwidth, arithmetic) + 0.01 * arithmetic
        overflow = (stage.nbytes - budget) * (1 + 2 / max(1, stage.number))  # with its buffers
        if overflow <= 0:
            return StageTime(computing + penalty, computing, 0.0, "")
        streaming, store = self._from_stores(device, stores, min(overflow, stage.nbytes))
        if math.isinf(streaming):
            return StageTime(math.inf, computing, math.inf, "")
        sparse = streaming * min(1.0, experts / overflow)
        seconds = max(computing, streaming - sparse) + used * sparse
        return StageTime(seconds + penalty, computing, streaming - (1 - used) * sparse, store)

    def _ranks(
        self,
        kind: Literal["single", "batch", "tokens"],
        shares: Mapping[str, float],
        exchanging: Mapping[str, _Exchanging] | None = None,
    ) -> Candidate:
        """Return the candidate in which each rank computes its share of the samples, or of the tokens."""
        ranks = []
        for device, samples in shares.items():
            everything = [(0, len(self.spec.blocks))]
            own = exchanging[device] if exchanging else None
            stage = self.load(device, samples, self.stores_for(shares), everything, own)
            waits = stage.streaming > stage.computing
            ranks.append((stage, f"copies from {stage.store} to {device}" if waits else f"computing on {device}"))
        slowest, limit = max(ranks)
        name = {"single": "{} alone", "batch": "a batch split over {}", "tokens": "a token split over {}"}[kind]
        source = next((f", streaming from {stage.store}" for stage, _ in ranks if stage.store), "")
        return Candidate(
            name.format(" and ".join(shares)) + source, slowest.seconds, limit, kind, shares, {}, slowest.streaming
        )

    def _teams(self) -> list[tuple[str, ...]]:
        searched = self._cards[:_SEARCHED_CARDS]
        teams = [group for size in range(2, len(searched) + 1) for group in itertools.combinations(searched, size)]
        return teams + [tuple(self._cards[:size]) for size in range(len(searched) + 1, len(self._cards) + 1)]

    def _batch_split(self, group: Sequence[str]) -> Iterator[Candidate]:
        rows = apportion(self.workload.batch, [self.machine[name].flops for name in group])
        if all(rows):
            yield self._ranks("batch", dict(zip(group, rows)))

    def token_split(self, group: Sequence[str]) -> Candidate:
        speeds = {name: self.machine[name].flops for name in group}
        total = sum(speeds.values())
        pairs = list(itertools.permutations(group[:_SEARCHED_CARDS], 2))
        slowest = min(pairs, key=lambda pair: self.machine.bandwidth(*pair))
        link = self.machine.bandwidth(*slowest)
        blocks = max(1, len(self.spec.blocks))
        computing = self.workload.batch * self.sample_flops / total
        received = {name: 2 * (1 - speed / total) * self._activation for name, speed in speeds.items()}
        waiting = self._swap_wait(max(received.values()), slowest, computing / blocks)
        exchanging = {
            name: _Exchanging(computing + blocks * waiting, blocks * nbytes / link) for name, nbytes in received.items()
        }
        return self._ranks("tokens", {name: speed / total for name, speed in speeds.items()}, exchanging)

    def _swap_wait(self, nbytes: float, pair: tuple[str, ...], block_seconds: float) -> float:
        """Return how long a block waits for the other cards' keys and values, which come in groups of heads."""
        seconds = nbytes / self.machine.bandwidth(*pair)
        groups = head_groups(seconds, self.spec.heads or 1)
        first = seconds / groups + self.machine.latency(pair[0], pair[1], nbytes / groups)
        return first + (groups - 1) * max(0.0, seconds - block_seconds * self._attention_part) / groups

    def _pipelines(self) -> Iterator[Candidate]:
        """Yield each set of cards' best order and cuts, by dynamic programming over (cards used, blocks done)."""
        blocks = self.spec.blocks
        cards = self._cards[:_SEARCHED_CARDS]
        if len(cards) < 2 or not blocks:
            return
        cuts = sorted({round(len(blocks) * step / _CUTS) for step in range(_CUTS + 1)})
        stores = self.stores_for(self._cards)

        def stage(card: str, start: int, end: int) -> tuple[float, float]:
            if start == 0 and self._lead not in ("", card):
                return math.inf, 0.0
            found = self.load(card, self.workload.batch, stores, [(start, end)])
            return found.seconds + (2 * self._activation / self.machine[card].link if start else 0.0), found.streaming

        times = {(card, *span): stage(card, *span) for card in cards for span in itertools.combinations(cuts, 2)}
        Route = tuple[float, tuple[tuple[str, int, int], ...]]
        best: dict[frozenset[str], dict[int, Route]] = {frozenset(): {0: (0.0, ())}}
        for group in [*((card,) for card in cards), *(group for group in self._teams() if len(group) <= len(cards))]:
            routes: dict[int, Route] = {}
            for card in reversed(group):
                for start, (before, route) in best[frozenset(group) - {card}].items():
                    for end in cuts[cuts.index(start) + 1 :]:
                        seconds = before + times[card, start, end][0]
                        if seconds < routes.get(end, (math.inf,))[0]:
                            routes[end] = seconds, (*route, (card, start, end))
            best[frozenset(group)] = routes
            if len(group) > 1:
                seconds, route = routes.get(len(blocks), (math.inf, ()))
                order = [card for card, *_ in route] or list(group)
                streaming = sum(times[leg][1] for leg in route)
                yield Candidate(
                    f"a pipeline over {' and '.join(order)}" + (", streaming the overflow" if streaming else ""),
                    seconds,
                    f"the stage on {max(route, key=lambda leg: times[leg])[0]}" if route else "",
                    shares=dict.fromkeys(order, 1.0),
                    blocks={path: card for card, start, end in route for path in blocks[start:end]},
                    stream_seconds=streaming,
                )
