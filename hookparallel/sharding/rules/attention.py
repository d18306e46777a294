"""Attention. Each part has its own queries, and the cards exchange their keys and values."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from ...placement.token_plans import head_groups
from ...utils import torch_compat
from ...utils.sizes import apportion, ranges
from ..call import ShardedCall
from ..mesh import Arrivals, Message
from ..ops import ATTENTION
from ..partition import Cut, Partition, Ranges, in_turn, runs_of
from ..steps import CannotSplit, Signature, Step
from ..tape import Role, pass_attentions, peek
from ..tensor import Parts, Shard, shard_of, viewed
from .table import rule_for

_GROUPS_A_BUDGET = 4  # so that one group is computed on while the next arrives

# (query, key, value, mask) -> a result, or a tuple of them. All but the mask are (batch, heads, tokens, width).
Kernel = Callable[[Tensor, Tensor, Tensor, Any], Any]


def _cut_of(tensor: Tensor | None) -> Cut | None:
    shard = shard_of(tensor)
    return shard.layout.cut if shard and shard.store.whole is None else None


def can_attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether the shapes are ordinary ones. If not, torch judges the whole call."""
    if not (query.dim() == key.dim() == value.dim() > 1 and query.numel() and key.numel() and value.numel()):
        return False
    fits = mask is None or mask.dim() <= query.dim()
    if mask is not None and fits:
        fits = all(
            given in (1, wanted) for given, wanted in zip(mask.shape[::-1], (key.shape[-2], *query.shape[-2::-1]))
        )
    return fits and key.shape[:-1] == value.shape[:-1] and query.shape[:-3] == key.shape[:-3]


def attend(
    call: ShardedCall,
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool = False,
) -> Any:
    """Run any attention kernel on each part. With ``causal`` it is given a mask by the queries' true positions."""
    home = query.device
    cut = _cut_for(call, query, key)
    work = 2 * query.numel() * key.shape[-2]
    call.tally.add_work(work, is_split=len(cut.partition.parts) > 1)
    if _cut_of(query) is None and cut.partition.parts == [0]:  # their own stream is not split
        whole = call.pieces(query, None, cut.partition, home, ATTENTION)[0]
        return _few_queries(call, kernel, whole, key, value, mask, cut.partition, causal)
    if call.mesh.slices > 1:
        kernel = functools.partial(_with_kernels, torch_compat.attention_kernels(), kernel)
    if (count := _groups_that_fit(call, query, key, value, cut)) > 1:
        return _in_groups_of_heads(call, kernel, (query, key, value), mask, cut, causal, count)
    if cut.axis == -2:
        groups = _keys_and_values(call, key, value, cut.partition, in_order=causal or mask is not None)
    else:
        axis = cut.axis if key.shape[cut.axis] > 1 else None
        groups = [_each_part(call, key, value, axis, cut.partition)]
    call.after_exchange()
    mask_axis = cut.axis if mask is not None and mask.dim() >= -cut.axis and mask.shape[cut.axis] > 1 else None
    rows = call.rows([query, mask], [(0, cut.axis), (1, mask_axis)][: 1 + (mask is not None)], cut, home, ATTENTION)
    own_ranges = {part: cut.partition.ranges[part] if cut.axis == -2 else ((0, query.shape[-2]),) for part in rows}
    kernels = {part: functools.partial(_causal, kernel, own_ranges[part]) if causal else kernel for part in rows}
    if len(groups) == 1:
        given = groups[0]()
        rows = {part: [kernels[part], own, *given[part], own_mask] for part, (own, own_mask) in rows.items()}
        return call.launch(_run, rows, cut, home, role=Role.COSTLY)
    results: dict[int, list[Any]] = {part: [[]] for part in rows}
    repeats = query.shape[-3] // key.shape[-3]
    for some in _heads(key.shape[-3], len(groups)):
        given = groups.pop(0)()
        heads = slice(some.start * repeats, some.stop * repeats)
        for part, (own, own_mask) in rows.items():
            keys, values = given.pop(part)
            results[part][0].append(kernels[part](_of_heads(own, heads), keys, values, _of_heads(own_mask, heads)))
    del keys, values
    return call.launch(_join_heads, results, cut, home)


