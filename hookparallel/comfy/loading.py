"""What ComfyUI's own ``load`` would do to a model, apart from moving it to one card."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

import torch
from torch import nn

from ..devices import backend
from ..devices.transfer import TransferEngine
from ..engine.planner import Planner
from ..errors import DoesNotFit, summary
from ..events import Events
from ..memory.manager import MANAGER
from ..model import formats
from ..model.index import TensorIndex
from ..placement.layout import Layout
from ..placement.machine import Machine
from ..placement.rows import resolve
from ..placement.strategies.auto import Auto
from ..placement.strategies.base import Strategy
from ..placement.values import CPU, DISK

_PREFIX = "diffusion_model"


def network_of(model: nn.Module) -> nn.Module:
    """The module that is placed: a model's denoiser, or a text encoder as a whole."""
    network = model._modules.get(_PREFIX)
    return model if network is None else network


def network_patches(patcher: Any) -> dict[str, int]:
    """The identities of the object patches and weight wrappers that reach the placed module."""
    whole = network_of(patcher.model) is patcher.model
    found = {key: id(new) for key, new in patcher.object_patches.items() if whole or key.startswith(_PREFIX)}
    return found | {f"{key}()": hash((*map(id, new),)) for key, new in patcher.weight_wrapper_patches.items()}


@dataclasses.dataclass
class Estimate:
    """The placement on cards that ComfyUI has emptied. Its free memory is asked for before the real one is planned."""

    footprint: Counter[str]
    stores: dict[str, str]  # by module path

    @staticmethod
    def of(network: nn.Module, strategy: Strategy) -> Estimate:
        tensor_index = TensorIndex(network)
        spec = tensor_index.spec(lambda region: False)
        machine = Planner.without_a_model(Events()).look_at_machine(strategy, tensor_index, {}, None)
        strategies = [strategy]
        if isinstance(strategy, Auto):
            # It plans again for the calls that come, which have one row or, with a negative prompt, two.
            strategies = [
                strategy.for_calls(dataclasses.replace(strategy.workload, batch=n)) for n in {1, strategy.batch or 2}
            ]
        emptied = {name: dataclasses.replace(found, free=found.memory) for name, found in machine.devices.items()}
        try:
            placements = [each.build_plan(spec, Machine(emptied)) for each in strategies]
        except DoesNotFit:
            return Estimate(Counter({name: min(spec.nbytes, machine[name].memory) for name in machine.cards}), {})
        footprint: Counter[str] = Counter()
        for placement in placements:
            footprint |= Layout(spec, placement).footprint
        if isinstance(strategy, Auto):
            return Estimate(footprint, {})
        return Estimate(footprint, {path: store for path, (_, store) in resolve(spec, placements[0].rows).items()})


def free_other_cards(estimate: Estimate, load_device: torch.device, events: Events) -> None:
    """ComfyUI makes room on the load device by itself, and knows nothing of the others."""
    import comfy.model_management as management

    for name, nbytes in estimate.footprint.items():
        if name not in (CPU, DISK) and (device := torch.device(name)) != load_device:
            try:
                management.free_memory(nbytes + management.minimum_inference_memory(), device)
            except Exception as error:
                if any(loaded.device == device for loaded in management.current_loaded_models):
                    events.emit("probe_failed", what=f"what ComfyUI can free on {name}", reason=summary(error))


def bake_patches(patcher: Any, estimate: Estimate, events: Events) -> None:
    """Each LoRA is merged on the load device, one weight at a time, which then goes on to where it will rest."""
    transfers, model = TransferEngine(events, MANAGER.measurements().links), patcher.model
    if patcher.patches:
        cards = {patcher.load_device, *(torch.device(name) for name in estimate.footprint if name != DISK)}
        transfers.verify(cards, estimate.footprint.total())
    for key in patcher.patches:
        patcher.patch_weight_to_device(key, device_to=patcher.load_device)
        owner, _, name = key.rpartition(".")
        path = owner if network_of(model) is model else owner.removeprefix(_PREFIX).lstrip(".")
        store = estimate.stores.get(path, CPU)
        parameters = model.get_submodule(owner)._parameters
        if parameters.get(name) is not None:
            try:
                parameters[name] = _on(
                    parameters[name], backend.CPU if store == DISK else torch.device(store), transfers
                )
            except torch.OutOfMemoryError:
                parameters[name] = _on(parameters[name], backend.CPU, transfers)  # the real plan will say what fits


def _on(weight: Any, device: torch.device, transfers: TransferEngine) -> Any:
    return weight if weight.device == device else formats.copied_to(weight, device, transfers)


def prepare_layers(patcher: Any, device: torch.device) -> None:
    import comfy.model_patcher

    model = patcher.model
    for path, module in model.named_modules():
        if not hasattr(module, "comfy_cast_weights"):
            continue
        module.comfy_patched_weights = True  # or ComfyUI would patch the layer again when it saves the model
        comfy.model_patcher.wipe_lowvram_weight(module)
        module.comfy_force_cast_weights = patcher.force_cast_weights
        if patcher.force_cast_weights:
            module.prev_comfy_cast_weights, module.comfy_cast_weights = module.comfy_cast_weights, True
        for name in ("weight", "bias"):
            if wrappers := patcher.weight_wrapper_patches.get(f"{path}.{name}"):
                setattr(module, f"{name}_function", list(wrappers))  # the default list belongs to the class
    if network_of(model) is not model:
        for name, child in model.named_children():
            if name != _PREFIX:
                child.to(device)
        model._apply(lambda tensor: tensor.to(device), recurse=False)


def mode_of_the_weights(patcher: Any) -> torch.inference_mode:
    """ComfyUI wraps each weight anew when it unloads. In the other mode, that copies a quantized one or fails."""
    weights = [*patcher.model.parameters(), *(backup.weight for backup in patcher.backup.values())]
    quantized = [weight.is_inference() for weight in weights if not formats.is_plain(weight)]
    return torch.inference_mode(all(quantized) if quantized else torch.is_inference_mode_enabled())


def reset_layers(model: nn.Module) -> None:
    import comfy.model_patcher

    for module in model.modules():
        if hasattr(module, "comfy_cast_weights"):
            comfy.model_patcher.wipe_lowvram_weight(module)
