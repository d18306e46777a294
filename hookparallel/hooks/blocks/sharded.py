"""The two points around a module at which a call with sharded tensors has something to do."""

from __future__ import annotations

from ..interface import BlockCall, BlockHook, ForwardState, HookedModule, RankPlan


class BeginStage(BlockHook):
    """Begins a stage at a module on another card than the last. Its plain arguments have arrived by then."""

    only_while_sharded = True

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        return [_STAGE]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        assert state.sharding is not None
        state.sharding.go_to(call)


class LendWeights(BlockHook):
    """Gives each card the module's weights. What the hooks inside this one do to them is then done on every card."""

    only_while_sharded = True

    @classmethod
    def for_module(cls, hooked: HookedModule, plan: RankPlan) -> list[BlockHook]:
        return [_MIRROR]

    def pre_forward(self, call: BlockCall, state: ForwardState) -> None:
        assert state.sharding is not None
        state.sharding.enter(call)
        state.sharding.call.is_paused = False

    def post_forward(self, call: BlockCall, state: ForwardState) -> None:
        if state.sharding:
            state.sharding.leave(call)

    def release(self, call: BlockCall, state: ForwardState) -> None:
        if state.sharding:
            state.sharding.release(call)


_STAGE = BeginStage()
_MIRROR = LendWeights()