def _groups_that_fit(call: ShardedCall, query: Tensor, key: Tensor, value: Tensor, cut: Cut) -> int:
    """Return in how many groups to take the heads, if all keys and values would leave slices too little of a card."""
    pager = call.tape.pager
    own = _cut_of(key)
    if not (pager and key.dim() == 4 and cut == _cut_of(query) and own and own == _cut_of(value)):
        return 1
    budget = min(pager.budgets.values())
    nbytes = key.nbytes + value.nbytes
    if nbytes <= budget or cut.axis != -2 or own.axis != -2:
        return 1
    return min(key.shape[-3], math.ceil(_GROUPS_A_BUDGET * nbytes / max(1, budget)))


def _in_groups_of_heads(
    call: ShardedCall,
    kernel: Kernel,
    tensors: Sequence[Tensor],
    mask: Tensor | None,
    cut: Cut,
    causal: bool,
    count: int,
) -> Any:
    """Attend group by group. Slices' queries, keys and values are computed once, and wait, in RAM if need be."""
    query, key, _ = tensors
    tape = call.tape
    shards = [shard for shard in map(shard_of, tensors) if shard]
    groups = _heads(key.shape[-3], count)
    repeats = query.shape[-3] // key.shape[-3]
    parts = [shard.parts() for shard in shards]
    waiting: list[list[dict[int, Any]]] = [[{}, {}, {}] for _ in groups]  # by group, and by which of the three
    call.mirrors.check_lent()
    for part in sorted({*parts[0], *parts[1]}):
        own = {which: each[part] for which, each in enumerate(parts) if part in each}
        pass_attentions(list(own.values()))
        for which, tensor in zip(own, peek(list(own.values()))):
            for some, kept in zip(groups, waiting):
                heads = some if which else slice(some.start * repeats, some.stop * repeats)
                kept[which][part] = tape.keep(tensor.narrow(-3, heads.start, heads.stop - heads.start).clone())
    del parts, own, tensor
    has_rows = mask is not None and mask.dim() > 1 and mask.shape[-2] > 1
    masks = {} if mask is None else call.pieces(mask, -2 if has_rows else None, cut.partition, query.device, ATTENTION)
    sites = list(dict.fromkeys(map(call.mesh.site_of, cut.partition.parts)))
    readers = call.local_parts(cut.partition)
    assert shards[1].layout.cut is not None
    exchange = _KeyExchange(call, shards[1:], shards[1].layout.cut.partition, sites, readers, in_order=True)
    results: dict[int, list[Any]] = {part: [[]] for part in readers}
    for some in groups:
        queries, keys, values = waiting.pop(0)
        given = exchange.one_by_one(keys, values, some)
        coming = [each for group in waiting[:1] for kept in group[1:] for each in kept.values()]
        for turn, part in enumerate(readers):
            run = functools.partial(_causal, kernel, cut.partition.ranges[part]) if causal else kernel
            own_mask = _of_heads(call.computed(masks.get(part)), slice(some.start * repeats, some.stop * repeats))
            arguments = call.computed(queries.pop(part)), *given[part], own_mask
            with tape.prefetching_for([*list(queries.values())[:1], *coming[turn :: len(readers)]]):
                result = run(*arguments)
            results[part][0].append(tape.keep(result))
        del given, arguments, coming
    call.after_exchange()
    return call.launch(_join_heads, results, cut, query.device)


def _few_queries(
    call: ShardedCall,
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    own: Partition,
    causal: bool,
) -> Any:
    (arrive,) = _keys_and_values(call, key, value, own, in_order=True, may_group=False)
    mask = mask if mask is None else call.pieces(mask, None, own, query.device, ATTENTION)[0]
    key, value = call.computed(list(arrive()[0]))
    return _causal(kernel, own.ranges[0], query, key, value, mask) if causal else kernel(query, key, value, mask)


