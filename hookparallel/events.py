"""The catalogue of events, and their delivery to structlog, to a callback and to a log file."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
import wrapt

from .errors import REMEDIES, HookParallelError, printable, quoted

Event = dict[str, Any]

LOG_VARIABLE = "HOOKPARALLEL_LOG"
LOG_VERSION = 1


@dataclass(frozen=True)
class EventKind:
    """One entry of the catalogue: an event's level, its message and its remedy."""

    level: str
    message: str  # its placeholders are the event's fields
    remedy: str | None = None  # a key of ``REMEDIES``, if the message does not name the fix itself
    refusable: bool = False  # a request that was not honoured, so an error under strict=True


def _unmet(message: str, remedy: str | None = None) -> EventKind:
    return EventKind("warning", message, remedy, refusable=True)


CATALOGUE = {
    "call_finished": EventKind("debug", "Call {call} ran {blocks} blocks and moved {nbytes} bytes."),
    "planned": EventKind("info", "Planned {mode}: {summary}."),
    "auto_chose": EventKind("info", "Chose {choice}: {seconds} s a step predicted, limited by {bottleneck}."),
    "auto_rejected": EventKind("info", "Did not choose {choice}: {reason}."),
    "installed": EventKind("info", "Installed {mode} over {blocks} blocks, after moving {nbytes} bytes."),
    "uninstalled": EventKind("info", "Uninstalled after {calls} calls."),
    "left_installed": EventKind("info", "This model stays placed, because another job that is installed uses it too."),
    "replanned": EventKind("info", "Changed the placement, because {reason}. Now {mode}: {summary}."),
    "weights_changed": EventKind("info", "The model was changed after install, and its weights were placed again."),
    "kept_resident": EventKind("info", "{block} rests on {device}, not on {store}, because {reason}."),
    "no_overlap": EventKind("info", "Copies to {device} do not overlap its computing, because {reason}."),
    "link_verified": EventKind("info", "Copies between {source} and {target} arrive intact in both directions."),
    "link_rerouted": EventKind(
        "info", "Copies between {source} and {target} go through pinned RAM, which timed faster."
    ),
    "pinned": EventKind("info", "Pinned {nbytes} bytes of RAM; {pageable} streamed bytes are pageable ({reason})."),
    "order_learned": EventKind("info", "The blocks on {device} ran in a new order, which prefetching now follows."),
    "hook_bypassed": EventKind(
        "info", "A weight on {store} was used outside its block's call, and copied to {device}."
    ),
    "buffer_given_up": EventKind(
        "info", "Something kept a view of a streamed weight, and with it a buffer of {nbytes} bytes on {device}."
    ),
    "weights_gave_way": EventKind("info", "{nbytes} bytes of weights left {device} for RAM, because {reason}."),
    "experts_on_demand": EventKind("info", "In calls of few tokens, only the chosen experts are copied to {device}."),
    "experts_copied_whole": EventKind("info", "All experts of {block} are copied for each token, because {reason}."),
    "experts_left_apart": EventKind(
        "info", "{count} weights of experts stay in parts, as their file has them, so that they can rest on disk."
    ),
    "recovered": EventKind("info", "Cleaned up after a call that was interrupted in {block}."),
    "fp8_widened": EventKind("info", "Plain fp8 weights are widened while their block runs on {device}, as asked."),
    "safe_attention": EventKind("info", "Blocks on {device} use the math attention kernel, as asked."),
    "split_checked": EventKind("info", "Splitting {what} matches the unsplit result; cut: {arguments}."),
    "tokens_sliced": EventKind("info", "Blocks on {device} run on {slices} slices of their tokens, because {reason}."),
    "picture_banded": EventKind(
        "info", "Large pictures on {device} are computed in {bands} bands of rows, with no seams."
    ),
    "activations_in_ram": EventKind(
        "info", "{nbytes} bytes of activations left {device} for RAM in one call, to make room."
    ),
    "gathered": EventKind(
        "info", "{operation} needs whole tensors, so {nbytes} bytes were gathered on {device}, {count} times a call."
    ),
    "split_deferred": EventKind(
        "info", "One call ran unsplit, so that a pre-hook that is new on the model saw all of it."
    ),
    "shares_changed": EventKind("info", "Rows are now dealt as {rows}, because {reason}."),
    "dynamic_vram_left": EventKind("info", "This model was taken out of ComfyUI's dynamic VRAM, by {method}."),
    "keys_ignored": EventKind("info", "{count} keys of the checkpoint are ones that the model does without: {first}."),
    "untied": EventKind("info", "{block} differs from {other} in the checkpoint, so the two are not tied."),
    "weights_converted": EventKind("info", "{count} weights are converted as they are loaded, first {block}: {how}."),
    "weights_packed": EventKind("info", "{count} quantized weights stay packed: {formats}."),
    "weights_quantized": EventKind(
        "info", "{count} weights are quantized to {kind} as they are loaded, first {block}."
    ),
    "computed_unpacked": EventKind(
        "info", "{device} has no {units} matrix units, so such weights are unpacked there for each product."
    ),
    "loaded_by_library": EventKind("info", "The model's own library loads it first, because {reason}."),
    "keys_unused": EventKind(
        "warning",
        "The model has no place for {count} keys of the checkpoint: {first}. That is right for a head or a part that "
        "you left out; otherwise check the model's configuration.",
    ),
    "keys_missing": EventKind(
        "warning",
        "The checkpoint lacks {count} keys, which got their library's initial values: {first}. That is right for a "
        "part that only training uses; a new head must be trained before its output means anything.",
    ),
    "read_by_name": EventKind(
        "warning",
        "{library} could not build this model again ({reason}), so its conversions were not applied. Compare the "
        "output with from_pretrained's, or load with that and install without weights=.",
    ),
    "converted_in_ram": EventKind(
        "warning",
        "{count} layers rest in RAM, not on disk, first {block}, because they are cast, fused or unpacked as they are "
        "loaded, and no file holds the result. Save the model's state_dict() and load that to stream them.",
    ),
    "dequantized": EventKind(
        "warning",
        "{count} quantized weights were unpacked to full size, first {block}, because their layers cannot use them "
        "packed. For GGUF, hp.from_pretrained builds layers that can, where the model's library has them.",
    ),
    "link_staged": EventKind(
        "warning",
        "Copies between {source} and {target} go through RAM, because {reason}. "
        "If the board should support P2P, check its IOMMU and ACS settings.",
    ),
    "probe_failed": EventKind("warning", "Could not measure {what} ({reason}), so a cautious figure is assumed."),
    "pinning_failed": EventKind("warning", "Pinning failed ({reason}), so copies from RAM are slower.", "pin_less"),
    "low_headroom": EventKind("warning", "{device} has only {free} of {total} bytes left {when}.", "lower_budget"),
    "memory_spilled": EventKind(
        "warning",
        "A call needed about {nbytes} bytes more than {device} had, so the system paged it out to RAM, which is many "
        "times slower.",
        "lower_or_shrink",
    ),
    "room_made": EventKind(
        "warning",
        "A call ran out of memory with {nbytes} bytes beside the weights, so weights now make room.",
        "call_again",
    ),
    "hook_never_fired": EventKind(
        "warning",
        "{count} blocks did not run through their hooks, first {block}. They are unused, or called by .forward(), "
        "or inside code compiled for another instance. Call them as block(x), and compile with block.compile().",
    ),
    "root_bypassed": EventKind(
        "warning",
        "{block} was called outside the model's own call, so {lost}. Call model(x) rather than model.forward(x).",
    ),
    "weights_moved": EventKind(
        "warning", "Something else moved {count} weights, first {block} to {device}; they were put back.", "do_not_move"
    ),
    "kept_in_ram": EventKind(
        "warning",
        "{block} differs from the checkpoint, so it rests in RAM, not on disk. Save and load it to stream it.",
    ),
    "rows_redone": EventKind(
        "warning", "{device} ran out of memory on {rows} rows. They were redone on {target}, after the others."
    ),
    "split_abandoned": EventKind("warning", "{device} ran out of memory, so {target} did the rest of that call alone."),
    "replica_idle": EventKind(
        "warning",
        "{device} holds a copy of the model and gets none of the {rows} rows. Use a larger batch, or leave it out.",
    ),
    "one_device": EventKind(
        "warning", "Only {device} was named, so it shares nothing and computes alone. Name a second card too."
    ),
    "card_idle": EventKind(
        "warning",
        "{device} was named, and no model of the job uses it, because no gain is expected from it. Leave it out, or "
        "give a model a placement of its own there.",
    ),
    "weights_lost": EventKind(
        "error", "{count} weights were only in {path}, which changed, and are left on meta. Load them again."
    ),
    "install_failed": EventKind("error", "Install failed and was undone: {reason}"),
    "donor_idle": _unmet("{device} was named as donor and holds nothing, because {reason}."),
    "device_unused": _unmet("{device} was given a share and computes nothing, because {reason}."),
    "unit_kept_together": _unmet("The rule for {block} was overruled, because {reason}."),
    "nothing_quantized": _unmet(
        "Nothing was quantized to {kind}: the model's blocks have no large linear layer in 16 bits or more. Leave "
        "quantize= out."
    ),
    "card_lacks_feature": _unmet("{device} lacks {feature}, which {block} may need. {remedy}"),
    "allocation_suspect": _unmet("In the allocation string, at {spot}: {reason}.", "correct_allocation"),
    "dtype_differs": _unmet(
        "{count} weights keep the checkpoint's dtype, first {block}: {found}, where the model declared {declared}. "
        "Build the model in the checkpoint's dtype."
    ),
    "replica_dropped": _unmet("{device} gets no replica, because {reason}.", "stream_replica"),
    "batch_not_split": _unmet("The batch was not split, because {reason}."),
    "tokens_not_split": _unmet("The tokens of {block} were not split, because {reason}."),
    "compile_skipped": _unmet("Compiled blocks run uncompiled under this split.", "stay_compiled"),
    "split_unchecked": _unmet("The token split could not be checked, because {reason}. Try a smaller input once."),
    "dynamic_vram_kept": _unmet(
        "The model was not placed: it cannot leave ComfyUI's dynamic VRAM, because {reason}. "
        "Start ComfyUI with --disable-dynamic-vram."
    ),
}


