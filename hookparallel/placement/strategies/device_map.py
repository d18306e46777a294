"""accelerate's device maps."""

from __future__ import annotations

from collections.abc import Mapping

from ...errors import HookParallelError, quoted
from ..values import CPU, DISK, device_name
from .base import Host, Strategy
from .rules import Rules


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
    def __init__(self, device_map: dict[str, object], main_device: object) -> None:
        self._map, self._main = device_map, main_device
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
