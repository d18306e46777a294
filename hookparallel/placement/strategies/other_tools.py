"""The placements of other tools: DisTorch's allocation strings, and ParallelAnything's device chains."""

from __future__ import annotations

import copy
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import DoesNotFit, HookParallelError, quoted
from ...utils.sizes import readable
from .. import values
from ..layout import hook_points_of
from ..machine import Machine
from ..model_spec import ModelSpec
from ..plan import Diagnostic, Placement
from ..solver.fit import PortionFinder, inherit, loads_of, table_of, take
from ..values import CPU, DISK, device_name
from .base import Host, Strategy, with_notes
from .pipeline import Pipeline
from .replicate import Replicate

MAX_LENGTH = 4096
_GIB = 1 << 30
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{0,30})?|\.[0-9]{1,30}"
_VALUE = re.compile(rf"({_NUMBER})\s*(%|b|bytes?|([kmgt])(?:i?b|igs?|egs?|(?:ilo|ega|iga|era)bytes?)?)?")
_FORM = "Write entries like 'cuda:0,4gb;cpu,*', 'cuda:0,25%;cpu,75%' or '#cuda:0;4.0;cpu'."


@dataclass(frozen=True)
class _AllocationEntry:
    """One device and its amount, in an allocation string."""

    text: str
    device: str
    mode: str  # "bytes", "ratio", "fraction", or "star" for the rest
    amount: float = 0.0


