"""Tiny models of many architectures."""

import diffusers
import torch
import transformers

from tests.support import models, pipelines

_SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "projection_dim"], 16),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "rotary_dim"], 4),
    "head_dim": 16,
    "d_kv": 16,
    "vocab_size": 64,
    "image_size": 32,
    "patch_size": 8,
    "mm_tokens_per_image": 4,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
}

TRANSFORMERS = {
    "AutoModelForCausalLM": """llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe gemma gemma2 gemma3_text gpt2
        gpt_neox gptj gpt_bigcode gpt_oss opt bloom falcon phi phi3 phimoe olmo2 olmoe granite granitemoe cohere
        starcoder2 stablelm mamba""",
    "AutoModelForSeq2SeqLM": "t5 mt5 umt5 bart marian pegasus m2m_100",
    "AutoModelForMaskedLM": "bert roberta distilbert albert electra deberta-v2 modernbert",
    "AutoModelForImageClassification": "vit ijepa beit dinov2",
    "AutoModelForImageTextToText": "llava gemma3",
    "AutoModel": "clip siglip whisper wav2vec2",
}
AUTO_CLASSES = {kind: getattr(transformers, auto) for auto, kinds in TRANSFORMERS.items() for kind in kinds.split()}


def _shrunk(config):
    names = {config.attribute_map.get(name, name): size for name, size in _SMALL.items()}
    small = {name: size for name, size in names.items() if isinstance(vars(config).get(name), int)}
    return small | {
        name: {**_kind(part), **_shrunk(part)} for name in config.sub_configs if (part := getattr(config, name))
    }


def _kind(config):
    return {"model_type": config.model_type}


def transformers_model(kind, **changes):
    small = _shrunk(transformers.AutoConfig.for_model(kind))
    return stirred(AUTO_CLASSES[kind].from_config(transformers.AutoConfig.for_model(kind, **small | changes)))


def stirred(model):
    """No weight is left at a constant, so that none can be taken for another."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model.eval()


def inputs_for(model):
    ids = torch.arange(2, 8).view(1, 6)
    inputs = {
        "input_ids": {"input_ids": ids},
        "pixel_values": {"pixel_values": torch.randn(1, 3, 32, 32)},
        "input_values": {"input_values": torch.randn(1, 800)},
        "input_features": {"input_features": torch.randn(1, 80, 3000)},
    }[model.main_input_name]
    if model.config.model_type in ("clip", "siglip"):
        return {"input_ids": ids, "pixel_values": torch.randn(1, 3, 32, 32)}
    return inputs | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def _sd3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=8, caption_projection_dim=16, pooled_projection_dim=8, pos_embed_max_size=8,
    )  # fmt: skip
    shapes = {"hidden_states": (1, 4, 8, 8), "encoder_hidden_states": (1, 3, 8), "pooled_projections": (1, 8)}
    return model, {name: torch.randn(shape) for name, shape in shapes.items()} | {"timestep": torch.ones(1)}


def _ltx():
    model = diffusers.LTXVideoTransformer3DModel(
        4, 4, num_attention_heads=2, attention_head_dim=12, cross_attention_dim=24, num_layers=2, caption_channels=8
    )
    inputs = {"hidden_states": torch.randn(1, 8, 4), "encoder_hidden_states": torch.randn(1, 3, 8)}
    sizes = {"num_frames": 2, "height": 2, "width": 2}
    return model, {**inputs, **sizes, "timestep": torch.ones(1), "encoder_attention_mask": torch.ones(1, 3)}


def _dit():
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8)
    return model, {
        "hidden_states": torch.randn(1, 4, 8, 8),
        "timestep": torch.ones(1),
        "class_labels": torch.ones(1).long(),
    }


DIFFUSERS = {
    **{build.__name__: build for build in (models.flux, models.flux2, models.wan, models.qwen_image, models.z_image)},
    "unet": models.unet,
    "sd3": _sd3,
    "ltx": _ltx,
    "dit": _dit,
    "vae": lambda: (pipelines.image_vae(), {"sample": torch.randn(1, 3, 8, 8)}),
    "video vae": lambda: (pipelines.video_vae(), {"sample": torch.randn(1, 3, 1, 16, 16)}),
}
