"""The torch modes that hooks push, and the one that runs an operation again once room has been made."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..devices import backend
from ..devices.meter import Headroom
from ..model import formats, shape_trace
from ..utils import torch_compat, trees
from ..utils.torch_compat import count_modes, mode_at, pop_mode, push_mode

# Given the card, the bytes that it lacks (0 after an error, which does not say) and the operands.
# Returns False if nothing was freed.
MakeRoom = Callable[[torch.device, int, list[Tensor]], bool]


class HookMode(TorchFunctionMode):
    """A function mode for one call. Once ``is_live`` is false, one that an interrupt left behind does nothing."""

    def __init__(self, is_live: Callable[[], bool]) -> None:
        self.is_live = is_live
        self.entered = False

    def switch(self, on: bool) -> None:
        if on == self.entered:
            return
        self.entered = on
        if on:
            push_mode(self)
        elif count_modes() and (top := pop_mode()) is not self:
            push_mode(top)
            _remove(lambda mode: mode is self, first_only=True)

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self.handle(func, args, kwargs or {})
        except (KeyboardInterrupt, SystemExit):
            backend.leave_streams_after_interrupt()
            raise


class HookDispatchMode(torch_compat.TorchDispatchMode):
    """A dispatch mode for one call, like ``HookMode``. It avoids torch's ``with``, which sets process-wide flags."""

    supports_higher_order_operators = True

    def __init__(self, is_live: Callable[[], bool]) -> None:
        super().__init__()
        self.is_live = is_live
        self._began_in_inference_mode = torch.is_inference_mode_enabled()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Decline torch's wrapper against Dynamo, which takes a quarter of what a mode adds to an operation's time."""
        return False

    def start(self) -> None:
        torch_compat.push_dispatch_mode(self)

    def stop(self) -> None:
        self.is_live = lambda: False
        torch_compat.remove_dispatch_modes(_can_be_removed)


def _can_be_removed(mode: object) -> bool:
    if not isinstance(mode, HookDispatchMode) or mode.is_live():
        return False
    # inference_mode restores the dispatch keys that it began with. Without this mode, those would break torch.
    return mode._began_in_inference_mode or not torch.is_inference_mode_enabled()


def remove_dead_modes() -> None:
    torch_compat.remove_dispatch_modes(_can_be_removed)
    if any(map(_is_dead, active_modes())):
        _remove(_is_dead, first_only=False)


def active_modes() -> list[object]:
    return [mode_at(index) for index in range(count_modes())]


def _is_dead(mode: object) -> bool:
    return isinstance(mode, HookMode) and not mode.is_live()


def _remove(unwanted: Callable[[object], bool], first_only: bool) -> None:
    # The model's own code may have entered other modes on top of ours.
    above = []
    while count_modes():
        if not unwanted(mode := pop_mode()):
            above.append(mode)
        elif first_only:
            break
    while above:
        push_mode(above.pop())


class RetryMode(HookDispatchMode):
    """Makes room when an operation runs out of memory, and runs the operation again.

    That is safe, since an operation allocates its result before it writes anything. On the cards that have one of the
    ``headrooms``, room for each result is made beforehand, so that none fails.
    """

    def __init__(self, is_live: Callable[[], bool], make_room: MakeRoom, headrooms: Iterable[Headroom] = ()) -> None:
        super().__init__(is_live)
        self._headrooms = {headroom.card: headroom for headroom in headrooms}
        self._make_room = make_room

    def stop(self) -> None:
        self._make_room = lambda *_: False
        self._headrooms = {}
        super().stop()

    @torch.compiler.disable
    def _dispatch_uncompiled(self, *args: Any) -> Any:
        return self.__torch_dispatch__(*args)

    @torch_compat.never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_compat.frame_compiler():
            return self._dispatch_uncompiled(func, types, args, kwargs)
        kwargs = kwargs or {}
        headroom = self._prepare(func, args, kwargs) if self._headrooms else None
        while True:
            try:
                with formats.unhooked():  # a subclass has had its say already, above the dispatcher
                    result = func(*args, **kwargs)
            except RuntimeError as error:
                operands = trees.tensors([args, kwargs])
                card = _card_of([kwargs.get("device"), *formats.devices_of(operands)])
                if not (card and backend.is_out_of_memory(error) and self._free(card, 0, operands)):
                    raise
            else:
                if headroom:
                    headroom.note(result)
                return result

    def _prepare(self, func: Any, args: Any, kwargs: Any) -> Headroom | None:
        """Make room for the result. Returns the headroom of its card."""
        operands = trees.tensors([*args, *kwargs.values()])
        named = kwargs.get("device")
        card = _card_of([named] if named else formats.devices_of(operands))
        headroom = self._headrooms.get(card) if card else None
        if headroom is None:
            return None
        nbytes = shape_trace.result_bytes(func, args, kwargs)
        while lack := headroom.lack(nbytes):
            if not self._free(headroom.card, lack, operands):
                headroom.margin = 0  # nothing more can give way, so the call may have the driver's part too
                break
        return headroom

    def _free(self, card: torch.device, nbytes: int, operands: list[Tensor]) -> bool:
        if not self.is_live():
            return False
        with torch_compat.outside_the_dispatcher(self):
            return self._make_room(card, nbytes, operands)


@contextlib.contextmanager
def never_silently_short(make_room: Callable[[torch.device], object] = lambda card: False) -> Iterator[None]:
    """Raise at the end if an operation inside ran out of memory. It goes around code that catches every error."""
    full: list[torch.device] = []

    def make_room_or_note(card: torch.device, *_: object) -> bool:
        if not (is_made := bool(make_room(card))):
            full.append(card)
        return is_made

    mode = RetryMode(lambda: True, make_room_or_note)
    mode.start()
    try:
        yield
    finally:
        mode.stop()
    if full:
        raise torch.OutOfMemoryError(f"{full[0]} ran out of memory while a weight was being patched.")


def _card_of(devices: Iterable[torch.device | None]) -> torch.device | None:
    card = next((each for each in devices if each and each.type not in ("cpu", "meta")), None)
    return torch.device(backend.current_card()) if card and card.index is None else card
