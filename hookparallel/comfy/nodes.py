"""The node pack: thin nodes over ``place``."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from ..devices import backend
from ..errors import HookParallelError
from ..placement.strategies.auto import Auto
from ..placement.strategies.other_tools import Allocation, Chain, chain_shares
from ..placement.strategies.pipeline import Offload, Pipeline
from ..placement.strategies.replicate import Replicate, SequenceParallel
from ..placement.values import ALL, CPU, DISK
from . import host, runs
from .placing import all_placed, patcher_of, placement_of, why_unseen
from .placing import place_for_node as place
from .remedies import FOR_NODES, advising

Inputs = dict[str, dict[str, Any]]

_MODE_HELP = {
    "automatic": "measures your cards and picks for you. Start here.",
    "pipeline": "for a model that fits two cards together but not one. The cards take turns, so it is no faster.",
    "offload": "for one fast card that is too small. The rest of the model streams in from RAM or other cards.",
    "batch split": "for cfg above 1, or several images. Each card computes some, so two like cards take half the time.",
    "token split": "for one image or video. Each card computes a part. It needs fast slots and a transformer.",
    "interleaved": "for cfg above 1 on small or unlike cards, or slow slots. They add both their memory and speed.",
}

_MODES = list(_MODE_HELP)

_CHAIN_HELP = "Which devices to use and their shares, from a Device List or Device node. The first one leads."

_EXPERT_HELP = (
    "Optional. It replaces the amount and the donor. cuda:0,2.5gb;cpu,* keeps 2.5 GiB on cuda:0 and the rest in RAM. "
    "cuda:0,25%;cpu,75% goes by shares. A part like #cuda:1;4.0;cpu names the device that computes, the GiB to "
    "move and the donor."
)


_SEARCH = ["multi gpu", "multigpu", "vram", "gpu"]


def devices() -> list[str]:
    return [*backend.accelerators(), CPU]


def described(kind: object, tooltip: str, **options: object) -> tuple[object, dict[str, object]]:
    return kind, {"tooltip": tooltip, **options}


def amount_input(default: float = 4.0) -> object:
    return described("FLOAT", "GiB of weights to move to the donor.", default=default, min=0.0, max=128.0, step=0.1)


def eject_input(default: bool) -> object:
    return described("BOOLEAN", "Unload all other models first.", default=default)


def expert_input() -> object:
    return described("STRING", _EXPERT_HELP, default="")


def _percentage(default: float, least: float = 0.0) -> tuple[object, dict[str, object]]:
    return described(
        "FLOAT", "This device's share. Shares are divided by their sum.", default=default, min=least, max=100.0
    )


def _link(device: str, percentage: float) -> dict[str, object]:
    return {"device": device, "percentage": float(percentage), "weight": percentage / 100}


def _memory_inputs() -> dict[str, Any]:
    reserve = "GiB to leave free on each card, beyond what ComfyUI leaves."
    pin = "Pin the RAM that weights stream from, within ComfyUI's own budget. Off, streaming is slower."
    return {
        "reserve_gb": described("FLOAT", reserve, default=0.0, min=0.0, max=128.0, step=0.1),
        "pin_memory": described("BOOLEAN", pin, default=True),
    }


def _strategy(mode: str, chain: list[Any] | None, lead: str) -> object:
    """Return a mode's strategy. Without a chain, the model's load device leads, which Select Device may have set."""
    cards = sorted(backend.accelerators(), key=lambda card: card != lead) or [CPU]
    shares = (
        chain_shares(chain)
        if chain is not None
        else {name: float(backend.memory(backend.require(name))[1]) for name in cards}
    )
    budgets = {**dict.fromkeys(shares, ALL), CPU: ALL}
    if mode == "automatic":
        return Auto(budgets)
    if mode == "offload":
        return Offload(next(iter(shares)), budgets)
    if mode == "pipeline":
        return Pipeline(shares, budgets=budgets)
    shares = shares if chain else dict.fromkeys(shares, 1.0)
    if mode == "batch split":
        return Replicate(shares, budgets=budgets, adapt=not chain)
    if mode == "interleaved":
        return Pipeline(shares, budgets=budgets, micro_batches=max(2, len(shares)))
    if mode == "token split":
        return SequenceParallel(shares, budgets=budgets)
    raise HookParallelError(f"There is no mode {mode!r}. Choose one of {', '.join(_MODES)}.")


def allocation(compute: str, amount: float, donor: str, expert: str) -> Allocation:
    """Return a Donor node's allocation. An expert string is parsed as it was typed, so that an error quotes that."""
    gibibytes = f"{amount:.12f}".rstrip("0").rstrip(".")
    with advising(FOR_NODES):
        return Allocation(expert if expert.strip() else f"#{compute};{gibibytes};{donor}", compute)


def purge(models: bool, cache: bool) -> None:
    if models:
        host.management().unload_all_models()
    if cache:
        host.management().soft_empty_cache()


