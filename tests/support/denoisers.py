"""diffusers' transformers at a tiny size, each with the arguments of one call. None has a written token plan."""

import diffusers
import torch
from torch import randn

BATCH, TEXT = 2, 7
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
JOINT = {**HEADS, "in_channels": 8, "num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 12}
WAN = {**HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 12, "freq_dim": 16, "ffn_dim": 48, "num_layers": 2}
HUNYUAN = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "num_refiner_layers": 1, "text_embed_dim": 12}
COGVIEW = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "text_embed_dim": 12, "time_embed_dim": 8}
PIXART = {**HEADS, "in_channels": 4, "num_layers": 2, "cross_attention_dim": 32, "caption_channels": 12}
ROPE = (4, 6, 6)


def call(*latent, **others):
    return {"hidden_states": randn(BATCH, *latent), "timestep": torch.rand(BATCH), **others}


def prompted(*latent, **others):
    return call(*latent, encoder_hidden_states=randn(BATCH, TEXT, 12), **others)


def padding(length=TEXT):
    """Each row's prompt has another length."""
    return (torch.arange(length) < length - 1 - torch.arange(BATCH)[:, None]).long()


def masked(*latent, **others):
    return prompted(*latent, encoder_attention_mask=padding(), **others)


def like_flux(**others):
    return prompted(35, 8, img_ids=randn(35, 3), txt_ids=randn(TEXT, 3), **others)


def sized(*latent):
    return prompted(*latent, **{name: torch.rand(BATCH, 2) for name in ("original_size", "target_size", "crop_coords")})


def rotary(tokens, width=16):
    angles = randn(tokens, width)
    return angles.cos(), angles.sin()