_standard_logger = logging.getLogger("hookparallel")

# No processors and no handler: the application's configuration applies, and without one warnings reach stderr.
_logger = structlog.wrap_logger(_standard_logger, wrapper_class=structlog.stdlib.BoundLogger)


class Listener:
    """Where the events of one installation or plan go, and which it has had."""

    def __init__(
        self,
        on_event: Callable[[Event], object] | None = None,
        strict: bool = False,
        log: str | os.PathLike[str] | None = None,
        model: str | None = None,
        remedies: Mapping[str, str] = REMEDIES,
    ) -> None:
        if on_event is not None and not callable(on_event):
            raise HookParallelError(f"on_event is {quoted(on_event)}. Give a function, such as a list's append.")
        self.strict = strict
        self.model = model
        self.remedies = remedies
        self.problems: list[Event] = []
        self._on_event = on_event
        self._log = log or os.environ.get(LOG_VARIABLE)
        self._said: set[tuple[object, ...]] = set()
        if log and not isinstance(log, (str, os.PathLike)):
            raise HookParallelError(f"log is {quoted(log)}. Give the path of a file, such as 'events.jsonl'.")
        if self._log:
            try:
                Path(self._log).open("a").close()
            except (OSError, ValueError) as error:
                raise HookParallelError(f"Cannot write the event log ({error}). Name a writable file.") from error

    @wrapt.synchronized
    def is_new(self, key: tuple[object, ...]) -> bool:
        """Whether no event has been sent under this key yet. The key is then on record."""
        new = key not in self._said
        self._said.add(key)
        return new

    @wrapt.synchronized
    def forget(self, names: Collection[str]) -> None:
        """Take these events out of the report, so that they are sent again when they next happen."""
        self.problems = [event for event in self.problems if event["event"] not in names]
        self._said = {key for key in self._said if key[0] not in names}

    def deliver(self, event: Event) -> None:
        level = event["level"]
        shown = {name: printable(value) if isinstance(value, str) else value for name, value in event.items()}
        del shown["level"]
        # Every plan has dozens of alternatives, and hosts print all that is logged from info upward.
        getattr(_logger, "debug" if event["event"] == "auto_rejected" else level)(**shown)
        if level == "debug":
            return
        if level != "info":
            self.problems.append(event)
        if self._log:
            with Path(self._log).open("a", encoding="utf-8") as log:
                log.write(json.dumps({**event, "time": time.time(), "version": LOG_VERSION}) + "\n")
        if self._on_event is not None:
            self._on_event(dict(event))


class Events:
    """Sends events to a listener. A model keeps one of these, and each ``install`` gives it its own listener."""

    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener or Listener()

    @property
    def debugging(self) -> bool:
        return _standard_logger.isEnabledFor(logging.DEBUG)

    def emit(self, name: str, *, once: object = None, remedy: str | None = None, **fields: object) -> None:
        """Send an event. A warning is sent once for the same fields, and any event once for the same ``once``."""
        kind = CATALOGUE[name]
        refused = self.listener.strict and kind.refusable
        level = "error" if refused else kind.level
        advice = self.listener.remedies.get(remedy or kind.remedy or "", "")
        if "{remedy}" in kind.message:
            fields["remedy"] = advice
            advice = ""
        message = printable(f"{kind.message.format(**fields)} {advice}".rstrip())
        if self.listener.model is not None:
            fields["model"] = self.listener.model
            message = f"{printable(self.listener.model)}: {message}"
        if once is None and kind.level == "warning":
            once = message
        if once is None or self.listener.is_new((name, once)):
            self.listener.deliver({"event": name, "level": level, "message": message, **fields})
        if refused:
            raise HookParallelError(f"{message} (This is an error because strict=True.)")
