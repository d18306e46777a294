"""Operations on plain tensors in a split call.

They run on the first card. One is repeated on the others where that moves fewer bytes than to copy its result would.
So each card unpacks quantized weights and merges LoRAs for itself, and weights never cross the link.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .call import ShardedCall
from .mesh import Message
from .mirrors import PlainStorage, copy_of_result
from .ops import Op
from .tensor import tensors_in, with_tensors

_LARGEST_REPEATED = 32 << 20  # bytes of a result that is not made from weights; each card needs only its part of those


def run_plain(call: ShardedCall, op: Op, args: Sequence[Any], kwargs: dict[str, Any], may_repeat: bool) -> Any:
    """Run an operation on the first card and, with ``may_repeat``, on the others too where that saves copying."""
    mirrors = call.mirrors
    given = [each for each in tensors_in((*args, *kwargs.values())) if _is_ordinary(each)]
    memories = [mirrors.of(each) for each in given]
    may_repeat = may_repeat and op.is_repeatable and len(call.mesh.local) > 1
    if written := op.written(args, kwargs):
        targets = [each for each in tensors_in([op.get(args, kwargs, name) for name in written]) if _is_ordinary(each)]
        return _write(call, op, args, kwargs, dict(zip(given, memories)), targets, may_repeat)
    result = op.call(*args, **kwargs)
    made = [each for each in tensors_in([result]) if _is_ordinary(each)]
    if op.is_work and made:
        call.tally.add_work(op.work(args, result), is_split=False)
    results = [mirrors.of(each) for each in made]
    if any(memory in memories for memory in results):  # a composite operator has returned a view
        return result
    is_activation = any(memory.is_activation for memory in memories)
    for memory in results:
        memory.is_activation = is_activation
        memory.turn = call.stages.turn
    if op.is_random:
        _agree(call, made)
    home = call.mesh.cards[0]
    nbytes = sum(each.nbytes for each in made)
    if not (may_repeat and made and all(each.device == home for each in made)):
        return result
    if _missing(call, given, memories) >= nbytes or ((is_activation or not given) and nbytes > _LARGEST_REPEATED):
        return result
    repeated = {card: tensors_in([_repeat(call, card, op, args, kwargs)]) for card in call.mesh.cards[1:]}
    for index, (tensor, memory) in enumerate(zip(made, results)):
        if mirrors.guard(tensor, memory):
            memory.copies = copy_of_result(tensor, {card: each[index] for card, each in repeated.items()})
    return result


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def _missing(call: ShardedCall, given: Sequence[Tensor], memories: Sequence[PlainStorage]) -> int:
    """Return the bytes of these operands that the other cards lack."""
    home = call.mesh.cards[0]
    pairs = zip(given, memories)
    return sum(
        each.nbytes for each, memory in pairs if each.device == home and not call.mirrors.is_everywhere(each, memory)
    )


def _repeat(call: ShardedCall, card: torch.device, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    home = call.mesh.cards[0]

    def there(values: Any) -> list[Any]:
        values = with_tensors(
            values, lambda each: call.mirrors.on(card, each, call.mirrors.of(each)) if each.device == home else each
        )
        return [card if type(value) is torch.device else value for value in values]

    return op.call(*there(args), **dict(zip(kwargs, there(kwargs.values()))))


def _write(
    call: ShardedCall,
    op: Op,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    given: dict[Tensor, PlainStorage],
    targets: list[Tensor],
    may_repeat: bool,
) -> Any:
    """Run an operation that writes to plain tensors, and either repeat it on their copies or drop those."""
    mirrors = call.mirrors
    others = call.mesh.cards[1:]
    memories = [given[each] for each in targets]
    if any(memory.is_read_later for memory in memories):
        call.flush()
    for target in targets:
        call.stages.before_write(target.device)
    is_activation = any(memory.is_activation for memory in given.values())
    for memory in memories:
        memory.is_activation |= is_activation and not memory.weights
        memory.pieces = {}
    sources = [each for each in given if all(each is not target for target in targets)]
    may_repeat = may_repeat and all(each.device == call.mesh.cards[0] for each in targets)
    may_repeat = may_repeat and _missing(call, sources, [given[each] for each in sources]) < sum(
        t.nbytes for t in targets
    )
    fills_a_blank = op.name == "copy_" and targets and not (is_activation or memories[0].copies) and _is_all(targets[0])
    if may_repeat and fills_a_blank and mirrors.guard(targets[0], memories[0]):  # as when a weight is cast
        memories[0].copies = {card: targets[0].new_empty(targets[0].numel(), device=card) for card in others}
    is_in_step = False
    try:
        if may_repeat and all(len(memory.copies) == len(others) for memory in memories):
            for card in others:
                _repeat(call, card, op, args, kwargs)
            is_in_step = not any(each.is_conj() or each.is_neg() for each in targets)
        result = op.call(*args, **kwargs)
    except BaseException:
        is_in_step = False
        raise
    finally:
        for target, memory in () if is_in_step else zip(targets, memories):
            mirrors.forget(target, memory)
    if op.is_random:
        _agree(call, targets)
    return result


def _is_all(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _agree(call: ShardedCall, drawn: list[Tensor]) -> None:
    """Give every process the first one's random numbers, in place of those that it has drawn itself."""
    mesh = call.mesh
    for tensor in drawn if len(mesh.homes) > 1 else ():
        message = functools.partial(Message, None if mesh.home else tensor, 0, size=tensor.shape, dtype=tensor.dtype)
        first = mesh.send([message(target=rank) for rank in mesh.homes], tensor.device)()[mesh.home]
        if mesh.home:
            tensor.copy_(first)