# fmt: off
DENOISERS = {
    "AllegroTransformer3DModel": (
        {**PIXART, "sample_height": 8, "sample_width": 8, "sample_frames": 3}, lambda: masked(4, 3, 6, 8),
    ),
    "AuraFlowTransformer2DModel": (
        {**HEADS, "num_mmdit_layers": 2, "num_single_dit_layers": 2, "joint_attention_dim": 12,
         "caption_projection_dim": 32, "pos_embed_max_size": 64}, lambda: prompted(4, 10, 14),
    ),
    "BriaTransformer2DModel": ({**JOINT, "axes_dims_rope": ROPE}, like_flux),
    "ChromaTransformer2DModel": (
        {**JOINT, "axes_dims_rope": ROPE, "approximator_num_channels": 8, "approximator_hidden_dim": 16,
         "approximator_layers": 1},
        lambda: like_flux(attention_mask=torch.cat([padding(), torch.ones(BATCH, 35)], 1)),
    ),
    "ChronoEditTransformer3DModel": ({**WAN, "rope_max_seq_len": 16}, lambda: prompted(4, 3, 6, 8)),
    "CogVideoXTransformer3DModel": (
        {**COGVIEW, "max_text_seq_length": TEXT, "use_rotary_positional_embeddings": True},
        lambda: prompted(3, 4, 6, 8, image_rotary_emb=rotary(36)),
    ),
    "CogView3PlusTransformer2DModel": ({**COGVIEW, "condition_dim": 2}, lambda: sized(4, 10, 14)),
    "CogView4Transformer2DModel": ({**COGVIEW, "condition_dim": 2}, lambda: sized(4, 10, 14)),
    "CosmosTransformer3DModel": (
        {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "text_embed_dim": 12, "adaln_lora_dim": 4,
         "max_size": (4, 16, 16), "concat_padding_mask": False}, lambda: prompted(4, 3, 6, 8),
    ),
    "DiTTransformer2DModel": (
        {**HEADS, "num_layers": 2, "sample_size": 12, "num_embeds_ada_norm": 9},
        lambda: call(4, 12, 12, class_labels=torch.arange(BATCH)),
    ),
    "EasyAnimateTransformer3DModel": (
        {**COGVIEW, "patch_size": 2, "mmdit_layers": 1}, lambda: prompted(4, 3, 6, 8),
    ),
    "HiDreamImageTransformer2DModel": (
        {**HEADS, "patch_size": 2, "in_channels": 4, "num_layers": 1, "num_single_layers": 1, "text_emb_dim": 8,
         "caption_channels": [12, 10], "axes_dims_rope": ROPE, "max_resolution": (12, 12), "llama_layers": (0, 1)},
        lambda: {"hidden_states": randn(BATCH, 4, 12, 12), "timesteps": torch.rand(BATCH),
                 "encoder_hidden_states_t5": randn(BATCH, TEXT, 12), "pooled_embeds": randn(BATCH, 8),
                 "encoder_hidden_states_llama3": randn(2, BATCH, 5, 10)},
    ),
    "HunyuanDiT2DModel": (
        {**HEADS, "in_channels": 4, "patch_size": 2, "sample_size": 12, "hidden_size": 32, "num_layers": 4,
         "cross_attention_dim": 12, "cross_attention_dim_t5": 16, "pooled_projection_dim": 8, "text_len": TEXT,
         "text_len_t5": 5, "use_style_cond_and_image_meta_size": False},
        lambda: prompted(4, 12, 12, text_embedding_mask=padding(), encoder_hidden_states_t5=randn(BATCH, 5, 16),
                         text_embedding_mask_t5=padding(5), image_rotary_emb=rotary(36)),
    ),
    "HunyuanImageTransformer2DModel": (
        {**HUNYUAN, "num_single_layers": 2, "rope_axes_dim": (8, 8)}, lambda: masked(4, 5, 7),
    ),
    "HunyuanVideoTransformer3DModel": (
        {**HUNYUAN, "num_single_layers": 2, "pooled_projection_dim": 8, "rope_axes_dim": ROPE},
        lambda: masked(4, 3, 6, 8, pooled_projections=randn(BATCH, 8), guidance=torch.rand(BATCH)),
    ),
    "Kandinsky5Transformer3DModel": (
        {"in_text_dim": 12, "in_text_dim2": 8, "time_dim": 16, "model_dim": 32, "ff_dim": 48, "num_text_blocks": 1,
         "num_visual_blocks": 2, "axes_dims": ROPE},
        lambda: prompted(3, 6, 8, 4, pooled_projections=randn(BATCH, 8), text_rope_pos=torch.arange(TEXT),
                         visual_rope_pos=[torch.arange(size) for size in (3, 3, 4)]),
    ),
    "LTX2VideoTransformer3DModel": (
        {**PIXART, "out_channels": 4, "audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2,
         "audio_attention_head_dim": 8, "audio_cross_attention_dim": 16},
        lambda: masked(36, 4, audio_hidden_states=randn(BATCH, 9, 4), audio_num_frames=9, num_frames=3, height=3,
                       audio_encoder_hidden_states=randn(BATCH, TEXT, 12), width=4),
    ),
    "LTXVideoTransformer3DModel": (
        {**PIXART, "out_channels": 4},
        lambda: masked(36, 4, num_frames=3, height=3, width=4, rope_interpolation_scale=(1.0, 32, 32)),
    ),
    "LongCatImageTransformer2DModel": ({**JOINT, "axes_dims_rope": ROPE}, like_flux),
    "Lumina2Transformer2DModel": (
        {"in_channels": 4, "hidden_size": 64, "num_layers": 2, "num_refiner_layers": 1, "num_attention_heads": 4,
         "num_kv_heads": 2, "multiple_of": 8, "axes_dim_rope": ROPE, "axes_lens": (16, 16, 16), "cap_feat_dim": 12},
        lambda: prompted(4, 10, 14, encoder_attention_mask=padding().bool()),
    ),
    "MochiTransformer3DModel": (
        {**COGVIEW, "pooled_projection_dim": 16, "text_embed_dim": 16},
        lambda: call(4, 3, 6, 8, encoder_hidden_states=randn(BATCH, TEXT, 16), encoder_attention_mask=padding()),
    ),
    "OvisImageTransformer2DModel": ({**JOINT, "out_channels": 8, "axes_dims_rope": ROPE}, like_flux),
    "PRXTransformer2DModel": (
        {"in_channels": 4, "context_in_dim": 12, "hidden_size": 32, "num_heads": 2, "depth": 2, "axes_dim": [8, 8]},
        lambda: prompted(4, 10, 14, attention_mask=padding().bool()),
    ),
    "PixArtTransformer2DModel": (
        {**PIXART, "sample_size": 12}, lambda: masked(4, 10, 14, added_cond_kwargs={"resolution": None,
                                                                                   "aspect_ratio": None}),
    ),
    "SD3Transformer2DModel": (
        {**HEADS, "sample_size": 14, "in_channels": 4, "out_channels": 4, "num_layers": 3, "joint_attention_dim": 12,
         "caption_projection_dim": 32, "pooled_projection_dim": 8, "pos_embed_max_size": 8,
         "dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        lambda: prompted(4, 10, 14, pooled_projections=randn(BATCH, 8)),
    ),
    "SkyReelsV2Transformer3DModel": (  # with a mask that differs from query to query
        {**WAN, "rope_max_seq_len": 16, "num_frame_per_block": 2}, lambda: prompted(4, 4, 6, 6),
    ),
    "StableAudioDiTModel": (
        {**HEADS, "num_key_value_attention_heads": 1, "in_channels": 4, "out_channels": 4, "num_layers": 2,
         "cross_attention_dim": 12, "cross_attention_input_dim": 12, "time_proj_dim": 8, "global_states_input_dim": 8},
        lambda: prompted(4, 35, global_hidden_states=randn(BATCH, 1, 8), rotary_embedding=rotary(36, 8)),
    ),
    "WanVACETransformer3DModel": (
        {**WAN, "rope_max_seq_len": 16, "vace_layers": [0, 1], "vace_in_channels": 6},
        lambda: prompted(4, 3, 6, 8, control_hidden_states=randn(BATCH, 6, 3, 6, 8)),
    ),
}
UNSPLITTABLE = {
    "SanaTransformer2DModel": (  # its attention is linear, and its feed-forward has a convolution
        {**PIXART, "out_channels": 4, "num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "sample_size": 6},
        lambda: masked(4, 6, 6),
    ),
    "HunyuanVideo15Transformer3DModel": (  # its blocks make a mask with an entry for each pair of tokens
        {**HUNYUAN, "text_embed_2_dim": 10, "image_embed_dim": 6, "rope_axes_dim": ROPE},
        lambda: masked(4, 3, 3, 4, encoder_hidden_states_2=randn(BATCH, 5, 10), encoder_attention_mask_2=padding(5),
                       image_embeds=randn(BATCH, 3, 6)),
    ),
}
# fmt: on


def build(name, config, inputs):
    model = getattr(diffusers, name)(**config).eval()
    for weight in model.parameters():  # gates that start at zero would hide the blocks, and some start unset
        torch.nn.init.normal_(weight, mean=float(weight.dim() == 1) / 2, std=0.2)
    return model, inputs()
