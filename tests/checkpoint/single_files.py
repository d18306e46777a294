"""Tiny denoisers in their makers' layouts, and files of them that comfy-kitchen has packed."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass

import diffusers
import torch
from safetensors.torch import save_file
from torch import randn

from tests.support import denoisers, models

# fmt: off
LAYOUTS = {  # by the name here: the format in a file, comfy-kitchen's layout, and its options
    "e4m3": ("float8_e4m3fn", "TensorCoreFP8Layout", {}),
    "e5m2": ("float8_e5m2", "TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}),
    "int8": ("int8_tensorwise", "TensorWiseINT8Layout", {}),
    "int8 by row": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True}),
    "int8 rotated": ("int8_tensorwise", "TensorWiseINT8Layout",
                     {"per_channel": True, "convrot": True, "convrot_groupsize": 16}),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", {}),
    "mxfp8": ("mxfp8", "TensorCoreMXFP8Layout", {}),
}
# fmt: on


def pack(state, formats, style="tensors", prefix=""):
    """The file's tensors and its header, and the weights that they stand for. The blocks' layers take turns at formats.

    ``style`` is how the file describes its layers: by "tensors", in the "header", or in the "old" or a "bare" way.
    """
    from comfy_kitchen import tensor as kitchen

    tensors, unpacked, layers = dict(state), dict(state), {}
    keys = [key for key, value in state.items() if re.search(r"(block|layer)s?\..*weight$", key) and value.dim() == 2]
    for turn, key in enumerate(keys):
        name, layout, options = LAYOUTS[formats[turn % len(formats)]]
        payload, params = getattr(kitchen, layout).quantize(state[key], **options)  # ComfyUI registers other classes
        packed = kitchen.QuantizedTensor(payload, layout, params)
        unpacked[key] = packed.dequantize().contiguous()
        tensors |= packed.state_dict(key)
        rotation = {option: value for option, value in options.items() if option.startswith("convrot")}
        layers[key.removesuffix(".weight")] = {"format": name, **rotation}
    for layer, description in layers.items():
        if description["format"] == "mxfp8":  # as ComfyUI saves it
            tensors[f"{layer}.weight_scale"] = tensors[f"{layer}.weight_scale"].view(torch.uint8)
        if style == "tensors":
            tensors[f"{layer}.comfy_quant"] = text(json.dumps(description))
        if style == "old":
            tensors[f"{layer}.scale_weight"] = tensors.pop(f"{layer}.weight_scale")
            tensors[f"{layer}.scale_input"] = torch.ones(())
            tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    header = {"_quantization_metadata": json.dumps({"layers": layers})} if style == "header" else None
    return {prefix + key: value for key, value in tensors.items()}, header, unpacked


def text(content):
    return torch.tensor(list(content.encode()), dtype=torch.uint8)


def save(tensors, path, header=None):
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, path, header)
    return path


@dataclass(frozen=True)
class Family:
    cls: str
    config: dict
    inputs: object
    renamings: dict  # from diffusers' names to the makers'. Tensors that get one name are fused, in their order.

    def state(self, folder):
        """Random weights under the makers' names. The config is saved in the folder."""
        model, _ = denoisers.build(self.cls, self.config, dict)
        model.save_config(folder)
        groups = defaultdict(list)
        for key, value in model.state_dict().items():
            # Rows differ in size, so that a scale on the wrong row shows.
            groups[self.renamed(key)].append(
                value * (0.05 + torch.rand(len(value), 1) / 2) if value.dim() == 2 else value
            )
        state = {key: torch.cat(values) for key, values in groups.items()}
        # diffusers takes the width of Flux's single blocks to be 3072. This key has it count none of them.
        return state | ({"single_blocks.-1.none": torch.zeros(1)} if "Flux" in self.cls else {})

    def renamed(self, key):
        for old, new in self.renamings.items():
            key = re.sub(old, new, key)
        return key

    @property
    def model_class(self):
        return getattr(diffusers, self.cls)


def _h3_inputs():
    tags = torch.cat([torch.full((5,), 1), torch.full((4,), 2), torch.full((24,), 0)])
    indexes = dict(zip(("text_indices", "audio_indices", "video_indices"), torch.arange(33).split([5, 4, 24])))
    return {
        **indexes, "token_tags": tags, "timestep_indices": (tags == 2).long(), "position_ids": torch.rand(33, 3),
        "timestep": torch.rand(2), "hidden_states": randn(1, 24, 16), "audio_hidden_states": randn(1, 4, 8),
        "encoder_hidden_states": randn(1, 5, 16),
    }  # fmt: skip


