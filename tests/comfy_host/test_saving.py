"""What ComfyUI saves from a placed model is what it saves from a stock one."""

import pytest
import torch
from safetensors.torch import load_file

from tests.comfy_host import families
from tests.comfy_host.boot import needs_comfyui
from tests.comfy_host.families import build, sample, with_lora
from tests.comfy_host.placements import MODES, placed
from tests.support.rig import assert_same

pytestmark = [needs_comfyui, pytest.mark.usefixtures("comfy")]


@torch.inference_mode()
def saved(comfy, folder, model, clip=None):
    path = folder / f"{len(list(folder.iterdir()))}.safetensors"
    comfy.sd.save_checkpoint(str(path), model, clip)
    return load_file(path)


@torch.inference_mode()
def merged(first, second):
    """As the ModelMergeSimple node does."""
    result = first.clone()
    for key, patch in second.get_key_patches("diffusion_model.").items():
        result.add_patches({key: patch}, 0.3, 0.7)
    return result


@pytest.mark.parametrize("mode", MODES)
def test_a_model_with_a_lora_before_or_after_the_node(comfy, mode, tmp_path):
    stock = build("flux")
    expected = saved(comfy, tmp_path, with_lora(stock))
    for patcher in (placed(with_lora(stock), mode), with_lora(placed(stock, mode))):
        assert_same(saved(comfy, tmp_path, patcher), expected, exact=True)
        sample(patcher)
        assert_same(saved(comfy, tmp_path, patcher), expected, exact=True)
    assert_same(saved(comfy, tmp_path, with_lora(stock)), expected, exact=True)


@pytest.mark.parametrize("mode", MODES)
def test_a_merge_of_placed_models(comfy, mode, tmp_path):
    first, second = with_lora(build("flux"), 1), with_lora(build("flux"), 2)
    expected, other = saved(comfy, tmp_path, merged(first, second)), placed(second, mode)
    sample(other)
    for patcher in (merged(placed(first, mode), other), placed(merged(first, other), mode)):
        assert_same(saved(comfy, tmp_path, patcher), expected, exact=True)


@pytest.mark.parametrize("mode", ["pipeline", "ram"])
def test_a_checkpoint_with_a_placed_text_encoder(comfy, mode, tmp_path):
    model, clip = with_lora(build("flux")), families.text_encoder()
    with torch.inference_mode():
        weights = clip.cond_stage_model.state_dict()
        clip.add_patches({key: (torch.full_like(value, 0.5),) for key, value in weights.items() if "fc1" in key})
    expected, encoder = saved(comfy, tmp_path, model, clip), clip.clone()
    encoder.patcher = placed(clip.patcher, mode)
    assert any("fc1" in key for key in expected)
    assert_same(saved(comfy, tmp_path, placed(model, mode), encoder), expected, exact=True)
