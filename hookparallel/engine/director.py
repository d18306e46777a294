"""The hooks on the user's own model: they open and close each call, and hand the rest to the present runtime."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.safetensors import Checkpoint
from ..devices import backend
from ..errors import DoesNotFit, HookParallelError
from ..hooks.base import Hooks, forget_compiled_code, has_foreign_pre_hooks
from ..hooks.reentrancy import ActiveForward, ReentrancyGuard
from ..model import formats
from ..placement.layout import Layout
from ..placement.plan import Placement
from ..placement.printing import by_device
from ..placement.strategies.base import Strategy
from ..utils import trees
from ..utils.arguments import as_call, by_name
from ..utils.fqn import display_name
from .autotune import Change, Tuner, tuner_for
from .placer import Placer, block_calls
from .planner import Planner
from .runtime import Runtime


class Director:
    placement: Placement
    planner: Planner
    tuner: Tuner

    def __init__(self, placer: Placer) -> None:
        self.placer, self.model, self.context = placer, placer.model, placer.context
        self.gate = ReentrancyGuard()
        self.calls = 0
        self.moved: Counter[tuple[object, object]] = Counter()  # in the last call
        self._hooks: dict[nn.Module, Hooks] = {}
        self._before: Counter[tuple[object, object]] = Counter()
        self._blocks_before = 0
        self._complete_calls = 0
        self._unfinished = False  # a call has begun, and its last hook has not run to its end
        self._reset_compiler = False
        self._root_hooks_ran = False  # the user's, which may have given a block on another card a tensor

    def adopt(self, strategy: Strategy, planner: Planner) -> None:
        self.planner, self.tuner = planner, tuner_for(strategy, self.context)
        self.context.allow_fallback = strategy.needs_speeds

    def load(self, placement: Placement, checkpoint: Checkpoint, prefix: str | None) -> None:
        self.placer.load(placement, checkpoint, prefix)
        self.place(placement)

    def place(self, placement: Placement) -> Runtime:
        assert self.planner.machine is not None
        self.context.capabilities = {name: device.capability for name, device in self.planner.machine.devices.items()}
        runtime = self.placer.apply(placement)
        self.placement, self._complete_calls, self._reset_compiler = runtime.placement, 0, False
        runtime.primary.is_live = self.gate.is_inside
        self._hook(runtime.hooked_modules())
        runtime.start_watching()
        return runtime

    def _hook(self, wanted: dict[nn.Module, str]) -> None:
        """Hooks that are still wanted stay as they are, since one of them may be running."""
        changed = [*(self._hooks.keys() ^ wanted.keys())]
        for module in changed:
            if module in self._hooks:
                self._hooks.pop(module).remove()
                continue
            hooks = self._hooks[module] = Hooks(self.context)
            hooks.around(module, wanted[module], self._enter, self._leave)
            if module is self.model:
                hooks.around(module, "", self._scatter, self._gather, inner=True)
                hooks.on_state_dict(module, self._before_state_dict, self._after_state_dict, self._before_loading)
        if changed:
            forget_compiled_code([*{*changed, *wanted}, nn.Sequential()])

    def unhook(self) -> None:
        self._hook({})

    def repair(self) -> None:
        if not (self.gate.call and self.gate.call.is_running()):
            self._recover()

    def _recover(self) -> None:
        """Do what the hooks would have done at the end of an interrupted call."""
        runtime = self.placer.runtime
        if runtime and self._unfinished:
            block = display_name(runtime.primary.frames[-1].site.path if runtime.primary.frames else "")
            runtime.recover()
            self.tuner.after(KeyboardInterrupt(), runtime, self.planner.machine)  # type: ignore[arg-type]
            self.context.events.emit("recovered", block=block)
        self._unfinished = False

    def catch_up(self, refuse_split_units: bool = True) -> Runtime:
        """Make sure that the runtime serves the model as it is now."""
        self._recover()
        runtime = self.placer.runtime
        self.context.weight_store.check_files()
        if runtime and not self.context.outdated and runtime.catch_up():
            return runtime
        self.placer.check_for_strays(refuse_split_units)
        del runtime  # it holds the weights that are about to be freed
        self.context.verdicts.clear()
        placed = self.place(self.placement)
        self.context.events.emit("weights_changed", once=True)
        return placed

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.gate.is_inside():
            self._begin(self.gate.admit(module), args, kwargs)
        elif self._root_hooks_ran and self.placer.runtime:
            self._root_hooks_ran = False
            self.placer.runtime.bring_new_attributes()
        runtime = self.placer.runtime
        return runtime and runtime.primary.enter(module, args, kwargs)

    def _begin(self, call: ActiveForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        module = call.module
        if torch._C._are_functorch_transforms_active():
            raise HookParallelError(
                "A placed model cannot run under vmap, jvp or grad. Call hp.uninstall(model) first."
            )
        self.catch_up()
        arguments = by_name(module, args, kwargs)
        if module is self.model:
            self._replan(self.tuner.before(arguments))
        runtime = self.placer.runtime
        assert runtime is not None
        self._unfinished = True
        runtime.begin(call)
        self._root_hooks_ran = len(runtime.primary.computing) > 1 and has_foreign_pre_hooks(module)
        if module is self.model:
            self.tuner.start(sum(tensor.numel() for tensor in trees.tensors(arguments)), runtime)
        else:
            self._say_root_was_bypassed(module, runtime)
        self._before = self.context.transfers.moved.copy()
        self._blocks_before = runtime.primary.entries
        runtime.primary.begin(module, args, kwargs)

    def _say_root_was_bypassed(self, module: nn.Module, runtime: Runtime) -> None:
        site = runtime.primary.sites.get(module)
        lost = "the work was not split" if runtime.splitter else site and site.streamed and "nothing was prefetched"
        if lost:
            self.context.events.emit("root_bypassed", once=True, block=site.path if site else "A module", lost=lost)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        call, runtime = self.gate.call, self.placer.runtime
        if call is None or call.thread != threading.get_ident():
            return None
        if call.module is not module or (
            runtime and sum(frame.module is module for frame in runtime.primary.frames) > 1
        ):
            return runtime and runtime.primary.leave(module, output)
        try:
            if runtime is None or not runtime.primary.frames:
                if runtime:
                    runtime.end(completed=False)
                self._unfinished = False
                return None
            output, change = self._end(call, runtime, output)
            self._unfinished = False
            del runtime
            self._replan(change)
            return output
        finally:
            self.gate.call = None

    def _end(self, call: ActiveForward, runtime: Runtime, output: Any) -> tuple[Any, Change | None]:
        error, whole = call.error(), call.module is self.model
        try:
            output = runtime.primary.leave(call.module, output)
        finally:
            runtime.end(completed=whole and error is None)
        if not whole:
            return output, None
        self.calls += 1
        self.moved = self.context.transfers.moved - self._before
        if error is None:
            self._check_hooks_fired(call, runtime)
        if self.context.events.debugging:
            self.context.events.emit(
                "call_finished",
                call=self.calls,
                blocks=runtime.primary.entries - self._blocks_before,
                nbytes=self.moved.total(),
            )
        assert self.planner.machine is not None
        return output, self.tuner.after(error, runtime, self.planner.machine)

    def _check_hooks_fired(self, call: ActiveForward, runtime: Runtime) -> None:
        none_ran = runtime.primary.entries - self._blocks_before < min(2, len(runtime.primary.sites))
        blocks = (
            [site for site in runtime.primary.sites.values() if site.is_block]
            if none_ran or not self._complete_calls
            else []
        )
        silent = [site for site in blocks if not (site.calls or site.path in self.placer.ran)]
        self._complete_calls += 1
        # A step cache also runs no block, so only compiled code is suspect, and only once.
        if none_ran and not self._reset_compiler and call.is_compiled():
            self._reset_compiler = True
            forget_compiled_code([*self._hooks, nn.Sequential()])
        if silent:
            self.context.events.emit(
                "hook_never_fired", once=True, count=len(silent), block=display_name(silent[0].path)
            )

    def _replan(self, change: Change | None) -> None:
        if change is None:
            return
        self.tuner.strategy, reason = change
        tensor_index = self.placer.tensor_index()
        spec = self.placer.spec(tensor_index)
        try:
            placement = self.planner.plan(
                self.tuner.strategy, tensor_index, spec, self.placer.held(tensor_index), self.placer.checkpoint
            )
        except DoesNotFit as error:
            self.context.events.emit("auto_rejected", choice=f"a new plan when {reason}", reason=str(error))
            return
        tensor_index.release()
        if (placement.rows, placement.split) == (self.placement.rows, self.placement.split):
            self.placement = placement
            return
        self.place(placement)
        summary = by_device(Layout(spec, placement).footprint)
        self.context.events.emit("replanned", reason=reason, mode=placement.mode, summary=summary)

    def _splitting(self) -> Runtime | None:
        runtime = self.placer.runtime
        return (
            runtime
            if runtime and runtime.splitter and self.gate.is_inside() and len(runtime.primary.frames) == 1
            else None
        )

    def _scatter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (runtime := self._splitting()) or not runtime.splitter:
            return None
        with runtime.primary.aligning(False):
            return as_call(runtime.splitter.scatter(by_name(module, args, kwargs), len(args)), len(args))

    def _gather(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not (runtime := self._splitting()) or not runtime.splitter or not self.gate.call:
            return None
        with runtime.primary.aligning(False):
            return runtime.splitter.gather(output, self.gate.call.error())

    def _before_state_dict(self) -> None:
        self.repair()
        self.context.weight_store.check_files()

    def _before_loading(self) -> None:
        if not self.gate.is_inside():
            self.gate.require_idle("loaded")
        self._before_state_dict()

    def _after_state_dict(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        """torch.save refuses views of one buffer that differ in dtype, so those are handed out as copies."""
        dtypes: dict[torch.UntypedStorage, set[torch.dtype]] = {
            flat_buffer.flat.untyped_storage(): set()
            for flat_buffer in self.context.weight_store.flat_buffers.values()
            if not flat_buffer.flat.is_cpu
        }
        entries = {
            key: list(map(formats.bare, formats.inner_tensors(value)))
            for key, value in state.items()
            if dtypes and isinstance(value, Tensor)
        }
        for tensor in (
            tensor for tensors in entries.values() for tensor in tensors if tensor.untyped_storage() in dtypes
        ):
            dtypes[tensor.untyped_storage()].add(tensor.dtype)
        for key, tensors in entries.items():
            if any(len(dtypes.get(tensor.untyped_storage(), ())) > 1 for tensor in tensors):
                state[key] = formats.copied_to(state[key], backend.CPU, self.context.transfers)

    def block_calls(self) -> Counter[str]:
        return self.placer.block_calls + (block_calls(self.placer.runtime) if self.placer.runtime else Counter())
