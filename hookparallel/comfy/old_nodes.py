"""The nodes of ComfyUI-MultiGPU and ParallelAnything under their own names, so that saved workflows open and run.

A saved workflow lists its widgets' values by position, so the inputs here must keep the order that those packs have.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from ..devices import backend
from ..placement.strategies.pipeline import Offload
from ..placement.values import ALL, CPU
from . import nodes
from .nodes import Inputs, amount_input, described, eject_input, expert_input
from .placing import patcher_of, place_for_node

_STOCK = (
    "UNETLoader", "VAELoader", "CLIPLoader", "DualCLIPLoader", "TripleCLIPLoader", "QuadrupleCLIPLoader",
    "CLIPVisionLoader", "CheckpointLoaderSimple", "ControlNetLoader", "DiffControlNetLoader", "DiffusersLoader",
)  # fmt: skip
_GGUF = {
    **dict.fromkeys(["UnetLoaderGGUF", "UnetLoaderGGUFAdvanced"], ("MODEL",)),
    **dict.fromkeys([f"{count}CLIPLoaderGGUF" for count in ("", "Dual", "Triple", "Quadruple")], ("CLIP",)),
}


def _device(tooltip: str, default: str | None = None) -> Any:
    return described(nodes.devices(), tooltip, default=default or nodes.devices()[0])


def _placed(loaded: Any, device: str, request: object = None) -> Any:
    """Place a model, and like these packs make ``device`` its load device. With no request, skip one that has it."""
    if loaded is None or (request is None and str(getattr(patcher_of(loaded), "load_device", None)) == device):
        return loaded
    placed = place_for_node(loaded, request or (CPU if device == CPU else Offload(device, {device: ALL, CPU: ALL})))
    if placed is patcher_of(placed) and hasattr(placed, "unload"):
        placed.load_device = torch.device(device)
    return placed


def _with_donor(loaded: Any, device: str, amount: float, donor: str, expert: str) -> Any:
    has_donor = expert.strip() or (amount > 0 and (device, donor) != (CPU, CPU))
    return _placed(loaded, device, nodes.allocation(device, amount, donor, expert) if has_donor else None)


class _LoaderNode(nodes.ChecksDevices):
    """A ``<loader>MultiGPU`` node. It looks the loader up at each use, since that one's pack may be loaded later."""

    CATEGORY = "hookparallel/older packs"
    FUNCTION = "run"
    DEPRECATED = True
    DESCRIPTION = "Stands in for a node of ComfyUI-MultiGPU: loads as the stock loader does, and places the result."
    LOADER: ClassVar[str]
    RETURN_TYPES: ClassVar[tuple[str, ...]]

    @classmethod
    def _loader(cls) -> Any:
        import nodes as registry

        return registry.NODE_CLASS_MAPPINGS[cls.LOADER]

    @classmethod
    def _own_inputs(cls) -> dict[str, Any]:
        return {"device": _device("The device that computes.")}

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        stock = cls._loader().INPUT_TYPES()
        return {"required": dict(stock["required"]), "optional": {**stock.get("optional", {}), **cls._own_inputs()}}

    def run(self, **given: Any) -> tuple[Any, ...]:
        own = {name: given.pop(name, spec[1]["default"]) for name, spec in self._own_inputs().items()}
        nodes.purge(own.get("eject_models", False), False)
        loader = self._loader()()
        loaded = getattr(loader, loader.FUNCTION)(**given)
        return self._place(getattr(loaded, "result", loaded), own)

    def _place(self, loaded: tuple[Any, ...], own: dict[str, Any]) -> tuple[Any, ...]:
        device = own.get("compute_device") or own["device"]
        # Of a checkpoint, the VAE follows the model, and the text encoder stays where ComfyUI puts it.
        rest = [
            each if kind == "CLIP" else _placed(each, device) for kind, each in zip(self.RETURN_TYPES[1:], loaded[1:])
        ]
        return self._place_first(loaded[0], device, own), *rest

    def _place_first(self, loaded: Any, device: str, own: dict[str, Any]) -> Any:
        if "virtual_vram_gb" not in own:
            return _placed(loaded, device)
        cards = [card for card in backend.accelerators() if card != device and own.get("use_other_vram")]
        donor = own.get("donor_device") or ",".join([*cards, CPU])
        return _with_donor(loaded, device, own["virtual_vram_gb"], donor, own["expert_mode_allocations"])


class _DisTorch2(_LoaderNode):
    """A ``<loader>DisTorch2MultiGPU`` node, which names a donor."""

    @classmethod
    def _own_inputs(cls) -> dict[str, Any]:
        is_encoder = "CLIP" in cls.LOADER
        return {
            "device" if is_encoder else "compute_device": _device("The device that computes."),
            "virtual_vram_gb": amount_input(),
            "donor_device": _device("Where those weights rest.", CPU),
            "expert_mode_allocations": expert_input(),
            "eject_models": eject_input(not is_encoder),
        }