def _cut_for(call: ShardedCall, query: Tensor, key: Tensor) -> Cut:
    """Choose the result's cut. Each part attends by itself along the batch or the heads, or else takes some queries."""
    mesh = call.mesh
    for cut in filter(None, (_cut_of(query), _cut_of(key))):
        is_apart = (
            cut.axis < -2
            and query.shape[cut.axis] == cut.partition.length
            and key.shape[cut.axis] in (1, cut.partition.length)
        )
        if (is_apart or (cut.axis == -2 and cut == _cut_of(query))) and call.can_run(cut.partition):
            return cut
    if call.seeds.by_rows or call.seeds.cut(query.shape[-2:], 1) is None:
        if len(mesh.homes) == 1:
            return Cut(-2, in_turn([query.shape[-2]] + [0] * (mesh.size * mesh.slices - 1)))
        raise CannotSplit
    return Cut(-2, call.seeds.partition(query.shape[-2]))


Given = Callable[[], dict[int, tuple[Any, Any]]]  # waits, and returns each part's keys and values


def _each_part(call: ShardedCall, key: Tensor, value: Tensor, axis: int | None, partition: Partition) -> Given:
    name = ATTENTION if axis else None  # all keys must come to each card anyway, which is no gather
    keys, values = (call.pieces(each, axis, partition, key.device, name) for each in (key, value))
    return lambda: {part: (keys[part], values[part]) for part in call.local_parts(partition)}


def _keys_and_values(
    call: ShardedCall, key: Tensor, value: Tensor, partition: Partition, in_order: bool, may_group: bool = True
) -> list[Given]:
    """Send the keys and values, and return a wait for each group of heads. All are under way before the first wait."""
    mesh = call.mesh
    cut = _cut_of(key)
    shards = [shard for shard in map(shard_of, (key, value)) if shard]
    if not (cut and cut == _cut_of(value) and cut.axis == -2):
        return [_each_part(call, key, value, None, partition)]
    sites = list(dict.fromkeys(map(mesh.site_of, partition.parts)))
    call.tally.exchanged_bytes = max(call.tally.exchanged_bytes, key.nbytes + value.nbytes)
    exchange = functools.partial(
        _KeyExchange, call, shards, cut.partition, sites, call.local_parts(partition), in_order
    )
    if mesh.slices > 1:
        return [exchange().in_slices()]
    seconds = (key.nbytes + value.nbytes) * max(cut.partition.counts) / cut.partition.length / mesh.speed
    count = head_groups(seconds, key.shape[-3]) if may_group and call.overlap and key.dim() == 4 else 1
    own = {part: call.computed([shard.parts()[part] for shard in shards]) for part in call.local_parts(cut.partition)}
    groups = [
        exchange().at_once({part: [_of_heads(each, some) for each in pair] for part, pair in own.items()}, some)
        for some in (_heads(key.shape[-3], count) if count > 1 else [None])
    ]
    call.held.is_worthwhile = call.overlap and head_groups(seconds, 2) > 1
    call.run_beside_exchange()
    return groups


