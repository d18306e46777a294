"""Other parts of ComfyUI that hold a placed model's weights, or load models while it runs."""

import pytest
import torch

import hookparallel as hp
from hookparallel.comfy import place
from tests.comfy_host import families
from tests.comfy_host.boot import needs_comfyui
from tests.comfy_host.families import build, sample, with_lora
from tests.comfy_host.placements import MODES, placed
from tests.comfy_host.test_full_cards import RUNS, alike, by_node, result_of
from tests.comfy_host.test_gguf import PACK, gguf_flux
from tests.comfy_host.to_scale import decode, denoiser, machine, vae
from tests.support.rig import A, B, allocated

pytestmark = [needs_comfyui, pytest.mark.virtual, pytest.mark.usefixtures("comfy")]


@pytest.mark.parametrize("mode", MODES)
def test_a_merge_and_a_state_dict_keep_the_weights_from_before_a_lora(comfy, mode, events):
    @torch.inference_mode()
    def merged_with(other):
        merged = with_lora(build("flux"), seed=5)
        merged.add_patches(other.get_key_patches("diffusion_model."), 0.5, 0.5)
        return merged

    expected = result_of(comfy, sample, merged_with(build("flux")))
    with_it = result_of(comfy, sample, with_lora(build("flux")))
    patcher = placed(build("flux"), mode, on_event=events)
    plain = sample(patcher)
    merged, before = merged_with(patcher), allocated(collect=True)
    with torch.inference_mode():
        state = patcher.model.state_dict()
    values = {key: tensor.cpu().clone() for key, tensor in state.items()}
    alike(sample(with_lora(patcher)), with_it)
    assert all(torch.equal(state[key].cpu(), values[key]) for key in values)
    assert sum(allocated(collect=True)) <= 1.02 * sum(before)
    alike(sample(merged), expected)
    alike(sample(patcher), plain)
    assert not events.warnings


@pytest.mark.parametrize("mode", ["pipeline", "ram"])
@pytest.mark.parametrize("kind", ["gguf", "int8"])
def test_quantized_branches_keep_their_own_loras(comfy, kind, mode, tmp_path):
    if kind == "gguf" and not PACK.is_dir():
        pytest.skip("COMFYUI_DIR has no custom_nodes/ComfyUI-GGUF")
    if kind == "gguf":
        stock = gguf_flux(comfy, tmp_path / "flux.gguf")
    else:
        stock = families.loaded(families.flux_file(tmp_path / "flux.safetensors", convrot=True))
    first, second = with_lora(stock, 1), with_lora(stock, 2)
    expected = {each: sample(each, steps=1) for each in (stock, first, second)}
    patcher = placed(first, mode)
    for _ in range(2):
        for branch, like in [(patcher, first), (stock, stock), (patcher, first), (second, second)]:
            alike(sample(branch, steps=1), expected[like])
        sample(patcher, steps=1)
        comfy.model_management.unload_all_models()  # the button does this outside inference mode


@pytest.fixture
def cards_too_full_to_patch(comfy, monkeypatch):
    """An adapter's work needs more than any card has, inside the ``try`` that hides errors."""

    def mm(first, second):
        if not first.is_cpu:
            first.new_empty(1 << 50)
        return torch.matmul(first, second)

    return lambda: monkeypatch.setattr(torch, "mm", mm)


@pytest.mark.parametrize("mode", MODES)
def test_a_lora_is_merged_whole_on_a_full_card(comfy, mode, cards_too_full_to_patch):
    expected = [result_of(comfy, sample, with_lora(build("flux"), strength=each)) for each in (1.0, 0.5)]
    cards_too_full_to_patch()
    patcher = placed(build("flux"), mode)
    alike([sample(with_lora(patcher, strength=each)) for each in (1.0, 0.5)], expected)


@pytest.mark.parametrize("kind", ["gguf", "on the conditioning"])
def test_a_lora_that_must_be_applied_on_a_full_card_fails_aloud(comfy, kind, cards_too_full_to_patch, tmp_path):
    if kind == "gguf" and not PACK.is_dir():
        pytest.skip("COMFYUI_DIR has no custom_nodes/ComfyUI-GGUF")
    stock = gguf_flux(comfy, tmp_path / "flux.gguf") if kind == "gguf" else build("flux")
    plain, patcher = sample(stock), placed(stock, "pipeline")
    with torch.inference_mode():
        hooks = comfy.hooks.create_hook_lora(families.lora_weights(stock), 1.0, 0)
    cards_too_full_to_patch()
    with pytest.raises(torch.OutOfMemoryError):
        sample(with_lora(patcher)) if kind == "gguf" else sample(patcher, hooks=hooks)
    alike(sample(patcher), plain)


@pytest.mark.parametrize("reloads", [True, False])
@pytest.mark.parametrize("mode", ["automatic", "offload", "pipeline", "donor"])
def test_a_patch_may_run_a_vae_in_the_middle_of_a_call(comfy, mode, reloads):
    management, stock, coder = comfy.model_management, denoiser("flux", 24), vae()

    def patch(arguments):  # as ComfyUI's DiffSynth and Z-Image controls do
        loaded = management.loaded_models(only_currently_used=True)
        image = decode(coder, torch.ones(16))
        if reloads:
            management.load_models_gpu(loaded)
        return {**arguments, "img": arguments["img"] + image.mean().item()}

    stock.set_model_patch(patch, "post_input")
    expected = result_of(comfy, sample, stock, cfg=1.0)
    with machine(12, 12):
        floors, patcher = allocated(), by_node(stock, mode)
        for _ in range(RUNS):
            alike(sample(patcher, cfg=1.0), expected)
            assert patcher in management.loaded_models()
        management.unload_all_models()
        assert allocated(collect=True) == floors


@pytest.mark.parametrize("mode", MODES)
def test_a_control_lora_borrows_weights_wherever_they_rest(comfy, mode, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: torch.device(A))
    own = families.controlnet("sdxl")
    weights = {key: value for key, value in own.control_model.state_dict().items() if "hint" in key or "zero" in key}
    weights |= {key: value for key, value in own.control_model.state_dict().items() if "middle_block_out" in key}
    control = comfy.controlnet.ControlLora(weights).set_cond_hint(own.cond_hint_original)
    stock = build("sdxl")
    expected = result_of(comfy, sample, stock, "sdxl", control=control)
    patcher = place(stock, hp.Pipeline({A: 1, B: 20})) if mode == "pipeline" else placed(stock, mode)
    for _ in range(2):
        alike(sample(patcher, "sdxl", control=control), expected)
