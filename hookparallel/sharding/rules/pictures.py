"""Convolutions, norms and resampling of a picture that is cut into bands of rows. The result has no seams."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import ShardedCall
from ..ops import CONVOLUTIONS, Op
from ..partition import Cut, Partition, in_turn
from ..plain import run_plain
from ..steps import CannotSplit, Rule, Signature, Step
from ..tensor import geometry_of, on_meta, shard_of, tensors_in, with_tensors
from .table import rule_for

ROWS = -2  # the axis that bands are cut from
_NEAREST = "upsample_nearest2d, upsample_nearest3d, _upsample_nearest_exact2d, _upsample_nearest_exact3d"
_SHRUNK = 4  # a banded picture that has become this many times smaller than it had to be is made whole again


def _result_of(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the result on meta, or None if torch refuses the arguments, so that it says so about the whole call."""
    try:
        return op.func(*with_tensors(args, lambda each: on_meta(geometry_of(each))), **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None


def _edges(partition: Partition) -> list[int] | None:
    """Return where each part begins and the last one ends, or None unless they follow each other."""
    return [0, *itertools.accumulate(partition.counts)] if partition is in_turn(partition.counts) else None


def _between(edges: Sequence[int]) -> Partition:
    return in_turn([stop - start for start, stop in itertools.pairwise(edges)])


def seed(call: ShardedCall, op: Op, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Start to cut a plain picture into bands, if it or this operation's result is large enough."""
    picture = tensors_in(args[:1])[0]
    window = None
    if op.name in CONVOLUTIONS:
        window = _ReceptiveField.of(op, args, kwargs, ROWS) if picture.dim() == args[1].dim() else None
        size = window and window.result_size(picture, args[1])
    else:
        size = getattr(_result_of(op, args, kwargs), "shape", None)
    if not size or min(size) < 1:
        return None
    nbytes = max(picture.numel(), torch.Size(size).numel()) * picture.itemsize
    partition = call.seeds.bands(size[ROWS] if window else picture.shape[ROWS], nbytes)
    if partition is None or not call.can_run(partition):
        return None
    if window:
        return _convolve(call, op, args, kwargs, window, partition)
    step = rule(Signature(op, args, kwargs, 0, Cut(ROWS, partition)))
    return step and step(call, args, kwargs, picture.device)


class _ReceptiveField(NamedTuple):
    """What a convolution reads along one axis."""

    axis: int
    strides: list[int]
    paddings: list[int]
    extents: list[int]

    @staticmethod
    def of(op: Op, args: Sequence[Any], kwargs: dict[str, Any], axis: int) -> _ReceptiveField | None:
        kernel = args[1].shape[2:]
        stride, padding, dilation = (op.get(args, kwargs, name) for name in ("stride", "padding", "dilation"))
        if op.get(args, kwargs, "transposed") or isinstance(padding, str) or -axis > len(kernel):
            return None
        strides, paddings, dilations = ([*each] * (len(kernel) // len(each)) for each in (stride, padding, dilation))
        if not len(strides) == len(paddings) == len(dilations) == len(kernel) or min(strides) < 1:
            return None
        extents = [(size - 1) * step + 1 for size, step in zip(kernel, dilations)]
        return _ReceptiveField(axis, strides, paddings, extents) if 0 <= paddings[axis] < extents[axis] else None

    def result_size(self, picture: Tensor, weight: Tensor) -> tuple[int, ...]:
        sides = zip(picture.shape[2:], self.strides, self.paddings, self.extents)
        return len(picture), len(weight), *((side + 2 * pad - extent) // step + 1 for side, step, pad, extent in sides)

    def read_by(self, start: int, stop: int) -> tuple[int, int]:
        """Return the rows that these rows of the result are made from. Those outside the picture are zeros."""
        stride = self.strides[self.axis]
        padding = self.paddings[self.axis]
        extent = self.extents[self.axis]
        return start * stride - padding, (stop - 1) * stride - padding + extent

    def first_centred_on(self, row: int) -> int:
        """Return the first row of the result whose window has its centre at this row or after it."""
        return -((self.extents[self.axis] // 2 - self.paddings[self.axis] - row) // self.strides[self.axis])


@rule_for(", ".join(CONVOLUTIONS), "rows")
def convolution(given: Signature) -> Step | None:
    """Convolve each sample by itself; or each band, with the rows around it that its neighbours have, its halo."""
    op = given.op
    picture = given.args[0]
    weight = given["weight"]
    if given.lead or picture.dim() != weight.dim():
        return None
    if given.axis == -picture.dim():
        return given.each({0: given.axis})
    window = _ReceptiveField.of(op, given.args, dict(given.kwargs), given.axis)
    edges = _edges(given.cut.partition)
    if window is None or edges is None or min(size := window.result_size(picture, weight)) < 1:
        return None
    length = size[given.axis]
    inner = [length if edge == edges[-1] else edge and window.first_centred_on(edge) for edge in edges]
    partition = _between([min(max(edge, 0), length) for edge in inner])
    nbytes = max(picture.numel(), torch.Size(size).numel()) * picture.itemsize

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        shard = shard_of(args[0])
        if not call.can_run(partition) or shard is None or shard.layout.cut != given_cut:
            raise CannotSplit
        if _SHRUNK * nbytes < call.seeds.least and not any(map(shard_of, args[1:])):
            return run_plain(call, op, [call.gathered(shard), *args[1:]], kwargs, may_repeat=False)
        return _convolve(call, op, args, kwargs, window, partition)

    given_cut = given.cut
    return step


def _convolve(
    call: ShardedCall,
    op: Op,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    window: _ReceptiveField,
    partition: Partition,
) -> Tensor:
    picture = args[0]
    axis = window.axis
    home = args[0].device
    call.catch_up(call.last_convolution)  # so that only the last layer's result is ever held whole
    spans = {part: window.read_by(*partition.ranges[part][0]) for part in partition.parts}
    length = picture.shape[axis]
    cut = Cut(axis, partition)
    inside = {part: ((max(start, 0), min(stop, length)),) for part, (start, stop) in spans.items()}
    pieces = call.runs(picture, axis, inside)
    named = dict(zip(op.positions, args)) | kwargs
    named["padding"] = [0 if dim == axis else each for dim, each in enumerate(window.paddings, -len(window.paddings))]
    given = [named.get(name, op.get((), {}, name)) for name in op.positions]
    weights = [(index, None) for index, each in enumerate(given) if index and isinstance(each, Tensor)]
    rows = call.rows([None, *given[1:]], weights, cut, home, op.name)

    def on_band(own: list[Tensor], before: int, after: int, *others: Any) -> Tensor:
        edge = own[0].narrow(axis, 0, 1)
        zeros = [[torch.zeros_like(edge)] * count if count > 0 else [] for count in (before, after)]
        joined = [*zeros[0], *own, *zeros[1]]
        return op.call(joined[0] if len(joined) == 1 else torch.cat(joined, axis), *others)

    rows = {part: [pieces[part], -spans[part][0], spans[part][1] - length, *row[1:]] for part, row in rows.items()}
    result: Tensor = call.launch(on_band, rows, cut, home)
    call.last_convolution = call.tape.position()
    call.tally.add_work(op.work(args, result), is_split=len(partition.parts) > 1)
    return result


@rule_for("group_norm")
def group_norm(given: Signature) -> Step | None:
    """Normalize each sample by itself, or bands by their means and variances, which are joined exactly."""
    picture = given.args[0]
    groups = given["num_groups"]
    axis, partition = given.cut
    count = picture.dim()
    if given.lead or axis == -count:
        return None if given.lead else given.each({0: axis})
    if axis == 1 - count or groups < 1 or picture.shape[1] % groups or not picture.is_floating_point():
        return None
    if any(each is not None and each.shape != picture.shape[1:2] for each in (given["weight"], given["bias"])):
        return None
    op = given.op
    wide = torch.promote_types(picture.dtype, torch.float32)
    cut = given.cut
    by_channel = (*picture.shape[:2], *[1] * (count - 2))
    one_each = Cut(-1, in_turn([min(1, each) for each in partition.counts]))
    shares = [partition.counts[part] / partition.length for part in partition.parts]

    def moments(band: Tensor) -> Tensor:
        grouped = band.unflatten(1, (groups, -1)).to(wide)
        return torch.stack(torch.var_mean(grouped, list(range(2, count + 1)), correction=0))[..., None]

    def normalize(band: Tensor, mean: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return (band - mean).mul_(gain).add_(bias).to(band.dtype)

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        weight, bias, eps = (op.get(args, kwargs, name) for name in ("weight", "bias", "eps"))
        if shard_of(weight) or shard_of(bias):
            raise CannotSplit
        found = shard_of(call.launch(moments, call.rows(args[:1], [(0, axis)], cut, home, op.name), one_each, home))
        assert found is not None
        call.catch_up(call.tape.position())
        variances, means = call.gathered(found)
        mean = sum(share * each for share, each in zip(shares, means.unbind(-1)))
        spread = variances + (means - mean[..., None]) ** 2  # type: ignore[index]
        variance = sum(share * each for share, each in zip(shares, spread.unbind(-1)))
        mean, gain = (each.repeat_interleave(by_channel[1] // groups, 1) for each in (mean, (variance + eps) ** -0.5))  # type: ignore[union-attr]
        gain = gain if weight is None else gain * weight
        shift = torch.zeros_like(gain) if bias is None else bias.to(wide).expand_as(gain)
        factors = [each.reshape(by_channel) for each in (mean, gain, shift.clone())]
        slots = [(0, axis), (1, None), (2, None), (3, None)]
        return call.launch(normalize, call.rows([args[0], *factors], slots, cut, home, op.name), cut, home)

    return step


@rule_for(f"{_NEAREST}, pixel_shuffle", "picture")
def enlarge(given: Signature) -> Step | None:
    """Split an upsampling. Along the split axis it must be by a power of two, at which no index is rounded."""
    op = given.op
    picture = given.args[0]
    axis, partition = given.cut
    sides = 2 if op.name == "pixel_shuffle" else int(op.name[-2])
    if given.lead or (op.name == "pixel_shuffle" and axis == -3):
        return None
    if axis < -sides:
        return given.each({0: axis})
    result = _result_of(op, given.args, dict(given.kwargs))
    edges = _edges(partition)
    factor = (
        0 if result is None or result.shape[axis] % picture.shape[axis] else result.shape[axis] // picture.shape[axis]
    )
    if edges is None or factor not in (1, 2, 4, 8, 16):
        return None
    scale_name = ("scales_d", "scales_h", "scales_w")[axis]
    cut = Cut(axis, _between([edge * factor for edge in edges]))
    given_cut = given.cut

    def step(call: ShardedCall, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device) -> Tensor:
        scales = op.get(args, kwargs, "scale_factors")
        # A signature leaves out the values of floats.
        if (scales[axis] if scales else op.get(args, kwargs, scale_name)) not in (None, factor):
            raise CannotSplit
        rows = call.rows(args, [(0, axis)], given_cut, home, op.name)
        for part, row in rows.items() if op.get(args, kwargs, "output_size") else ():
            row[1] = [cut.partition.counts[part] if dim == axis else each for dim, each in enumerate(row[1], -sides)]
        return call.launch(functools.partial(op.call, **kwargs), rows, cut, home)

    return step


@rule_for(
    "upsample_nearest1d, upsample_bilinear2d, upsample_bicubic2d, upsample_trilinear3d, avg_pool2d, avg_pool3d, "
    "_adaptive_avg_pool2d, max_pool2d_with_indices"
)
def on_whole_pictures(given: Signature) -> Step | None:
    sides = int(given.op.name.partition("d_with")[0].removesuffix("d")[-1])
    return given.each({0: given.axis}) if given.lead == 0 and given.axis < -sides else None
