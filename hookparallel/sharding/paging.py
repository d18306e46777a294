"""Parts that rest in RAM while their card has no room for them.

Note [Pages]
A deferred part is never written, and whoever needs it holds its node, not its tensor. So it can leave the card at any
time: that only drops one reference, and it comes back at its next use. Copies go both ways on one side stream, which
keeps them in order. A tensor that such a copy touches stays referenced until the card's own stream has waited for it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from ..devices import backend
from ..devices.backend import StreamEvent
from ..devices.transfer import TransferEngine, bytes_of

_IN_FLIGHT = 2  # copies that a card's stream has not waited for yet


class Page:
    """The value of one deferred part."""

    __slots__ = ("__weakref__", "arrival", "card", "form", "host", "nbytes", "pager", "tensor", "usable")

    def __init__(self, pager: Pager, tensor: Tensor) -> None:
        self.pager = pager
        self.card = tensor.device
        self.nbytes = tensor.nbytes
        self.form = tensor.dtype, tensor.shape, tensor.stride()
        self.tensor: Tensor | None = tensor
        self.host: Tensor | None = None  # its bytes, once it has left the card
        self.usable = backend.now(self.card)  # from when the side stream may touch the tensor
        self.arrival: StreamEvent | bool = True  # of its values: an event while they travel, and False before


class Pager:
    """Keeps the pages on each card within a budget. The least recently used leave first."""

    def __init__(self, transfers: TransferEngine, allocate: Callable[[int], Tensor]) -> None:
        """Start with no budgets. ``allocate`` gives so many bytes of RAM, pinned if it can."""
        self.budgets: Mapping[torch.device, float] = {}
        self.moved: Counter[torch.device] = Counter()  # the bytes that have left each card
        self._transfers = transfers
        self._allocate = allocate
        self._on_card: dict[torch.device, dict[weakref.ref[Page], int]] = defaultdict(dict)  # the oldest first
        self._in_flight: dict[torch.device, deque[tuple[Tensor, StreamEvent]]] = defaultdict(deque)
        self._buffers: list[tuple[Tensor, torch.device, weakref.ref[Page]]] = []  # each with the last page to use it

    def page(self, value: object) -> object:
        """Return what a deferred operation is to keep of its result: a page if it may leave the card, else itself."""
        if type(value) is not Tensor or value.device not in self.budgets:
            return value
        if value.storage_offset() or value.untyped_storage().nbytes() != value.nbytes or 0 in value.stride():
            return value  # a view of something else
        page = Page(self, value)
        self._touch(page)
        self._keep_to_budget(page.card)
        return page

    def tensor_of(self, page: Page) -> Tensor:
        self._reserve(page)
        self._upload(page)
        if isinstance(page.arrival, StreamEvent):
            page.arrival.make_wait(backend.current_stream(page.card))
            page.arrival = True
        self._touch(page)
        assert page.tensor is not None
        return page.tensor

    def prefetching(self, pages: Iterable[Page]) -> contextlib.AbstractContextManager[None]:
        """Return a context in which these pages come back, beside the work that is queued in it."""
        room = {card: budget / 4 for card, budget in self.budgets.items()}
        wanted = []
        for page in pages:
            if page.tensor is None and room.get(page.card, 0) >= page.nbytes:
                room[page.card] -= page.nbytes
                wanted.append(weakref.ref(page))
                self._reserve(page)
        return self._uploading(wanted)

    @contextlib.contextmanager
    def _uploading(self, pages: list[weakref.ref[Page]]) -> Iterator[None]:
        yield  # first, since a copy from pageable RAM holds up the host
        for page in filter(None, (reference() for reference in pages)):
            self._upload(page)

    def give_way(self, card: torch.device) -> bool:
        """Evict more pages from a card that is full after all. Returns whether anything has left it."""
        if card not in self.budgets:
            return False
        had_any = bool(self._held(card) or self._in_flight[card])
        self.budgets = {**self.budgets, card: min(self.budgets[card], self._held(card)) / 2}
        self._keep_to_budget(card)
        self._wait(card, 0)
        return had_any

    def finish(self) -> None:
        """End the call. Cards that were short of room lose all their pages, since no hook sees the caller's code."""
        self.budgets = dict.fromkeys(self.moved, 0)
        for card in self.budgets:
            self._keep_to_budget(card)
        self.budgets = {}
        for card in self._in_flight:
            backend.synchronize(card)
        self._in_flight.clear()
        if all(user() is None for _, _, user in self._buffers):
            self._buffers = []

    def _held(self, card: torch.device) -> int:
        return sum(list(self._on_card[card].values()))

    def _touch(self, page: Page) -> None:
        pages = self._on_card[page.card]
        pages.pop(weakref.ref(page), None)
        # ``pop`` runs no Python that an interrupt could land in.
        pages[weakref.ref(page, pages.pop)] = page.nbytes

    def _keep_to_budget(self, card: torch.device, coming: int = 0) -> None:
        excess = self._held(card) + coming - self.budgets.get(card, 0) if card in self.budgets else 0
        for reference in list(self._on_card[card]) if excess > 0 else ():
            if excess > 0 and (page := reference()):
                excess -= page.nbytes
                self._evict(page)

    def _evict(self, page: Page) -> None:
        assert page.tensor is not None
        if page.host is None:
            host = self._buffer_for(page)
            self._copy(page, bytes_of(page.tensor), host)
            self.moved[page.card] += page.nbytes
            page.host = host
        page.tensor = None
        del self._on_card[page.card][weakref.ref(page)]

    def _buffer_for(self, page: Page) -> Tensor:
        """Return RAM for a page. Fresh RAM is slow to touch and to pin, so that of pages which are gone is reused."""
        fitting = (
            index
            for index, (buffer, card, user) in enumerate(self._buffers)
            if user() is None and card == page.card and page.nbytes <= len(buffer) <= 2 * page.nbytes
        )
        index = next(fitting, None)
        buffer = self._allocate(page.nbytes) if index is None else self._buffers.pop(index)[0]
        self._buffers.append((buffer, page.card, weakref.ref(page)))
        return buffer[: page.nbytes]

    def _reserve(self, page: Page) -> None:
        if page.tensor is None:
            self._keep_to_budget(page.card, page.nbytes)
            dtype, shape, stride = page.form
            tensor = torch.empty_strided(shape, stride, dtype=dtype, device=page.card)
            page.usable = backend.now(page.card)
            page.arrival = False
            page.tensor = tensor
            self._touch(page)

    def _upload(self, page: Page) -> None:
        if page.arrival is False and page.tensor is not None:
            assert page.host is not None
            page.arrival = self._copy(page, page.host, bytes_of(page.tensor))

    def _copy(self, page: Page, source: Tensor, target: Tensor) -> StreamEvent:
        stream = backend.side_stream(page.card, "pages")
        page.usable.make_wait(stream)
        with backend.using(stream), torch.inference_mode(target.is_inference()), torch.no_grad():
            self._transfers.copy(source, target, non_blocking=True)
            done = StreamEvent(stream)
        self._in_flight[page.card].append((target if source.is_cpu else source, done))
        self._wait(page.card, _IN_FLIGHT)
        return done

    def _wait(self, card: torch.device, most: int) -> None:
        copies = self._in_flight[card]
        while len(copies) > most:
            copies[0][1].make_wait(backend.current_stream(card))
            copies.popleft()
