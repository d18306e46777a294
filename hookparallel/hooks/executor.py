"""Running the hooks of one rank: the model itself, or one replica of it."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..devices.backend import CPU
from ..model import traits
from ..placement.values import DISK
from ..utils import torch_compat, trees
from ..utils.arguments import Arguments
from ..utils.fqn import ancestors
from .activations import ActivationCache, home_of
from .blocks import TECHNIQUES
from .glue import AlignDevicesMode
from .interface import BlockCall, ForwardState, HookedModule, RankPlan, Sharding, Steps
from .modes import remove_dead_modes


class Executor:
    """Runs each hooked module's chain of hooks, and keeps the code between them working across devices.

    A call of the model is ``begin``, then ``enter`` and ``leave`` for each hooked module, the root included, and last
    ``end`` or, after an interrupt, ``recover``.
    """

    def __init__(self, plan: RankPlan) -> None:
        self.weights = plan.weights
        self.entries = 0  # calls of hooked modules, so far
        self.is_retried = False  # in this call, its weights may give way
        self._options = plan.options
        self._services = plan.services
        self._cache_arguments = plan.cache_arguments
        self._timeline = plan.services.timeline
        by_path = self.hooked_at = _hooked_modules(plan)
        self.root = by_path[""]
        self.hooked = {hooked.module: hooked for hooked in by_path.values()}
        steps_of = functools.cache(Steps)  # like blocks share theirs, which then stay in the CPU's cache
        for hooked in by_path.values():
            hooks = tuple(hook for technique in TECHNIQUES for hook in technique.for_module(hooked, plan))
            hooked.sharded_steps = steps_of(hooks)
            hooks = tuple(hook for hook in hooks if not hook.only_while_sharded)
            hooked.measured_steps = steps_of(hooks)
            hooked.steps = steps_of(tuple(hook for hook in hooks if not hook.only_while_measured))
        self.computing = {hooked.device for hooked in by_path.values()}
        self.computing.update(device for hooked in by_path.values() for device, _ in hooked.units)
        self._is_spread = len(self.computing) > 1
        self._aligns = self._is_spread or bool(self.weights.values())  # parents' code may meet two devices
        self._streamed = set(map(id, self.weights.values(only_streamed=True)))
        self._weights_in_ram = not {"cpu", DISK}.isdisjoint(plan.layout.homes.values())
        first = next(self.root.module.parameters(), None)
        self._starts_in_ram = first is not None and first.is_cpu
        self._paths = {module: path for path, module in reversed(list(plan.modules.items()))}
        self._entry = ""
        self._state: ForwardState | None = None

    @property
    def calls(self) -> list[BlockCall]:
        """The calls of hooked modules that are in progress, outermost first."""
        return self._state.calls if self._state else []

    def is_live(self) -> bool:
        return self._state is not None and self._state.is_live()

    @property
    def watches(self) -> bool:
        return self._state is not None and self._state.watches

    def begin(self, module: nn.Module, arguments: Arguments, is_running: Callable[[], bool], watches: bool) -> None:
        """Open a call. ``module`` is the outermost one called: the root, unless the user calls a part by itself."""
        remove_dead_modes()
        hooked = self.hooked.get(module, self.root)
        tensors = {name: trees.tensors(value) for name, value in arguments.items()}
        # A cache stays with the blocks, so it says nothing about where the caller is.
        inputs = [name for name, value in arguments.items() if not (self._is_cache(name) or traits.is_cache(value))]
        io_device = home_of([tensor for name in inputs for tensor in tensors[name]]) or hooked.device
        activations = self._new_cache(tensors, io_device)
        calls: list[BlockCall] = []

        def is_live() -> bool:
            return bool(calls) and is_running()

        align_mode = AlignDevicesMode(
            is_live, activations, self._services, self.computing, self._streamed, self.weights.before_write
        )
        written = [name for name in inputs if trees.is_container(arguments[name])]
        containers = [arguments[name] for name in written]
        given = {id(tensor): tensor for name in written for tensor in tensors[name]}
        spec = self._options.batch_spec
        is_spread = len(self.computing | {io_device}) > 1
        in_blocks = is_spread and spec is not None and spec.brings_code(arguments)
        self._state = ForwardState(
            calls, is_live, activations, align_mode, io_device, containers, given, in_blocks, watches
        )
        self._entry = self.path_of(module)
        self.weights.begin(self._entry, watches)

    def path_of(self, module: nn.Module) -> str:
        return self._paths.get(module, "")

    def _is_cache(self, argument: str) -> bool:
        return argument in self._cache_arguments or traits.names_a_cache(argument)

    def _new_cache(self, tensors: dict[str, list[Tensor]], io_device: torch.device) -> ActivationCache:
        cpu_computes = io_device == CPU or CPU in self.computing
        activations = ActivationCache(self._services.transfers, self._weights_in_ram, cpu_computes)
        for name, found in tensors.items():
            whole_numbers = [tensor for tensor in found if tensor.is_cpu and not tensor.is_floating_point()]
            # Callers send inputs to the first parameter's device, so if that is RAM, being there means nothing.
            if whole_numbers and (not self._starts_in_ram or traits.names_lengths(name)):
                activations.keep_on_cpu(whole_numbers)
        return activations

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the module's ``pre_forward`` steps. Like a pre-hook, it returns new arguments, or None to keep them."""
        state = self._state
        hooked = self.hooked.get(module)
        if state is None or (hooked is None and state.calls):
            return None
        hooked = hooked or self.root  # for a module above the blocks, such as an encoder, that is called by itself
        steps = hooked.measured_steps if self._timeline.recordings or self.is_retried else hooked.steps
        if state.sharding:
            steps = hooked.sharded_steps
            state.sharding.call.is_paused = True
        align_mode = state.align_mode
        if align_mode.entered:
            align_mode.switch(False)
        call = BlockCall(hooked, steps, module, args, kwargs)
        state.calls.append(call)
        for step in steps.pre_forward:
            step(call, state)
        hooked.calls += 1
        self.entries += 1
        align_mode.focus = hooked.device
        # A replaced forward is a tool's, such as a step cache that hands tensors from block to block.
        is_patched = "forward" in module.__dict__ and self._is_spread and not torch_compat.is_compiled(module)
        if call.aligns or state.aligns_in_blocks or (hooked.encloses and self._aligns) or is_patched:
            call.aligns = True
            align_mode.switch(True)
        return None if call.args is args and call.kwargs is kwargs else (call.args, call.kwargs)

    def leave(self, module: nn.Module, output: Any) -> Any:
        """Run the module's ``post_forward`` and ``release`` steps, and return the output that its caller is to get."""
        state = self._state
        if state is None:
            return output
        calls = state.calls
        if not calls or calls[-1].module is not module:
            if all(call.module is not module for call in calls):
                return output
            while calls[-1].module is not module:  # the model caught an interrupt from one of its blocks
                self._release(state)
        call = calls[-1]
        align_mode = state.align_mode
        if align_mode.entered:
            align_mode.switch(False)
        call.output = output
        if state.sharding:
            state.sharding.call.is_paused = True
        try:
            try:
                for step in call.steps.post_forward:
                    step(call, state)
            finally:
                self._release(state)
            if calls and calls[-1].aligns and not self._options.send_home:
                return call.output
            return self._send_to_caller(call.output, state)
        finally:
            if state.sharding:
                state.sharding.call.is_paused = False
            if calls and calls[-1].aligns:
                align_mode.switch(True)

    def _release(self, state: ForwardState) -> None:
        """End the innermost call. If one hook fails, the others are released all the same."""
        call = state.calls[-1]
        failure = None
        for step in call.steps.release:
            try:
                step(call, state)
            except Exception as error:
                failure = failure or error
        state.calls.pop()
        if failure:
            try:
                raise failure
            finally:
                del failure  # or its traceback would hold this call's tensors in a cycle

    def _send_to_caller(self, output: Any, state: ForwardState) -> Any:
        activations = state.activations
        if state.calls:
            device = state.align_mode.focus = state.calls[-1].device
            return activations.send_to_device(output, device) if self._aligns else output
        if not self._aligns and state.io_device == self.root.device:
            return output
        if trees.tensors(state.containers):
            activations.move_inside(state.containers, state.io_device, state.given)
        return activations.send_to_device(output, state.io_device)

    def end(self, completed: bool) -> None:
        """Close the call, after the outermost ``leave`` or in its place."""
        state = self._state
        if state is None:
            return
        try:
            self._unwind(state)
        finally:
            state.activations.clear()
            self.weights.end(learn=completed)
            remove_dead_modes()
        self._state = None
        self.is_retried = False

    def _unwind(self, state: ForwardState, depth: int = 0) -> None:
        state.align_mode.switch(False)
        while len(state.calls) > depth:
            self._release(state)

    def recover(self) -> None:
        """End a call that was interrupted."""
        self.weights.stop_prefetching()
        if state := self._state:
            state.interrupted = True
            self._unwind(state)
        self.weights.forget_readers()
        self.end(completed=False)
        remove_dead_modes()

    def shard(self, sharding: Sharding | None) -> None:
        """Mark the rest of the root's call as having sharded tensors, or with None as having them no more."""
        if state := self._state:
            state.sharding = sharding
            state.activations.sharded_call = sharding.call if sharding else None

    def start_aligning(self) -> None:
        """Align devices in the parents' code from here on, since some weights have just left their card."""
        self._aligns = True
        for call in self.calls:
            call.aligns |= call.hooked.encloses
        if self._state and self.calls and self.calls[-1].aligns:
            self._state.align_mode.switch(True)

    def keep_on_cpu(self, arguments: Arguments) -> None:
        """Leave on the CPU the copies and cuts of the root's arguments that are still there, which is on purpose."""
        assert self._state is not None
        self._state.activations.keep_on_cpu(trees.tensors(arguments))

    @contextlib.contextmanager
    def without_aligning(self) -> Iterator[None]:
        """Turn ``AlignDevicesMode`` off, for the library's own work in the middle of a call."""
        assert self._state is not None
        align_mode = self._state.align_mode
        was_entered = align_mode.entered
        align_mode.switch(False)
        try:
            yield
        finally:
            align_mode.switch(was_entered)

    def run_forward_again(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside the root's call, run its forward once more, and then prefetch from the first block again."""
        state = self._state
        assert state is not None
        try:
            state.align_mode.switch(self._aligns)
            output = self.root.module.forward(*args, **kwargs)
        except Exception:  # after an interrupt, only ``recover`` may touch the buffers
            self._start_over()
            raise
        self._start_over()
        return output

    def _start_over(self) -> None:
        """Inside the root's call, prefetch from the first block again."""
        state = self._state
        assert state is not None
        self._unwind(state, depth=1)
        self.weights.end(learn=False)
        self.weights.begin(self._entry, state.watches)

    def block_calls(self) -> Counter[str]:
        """Count the calls of blocks so far, by device."""
        calls: Counter[str] = Counter()
        for hooked in self.hooked.values():
            if hooked.is_block:
                calls[str(hooked.device)] += hooked.calls
        return calls

    def close(self) -> None:
        self.weights.close()
        self.root = HookedModule("", self.root.module, self.root.device, is_block=False, encloses=False)
        self.hooked = {}
        self.hooked_at = {}
        self._paths = {}
        self._state = None


def _hooked_modules(plan: RankPlan) -> dict[str, HookedModule]:
    """Build the rank's hooked modules, by path, each with the units that it serves."""
    layout = plan.layout
    slots = plan.tensor_index.slots
    device_of = functools.cache(torch.device)
    by_path = {
        path: HookedModule(path, plan.modules[path], device_of(point.device), point.is_block, point.encloses)
        for path, point in layout.hook_points[plan.rank].items()
    }
    if plan.rank == 0:  # with sharded tensors, the model's own hooks serve every rank, and some cut its blocks finer
        for path in {path for points in layout.hook_points[1:] for path in points} - by_path.keys():
            above = next(by_path[each] for each in ancestors(path) if each in by_path)
            encloses = any(path in ancestors(other) for other in layout.hook_points[0])
            by_path[path] = HookedModule(path, plan.modules[path], above.device, False, encloses, is_guest=True)
    for path, unit, compute, _ in layout.uses[plan.rank]:
        by_path[path].units.append((device_of(compute), slots[unit.path]))
        by_path[path].regions += [plan.tensor_index.regions[part.key] for part in unit.parts]
    return by_path