class ChecksDevices:
    """A mixin for the nodes that have a device among their inputs."""

    @classmethod
    def VALIDATE_INPUTS(
        cls, device: Any = None, device_id: Any = None, compute_device: Any = None, donor_device: Any = None
    ) -> bool | str:
        """Check the devices in place of ComfyUI, whose check of these lists does not say why a card is missing."""
        named = [each for each in (device, device_id, compute_device, donor_device) if each not in (None, _MODES[0])]
        return why_unseen(named) or True


class _Node:
    CATEGORY = "hookparallel"
    FUNCTION = "run"
    SEARCH_ALIASES: ClassVar[list[str]] = _SEARCH


class _ForModel(_Node):
    """A node that places its input named ``SUBJECT``, and returns the placed clone."""

    RETURN_TYPES: ClassVar[tuple[str, ...]] = ("MODEL",)
    SUBJECT = "model"

    @classmethod
    def _subject(cls) -> dict[str, Any]:
        loras = " LoRAs may come before or after this node." * (cls.SUBJECT in ("model", "clip"))
        return {cls.SUBJECT: described(cls.RETURN_TYPES[0], f"From a loader.{loras}")}

    def _placed(self, given: dict[str, Any], placement: object) -> tuple[Any]:
        reserve = int(given.get("reserve_gb", 0) * (1 << 30))
        pin = given.get("pin_memory", True)
        return (place(given[self.SUBJECT], placement, reserve=reserve, pin=pin),)


class Place(_ForModel):
    DESCRIPTION = "Runs the model across your cards and RAM. Put it after the loader; the defaults work."
    SEARCH_ALIASES: ClassVar[list[str]] = [*_SEARCH, "offload", "split", "parallel", "low vram", "distorch"]
    MODES: ClassVar[list[str]] = _MODES

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                **cls._subject(),
                "mode": described(
                    cls.MODES, "\n".join(f"{mode}: {_MODE_HELP[mode]}" for mode in cls.MODES), default=_MODES[0]
                ),
            },
            "optional": {
                "device_chain": described("DEVICE_CHAIN", f"{_CHAIN_HELP} Without it, every card is used."),
                **_memory_inputs(),
            },
        }

    def run(self, mode: str = _MODES[0], device_chain: list[Any] | None = None, **given: Any) -> tuple[Any]:
        return self._placed(given, _strategy(mode, device_chain, str(patcher_of(given[self.SUBJECT]).load_device)))


class PlaceClip(Place):
    DESCRIPTION = "Runs a text encoder across your cards and RAM."
    RETURN_TYPES = ("CLIP",)
    SUBJECT = "clip"
    MODES = _MODES[:3]


class PlaceVae(ChecksDevices, _ForModel):
    DESCRIPTION = "Runs a VAE on a card of its own, so that decoding takes no room from the model."
    RETURN_TYPES = ("VAE",)
    SUBJECT = "vae"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        device = described(
            [_MODES[0], *devices()], "automatic picks a second card if one is large enough.", default=_MODES[0]
        )
        return {"required": {**cls._subject(), "device": device}, "optional": _memory_inputs()}

    def run(self, device: str = _MODES[0], **given: Any) -> tuple[Any]:
        return self._placed(given, "auto" if device == _MODES[0] else Offload(device, {device: ALL, CPU: ALL}))


class PlaceControlNet(PlaceVae):
    DESCRIPTION = "Runs a ControlNet on a card of its own."
    RETURN_TYPES = ("CONTROL_NET",)
    SUBJECT = "control_net"


class Donor(ChecksDevices, _ForModel):
    DESCRIPTION = (
        "Frees room on the card that computes, by resting part of the model on another card or in RAM. That part "
        "streams in ahead of its use. The inputs are those of DisTorch2."
    )
    SEARCH_ALIASES: ClassVar[list[str]] = [*_SEARCH, "distorch", "offload", "virtual vram", "block swap"]

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                **cls._subject(),
                "compute_device": described(devices(), "The device that computes."),
                "virtual_vram_gb": amount_input(),
                "donor_device": described(
                    [*devices(), DISK], "Where those weights rest. disk leaves them in their file.", default=CPU
                ),
            },
            "optional": {"expert_mode_allocations": expert_input(), "eject_models": eject_input(False)},
        }

    def run(
        self,
        compute_device: str,
        virtual_vram_gb: float,
        donor_device: str,
        expert_mode_allocations: str = "",
        eject_models: bool = False,
        **given: Any,
    ) -> tuple[Any]:
        purge(eject_models, False)
        return self._placed(given, allocation(compute_device, virtual_vram_gb, donor_device, expert_mode_allocations))


class DonorClip(Donor):
    RETURN_TYPES = ("CLIP",)
    SUBJECT = "clip"