# fmt: off
FAMILIES = {
    "wan": Family(
        "WanTransformer3DModel",
        {**denoisers.WAN, "attention_head_dim": 32, "ffn_dim": 160, "num_layers": 4, "rope_max_seq_len": 16},
        lambda: denoisers.prompted(4, 3, 6, 8),
        {r"condition_embedder.(time|text)_embedder.linear_1": r"\1_embedding.0", "attn2": "cross_attn",
         r"condition_embedder.(time|text)_embedder.linear_2": r"\1_embedding.2", "attn1": "self_attn",
         "condition_embedder.time_proj": "time_projection.1", "to_out.0": "o", r"to_([qkv])": r"\1", "norm2": "norm3",
         "^scale_shift_table": "head.modulation", "proj_out": "head.head", "scale_shift_table": "modulation",
         "ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2"},
    ),
    "flux": Family(
        "FluxTransformer2DModel",
        {**denoisers.JOINT, "num_attention_heads": 8, "num_single_layers": 0, "pooled_projection_dim": 16,
         "axes_dims_rope": denoisers.ROPE},
        lambda: denoisers.like_flux(pooled_projections=randn(2, 16)),
        {"time_text_embed.timestep_embedder": "time_in", "time_text_embed.text_embedder": "vector_in",
         "linear_1": "in_layer", "linear_2": "out_layer", "context_embedder": "txt_in", "x_embedder": "img_in",
         "transformer_blocks": "double_blocks", "norm1.linear": "img_mod.lin", "norm1_context.linear": "txt_mod.lin",
         r"attn.to_[qkv]": "img_attn.qkv", r"attn.add_[qkv]_proj": "txt_attn.qkv", "attn.to_out.0": "img_attn.proj",
         "attn.to_add_out": "txt_attn.proj", "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
         "attn.norm_k.weight": "img_attn.norm.key_norm.scale", "ff.net": "img_mlp", "ff_context.net": "txt_mlp",
         "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale", "mlp.0.proj": "mlp.0",
         "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale", "proj_out": "final_layer.linear",
         "norm_out.linear": "final_layer.adaLN_modulation.1"},
    ),
    "z-image": Family(
        "ZImageTransformer2DModel",
        {"in_channels": 4, "dim": 96, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 6, "n_kv_heads": 6,
         "cap_feat_dim": 16, "axes_dims": [8, 4, 4], "axes_lens": [128, 32, 32]},
        lambda: models.z_image()[1],
        {r"all_(\w+)\.2-1": r"\1", r"to_[qkv]": "qkv", "to_out.0": "out", r"norm_([qk])": r"\1_norm"},
    ),
    "ltx-2": Family(
        "LTX2VideoTransformer3DModel", *denoisers.DENOISERS["LTX2VideoTransformer3DModel"],
        {"proj_in": "patchify_proj", "time_embed\\.": "adaln_single.", r"norm_([qk])": r"\1_norm",
         r"av_cross_attn_(\w+)_scale_shift\.": r"av_ca_\1_scale_shift_adaln_single.",
         r"av_cross_attn_(video|audio)_(\w+_gate)": r"av_ca_\2_adaln_single",
         r"(\w+)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1"},
    ),
    "h3": Family(
        "MiniMaxH3Transformer3DModel",
        {"num_attention_heads": 4, "attention_head_dim": 16, "hidden_size": 64, "num_layers": 4,
         "num_refiner_layers": 1, "ffn_dim": 160, "in_channels": 4, "audio_in_channels": 8, "text_dim": 16,
         "freq_dim": 16, "time_embed_hidden_dim": 16, "time_embed_dim": 32, "rope_freq_dim": 2},
        _h3_inputs,
        {"(transformer|refiner)_blocks": "blocks", "^proj_in": "video_patch_proj", "audio_proj_in": "audio_patch_proj",
         "^proj_out": "final_layer.video_out", "audio_proj_out": "final_layer.audio_out",
         "time_embedder.linear_1": "time_embedder.proj_in", "time_embedder.linear_2": "time_embedder.proj_out",
         "context_embedder": "condition_proj", "norm_out.norm": "final_layer.norm", r"norm_([qk])": r"\1_norm",
         "norm_out.linear": "final_layer.adaln_proj.linear", "to_out.0": "out_proj", r"to_[qkv]": "qkv_proj",
         "ff.net.0.proj": "mlp.fc1", "ff.net.2": "mlp.fc2"},
    ),
}
# fmt: on