class Allocation(Strategy):
    """A DisTorch2 allocation string, parsed."""

    shown_if_overfull = True  # DisTorch2 never looks at free memory, so its users' strings often are

    def __init__(self, text: str, first_card: str | None = None) -> None:
        if len(text) > MAX_LENGTH:
            raise HookParallelError(f"An allocation string has at most {MAX_LENGTH} characters. {_FORM}")
        self.text = text
        self._first_card = first_card
        self._notes: list[Diagnostic] = []
        expert, _, tail = text.strip().lower().partition("#")
        self._entries = [self._entry(piece.strip()) for piece in expert.split(";") if piece.strip()]
        self._compute = first_card or CPU
        self._moved = 0.0
        self._donors: list[str] = []
        self._read_tail(tail.strip())
        self._check_entries()

    def _refuse(self, spot: str, problem: str) -> HookParallelError:
        return HookParallelError(
            f"In the allocation string {quoted(self.text)}, at {quoted(spot)}: {problem}. {_FORM}", "correct_allocation"
        )

    def _suspect(self, spot: str, reason: str) -> Diagnostic:
        return Diagnostic("allocation_suspect", {"spot": quoted(spot), "reason": reason})

    def _device(self, text: str, storage: bool = True) -> str:
        try:
            return device_name(text, storage=storage)
        except HookParallelError:
            raise self._refuse(text, "this is not a device") from None

    def _entry(self, text: str) -> _AllocationEntry:
        name, *rest = (part.strip() for part in text.split(","))
        if len(rest) != 1:
            hint = "decimals take a point, and entries are parted by ';'" if rest else "the comma is missing"
            raise self._refuse(text, f"an entry is a device, a comma and an amount; {hint}")
        device = self._device(name)
        value = rest[0]
        match = _VALUE.fullmatch(value.strip("* "))
        if "*" in value and (match or not value.strip("* ")):
            if match:
                self._notes.append(self._suspect(text, "the number beside '*' is no cap, and is ignored"))
            return _AllocationEntry(text, device, "star")
        if not match:
            raise self._refuse(text, f"{quoted(value)} is not a size, a percentage or a fraction of zero or more")
        if match[2] in (None, "%"):
            return _AllocationEntry(text, device, "ratio" if match[2] else "fraction", float(match[1]))
        return _AllocationEntry(text, device, "bytes", float(match[1]) * 1024 ** " kmgt".index(match[3] or " "))

    def _read_tail(self, tail: str) -> None:
        fields = [field.strip() for field in tail.rstrip("; ").split(";")] if tail else []
        if len(fields) != 3 and not (self._entries and len(fields) < 2):
            raise self._refuse(f"#{tail}", "after '#' come the compute device, the GiB to move and the donors")
        if fields:
            self._compute = self._device(fields[0], storage=False)
        if self._entries:
            return
        match = _VALUE.fullmatch(fields[1])
        if not match or (match[2] and match[3] != "g"):
            raise self._refuse(fields[1], "the GiB to move must be a number of zero or more")
        self._moved = float(match[1]) * _GIB
        self._donors = list(dict.fromkeys(self._device(name) for name in fields[2].split(",")))
        if self._compute in self._donors and self._moved:
            self._donors.remove(self._compute)
            reason = "it is also the compute device. Name another donor"
            self._notes.append(Diagnostic("donor_idle", {"device": self._compute, "reason": reason}))

    def _check_entries(self) -> None:
        amounts = [entry for entry in self._entries if entry.mode != "star"]
        stars = [entry for entry in self._entries if entry.mode == "star"]
        self._mode = next((entry.mode for entry in amounts if entry.amount), amounts[0].mode if amounts else "bytes")
        self._star = stars[-1].device if stars else None
        if len(stars) > 1:
            self._notes.append(self._suspect(stars[0].text, f"only the last '*' counts, which is {self._star}"))
        named = set()
        for entry in self._entries:
            if entry.device in named:
                raise self._refuse(entry.text, f"{entry.device} is named twice")
            named.add(entry.device)
            if entry.mode not in (self._mode, "star") and entry.amount:
                raise self._refuse(entry.text, "sizes, percentages and fractions cannot be mixed")
            if entry.mode == "fraction" and entry.amount > 1:
                raise self._refuse(entry.text, "a bare number is a fraction of the device, up to 1; add 'gb' or '%'")
        if self._mode == "ratio" and not stars:
            if not any(entry.amount for entry in amounts):
                raise self._refuse(amounts[0].text, "the percentages sum to zero")
            if len(amounts) == 1 and amounts[0].amount != 100:
                raise self._refuse(amounts[0].text, "one percentage alone leaves the rest open; add 'cpu,*'")

    def resolve(self, host: Host) -> Allocation:
        return Allocation(self.text, self._first_card or next(iter(host.cards), None))

    def device_names(self) -> list[str]:
        return [self._compute, *self._donors, *(entry.device for entry in self._entries)]

    def _quotas(self, total: int, machine: Machine) -> tuple[dict[str, float], list[Diagnostic]]:
        """Return the bytes for each device, and any notes. What no device is given stays on the one that computes."""
        entries = [entry for entry in self._entries if entry.mode != "star"]
        rest = self._star
        left = float(total)
        if not self._entries:
            wanted = {name: float(machine[name].memory) for name in self._donors}
            left = min(left, self._moved)
        elif self._mode == "bytes":
            wanted = {entry.device: entry.amount for entry in entries}
            rest = rest or CPU
        elif self._mode == "ratio":
            whole = sum(entry.amount for entry in entries)
            wanted = {entry.device: total * entry.amount / (max(whole, 100) if rest else whole) for entry in entries}
        else:
            entries.sort(key=lambda entry: (entry.device == DISK, entry.device == CPU, entry.device))
            wanted = {entry.device: entry.amount * machine[entry.device].memory for entry in entries}
        quotas = {}
        for name, nbytes in wanted.items():
            quotas[name] = min(nbytes, left)
            left -= quotas[name]
        if rest:
            quotas[rest] = quotas.get(rest, 0) + left
        elif left >= 1 and wanted:
            reason = (
                f"{readable(left)} are given no place, and stay on {self._compute}. Raise an amount, or add 'cpu,*'"
            )
            return quotas, [self._suspect(self.text, reason)]
        return quotas, []

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        quotas, notes = self._quotas(spec.nbytes, machine)
        stores = {name: round(nbytes) for name, nbytes in quotas.items() if name != self._compute and nbytes >= 1}
        compute = inherit(spec, {"": self._compute})
        homes: dict[str, str] = {}
        loads = loads_of(0, compute, hook_points_of(spec, compute, spec.blocks)) if stores else []
        for load in loads:
            moved = sum(stores.values())
            everything = load.blocks + load.others
            tries = (PortionFinder(groups, 0).free(0, moved) for groups in (load.blocks, everything))
            portions = next((found for found in tries if found is not None), everything)
            for name, quota in stores.items():
                last = name == next(reversed(stores)) and (self._mode != "fraction" or name == self._star)
                taken, portions = take(portions, spec.nbytes if last else quota, lambda u: u.streamed_bytes, whole=True)
                homes.update({unit.path: name for unit in taken})
        asked = [*(self._donors if self._moved else ()), *(entry.device for entry in self._entries if entry.amount)]
        reason = "the devices before it take all that is moved, or no layer fits its amount"
        idle = [name for name in asked if name not in (self._compute, CPU, DISK, *homes.values())]
        notes += [Diagnostic("donor_idle", {"device": name, "reason": reason}) for name in idle]
        return Placement(table_of(spec, compute, homes, spec.blocks), notes=(*self._notes, *notes))