class _KeyExchange:
    """Brings all parts' keys and values to each site that has queries."""

    def __init__(
        self,
        call: ShardedCall,
        shards: list[Shard],
        partition: Partition,
        sites: list[int],
        readers: list[int],
        in_order: bool,
    ) -> None:
        self._call = call
        self._shards = shards
        self._partition = partition
        self._sites = sites
        self._readers = readers
        self._in_order = in_order
        self._geometries = [shard.layout.geometry for shard in shards]
        self._home = shards[0].device
        # So that one copy carries both.
        self._is_packed = call.mesh.size > 1 and self._geometries[0][:2] == self._geometries[1][:2]

    def _send(self, parts: Sequence[int], own: dict[int, list[Tensor]], heads: slice | None = None) -> Arrivals:
        """Send these parts to every site. The arrivals go by part, by site, and by keys and values or their pack."""
        mesh = self._call.mesh
        messages = []
        for part in parts:
            sizes = [[*each.size[:-2], self._partition.counts[part], each.size[-1]] for each in self._geometries]
            for size in sizes if heads else ():
                size[-3] = heads.stop - heads.start  # type: ignore[union-attr]
            tensors: list[Any] = own.get(part) or [None, None]
            if self._is_packed:
                sizes = [[2, *sizes[0]]]
                tensors = [torch.stack(tensors) if part in own else None]
            for site in self._sites:
                for tensor, size, each in zip(tensors, sizes, self._geometries):
                    messages.append(Message(tensor, mesh.site_of(part), site, tuple(size), each.dtype))
        return mesh.send(messages, self._home, self._call.overlap and self._is_packed)

    def _sorted(self, parts: Sequence[int], arrivals: Arrivals) -> dict[tuple[int, int], dict[int, Tensor]]:
        """Wait for the arrivals, and return each part's tensor, by site and by whether it is keys or values."""
        found: dict[tuple[int, int], dict[int, Tensor]] = {}
        places = itertools.product(parts, self._sites, range(2 - self._is_packed))
        for (part, site, which), tensor in zip(places, arrivals()):
            if tensor is not None:
                found.setdefault((site, which), {})[part] = tensor
        return found

    def _for_readers(self, wholes: dict[tuple[int, int], Tensor]) -> dict[int, tuple[Any, Any]]:
        sites = {site for site, _ in wholes}
        pairs = {
            site: wholes[site, 0].unbind() if self._is_packed else (wholes[site, 0], wholes[site, 1]) for site in sites
        }
        return {part: pairs[self._call.mesh.site_of(part)] for part in self._readers}

    def at_once(self, own: dict[int, list[Tensor]], heads: slice | None) -> Given:
        parts = self._partition.parts
        arrivals = self._send(parts, own, heads)

        def join(pieces: dict[int, Tensor]) -> Tensor:
            if not self._in_order:  # without a mask, the order of the keys does not matter
                return torch.cat(list(pieces.values()), -2)
            runs = runs_of(self._partition, ((0, self._partition.length),))
            return torch.cat([pieces[run.part].narrow(-2, run.position, run.length) for run in runs], -2)

        return lambda: self._for_readers({at: join(pieces) for at, pieces in self._sorted(parts, arrivals).items()})

    def in_slices(self) -> Given:
        """Exchange the keys and values of a call in slices, without keeping what leads to them. See ``peek``."""
        keys, values = (dict(shard.parts()) for shard in self._shards)
        self._call.mirrors.check_lent()
        for part in keys:
            pass_attentions([keys[part], values[part]])
        found = self.one_by_one(keys, values)
        return lambda: found

    def one_by_one(self, keys: Parts, values: Parts, heads: slice | None = None) -> dict[int, tuple[Any, Any]]:
        """Compute and send each slice's keys and values while the last one's travel. Both dicts are emptied."""
        call = self._call
        partition = self._partition
        wholes: dict[tuple[int, int], Tensor] = {}

        def store(parts: list[int], arrivals: Arrivals) -> None:
            for at, pieces in self._sorted(parts, arrivals).items():
                for part, piece in pieces.items():
                    if at not in wholes:
                        wholes[at] = piece.new_empty((*piece.shape[:-2], partition.length, piece.shape[-1]))
                    lengths = [stop - start for start, stop in partition.ranges[part]]
                    for (start, _), run in zip(partition.ranges[part], piece.split(lengths, -2)):
                        wholes[at].narrow(-2, start, run.shape[-2]).copy_(run)

        under_way = []
        for index in range(call.mesh.slices):
            parts = [part for part in partition.parts if part % call.mesh.slices == index]
            own = {part: peek([keys.pop(part), values.pop(part)]) for part in parts if part in keys}
            under_way.append((parts, self._send(parts, own, heads)))
            del own
            if len(under_way) > (call.mesh.size > 1):
                store(*under_way.pop(0))
        while under_way:
            store(*under_way.pop())
        return self._for_readers(wholes)


@functools.cache
def _heads(count: int, groups: int) -> list[slice]:
    return ranges(apportion(count, [1] * groups))


def _of_heads(tensor: Any, heads: slice | None) -> Any:
    if tensor is None or heads is None or tensor.dim() < 3 or tensor.shape[-3] == 1:
        return tensor
    return tensor.narrow(-3, heads.start, heads.stop - heads.start)


