"""Ten of ComfyUI's model families at a tiny size, with random weights."""

import json

import torch
from safetensors.torch import save_file

from tests.comfy_host.boot import boot
from tests.support.rig import A

CPU = torch.device("cpu")
# fmt: off
FLUX = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "hidden_size": 64, "num_heads": 2,
    "axes_dim": [8, 12, 12], "mlp_ratio": 4.0, "theta": 10000, "depth": 2, "depth_single_blocks": 3, "qkv_bias": True,
    "context_in_dim": 32, "vec_in_dim": 16, "guidance_embed": True, "txt_ids_dims": [],
}
LOADABLE = {"hidden_size": 256, "axes_dim": [16, 56, 56]}  # ComfyUI's loader takes heads to be 128 wide
SDXL = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "num_res_blocks": [1, 1],
    "channel_mult": [1, 2], "transformer_depth": [0, 1], "transformer_depth_output": [0, 0, 1, 1],
    "transformer_depth_middle": 1, "context_dim": 32, "use_spatial_transformer": True, "legacy": False,
    "use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": 16 + 1536,
    "use_temporal_attention": False,
}
# The class in comfy.supported_models, its configuration, a latent's shape, and the widths of context and pooled text.
FAMILIES = {
    "flux": ("Flux", FLUX, (16, 6, 10), 32, 16),
    "flux2": ("Flux2", {
        **FLUX, "image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1, "axes_dim": [8] * 4,
        "mlp_ratio": 3.0, "theta": 2000, "qkv_bias": False, "ops_bias": False, "global_modulation": True,
        "mlp_silu_act": True, "vec_in_dim": None, "txt_ids_dims": [3],
    }, (128, 3, 5), 32, None),
    "wan": ("WAN21_T2V", {
        "image_model": "wan2.1", "model_type": "t2v", "dim": 96, "ffn_dim": 256, "num_heads": 2, "num_layers": 4,
        "in_dim": 16, "out_dim": 16, "text_dim": 32,
    }, (16, 3, 6, 2), 32, None),
    "qwen": ("QwenImage", {
        "image_model": "qwen_image", "num_layers": 4, "num_attention_heads": 2, "attention_head_dim": 32,
        "axes_dims_rope": (8, 12, 12), "joint_attention_dim": 32,
    }, (16, 1, 6, 10), 32, None),
    "zimage": ("ZImage", {
        "image_model": "lumina2", "patch_size": 2, "in_channels": 16, "dim": 256, "n_layers": 2, "n_refiner_layers": 1,
        "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32, "qk_norm": True, "axes_dims": [32, 48, 48],
        "axes_lens": [1536, 512, 512], "rope_theta": 256.0, "z_image_modulation": True, "time_scale": 1000.0,
        "pad_tokens_multiple": 32,
    }, (16, 6, 10), 32, None),
    "hunyuan": ("HunyuanVideo", {
        "image_model": "hunyuan_video", "in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2],
        "vec_in_dim": 16, "context_in_dim": 32, "hidden_size": 64, "mlp_ratio": 4.0, "num_heads": 2, "depth": 2,
        "depth_single_blocks": 3, "axes_dim": [8, 12, 12], "theta": 256, "qkv_bias": True, "guidance_embed": True,
        "byt5": False, "meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": None,
        "meanflow_sum": False,
    }, (16, 2, 4, 4), 32, 16),
    "ltx2": ("LTXAV", {
        "image_model": "ltxav", "num_layers": 4, "num_attention_heads": 1, "attention_head_dim": 128,
        "cross_attention_dim": 128, "audio_num_attention_heads": 1, "audio_attention_head_dim": 64,
        "audio_cross_attention_dim": 64, "caption_channels": 16, "connector_num_attention_heads": 1,
        "connector_attention_head_dim": 16, "connector_num_layers": 1, "rope_type": "split",
    }, (128, 2, 2, 2), 32, None),
    "h3": ("MiniMaxH3", {
        "image_model": "minimax_h3", "hidden_size": 64, "num_layers": 4, "token_refiner_num_layers": 1, "text_dim": 32,
        "num_attention_heads": 4, "attention_head_dim": 16, "ffn_hidden_size": 160, "time_embed_dim": 16,
        "time_embed_hidden_size": 16, "rope_inv_freq_len": 2,
    }, (24, 2, 6, 6), 32, None),
    "krea2": ("Krea2", {
        "image_model": "krea2", "features": 128, "txtdim": 16, "heads": 2, "kvheads": 1, "layers": 4, "txtlayers": 3,
        "txtheads": 2, "txtkvheads": 2,
    }, (16, 1, 8, 10), 48, None),
    "sdxl": ("SDXL", SDXL, (4, 8, 8), 32, 16),
}
# fmt: on
SOUNDS = {"ltx2": (8, 4, 16), "h3": (32, 2, 5)}  # the latents that travel with these videos