def chain_shares(chain: Sequence[Any]) -> dict[str, float]:
    """Return each device's share in a device chain. One that is listed twice gets the sum."""
    if not 0 < len(chain) <= values.MAX_DEVICES:
        raise HookParallelError(f"A device chain needs 1 to {values.MAX_DEVICES} entries. Add a device to it.")
    summed: dict[str, float] = {}
    for index, entry in enumerate(chain):
        percentage: Any = entry.get("percentage") if isinstance(entry, Mapping) and "device" in entry else None
        if not isinstance(percentage, numbers.Real) or not 0 <= percentage <= 1e9:  # type: ignore[operator]
            raise HookParallelError(
                f"Entry {index} of the device chain is {quoted(entry)}. "
                "Write it like {'device': 'cuda:0', 'percentage': 60}, with a percentage of zero or more."
            )
        name = values.device_name(entry["device"])
        summed[name] = summed.get(name, 0.0) + float(percentage)
    return {name: share for name, share in values.shares(summed).items() if share}


class Chain(Strategy):
    """A pipeline at batch 1. Above that, a batch split if every device can hold the model, or else micro-batches."""

    def __init__(self, chain: Sequence[Any], *, per_row: Sequence[str] | None = None, adapt: bool = False) -> None:
        self.shares = chain_shares(chain)
        self.batch = 1
        self._split = Replicate(self.shares, per_row=per_row, adapt=adapt)

    def for_calls(self, batch: int) -> Chain:
        changed = copy.copy(self)
        changed.batch = batch
        return changed

    @property
    def needs_speeds(self) -> bool:  # type: ignore[override]
        return self.batch > 1

    def device_names(self) -> list[str]:
        return list(self.shares)

    def build_plan(self, spec: ModelSpec, machine: Machine) -> Placement:
        if self.batch == 1 or len(self.shares) == 1:
            return Pipeline(self.shares).build_plan(spec, machine)
        room = machine.bytes_of(dict.fromkeys(self.shares, values.ALL))
        if all(nbytes >= spec.nbytes for nbytes in room.values()):
            return self._split.build_plan(spec, machine)
        count = min(2 * len(self.shares), values.MAX_MICRO_BATCHES) if self.batch > 2 else 2
        try:
            return Pipeline(self.shares, micro_batches=count, per_row=self._split.per_row).build_plan(spec, machine)
        except DoesNotFit as error:
            note = Diagnostic("batch_not_split", {"reason": str(error).partition(". ")[0]})
            return with_notes(self.for_calls(1).build_plan(spec, machine), [note])
