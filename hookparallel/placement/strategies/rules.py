"""Rule tables, like ``{"": "cuda:0", "blocks.20-39": "cuda:1"}``. One of accelerate's device maps becomes one."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import HookParallelError, quoted
from ...utils.fqn import display_name, parent
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Diagnostic, Placement, Where, tabulate
from ..values import CPU, DISK, device_name
from .base import Host, Strategy

MAX_RULES = 100_000
MAX_PATTERN = 1000
_RANGE = re.compile(r"([0-9]{1,9})\s*-\s*([0-9]{1,9})")


@dataclass(frozen=True)
class _Rule:
    """One parsed rule: a pattern of module paths, and the devices that it gives them."""

    text: str
    segments: tuple[str, ...]
    compute: str | None
    store: str | None

    @property
    def specificity(self) -> tuple[int, int, int]:
        """The rank among a module's rules: names beat ranges, narrow ranges beat wide ones, and ranges beat stars."""
        ranges = [int(m[2]) - int(m[1]) for segment in self.segments if (m := _RANGE.fullmatch(segment))]
        return -sum("*" in segment for segment in self.segments), -len(ranges), -sum(ranges)


class Rules(Strategy):
    """A mapping from patterns of module paths to devices."""

    def __init__(self, rules: Mapping[str, object]) -> None:
        if not 0 < len(rules) <= MAX_RULES:
            raise HookParallelError(f"A rule table needs 1 to {MAX_RULES} rules, like {{'': 'cuda:0'}}.")
        self._rules = [_parse(pattern, target) for pattern, target in rules.items()]

    def device_names(self) -> list[str]:
        return [name for rule in self._rules for name in (rule.compute, rule.store) if name]

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        names = {path: {child.rpartition(".")[2]: child for child in below} for path, below in spec.children.items()}
        for path, unit in spec.units.items():
            names[path].update({name: f"{path}.{name}".lstrip(".") for name in unit.tensor_names})
        winners: dict[str, _Rule] = {}
        for rule in sorted(self._rules, key=lambda rule: rule.specificity, reverse=True):
            for path in _matches(rule, names):
                rival = winners.setdefault(path, rule)
                if rival.specificity == rule.specificity and (rival.compute, rival.store) != (rule.compute, rule.store):
                    raise HookParallelError(
                        f"The rules {quoted(rival.text)} and {quoted(rule.text)} disagree about {display_name(path)}, "
                        "and neither is more specific. Narrow one, or add a rule for that module."
                    )
        notes = _merge_tensor_rules(spec, winners)
        where = self._resolve(spec, winners)
        for path, first in spec.aliases.items():
            if path in winners and where[path] != where[first]:
                reason = f"it is the same module as {display_name(first)}"
                notes.append(Diagnostic("unit_kept_together", {"block": path, "reason": reason}))
        return Placement(tabulate(spec, where, spec.blocks), notes=tuple(notes))

    def _resolve(self, spec: ModelSpec, winners: Mapping[str, _Rule]) -> dict[str, Where]:
        primary = next((rule.compute for rule in self._rules if rule.compute), CPU)
        where: dict[str, Where] = {"": (primary, primary)}
        covered: set[str] = set()
        for path in spec.children:
            compute, store = where[parent(path)]
            rule = winners.get(path)
            where[path] = (rule.compute or compute, rule.store or rule.compute or store) if rule else (compute, store)
            if (rule and rule.compute) or parent(path) in covered:
                covered.add(path)
            elif path in spec.units and any(part.streams for part in spec.units[path].parts):
                raise HookParallelError(
                    f"No rule says where {display_name(path)} computes. Add a default, like '': '{primary}'."
                )
        return where


def _parse(pattern: object, target: object) -> _Rule:
    if not isinstance(pattern, str) or len(pattern) > MAX_PATTERN:
        raise HookParallelError(f"{quoted(pattern)} is not a module path of up to {MAX_PATTERN} characters.")
    segments = tuple(segment.strip() for segment in pattern.split(".")) if pattern.strip() else ()
    if not isinstance(target, Mapping):
        name = device_name(target, storage=True)
        return _Rule(pattern, segments, None if name == DISK else name, name)
    if not target or not set(target) <= {"compute", "store"}:
        raise HookParallelError(
            f"The rule {quoted(pattern)} gives {quoted(target)}. Use a device, or the keys 'compute' and 'store'."
        )
    compute = device_name(target["compute"]) if "compute" in target else None
    return _Rule(pattern, segments, compute, device_name(target["store"], storage=True) if "store" in target else None)


