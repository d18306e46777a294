"""Models at their published sizes, for fakecuda's dry mode. Large weights are never written, so they take no RAM.

The tokenizers give one token for each word or mark, so a prompt's length is in the caller's hands.
"""

import random

import diffusers
import tokenizers
import torch
import transformers
from accelerate import init_empty_weights


def empty(build, dtype=torch.bfloat16):
    """The model that ``build`` makes, with weights in RAM that nothing has touched."""
    with init_empty_weights():
        model = build()
    in_float32 = set()  # as from_pretrained leaves them
    if isinstance(model, diffusers.ModelMixin):
        in_float32.update(model._keep_in_fp32_modules or ())
    for path, module in model.named_modules():
        for name, old in list(module.named_parameters(recurse=False)):
            make = torch.empty if old.numel() > 2**14 else torch.zeros  # a small one could hold garbage
            kind = torch.float32 if in_float32 & {*path.split("."), name} else dtype
            setattr(module, name, torch.nn.Parameter(make(old.shape, dtype=kind), requires_grad=False))
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    return model.eval()


def tokenizer(length):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<word>": 1}, "<word>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=length)


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def image_vae(dtype, **config):
    config |= {
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "block_out_channels": (128, 256, 512, 512),
        "layers_per_block": 2,
        "sample_size": 1024,
    }
    return empty(lambda: diffusers.AutoencoderKL(**config), dtype)


def clip_l(dtype):
    config = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    return empty(lambda: transformers.CLIPTextModel(config), dtype)


def flux():
    """FLUX.1-schnell: 23.8 GB, and T5-XXL of 9.5 GB."""
    t5 = transformers.T5Config(
        d_model=4096, d_kv=64, num_heads=64, d_ff=10240, num_layers=24, feed_forward_proj="gated-gelu"
    )
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=image_vae(
            torch.bfloat16, latent_channels=16, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False
        ),
        text_encoder=clip_l(torch.bfloat16),
        tokenizer=tokenizer(77),
        text_encoder_2=empty(lambda: transformers.T5EncoderModel(t5)),
        tokenizer_2=tokenizer(512),
        transformer=empty(diffusers.FluxTransformer2DModel),
    )
    return quiet(pipe)


def wan():
    """Wan2.2-T2V-A14B: two denoisers of 28.6 GB, UMT5-XXL of 11.4 GB, and the VAE in float32 as its card has it."""
    umt5 = transformers.UMT5Config(vocab_size=256384, d_model=4096, d_kv=64, num_heads=64, d_ff=10240, num_layers=24)
    pipe = diffusers.WanPipeline(
        tokenizer=tokenizer(512),
        text_encoder=empty(lambda: transformers.UMT5EncoderModel(umt5)),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        vae=empty(diffusers.AutoencoderKLWan, torch.float32),
        boundary_ratio=0.875,
        transformer=empty(diffusers.WanTransformer3DModel),
        transformer_2=empty(diffusers.WanTransformer3DModel),
    )
    return quiet(pipe)


def qwen_image():
    """Qwen-Image: 40.9 GB, and Qwen2.5-VL-7B of 16.6 GB."""
    text = {
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    }
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=False)
    pipe = diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=empty(diffusers.AutoencoderKLQwenImage),
        text_encoder=empty(lambda: transformers.Qwen2_5_VLForConditionalGeneration(config)),
        tokenizer=tokenizer(1058),
        transformer=empty(diffusers.QwenImageTransformer2DModel),
    )
    return quiet(pipe)


def sdxl():
    """SDXL base in float16: 5.1 GB, encoders of 1.6 GB, and the stock VAE, which is cast to float32 for each decode."""
    unet = {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "use_linear_projection": True,
        "transformer_layers_per_block": (1, 2, 10),
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    }
    big_g = transformers.CLIPTextConfig(
        hidden_size=1280,
        intermediate_size=5120,
        num_attention_heads=20,
        num_hidden_layers=32,
        projection_dim=1280,
        hidden_act="gelu",
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="leading", steps_offset=1
    )
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=image_vae(torch.float16, scaling_factor=0.13025, force_upcast=True),
        text_encoder=clip_l(torch.float16),
        text_encoder_2=empty(lambda: transformers.CLIPTextModelWithProjection(big_g), torch.float16),
        tokenizer=tokenizer(77),
        tokenizer_2=tokenizer(77),
        unet=empty(lambda: diffusers.UNet2DConditionModel(**unet), torch.float16),
        scheduler=scheduler,
        add_watermarker=False,
    )
    return quiet(pipe)


def minimax_h3():
    """MiniMax H3's denoiser alone: 66 GB."""
    return empty(diffusers.MiniMaxH3Transformer3DModel)


def minimax_h3_step(model, seconds, width=1344, height=768):
    """One call, for a video with sound and a prompt of 512 tokens."""
    text, audio, video = 512, round(80 * seconds), round(7.2 * seconds) * (width // 32) * (height // 32)
    tags = torch.cat([torch.full((text,), 1), torch.full((audio,), 2), torch.full((video,), 0)])
    text_indices, audio_indices, video_indices = torch.arange(len(tags)).split([text, audio, video])
    inputs = {
        "text_indices": text_indices,
        "audio_indices": audio_indices,
        "video_indices": video_indices,
        "token_tags": tags,
        "timestep_indices": (tags == 2).long(),  # the sound has a timestep of its own
        "position_ids": torch.zeros(len(tags), 3),
        "timestep": torch.rand(2),
        "hidden_states": torch.zeros(1, video, 96, dtype=torch.bfloat16),
        "audio_hidden_states": torch.zeros(1, audio, 32, dtype=torch.bfloat16),
        "encoder_hidden_states": torch.zeros(1, text, 5120, dtype=torch.bfloat16),
    }
    return model(**{name: value.to("cuda:0") for name, value in inputs.items()})


def llama():
    """Llama-3.1-8B: 16.1 GB, and 131 kB of KV cache a token. It has no end token, so ``generate`` never stops early."""
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rope_parameters=rope | {"original_max_position_embeddings": 8192},
        eos_token_id=None,
        pad_token_id=0,
    )
    return empty(lambda: transformers.LlamaForCausalLM(config))


def qwen3_moe():
    """Qwen3-30B-A3B: 61.1 GB, of which a token uses 6.1 GB.

    Its weights are not real, so the routing is made up: in each layer a token repeats each of the last one's eight
    experts with a chance of 45%, as has been published for this model, and draws the others evenly.
    """
    config = transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        max_position_embeddings=40960,
        pad_token_id=0,
        experts_implementation="eager",
    )
    model = empty(lambda: transformers.Qwen3MoeForCausalLM(config))
    for seed, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(routing(random.Random(seed), experts=128, chosen=8, repeats=0.45))
    return model


def routing(draw, experts, chosen, repeats):
    """A hook that replaces a router's choice."""
    last = []

    def hook(router, args, output):
        rows = []
        for _ in output[-1]:
            kept = [expert for expert in last if draw.random() < repeats]
            last[:] = kept + draw.sample(sorted(set(range(experts)) - set(last)), chosen - len(kept))
            rows.append(list(last))
        return *output[:-1], torch.tensor(rows, device=output[-1].device)

    return hook
