"""Views, and operators that join or repeat tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...utils.torch_compat import SHARD
from ..call import Rows, ShardedCall
from ..ops import Op
from ..partition import Cut, Partition, ShardLayout, in_turn, joined, runs_of, view_layout
from ..steps import Signature, Step
from ..tensor import geometry_of, on_meta, shard_of, sharded, tensors_in
from .table import rule_for


def view(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Step | None:
    """Return a view's step, which touches no card: the same store, in the geometry that torch's operator works out.

    None if the operator copies, or conjugates lazily.
    """
    shard = shard_of(args[0])
    names_a_device = any(isinstance(value, torch.device) for value in (*args, *kwargs.values()))
    if shard is None or names_a_device or len(tensors_in(args)) > 1:
        return None
    old = shard.layout
    given = on_meta(shard.layout.geometry)
    result = op.func(given, *args[1:], **kwargs)
    made = tensors_in([result])
    if any(each.untyped_storage() is not given.untyped_storage() or each.is_conj() or each.is_neg() for each in made):
        return None
    if result is given and not op.reshapes:
        return View([], is_one=True)
    return View([view_layout(old.period, old.unit, geometry_of(each)) for each in made], isinstance(result, Tensor))


@dataclass
class View:
    """The step that returns views of a sharded tensor's store."""

    layouts: list[ShardLayout]  # none if the operator returns its argument
    is_one: bool

    def __call__(self, call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Any:
        base = args[0]
        if base.is_inference() != torch.is_inference_mode_enabled():  # a view shares its base's version counter
            with torch.inference_mode(base.is_inference()):
                return self(call, args, kwargs, home)
        store = base.__dict__[SHARD].store
        if self.is_one:
            return sharded(store, self.layouts[0], home) if self.layouts else base
        return [sharded(store, layout, home) for layout in self.layouts]


@rule_for("repeat")
def repeat(given: Signature) -> Step | None:
    repeats = given["repeats"]
    return given.each({0: given.axis}) if len(repeats) >= given.args[0].dim() and repeats[given.axis] == 1 else None


@rule_for("constant_pad_nd, reflection_pad2d, reflection_pad3d, replication_pad2d, replication_pad3d", "picture")
def pad(given: Signature) -> Step | None:
    """Pad each part. Along the split axis, the padding goes to the parts that have its ends."""
    amounts = list(given.args[1])
    axis, partition = given.cut
    op = given.op
    at = -2 * axis - 2
    if not any(amounts[at : at + 2]):
        return given.each({0: axis})
    if len(amounts) % 2 or min(amounts[at : at + 2]) < 0:
        return None
    owners = partition.indexed()[0]
    if op.name.startswith("reflection"):  # the rows that are mirrored must be in those parts too
        runs = runs_of(partition, ((0, partition.length),))
        if runs[0].length <= amounts[at] or runs[-1].length <= amounts[at + 1]:
            return None
    before, after = (
        [amount * (part == owner) for part in range(len(partition.counts))]
        for amount, owner in zip(amounts[at : at + 2], owners[[0, -1]].tolist())
    )
    cut = Cut(axis, joined([each for each in (in_turn(before), partition, in_turn(after)) if each.length]))

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        rows = call.rows(args, [(0, axis)], Cut(axis, partition), home, op.name)
        for part, row in rows.items():
            row[1] = [*amounts[:at], before[part], after[part], *amounts[at + 2 :]]
        return call.launch(op.call, rows, cut, home)

    return step


@rule_for("stack")
def stack(given: Signature) -> Step | None:
    tensors = given.args[0]
    dim = given["dim"]
    count = tensors[0].dim() + 1
    if not -count <= dim < count or any(each.shape != tensors[0].shape for each in tensors):
        return None
    return given.each({0: given.axis}, given.axis - (dim % count - count >= given.axis))


@rule_for("cat", "picture")
def cat(given: Signature) -> Step | None:
    # A KV cache starts as an empty vector, which torch lets join anything.
    kept = [index for index, each in enumerate(given.args[0]) if each.shape != (0,)]
    tensors = [given.args[0][index] for index in kept]
    dim = given["dim"]
    cut = given.cut
    count = tensors[0].dim()
    if not -count <= dim < count or len({each.dtype for each in given.args[0]}) > 1:
        return None
    dim = dim % count - count
    if len({(*each.shape[:dim], *each.shape[dim:][1:], each.dim()) for each in tensors}) > 1:
        return None
    kept = [index for index in kept if given.args[0][index].numel()]

    def across(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        rows = call.rows([[args[0][index] for index in kept], dim], [(0, cut.axis)], cut, home, "cat")
        return call.launch(torch.cat, rows, cut, home)

    def along(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        """Let each part join what it has, so that nothing moves."""
        rows: Rows = {}
        partitions = tuple(_own_partition(call, args[0][index], dim) for index in kept)
        for index, partition in zip(kept, partitions):
            pieces = call.pieces(args[0][index], dim, partition, home, "cat")
            for part in call.local_parts(partition):
                rows.setdefault(part, [[], dim])[0].append(pieces[part])
        return call.launch(torch.cat, dict(sorted(rows.items())), Cut(dim, _joined(partitions)), home)

    if dim == cut.axis and not any(map(shard_of, tensors)):
        return None
    lie_apart = {each.layout.cut.partition.parts[0] for each in map(shard_of, tensors) if each and each.layout.cut}
    return along if dim == cut.axis or (len(cut.partition.parts) == 1 and len(lie_apart) > 1) else across


_joined = functools.lru_cache(1024)(joined)


def _own_partition(call: ShardedCall, tensor: Tensor, axis: int) -> Partition:
    shard = shard_of(tensor)
    length = tensor.shape[axis]
    cut = shard.layout.cut if shard else None
    if cut and cut.axis == axis:
        return cut.partition
    if cut and len(cut.partition.parts) == 1:
        return in_turn([length * bool(count) for count in cut.partition.counts])
    return call.seeds.partition(length)
