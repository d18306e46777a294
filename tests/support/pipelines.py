"""Tiny diffusers pipelines, each with a function that runs one job on it."""

import diffusers
import tokenizers
import torch
import transformers

WORDS = ["<pad>", "a", "red", "green", "fox", "boat", "at", "dawn", "dusk"]


def tokenizer(length=11):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=length)


def clip(layers=2, cls=transformers.CLIPTextModel):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "projection_dim": 32}
    return cls(
        transformers.CLIPTextConfig(vocab_size=16, num_hidden_layers=layers, bos_token_id=1, eos_token_id=2, **sizes)
    )


def image_vae(channels=(8, 8)):
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(channels), up_block_types=("UpDecoderBlock2D",) * len(channels),
        block_out_channels=channels, latent_channels=4, norm_num_groups=4, shift_factor=0.1,
    )  # fmt: skip


def video_vae(cls=diffusers.AutoencoderKLWan):
    return cls(base_dim=2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4)


def t5_sizes(layers, width=128):
    return {"vocab_size": 16, "d_model": 64, "d_kv": 32, "num_heads": 2, "d_ff": width, "num_layers": layers}


def flux(double=4, single=6, t5=None, text=None, vae=None):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=double, num_single_layers=single, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=64, pooled_projection_dim=32, axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    encoder = transformers.T5EncoderModel(transformers.T5Config(**(t5 or t5_sizes(6))))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(
        scheduler, vae or image_vae(), text or clip(), tokenizer(), encoder, tokenizer(), transformer
    )


def wan(layers=6, t5=None):
    sizes = {
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 64,
        "freq_dim": 32,
        "ffn_dim": 192,
        "rope_max_seq_len": 32,
    }
    high, low = (
        diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=32, num_layers=layers, **sizes)
        for _ in range(2)
    )
    return diffusers.WanPipeline(
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**(t5 or t5_sizes(6)))),
        tokenizer=tokenizer(),
        vae=video_vae(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), transformer=high, transformer_2=low,
        boundary_ratio=0.5,
    )  # fmt: skip


def sdxl_with_controlnet():
    shared = {
        "block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 4, "cross_attention_dim": 64,
        "attention_head_dim": 4, "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "addition_embed_type": "text_time", "addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80,
    }  # fmt: skip
    return diffusers.StableDiffusionXLControlNetPipeline(
        vae=image_vae(), text_encoder=clip(), text_encoder_2=clip(cls=transformers.CLIPTextModelWithProjection),
        tokenizer=tokenizer(), tokenizer_2=tokenizer(), scheduler=diffusers.EulerDiscreteScheduler(),
        unet=diffusers.UNet2DConditionModel(up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), **shared),
        controlnet=_awakened(diffusers.ControlNetModel(conditioning_embedding_out_channels=(8, 8), **shared)),
    )  # fmt: skip


def _awakened(controlnet):
    """Its last layers start at zero, and it would have no effect."""
    for weight in controlnet.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    return controlnet


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    text = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 6}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, "num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=8, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=32, axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), video_vae(diffusers.AutoencoderKLQwenImage),
        transformers.Qwen2_5_VLForConditionalGeneration(config), tokenizer(200), transformer,
    )  # fmt: skip


FAMILIES = {"flux": flux, "wan": wan, "sdxl": sdxl_with_controlnet, "qwen-image": qwen_image}


def built(build, **options):
    torch.manual_seed(0)
    pipe = build(**options)
    pipe.set_progress_bar_config(disable=True)
    for model in models_of(pipe).values():
        model.eval()
    return pipe


def models_of(pipe):
    return {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}


def run(pipe, prompt="a red fox", side=None, steps=2, **guidance):
    """The images or frames, on the CPU."""
    kind = type(pipe).__name__
    side = side or (32 if kind.startswith(("Wan", "Qwen")) else 16)
    if kind.startswith("Wan"):
        options = {"num_frames": 5, "max_sequence_length": 11, "guidance_scale": 1.0}
    elif kind.startswith("Stable"):
        options = {"image": torch.linspace(0, 1, 3 * side * side).view(1, 3, side, side)}
    else:
        options = {"max_sequence_length": 11}
    options.update(guidance)
    generator = torch.Generator().manual_seed(0)
    result = pipe(
        prompt, height=side, width=side, num_inference_steps=steps, generator=generator, output_type="pt", **options
    )
    return result[0].cpu()
