"""The cost model: each way to run a workload, what it streams and exchanges, and so the time of its step."""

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
from .schedule import BlockExchange, Player, Stage, Streaming

DEFAULT_TOKENS = 4096  # a one-megapixel image
_MOSTLY = 0.8  # of the computing
_QUERIES = 1 / 12  # of the work of a block's linear layers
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


def _portion(kinds: Sequence[_Blocks], overflow: float, buffers: int) -> float:
    """Return the bytes that each block streams, unless it is smaller: so many that the buffers are freed too."""
    sharing = sum(kind.number for kind in kinds) - buffers
    for kind in kinds:
        if sharing > 0 and overflow / sharing <= kind.nbytes / kind.number:
            return overflow / sharing
        overflow = overflow - kind.nbytes
        sharing = sharing - kind.number
    return math.inf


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
        self._player = self._new_player([self.flops[path] for path in spec.blocks])
        self._cards = sorted((n for n in budgets if n in machine.cards), key=lambda name: -machine[name].flops)
        self._lead = workload.lead or self._first_for_text()

    def _new_player(self, work: Sequence[float]) -> Player:
        sizes = [self.bytes[path] for path in self.spec.blocks]
        least = max(1.0, 1e-3 * sum(work) / max(1, len(work)))
        work = [max(each, least) for each in work]
        return Player(self.machine, sizes, work, self.flops[""], self._activation // self.workload.batch)

    @functools.cached_property
    def even_player(self) -> Player:
        """The player for choosing stages. It takes unmeasured blocks for equal work, as Flux's two sizes are."""
        blocks = len(self.spec.blocks)
        mean = (self.sample_flops - self.flops[""]) / max(1, blocks)
        return self._player if self.workload.flops else self._new_player([mean] * blocks)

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

    def _kinds(self, stages: Sequence[Stage]) -> list[_Blocks]:
        totals = ([map(operator.sub, sums[end], sums[start]) for _, start, end in stages] for sums in self._sums)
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

    def _overflow(self, device: str, kinds: Sequence[_Blocks], is_root: bool) -> int:
        """Return the bytes that do not fit. The root's device also has the layers that are in no block."""
        return sum(kind.nbytes for kind in kinds) + self.bytes[""] * is_root - self.budgets[device]

    def streaming(self, stages: Sequence[Stage], stores: Sequence[str], buffers: int, is_root: bool) -> Streaming:
        """Return what one pass over one device's stages streams."""
        device = stages[0].card
        kinds = self._kinds(stages)
        overflow = self._overflow(device, kinds, is_root)
        if overflow <= 0:
            return Streaming()
        portion = _portion(kinds, overflow, buffers)
        streamed = sum(min(kind.nbytes, portion * kind.number) for kind in kinds)
        streamed = max(overflow, min(streamed, overflow + self.budgets[device]))
        seconds, store = self._from_stores(device, stores, streamed)
        return Streaming(seconds, portion, store)

    def has_room(self, stages: Sequence[Stage], buffers: int, is_root: bool) -> bool:
        """Whether streaming one device's stages frees the room for so many buffers."""
        kinds = self._kinds(stages)
        overflow = self._overflow(stages[0].card, kinds, is_root)
        portion = _portion(kinds, overflow, buffers)
        parts = [min(kind.nbytes / kind.number, portion) for kind in kinds]
        return sum(part * kind.number for part, kind in zip(parts, kinds)) >= overflow + 0.99 * buffers * max(parts)

    def pairs_and_fastest(self) -> list[tuple[str, ...]]:
        """Return every pair of cards, and the fastest three, four and so on."""
        return [group for group in self._teams() if len(group) == 2 or group == tuple(self._cards[: len(group)])]

    def _guess(self, stage: Stage, samples: float, stores: Sequence[str]) -> StageTime:
        """Estimate a stage's time from its totals, where there are too many to play, or a step is one token."""
        rest = _Blocks(0, 0, 0.0) if stage.start else _Blocks(0, self.bytes[""], self.flops[""])
        total = _Blocks(*map(sum, zip(rest, *self._kinds([stage]))))
        if self.workload.lead:
            return self._one_token(stage.card, stores, total)
        card = self.machine[stage.card]
        computing = max(samples * total.flops / card.flops, total.nbytes / card.bandwidth)
        streaming, _, store = self.streaming([stage], stores, 2, is_root=stage.start == 0)
        unhidden = min(computing, streaming) / max(1, total.number)
        return StageTime(max(computing, streaming) + unhidden, computing, streaming, store)

    def _rank(self, device: str, samples: float, stores: Sequence[str], exchange: BlockExchange | None) -> StageTime:
        """Predict the step of a device that runs every block, for so many samples or such a part of their tokens."""
        stage = Stage(device, 0, len(self.spec.blocks))
        guess = self._guess(stage, samples, stores)
        if self.workload.lead or not self.spec.blocks or math.isinf(guess.seconds):
            return guess
        buffers = 3 if exchange else 2
        streaming = self.streaming([stage], stores, buffers, is_root=True)
        seconds = self._player.play([stage], [samples], {device: streaming}, buffers, exchange)
        return StageTime(max(seconds, guess.computing), guess.computing, streaming.seconds, streaming.store)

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
        exchanges: Mapping[str, BlockExchange] | None = None,
    ) -> Candidate:
        """Return the candidate in which each rank computes its share of the samples, or of the tokens."""
        ranks = []
        for device, share in shares.items():
            samples = share * self.workload.batch if exchanges else share
            stage = self._rank(device, samples, self.stores_for(shares), exchanges[device] if exchanges else None)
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
        exchanges = {name: BlockExchange(nbytes / link, waiting) for name, nbytes in received.items()}
        return self._ranks("tokens", {name: speed / total for name, speed in speeds.items()}, exchanges)

    def _swap_wait(self, nbytes: float, pair: tuple[str, ...], block_seconds: float) -> float:
        """Return how long a block waits for the other cards' keys and values, which come in groups of heads."""
        seconds = nbytes / self.machine.bandwidth(*pair)
        groups = head_groups(seconds, self.spec.heads or 1)
        first = seconds / groups + self.machine.latency(pair[0], pair[1], nbytes / groups)
        later = (groups - 1) * max(0.0, seconds - block_seconds * self._attention_part) / groups
        # A long exchange runs beside the queries' layer at least. See Note [Held-back layers].
        beside = _QUERIES * block_seconds * (1 - self._attention_part) if groups > 1 else 0.0
        return max(0.0, first + later - beside)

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
            found = self._guess(Stage(card, start, end), self.workload.batch, stores)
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
                if route and not self.workload.lead:
                    stages = [Stage(*leg) for leg in route]
                    copies = {each.card: self.streaming([each], stores, 2, is_root=each.start == 0) for each in stages}
                    seconds = self._player.play(stages, [self.workload.batch], copies)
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