class ApplyChain(_ForModel):
    DESCRIPTION = "ParallelAnything's behaviour: a pipeline at batch 1, and a batch split above it where memory allows."
    SEARCH_ALIASES: ClassVar[list[str]] = [*_SEARCH, "parallel anything", "split"]

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {**cls._subject(), "device_chain": described("DEVICE_CHAIN", _CHAIN_HELP)},
            "optional": {
                "workload_split": described(
                    "BOOLEAN", "Split batches. Off, the chain is always a pipeline.", default=True
                ),
                "auto_vram_balance": described(
                    "BOOLEAN", "Let shares follow measured speed and free memory.", default=True
                ),
                "purge_cache": described("BOOLEAN", "Empty torch's cache first.", default=True),
                "purge_models": eject_input(False),
            },
        }

    def run(
        self,
        device_chain: list[Any],
        workload_split: bool = True,
        auto_vram_balance: bool = True,
        purge_cache: bool = True,
        purge_models: bool = False,
        **given: Any,
    ) -> tuple[Any]:
        purge(purge_models, purge_cache)
        strategy = (
            Chain(device_chain, adapt=auto_vram_balance) if workload_split else Pipeline(chain_shares(device_chain))
        )
        return self._placed(given, strategy)


class Device(ChecksDevices, _Node):
    DESCRIPTION = "Adds one device to a chain."
    RETURN_TYPES = ("DEVICE_CHAIN",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {"device_id": described(devices(), "The device."), "percentage": _percentage(50.0, 1.0)},
            "optional": {"previous_devices": described("DEVICE_CHAIN", "The chain so far.")},
        }

    def run(self, device_id: str, percentage: float, previous_devices: list[Any] | None = None) -> tuple[list[Any]]:
        return ([*(previous_devices or ()), _link(device_id, percentage)],)


class DeviceList(_Node):
    DESCRIPTION = "A chain of up to four devices. One with a share of 0 is left out."
    RETURN_TYPES = ("DEVICE_CHAIN",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        names = devices()
        inputs: Inputs = {"required": {}, "optional": {}}
        for slot in range(1, 5):
            group = inputs["required" if slot < 3 else "optional"]
            group[f"device_{slot}"] = described(names, f"Device {slot}.", default=names[min(slot, len(names)) - 1])
            group[f"pct_{slot}"] = _percentage(50.0 if slot < 3 else 0.0)
        return inputs

    @classmethod
    def VALIDATE_INPUTS(
        cls, device_1: Any = None, device_2: Any = None, device_3: Any = None, device_4: Any = None
    ) -> bool:
        """Accept any device. One that is left out need not exist, and the others are checked when a model is placed."""
        return True

    def run(self, **given: Any) -> tuple[list[Any]]:
        chain = [
            _link(given[f"device_{slot}"], given[f"pct_{slot}"]) for slot in range(1, 5) if given.get(f"pct_{slot}")
        ]
        if not chain:
            raise HookParallelError("Every share in the Device List is 0. Raise pct_1 or another, for a device to use.")
        return (chain,)


class ShowReport(_Node):
    DESCRIPTION = (
        "Shows what each card held and how busy it was in this run, for every placed model, with any warnings."
    )
    SEARCH_ALIASES: ClassVar[list[str]] = [*_SEARCH, "usage", "monitor"]
    RETURN_TYPES = ("STRING",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        after = "The sampler's latent, so that this runs after sampling; or the image, to cover the VAE too."
        return {
            "required": {"model": described("MODEL", "The placed model."), "after": described("LATENT,IMAGE", after)}
        }

    @classmethod
    def IS_CHANGED(cls, **given: Any) -> float:
        """Tell ComfyUI never to cache this node, since it speaks of each run."""
        return math.nan

    def run(self, model: Any, after: Any) -> dict[str, Any]:
        picture = runs.picture(placement_of(model), all_placed(), host.current_run())
        text = runs.as_text(picture)
        return {"ui": {"text": [text], "picture": [picture]}, "result": (text,)}


_NODES = {
    "HookParallelPlace": (Place, "Place Model"),
    "HookParallelPlaceCLIP": (PlaceClip, "Place Text Encoder"),
    "HookParallelPlaceVAE": (PlaceVae, "Place VAE"),
    "HookParallelPlaceControlNet": (PlaceControlNet, "Place ControlNet"),
    "HookParallelDonor": (Donor, "Donor"),
    "HookParallelDonorCLIP": (DonorClip, "Donor for Text Encoder"),
    "HookParallelChain": (ApplyChain, "Apply Device Chain"),
    "HookParallelDevice": (Device, "Device"),
    "HookParallelDeviceList": (DeviceList, "Device List"),
    "HookParallelReport": (ShowReport, "Report"),
}

NODE_CLASS_MAPPINGS = {key: node for key, (node, _) in _NODES.items()}
NODE_DISPLAY_NAME_MAPPINGS = {key: f"{name} (hookparallel)" for key, (_, name) in _NODES.items()}
