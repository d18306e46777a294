"""Quantized files that ComfyUI has saved, loaded into diffusers' classes. ComfyUI unpacks the weights to compare."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import hookparallel as hp
from tests.checkpoint.single_files import LAYOUTS, pack, save
from tests.comfy_host import families
from tests.comfy_host.boot import needs_comfyui

pytestmark = [needs_comfyui, pytest.mark.usefixtures("no_gradients")]

# fmt: off
MODELS = {  # changes to ComfyUI's configuration, and diffusers' class and configuration for the same model
    "wan": ({}, "WanTransformer3DModel", {
        "num_attention_heads": 2, "attention_head_dim": 48, "ffn_dim": 256, "num_layers": 4, "text_dim": 32}),
    "zimage": ({"ffn_dim_multiplier": 8 / 3, "multiple_of": 1, "dim": 1152, "n_heads": 9, "n_kv_heads": 9},
               "ZImageTransformer2DModel", {
        "dim": 1152, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 9, "n_kv_heads": 9, "cap_feat_dim": 32}),
    "h3": ({}, "MiniMaxH3Transformer3DModel", {
        "hidden_size": 64, "num_layers": 4, "num_refiner_layers": 1, "text_dim": 32, "num_attention_heads": 4,
        "attention_head_dim": 16, "ffn_dim": 160, "time_embed_dim": 16, "time_embed_hidden_dim": 16,
        "rope_freq_dim": 2}),
    "ltx2": ({"num_layers": 1}, "LTX2VideoTransformer3DModel", {
        "num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 128, "cross_attention_dim": 128,
        "audio_num_attention_heads": 1, "audio_attention_head_dim": 64, "audio_cross_attention_dim": 64,
        "caption_channels": 16}),
    # diffusers reads Flux only at its real width.
    "flux": ({"hidden_size": 3072, "num_heads": 24, "axes_dim": [16, 56, 56], "depth": 1, "depth_single_blocks": 1},
             "FluxTransformer2DModel", {
        "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 16,
        "guidance_embeds": True}),
}
# fmt: on


@pytest.mark.parametrize("family", MODELS)
def test_every_weight_is_what_comfyui_unpacks(family, comfy, tmp_path, events):
    changes, cls, config = MODELS[family]
    cls, model = getattr(diffusers, cls), families.build(family, **changes).model
    tensors, _, _ = pack(model.diffusion_model.state_dict(), list(LAYOUTS))
    settings = model.model_config
    settings.quant_config = comfy.utils.detect_layer_quantization(tensors, "")
    settings.set_inference_dtype(torch.float32, torch.float32)
    model = settings.get_model({}, "").load_model_weights(tensors)
    file = save(model.state_dict_for_saving(model.diffusion_model.state_dict()), tmp_path / "saved.safetensors")
    assert any(key.endswith("comfy_quant") for key in load_file(file))

    weights = dict(model.diffusion_model.named_parameters())
    unpacked = {key: value.dequantize() for key, value in weights.items() if not key.endswith("input_scale")}
    with torch.device("meta"):
        cls(**config).save_config(tmp_path)
    as_made = {
        key.replace("_norm.weight", "_norm.scale") if family == "flux" else key: v.clone()
        for key, v in unpacked.items()
    }
    expected = cls.from_single_file(as_made, config=str(tmp_path)).state_dict()
    found = hp.from_pretrained(cls, file, "cpu", on_event=events).state_dict()
    assert found.keys() == expected.keys() and events.named("weights_packed") and not events.named("dequantized")
    for key, value in found.items():
        torch.testing.assert_close(value + 0, expected[key], rtol=1e-6, atol=1e-7)