class _DisTorch1(_LoaderNode):
    """A ``<loader>DisTorchMultiGPU`` node, whose donors are RAM and, if asked, the other cards."""

    @classmethod
    def _own_inputs(cls) -> dict[str, Any]:
        return {
            "device": _device("The device that computes."),
            "virtual_vram_gb": amount_input(),
            "use_other_vram": described("BOOLEAN", "Fill the other cards before RAM.", default=False),
            "expert_mode_allocations": expert_input(),
        }


class _CheckpointNode(_LoaderNode):
    """A checkpoint loader with a device each for the denoiser, the text encoder and the VAE."""

    LOADER = "CheckpointLoaderSimple"
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")

    @classmethod
    def _own_inputs(cls) -> dict[str, Any]:
        return {f"{part}_device": _device(f"Where the {part} computes.") for part in ("unet", "clip", "vae")}

    def _place(self, loaded: tuple[Any, ...], own: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(map(_placed, loaded, own.values()))


class _CheckpointDisTorch2(_CheckpointNode):
    """A checkpoint loader that also has donors for the denoiser and the text encoder."""

    @classmethod
    def _own_inputs(cls) -> dict[str, Any]:
        inputs = {}
        for part, device, amount in (("unet", None, 4.0), ("clip", CPU, 2.0)):
            inputs[f"{part}_compute_device"] = _device(f"Where the {part} computes.", device)
            inputs[f"{part}_virtual_vram_gb"] = amount_input(amount)
            inputs[f"{part}_donor_device"] = _device("Where those weights rest.", CPU)
        return {
            **inputs,
            "vae_device": _device("Where the VAE computes."),
            "unet_expert_mode_allocations": expert_input(),
            "clip_expert_mode_allocations": expert_input(),
            "high_precision_loras": described(
                "BOOLEAN", "No effect: LoRAs are merged as ComfyUI does it.", default=True
            ),
            "eject_models": eject_input(True),
        }

    def _place(self, loaded: tuple[Any, ...], own: dict[str, Any]) -> tuple[Any, ...]:
        fields = "compute_device", "virtual_vram_gb", "donor_device", "expert_mode_allocations"
        spread = [
            _with_donor(each, *(own[f"{part}_{name}"] for name in fields))
            for part, each in zip(("unet", "clip"), loaded)
        ]
        return *spread, _placed(loaded[2], own["vae_device"])


class _DeviceSelector(nodes.ChecksDevices):
    CATEGORY = _LoaderNode.CATEGORY
    FUNCTION = "run"
    DEPRECATED = True
    DESCRIPTION = "Stands in for a node of ComfyUI-MultiGPU: one device, for the inputs of several loaders."
    RETURN_TYPES = ("*",)
    RETURN_NAMES = ("device",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {"required": {"device": _device("The device.")}}

    def run(self, device: str) -> tuple[str]:
        return (device,)


def _has_gguf_pack(registered: Mapping[str, Any]) -> bool:
    import folder_paths

    folders = [name.lower() for path in folder_paths.get_folder_paths("custom_nodes") for name in os.listdir(path)]
    return "UnetLoaderGGUF" in registered or any(
        name.startswith("comfyui-gguf") and not name.endswith(".disabled") for name in folders
    )


def classes(registered: Mapping[str, Any]) -> dict[str, type]:
    """Return the older packs' node classes by name, for the loaders that this ComfyUI has."""
    outputs = {name: tuple(registered[name].RETURN_TYPES) for name in _STOCK if name in registered}
    outputs |= _GGUF if _has_gguf_pack(registered) else {}
    found: dict[str, type] = {}
    for loader, kinds in outputs.items():
        variants = {"": _LoaderNode, "DisTorch2": _DisTorch2, **({"DisTorch": _DisTorch1} if loader in _GGUF else {})}
        for variant, base in variants.items():
            name = f"{loader}{variant}MultiGPU"
            found[name] = type(name, (base,), {"LOADER": loader, "RETURN_TYPES": kinds})
    chains = {
        "ParallelAnything": nodes.ApplyChain,
        "ParallelDevice": nodes.Device,
        "ParallelDeviceList": nodes.DeviceList,
    }
    for name, node in chains.items():
        found[name] = type(name, (node,), {"CATEGORY": _LoaderNode.CATEGORY, "DEPRECATED": True, "SEARCH_ALIASES": []})
    return found | {
        "CheckpointLoaderAdvancedMultiGPU": _CheckpointNode,
        "CheckpointLoaderAdvancedDisTorch2MultiGPU": _CheckpointDisTorch2,
        "DeviceSelectorMultiGPU": _DeviceSelector,
    }
