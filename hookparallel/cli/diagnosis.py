"""``hookparallel report``: a saved event log in plain words."""

from __future__ import annotations

import io
import json
from collections import Counter
from pathlib import Path

from ..errors import HookParallelError, quoted
from ..events import LOG_VERSION, Event
from ..utils.text import parse_json, printable, read_file
from .result import Result

MAX_LINES = 200_000

_STORY = (
    "auto_chose",
    "planned",
    "installed",
    "replanned",
    "shares_changed",
    "recovered",
    "dynamic_vram_left",
    "uninstalled",
)


def read_log(data: bytes) -> tuple[list[Event], list[int]]:
    """Return the events, and the numbers of the lines that hold none, such as one that a crash cut short."""
    events: list[Event] = []
    unreadable: list[int] = []
    lines = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")
    for number, line in enumerate(lines, 1):
        if number > MAX_LINES or len(unreadable) > 1000:
            raise HookParallelError(
                f"The log has over {MAX_LINES} lines, or over 1000 that are no events. Is it the right file?"
            )
        if not line.strip():
            continue
        try:
            event = parse_json(line, "A line")
        except HookParallelError:
            event = None
        if not (isinstance(event, dict) and all(isinstance(event.get(key), str) for key in ("event", "level"))):
            unreadable.append(number)
        elif event.get("version", LOG_VERSION) not in range(1, LOG_VERSION + 1):
            raise HookParallelError(f"Line {number} has log version {quoted(event['version'])}. Upgrade hookparallel.")
        else:
            events.append(event)
    return events, unreadable


def run(path: Path) -> Result:
    events, unreadable = read_log(read_file(path))
    if not events:
        raise HookParallelError(
            f"{quoted(str(path))} holds no events. A log has one JSON event a line; write one with log= or "
            "HOOKPARALLEL_LOG."
        )

    def messages(chosen: list[Event]) -> Counter[str]:
        return Counter(str(event.get("message", event["event"])) for event in chosen)

    story = messages([event for event in events if event["event"] in _STORY])
    problems = messages([event for event in events if event["level"] in ("warning", "error")])
    text = [
        "What happened:",
        *_listed(story),
        "",
        "Problems:" if problems else "No problems were logged.",
        *_listed(problems),
    ]
    if unreadable:
        text.append(f"\n{len(unreadable)} lines hold no event, first line {unreadable[0]}.")
    data = {"events": len(events), "happened": list(story), "problems": list(problems), "unreadable_lines": unreadable}
    return Result("\n".join(text), data, ok=not problems)


def _listed(messages: Counter[str]) -> list[str]:
    return [
        f"- {printable(message[:2000])}" + (f" ({count} times)" if count > 1 else "")
        for message, count in messages.items()
    ]