@torch.no_grad()
def filled(module):
    """ComfyUI's layers skip initialisation."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        is_gain = weight.dim() == 1 and not name.endswith("bias")
        weight.copy_(torch.randn(weight.shape, generator=generator) * 0.05 + is_gain)
    for name, table in module.named_buffers():
        if name.endswith("rope.inv_freq"):
            table.copy_(torch.rand(table.shape, generator=generator))
    return module


@torch.inference_mode()  # as the server runs every node
def build(name, device=A, **changes):
    comfy = boot()
    config = getattr(comfy.supported_models, FAMILIES[name][0])({**FAMILIES[name][1], **changes})
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({}, "")
    filled(model.diffusion_model)
    return comfy.model_patcher.ModelPatcher(model, load_device=torch.device(device), offload_device=CPU)


def lora_weights(patcher, seed=1):
    generator, weights = torch.Generator().manual_seed(seed), {}
    for path, layer in patcher.model.named_modules():
        if hasattr(layer, "in_features") and ("blocks." in path or "layers." in path):
            weights[f"{path}.lora_up.weight"] = torch.randn(layer.out_features, 2, generator=generator) * 0.05
            weights[f"{path}.lora_down.weight"] = torch.randn(2, layer.in_features, generator=generator) * 0.05
    return weights


@torch.inference_mode()
def with_lora(patcher, seed=1, strength=1.0):
    return boot().sd.load_lora_for_models(patcher, None, lora_weights(patcher, seed), strength, 0)[0]


def conditioning(name, seed, **extra):
    context, pooled = FAMILIES[name][3:]
    generator = torch.Generator().manual_seed(seed)
    if pooled:
        extra["pooled_output"] = torch.randn(1, pooled, generator=generator)
    return [[torch.randn(1, 6, context, generator=generator), extra]]


@torch.inference_mode()
def sample(patcher, name="flux", batch=1, cfg=2.0, callback=None, steps=2, frames=None, **extra):
    comfy = boot()
    channels, *size = FAMILIES[name][2]
    latent = torch.zeros(batch, channels, frames or size[0], *size[1:])
    if name in SOUNDS:
        latent = comfy.nested_tensor.NestedTensor((latent, torch.zeros(batch, *SOUNDS[name])))
    noise, conds = comfy.sample.prepare_noise(latent, 0), [conditioning(name, seed, **extra) for seed in (2, 3)]
    result = comfy.sample.sample(
        patcher, noise, steps, cfg, "euler", "simple", *conds, latent, callback=callback, disable_pbar=True, seed=0
    )
    return list(result.unbind()) if name in SOUNDS else result


@torch.inference_mode()
def controlnet(name):
    comfy = boot()
    layers = {"operations": comfy.ops.disable_weight_init, "dtype": torch.float32}
    if name == "flux":
        model = comfy.ldm.flux.controlnet.ControlNetFlux(latent_input=True, **layers, **FLUX)
        options, hint = {"compression_ratio": 1, "extra_conds": ["y", "guidance"]}, (16, 6, 10)
    else:
        model = comfy.cldm.cldm.ControlNet(hint_channels=3, num_head_channels=64, **layers, **SDXL)
        options, hint = {}, (3, 64, 64)
    control = comfy.controlnet.ControlNet(filled(model), load_device=torch.device(A), **options)
    return control.set_cond_hint(torch.rand(1, *hint, generator=torch.Generator().manual_seed(0)))


@torch.inference_mode()
def flux_file(path, convrot=False):
    state = build("flux", **LOADABLE).model.diffusion_model.state_dict()
    for key in [key for key, weight in state.items() if convrot and "blocks" in key and weight.dim() == 2]:
        packed = boot().quant_ops.QuantizedTensor.from_float(
            state[key], "TensorWiseINT8Layout", per_channel=True, convrot=True, convrot_groupsize=256
        )
        config = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256})
        state[key], state[f"{key}_scale"] = packed._qdata, packed._params.scale
        state[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(config.encode()), dtype=torch.uint8)
    save_file(state, path)
    return path


@torch.inference_mode()
def loaded(path):
    patcher = boot().sd.load_diffusion_model(str(path), {"dtype": torch.float32})
    patcher.load_device = torch.device(A)
    return patcher


@torch.inference_mode()
def text_encoder(device=A):
    comfy = boot()
    target = comfy.supported_models_base.ClipTarget(comfy.sd1_clip.SD1Tokenizer, comfy.sd1_clip.SD1ClipModel)
    config = {"hidden_size": 32, "intermediate_size": 4096, "num_attention_heads": 2, "num_hidden_layers": 12}
    options = {"load_device": torch.device(device), "offload_device": CPU, "initial_device": CPU}
    clip = comfy.sd.CLIP(target, model_options={**options, "dtype": torch.float32, "clip_l_model_config": config})
    filled(clip.cond_stage_model)
    return clip
