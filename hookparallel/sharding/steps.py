"""What a rule is given, and the step that most rules return.

A rule sees one signature of an operator: its tensors' geometries and cuts, and its other arguments but for the values
of floats. It returns the step that serves every call with that signature, or None, and the operands are then gathered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..utils.torch_compat import SHARD
from .call import ShardedCall
from .ops import Op
from .partition import Cut, ShardLayout
from .tape import Role
from .tensor import shard_of, tensors_in

Step = Callable[[ShardedCall, Sequence[Any], dict[str, Any], torch.device], Any]  # the last is the tensors' device


class CannotSplit(Exception):
    """A step does not suit this call after all, as when some rank would have no part. Its operands are gathered."""


@dataclass
class Signature:
    """What a rule is given: an operator, its arguments (also by name, with ``[]``), and the cut to follow."""

    op: Op
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    lead: int  # the position of the operand whose cut the others are to follow
    cut: Cut

    def __getitem__(self, name: str) -> Any:
        return self.op.get(self.args, self.kwargs, name)

    @property
    def axis(self) -> int:
        return self.cut.axis

    def each(self, axes: Mapping[int, int], result_axis: int | None = None, **options: Any) -> Each | None:
        """Return the step that runs the operator on each part. ``axes`` says, by position, what to cut and where.

        None if one has another length there, so that torch judges the whole call.
        """
        op = self.op
        slots = []
        for index, arg in enumerate(self.args):
            tensors = tensors_in([arg])
            axis = axes.get(index)
            if not tensors:
                continue
            lengths = {tensor.shape[axis] if axis and tensor.dim() >= -axis else 1 for tensor in tensors}
            if lengths not in ({1}, {self.cut.partition.length}) or (isinstance(arg, list) and len(tensors) < len(arg)):
                return None
            slots.append((index, None if lengths == {1} else axis))
        written = [op.positions[name] for name in op.written(self.args, self.kwargs)]
        for index in written:
            shard = shard_of(self.args[index]) if index < len(self.args) else None
            if not (shard and shard.layout.cut == (axes.get(index), self.cut.partition)):
                return None
        if written and op.returns > (written == [0]):
            return None
        return Each(op, slots, self.cut, Cut(result_axis or self.axis, self.cut.partition), written, **options)

    def all_along(self, result_axis: int | None = None, **options: Any) -> Each | None:
        """Return the step that cuts every tensor like the leading one, unless it broadcasts there."""
        return self.each(dict.fromkeys(range(len(self.args)), self.axis), result_axis, **options)


Rule = Callable[[Signature], Step | None]


@dataclass(eq=False)
class Each:
    """The step that runs an operator on each part by itself."""

    op: Op
    slots: list[tuple[int, int | None]]
    cut: Cut
    result_cut: Cut
    written: list[int]
    function: Callable[..., Any] | None = None  # in place of the operator
    stride: tuple[int, ...] | None = None  # of the result, where its parts cannot tell
    layout: ShardLayout | None = None  # of the result, once it has run

    def __call__(self, call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Any:
        op = self.op
        function = self.function or self.op.call
        if kwargs:  # a device among them is the tensors' own, and each part has its own
            function = functools.partial(function, **{**kwargs, "device": None} if "device" in kwargs else kwargs)
        if self.written:
            rows = call.rows(args, self.slots, self.cut, home, op.name)
            call.write(function, rows, {index: vars(args[index])[SHARD] for index in self.written})
            return args[0] if op.returns else None
        if call.held.is_worthwhile and self.layout and (later := self._to_hold_back(call, function, args)):
            deal = functools.partial(call.rows, args, self.slots, self.cut, home, op.name)
            result = call.hold_back(later, deal, self.layout, home)
        else:
            rows = call.rows(args, self.slots, self.cut, home, op.name)
            role = Role.SUM if op.adds else Role.CHEAP
            result = call.launch(function, rows, self.result_cut, home, self.stride, role)
            if self.layout is None and (shard := shard_of(result)):
                self.layout = shard.layout
        if op.is_work and isinstance(result, Tensor):
            call.tally.add_work(op.work(args, result), is_split=len(self.cut.partition.parts) > 1)
            call.seeds.widths.add(result.shape[-1])
        return result

    def _to_hold_back(self, call: ShardedCall, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        if call.tape.pending and call.held.has_any(tensors_in(args)):
            return function
        return call.held.layer(self, function) if self.op.name == "linear" else None
