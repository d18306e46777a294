"""Making room for an operation, and running it again if it has run out of memory all the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..devices import backend
from ..devices.headroom import Headroom
from ..model import formats, shape_trace
from ..utils import torch_compat, trees
from .modes import HookDispatchMode

# Given the card, the bytes that it lacks (0 after an error, which does not say) and the operands.
# Returns False if nothing was freed.
MakeRoom = Callable[[torch.device, int, list[Tensor]], bool]


class RetryMode(HookDispatchMode):
    """An operation allocates its result before it writes anything, so one that fails there can simply run again.

    On the cards that have one of the ``headrooms``, room for each result is made beforehand, so that none fails.
    """

    def __init__(self, is_live: Callable[[], bool], make_room: MakeRoom, headrooms: Iterable[Headroom] = ()) -> None:
        super().__init__(is_live)
        self._headrooms = {headroom.card: headroom for headroom in headrooms}
        self._make_room = make_room

    def stop(self) -> None:
        self._make_room, self._headrooms = lambda *_: False, {}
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
    """Around code that catches every error: if one of its operations ran out of memory, that is raised at the end."""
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