def _join_heads(results: list[Any]) -> Any:
    """Join the groups' results in the kernel's own layout, which for the fused ones is by tokens and then heads."""
    if not isinstance(results[0], Tensor):
        return tuple(map(_join_heads, map(list, zip(*results))))
    if results[0].stride(1) > results[0].stride(2):
        return torch.cat(results, 1)
    return torch.cat([each.transpose(1, 2) for each in results], 2).transpose(1, 2)


def _run(kernel: Kernel, *args: Any) -> Any:
    return kernel(*args)


def _with_kernels(allowed: list[Any], kernel: Kernel, *args: Any) -> Any:
    """Call the kernel with these backends. A deferred part runs after the model has left its ``sdpa_kernel``."""
    if torch_compat.attention_kernels() == allowed:
        return kernel(*args)
    with sdpa_kernel(allowed, set_priority=True):
        return kernel(*args)


def _causal(kernel: Kernel, own: Ranges, query: Tensor, key: Tensor, value: Tensor, mask: None) -> Any:
    seen = min(key.shape[-2], own[-1][1])
    positions = torch.cat([torch.arange(start, stop, device=query.device) for start, stop in own])
    allowed = positions[:, None] >= torch.arange(seen, device=query.device)
    return kernel(query, key.narrow(-2, 0, seen), value.narrow(-2, 0, seen), allowed)


def _is_ordinary(given: Signature) -> bool:
    return can_attend(given.args[0], given.args[1], given.args[2], given["attn_mask"])


@rule_for(ATTENTION, "layer")
def scaled_dot_product(given: Signature) -> Step | None:
    op = given.op
    causal = given["is_causal"]
    if given["dropout_p"] or (causal and given["attn_mask"] is not None):
        return None
    if not _is_ordinary(given):
        return None
    heads = [each.shape[-3:-2] for each in given.args[:2]]
    if heads[0] != heads[1] and not (given["enable_gqa"] and heads[0][0] % heads[1][0] == 0):
        return None
    if given.axis < -2 and given.args[0].shape[given.axis] == given.args[1].shape[given.axis]:
        return given.each(dict.fromkeys(range(4), given.axis))

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Any:
        kernel = functools.partial(op.call, **kwargs)
        return attend(call, kernel, args[0], args[1], args[2], op.get(args, kwargs, "attn_mask"), causal)

    return step


@rule_for("comfy_kitchen::int8_attention, comfy_kitchen::int8_attention_masked")
def int8_attention(given: Signature) -> Step | None:
    op = given.op
    is_masked = "attn_mask" in given.op.positions

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Any:
        def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            return op.call(query, key, value, *[mask] * is_masked, scale)

        scale = op.get(args, kwargs, "scale")
        return attend(call, kernel, args[0], args[1], args[2], args[3] if is_masked else None)

    return step if _is_ordinary(given) else None


@rule_for("flash_attn::_flash_attn_forward")
def flash_attention(given: Signature) -> Step | None:
    """Split FlashAttention. It takes (batch, tokens, heads, width), and also returns log-sum-exps and two blanks."""
    op = given.op
    is_windowed = given["window_size_left"] >= 0 or given["window_size_right"] >= 0
    is_special = given["dropout_p"] or given["causal"] or given["return_softmax"] or given["alibi_slopes"] is not None
    if is_windowed or is_special or any(each.dim() != 4 for each in given.args[:3]):
        return None

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Any:
        def kernel(query: Tensor, key: Tensor, value: Tensor, mask: None) -> tuple[Tensor, Tensor]:
            result, sums, *_ = op.call(*(each.transpose(1, 2) for each in (query, key, value)), *others, **kwargs)
            return result.transpose(1, 2), sums.unsqueeze(-1)

        others = args[3:]
        query, key, value = (viewed(each, lambda meta: meta.transpose(1, 2)) for each in args[:3])
        result, sums = attend(call, kernel, query, key, value, None)
        blanks = [torch.empty(size, dtype=dtype, device=home) for size, dtype in ((0, query.dtype), (2, torch.int64))]
        return viewed(result, lambda meta: meta.transpose(1, 2)), viewed(sums, lambda meta: meta.squeeze(-1)), *blanks

    return step
