"""Choosing, before each call, how it is split: by sharded tensors or by replicas, and in how many slices."""

from __future__ import annotations

import dataclasses

from ..hooks.parallel.base import SplitRequest, Splitter
from ..hooks.parallel.replicas import vouching
from ..model.call_size import BatchSpec
from ..placement.plan import Split
from ..utils.arguments import Arguments
from .ranks import build_slicer
from .runtime import Runtime

# The number of slices, by the part of the whole call's memory that there is room for.
# Slices cost little time, so a few too many do no harm.
_SLICES = (
    (0.85, 4),
    (0.7, 8),
    (0.25, 16),
    (0.12, 32),
    (0.0, 64),
)


def slices_for(whole: float | None, room: float) -> int:
    """Choose the number of slices for a call that does not fit, and takes so many bytes ``whole``, if known."""
    return next(count for part, count in _SLICES if (room / whole if whole else 0.5) >= part)


def choose_splitter(runtime: Runtime, arguments: Arguments, request: SplitRequest) -> Splitter | None:
    """Return the splitter for this call, if any. It is built now if the plan has none of the kind needed."""
    session = runtime.session
    rank_group = runtime.rank_group
    plan = runtime.plan
    assert plan is not None
    split = plan.placement.split
    record = session.split_record
    record.tally = None
    is_compiled = request.is_compiled or request.is_inside_compiled
    if record.is_chosen and is_compiled:
        _rule_out_what_would_not_stay_compiled(runtime, arguments)
    is_short = bool(plan.placement.prediction and plan.placement.prediction.by_replicas)
    is_whole = request.slices == 1 and not request.is_alone
    if split and is_whole and _suits_replicas(runtime, split, arguments, is_compiled or is_short):
        if rank_group.replicated is None:
            record.wants_replicas = True
            runtime.apply_placement(plan.placement, None)
            rank_group = runtime.rank_group
        if rank_group.replicated and rank_group.replicated.suits_the_model():
            return rank_group.replicated
    if is_short and is_whole:
        record.unsplittable.add("replicas")
    if rank_group.sharded is None and request.slices > 1:
        rank_group.sharded = build_slicer(plan, rank_group, session.config, record, runtime.services)
    if rank_group.sharded:
        rank_group.sharded.expect(request, arguments)
    return rank_group.sharded


def _suits_replicas(runtime: Runtime, split: Split, arguments: Arguments, is_needed: bool) -> bool:
    """Whether replicas should run this call.

    Those that only the table vouches for are used only where that ``is_needed``: for compiled blocks, or a short step.
    """
    assert runtime.plan is not None
    classes = runtime.plan.spec.classes
    session = runtime.session
    is_users_own = vouching.is_users_own(split, classes)
    if session.split_record.refuses_replicas or not (is_users_own or is_needed):
        return False
    batch_spec = session.config.batch_spec or BatchSpec()
    vouched = vouching.vouched_split(split, classes)
    if not (vouched and vouching.can_replicate(runtime.model, vouched, arguments, batch_spec)):
        return False
    return is_users_own or vouching.is_stock(runtime.model, arguments, batch_spec)


def _rule_out_what_would_not_stay_compiled(runtime: Runtime, arguments: Arguments) -> None:
    assert runtime.plan is not None
    any_split = Split("tokens", (1.0, 1.0), (runtime.plan.placement.rows,), runtime.session.tuner.strategy.per_row)
    unsplittable = runtime.session.split_record.unsplittable
    unsplittable.add("micro-batches")
    for split in (any_split, dataclasses.replace(any_split, kind="batch")):
        if split.kind not in unsplittable and not _suits_replicas(runtime, split, arguments, is_needed=True):
            unsplittable.add(split.kind)
