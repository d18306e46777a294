"""Weights that are mapped read-only from their file, as under dynamic VRAM."""

import gc
import types

import psutil
import pytest
import torch

import hookparallel as hp
from hookparallel.comfy import nodes, place, report
from tests.comfy_host import families, to_scale
from tests.comfy_host.boot import needs_comfyui
from tests.comfy_host.families import sample, with_lora
from tests.comfy_host.placements import assert_really_placed, placed
from tests.comfy_host.to_scale import GB
from tests.support.rig import A, B, assert_same, places, vgpu

pytestmark = [needs_comfyui, pytest.mark.virtual, pytest.mark.usefixtures("comfy")]


@pytest.fixture
def models(comfy, tmp_path):
    """The same file through the plain loader and through the dynamic one."""
    path = families.flux_file(tmp_path / "flux.safetensors")
    plain = families.loaded(path)
    with to_scale.dynamic_vram():
        dynamic = families.loaded(path)
        assert type(dynamic) is comfy.model_patcher.ModelPatcherDynamic
        yield plain, dynamic
        comfy.model_management.unload_all_models()


def addresses(patcher):
    return {name: weight.data_ptr() for name, weight in patcher.model.diffusion_model.named_parameters()}


@pytest.mark.parametrize("was_loaded", [False, True])
def test_one_model_leaves_dynamic_vram_and_returns_to_its_mapping(comfy, models, was_loaded, events):
    plain, dynamic = models
    if was_loaded:
        dynamic.model.diffusion_model.img_in._v = object()
    patcher = placed(with_lora(dynamic), "pipeline", on_event=events)
    mapped = addresses(patcher)
    assert (mapped == addresses(dynamic)) != was_loaded and events.named("dynamic_vram_left")
    assert not patcher.is_dynamic() and not hasattr(patcher.model, "dynamic_vbars")
    assert not any(weight.untyped_storage().resizable() for weight in patcher.model.diffusion_model.parameters())
    expected = sample(with_lora(plain))
    for _ in range(3):
        assert_same(sample(patcher), expected)
        assert_really_placed(patcher, "pipeline")
        comfy.model_management.free_memory(
            1e30,
            torch.device(A),
            [each for each in comfy.model_management.current_loaded_models if each.model is not patcher],
        )
        assert addresses(patcher) == mapped
    gc.collect()
    assert places(dynamic.model) == {"cpu"} and hp.installation_of(dynamic.model.diffusion_model) is None


@pytest.mark.parametrize("how", ["automatic", "offload", "batch split", "expert string", "donor"])
def test_a_model_larger_than_free_ram_stays_mapped(comfy, models, how, monkeypatch):
    plain, dynamic = models
    expected, size = sample(plain), plain.model_size()
    comfy.model_management.unload_all_models()
    ram = types.SimpleNamespace(available=size // 3, total=size * 2)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    with to_scale.machine(*[0.7 * size / GB] * 2):
        if how == "expert string":
            (patcher,) = nodes.Donor().run(A, 0, "cpu", f"{A},30%;disk,70%", model=dynamic)
        elif how == "donor":
            (patcher,) = nodes.Donor().run(A, 0.7 * size / 2**30, "disk", model=dynamic)
        else:
            (patcher,) = nodes.Place().run(
                how, [{"device": card, "percentage": 1} for card in (A, B)[: 1 + (how == "batch split")]], model=dynamic
            )
        to_scale.announce(patcher, 0.5)
        for _ in range(3):
            assert_same(sample(patcher), expected, exact=False, tolerance=1e-3)
            devices = report(patcher)["devices"]
            assert devices["disk"]["weight_bytes"] > 0.3 * size and not devices.get("cpu", {}).get("weight_bytes")
            with vgpu.measure() as reading:
                comfy.model_management.unload_all_models()
            assert addresses(patcher) == addresses(dynamic) and sum(reading.bytes.values()) < 0.01 * size
        assert not report(patcher)["warnings"]


@pytest.mark.parametrize(
    "request_for",
    [
        lambda size: hp.Pipeline({A: 1, "cpu": 1}),
        lambda size: hp.Offload(A, {A: size // 2, "disk": "*"}),
        lambda size: hp.Replicate({A: 1, B: 1}),
    ],
)
def test_loras_never_write_to_the_mapping(comfy, models, request_for):
    plain, dynamic = models
    with torch.inference_mode():
        hooks = comfy.hooks.create_hook_lora(families.lora_weights(plain), 1.0, 0)

    def runs(patcher):
        return [
            sample(patcher),
            sample(with_lora(patcher)),
            sample(patcher, hooks=hooks),
            sample(patcher),
            sample(with_lora(patcher, 2), hooks=hooks),
        ]

    expected, patcher = runs(plain), place(dynamic, request_for(plain.model_size()))
    assert_same([sample(patcher, hooks=hooks), runs(patcher)], [expected[2], expected], exact=False, tolerance=1e-3)
    comfy.model_management.unload_all_models()
    assert addresses(patcher) == addresses(dynamic)


def test_an_edit_on_the_card_is_not_lost_to_the_mapping(comfy, models):
    patcher = place(models[1], A)
    sample(patcher)
    weight = patcher.model.diffusion_model.img_in.weight
    with torch.inference_mode():
        expected = weight.data.mul_(2).cpu()
    comfy.model_management.unload_all_models()
    assert torch.equal(patcher.model.diffusion_model.img_in.weight, expected)


def test_disk_is_refused_for_a_model_that_is_in_ram():
    with pytest.raises(hp.HookParallelError, match="loader has copied them into RAM"):
        place(families.build("flux"), f"{A},30%;disk,70%")
