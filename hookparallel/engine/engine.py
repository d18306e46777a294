"""The life of one placed model: installing it, undoing that, and reporting on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..checkpoint.loader import Loader
from ..checkpoint.source import Checkpoint
from ..devices import backend
from ..devices.backend import OutOfMemory
from ..errors import summary
from ..events import Listener
from ..hooks.parallel.base import SplitRecord
from ..memory.manager import MANAGER
from ..memory.moves import Loading
from ..model.index import TensorIndex
from ..placement.limits import Limits
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.strategies.other_tools import Chain
from ..placement.strategies.shared import Spreadable
from ..placement.values import CPU, DISK
from . import report
from .autotune import AutoTuner, ChainTuner, JobTuner, Tuner
from .call import Calls
from .config import Config
from .planner import Plan, Planner, prepare_load, refuse_other_owners, require_sources, resolve_strategy
from .report import Usage
from .room import Grantee
from .runtime import Runtime, Session

_FOR_STAGING = 512 << 20  # bytes of the cap on pinned RAM that weights leave, with several cards
_TUNERS: dict[type[Strategy], type[Tuner]] = {Auto: AutoTuner, Chain: ChainTuner, Spreadable: JobTuner}


class Engine:
    """Owns one model's placement, from its first ``install`` to ``uninstall``."""

    def __init__(self, model: nn.Module, listener: Listener) -> None:
        self.model = model
        self.session: Session | None = None
        self.jobs: list[Any] = []  # the handles of the jobs that it was installed in
        self.runtime = Runtime(model, self, listener)
        self.grantee = Grantee(self.runtime)
        self.calls = self.runtime.root.listener = Calls(self.runtime, self.grantee)
        self._earlier_checkpoint: Checkpoint | None = None  # for undoing a load

    def install(self, placement: object, config: Config) -> Session:
        """Plan, and then apply. A failure leaves the model as it was, under the earlier session if there was one."""
        runtime = self.runtime
        earlier = self.session
        store = runtime.store
        loader = config.loader
        runtime.events.listener = config.listener
        try:
            MANAGER.empty_caches()
            tensor_index = store.index()
            refuse_other_owners(tensor_index, self)
            strategy = resolve_strategy(placement)
            checkpoint = loader.checkpoint if loader else None
            if DISK in strategy.device_names():
                store.find_mapped(tensor_index)
            held = runtime.held(tensor_index)
            tensor_index, loading = prepare_load(loader, strategy, tensor_index, store.index, runtime.events)
            session, plan = self._new_session(config, strategy, tensor_index, held, loading, checkpoint)
            self._begin(session, plan, checkpoint, loading)
        except BaseException:
            runtime.events.listener = (earlier.config if earlier else config).listener
            raise
        if earlier:
            backend.release_caches()
        return session

    def _new_session(
        self,
        config: Config,
        strategy: Strategy,
        tensor_index: TensorIndex,
        held: Mapping[str, int],
        loading: Loading,
        checkpoint: Checkpoint | None,
    ) -> tuple[Session, Plan]:
        runtime = self.runtime
        if not runtime.limits.is_hosted:
            runtime.limits = Limits()
        planner = Planner(runtime.events, runtime.transfers, runtime.measurements.speeds, config, config.pin_cap > 0)
        source = checkpoint or runtime.checkpoint
        spec = runtime.store.spec(tensor_index, loading)
        plan = planner.plan(strategy, tensor_index, spec, held, source, runtime.limits)
        has_file = bool(source or runtime.limits.is_hosted or spec.on_disk)
        require_sources(tensor_index, plan.placement, loading, has_file)
        split_record = SplitRecord(is_chosen=strategy.may_fall_back)
        usage = Usage(runtime.transfers, runtime.events)
        return Session(config, planner, self._tuner(strategy, split_record), split_record, usage, plan.placement), plan

    def _tuner(self, strategy: Strategy, split_record: SplitRecord) -> Tuner:
        kind = next((tuner for kind, tuner in _TUNERS.items() if isinstance(strategy, kind)), Tuner)
        return kind(strategy, split_record, self.runtime.services.timeline, self.runtime.events)

    def _begin(self, session: Session, plan: Plan, checkpoint: Checkpoint | None, loading: Loading) -> None:
        runtime = self.runtime
        earlier = self.session
        moved = self.runtime.transfers.moved.total()
        self._earlier_checkpoint = runtime.checkpoint
        try:
            runtime.stop()
            self._adopt(session)
            runtime.apply(plan, checkpoint, loading)
            blocks = sum(row.block for row in plan.placement.rows)
            moved = runtime.transfers.moved.total() - moved
            runtime.events.emit("installed", mode=session.placement.mode, blocks=blocks, nbytes=moved)
        except BaseException as error:
            self.revert(earlier, session.config.loader)
            runtime.events.listener = session.config.listener
            runtime.events.emit("install_failed", reason=summary(error))
            if backend.is_out_of_memory(error):
                raise OutOfMemory(
                    f"Install ran out of memory, and the model is as it was ({summary(error)}).", "lower_or_free"
                ) from error
            raise

    def _adopt(self, session: Session) -> None:
        runtime = self.runtime
        self.session = runtime.session = session
        runtime.events.listener = session.config.listener
        runtime.store.pins_weights = session.config.pins_weights
        runtime.store.set_pin_cap(session.config.pin_cap)
        cards = set(session.tuner.strategy.device_names()) - {CPU, DISK}
        runtime.store.pinned.reserved = min(_FOR_STAGING, session.config.pin_cap // 64) * (len(cards) > 1)
        MANAGER.admit(self.grantee, runtime.measurements)

    def keep(self, loader: Loader | None) -> None:
        """Make the install final, and let go of what was kept to undo it."""
        self.runtime.store.keep_loaded()
        self._earlier_checkpoint = None
        if loader:
            loader.finish()

    def revert(self, earlier: Session | None, loader: Loader | None) -> None:
        """Undo an install, given the session from before it."""
        runtime = self.runtime
        runtime.stop()
        if loader:
            runtime.store.undo_load()
            loader.undo()
            runtime.checkpoint = self._earlier_checkpoint
        if earlier:
            self._adopt(earlier)
            runtime.apply_placement(earlier.placement, None)
        else:
            runtime.store.restore(None)
            self._close()

    def switch_to(self, strategy: Strategy, reason: str) -> None:
        """Plan by another strategy from now on, within the same session."""
        self.recover()
        session = self.runtime.session
        session.tuner = self._tuner(strategy, session.split_record)
        self.runtime.replan(reason)

    def uninstall(self, to: torch.device | None) -> None:
        runtime = self.runtime
        runtime.stop()
        MANAGER.empty_caches()
        try:
            runtime.store.restore(to)
        except torch.OutOfMemoryError as error:
            runtime.apply_placement(runtime.session.placement, None)
            raise OutOfMemory(
                f"The weights do not fit where they must go ({summary(error)}), so the model is still placed. "
                "Free that memory, or pass to='cpu'."
            ) from error
        self._close()
        runtime.events.emit("uninstalled", calls=runtime.session.usage.calls)

    def _close(self) -> None:
        self.runtime.root.attach({})
        self.session = self.runtime.spill = None
        self.jobs = []
        MANAGER.dismiss(self.grantee)
        if self.runtime.checkpoint:
            self.runtime.checkpoint.close()

    def make_idle(self, action: str) -> None:
        """Refuse ``action`` while a call is running, and clean up after one that was interrupted."""
        self.runtime.root.require_idle(action)
        self.recover()

    def recover(self) -> None:
        self.runtime.root.recover()

    def refresh(self) -> None:
        self.make_idle("refreshed")
        self.runtime.catch_up(refuse_split_units=False)
        self.runtime.store.find_edits()
        for executor in self.runtime.executors:
            executor.weights.invalidate_copies()

    def report(self, session: Session) -> report.Report:
        """Build a session's report. One that has ended shows its calls and warnings beside where weights are now."""
        self.recover()
        runtime = self.runtime
        plan = runtime.plan if session is self.session else None
        if plan:
            runtime.store.warn_of_weights_kept_in_ram(plan.tensor_index, plan.layout)
        executors, splitter = (runtime.executors, runtime.splitter) if plan else ([], None)
        mode = session.placement.mode if session is self.session else "not installed"
        return report.build(
            mode, session.placement, session.usage, session.config.listener, executors, splitter, runtime.store
        )