def _matches(rule: _Rule, names: Mapping[str, Mapping[str, str]]) -> list[str]:
    paths = [""]
    for segment in rule.segments:
        found = [below[name] for path in paths for below in [names.get(path, {})] for name in _named(segment, below)]
        if not found:
            options = list(itertools.islice(names.get(paths[0], {}), 1000))
            hint = ", ".join(difflib.get_close_matches(segment, options) or options[:8]) or "nothing"
            raise HookParallelError(
                f"The rule {quoted(rule.text)} matches nothing: {display_name(paths[0])} has no {quoted(segment)}. "
                f"It has {hint}. Correct or remove the rule."
            )
        paths = found
    return paths


def _named(segment: str, names: Mapping[str, str]) -> list[str]:
    if segment in names:
        return [segment]
    if match := _RANGE.fullmatch(segment):
        return [name for name in names if name.isdecimal() and int(match[1]) <= int(name) <= int(match[2])]
    pattern = re.sub(r"([?\[])", r"[\1]", segment)
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)] if "*" in segment else []


def _merge_tensor_rules(spec: ModelSpec, winners: dict[str, _Rule]) -> list[Diagnostic]:
    """Turn rules for single tensors into rules for their units. One holds only if the rest of its unit agrees."""
    notes = []
    for owner in dict.fromkeys(parent(path) for path in winners if path not in spec.children):
        paths = [f"{owner}.{name}".lstrip(".") for name in spec.units[owner].tensor_names]
        rules = {path: winners.pop(path) for path in paths if path in winners}
        targets = {(rule.compute, rule.store) for rule in rules.values()}
        if len(rules) == len(paths) and len(targets) == 1 and (owner not in winners and not spec.children[owner]):
            winners[owner] = rules[paths[0]]
            continue
        governing = owner
        while governing and governing not in winners:
            governing = parent(governing)
        if governing not in winners:
            winners[owner] = next(iter(rules.values()))
            governing = owner
        kept = winners[governing]
        reason = f"it would part the tensors of {display_name(owner)}, such as a weight and its scales"
        notes += [
            Diagnostic("unit_kept_together", {"block": path, "reason": reason})
            for path, rule in rules.items()
            if (rule.compute or kept.compute, rule.store or rule.compute) != (kept.compute, kept.store or kept.compute)
        ]
    return notes


def from_device_map(device_map: Mapping[str, object], main_device: object = None) -> Strategy:
    """Turn an accelerate device map into a placement for ``install``.

    Args:
        device_map: A device for each module path. As in accelerate, ``"cpu"`` and ``"disk"`` only store.
        main_device: The device that computes for those. By default it is the first GPU in the map.
    """
    if not isinstance(device_map, Mapping) or not device_map:
        raise HookParallelError(
            f"A device map gives a device for each module, like {{'': 0}}; got {quoted(device_map)}. "
            "For 'auto', pass that string to install()."
        )
    return _DeviceMap(dict(device_map), main_device)


class _DeviceMap(Strategy):
    """One of accelerate's device maps, which becomes ``Rules`` once the kind of card is known."""

    def __init__(self, device_map: dict[str, object], main_device: object) -> None:
        self._map = device_map
        self._main = main_device
        self._rules("cuda")  # finds mistakes now

    def resolve(self, host: Host) -> Strategy:
        return self._rules(host.cards[0].partition(":")[0] if host.cards else "cuda")

    def _rules(self, card_type: str) -> Rules:
        def name(value: object) -> str:
            return device_name(f"{card_type}:{value}" if type(value) is int else value, storage=True)

        names = {path: name(value) for path, value in self._map.items()}
        first = next((device for device in names.values() if device not in (CPU, DISK)), CPU)
        main = first if self._main is None else name(self._main)
        return Rules({path: {"compute": main, "store": at} if at in (CPU, DISK) else at for path, at in names.items()})
