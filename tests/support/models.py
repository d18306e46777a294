"""Small models, and the placements that most tests try."""

import torch
from safetensors.torch import save_file
from torch import nn

import hookparallel as hp
from tests.support.rig import A, B, weight_bytes

WIDTH = 32


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Toy(nn.Module):
    """``body(self, *args)`` stands for the parent's own code."""

    def __init__(self, block=Block, count=6, body=None):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.body = body
        self.eval()

    def forward(self, x, *args, **kwargs):
        if self.body:
            return self.body(self, x, *args, **kwargs)
        for block in self.blocks:
            x = block(x, *args, **kwargs)
        return x


def sample(rows=2, device=A):
    return torch.randn(rows, WIDTH).to(device)


def placement(mode, model):
    """Offloads keep two thirds of the model on the card."""
    budget = weight_bytes(model) * 2 // 3
    return {
        "pipeline": lambda: hp.Pipeline({A: 1, B: 1}),
        "donor": lambda: hp.Offload(A, {A: budget, B: "*"}),
        "ram": lambda: hp.Offload(A, {A: budget, "cpu": "*"}),
        "all streamed": lambda: {"": {"compute": A, "store": "cpu"}},
        "disk": lambda: {"": {"compute": A, "store": "disk"}},
        "batch": lambda: hp.Replicate({A: 1, B: 1}),
        "streamed batch": lambda: hp.Replicate({A: 1, B: 1}, budgets={A: budget, B: budget} if B != "cpu" else None),
        "replicas": lambda: hp.Replicate({A: 1, B: 1}, per_row="x"),
        "micro-batches": lambda: hp.Pipeline({A: 1, B: 1}, micro_batches=2),
        "streamed micro-batches": lambda: hp.Pipeline(
            {A: 1, B: 1}, micro_batches=2, budgets={A: "*", B: budget // 2} if B != "cpu" else None
        ),
    }[mode]()


def place(mode, model, folder=None, **options):
    if mode == "disk":
        options["weights"] = save(model, folder / f"{id(model)}.safetensors")
    return hp.install(model, placement(mode, model), **options)


def save(model, path):
    save_file({key: value.cpu().clone().contiguous() for key, value in model.state_dict().items()}, path)
    return path


EXACT_MODES = ["pipeline", "donor", "ram", "all streamed", "disk"]
MODES = [*EXACT_MODES, "batch", "streamed batch", "micro-batches", "streamed micro-batches"]


def _randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def flux(batch=1, control=True, tokens=15):
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=8, num_layers=3, num_single_layers=3, attention_head_dim=16, num_attention_heads=3,
        joint_attention_dim=16, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    names = ("hidden_states", "encoder_hidden_states", "pooled_projections", "timestep", "img_ids", "txt_ids")
    inputs = dict(zip(names, _randn((batch, tokens, 8), (batch, 7, 16), (batch, 8), (batch,), (tokens, 3), (7, 3))))
    for name in ("controlnet_block_samples", "controlnet_single_block_samples") if control else ():
        inputs[name] = _randn(*[(batch, tokens, 48)] * 3)
    return model.eval(), inputs


def flux2(batch=1):
    from diffusers import Flux2Transformer2DModel

    model = Flux2Transformer2DModel(
        in_channels=8, num_layers=2, num_single_layers=2, attention_head_dim=16, num_attention_heads=4,
        joint_attention_dim=16, timestep_guidance_channels=16, axes_dims_rope=(4, 4, 4, 4),
    )  # fmt: skip
    names = ("hidden_states", "encoder_hidden_states", "timestep", "guidance", "img_ids", "txt_ids")
    return model.eval(), dict(zip(names, _randn((batch, 13, 8), (batch, 5, 16), (batch,), (batch,), (13, 4), (5, 4))))


def wan(batch=1, per_token_time=False):
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=16, freq_dim=16,
        ffn_dim=64, num_layers=6, rope_max_seq_len=8,
    )  # fmt: skip
    shapes = (batch, 4, 3, 6, 2), (batch, 9) if per_token_time else (batch,), (batch, 9, 16)
    return model.eval(), dict(zip(("hidden_states", "timestep", "encoder_hidden_states"), _randn(*shapes)))


def qwen_image(batch=1):
    from diffusers import QwenImageTransformer2DModel

    model = QwenImageTransformer2DModel(
        in_channels=8, out_channels=2, num_layers=3, attention_head_dim=16, num_attention_heads=3,
        joint_attention_dim=16, axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    names = ("hidden_states", "encoder_hidden_states", "timestep")
    inputs = dict(zip(names, _randn((batch, 15, 8), (batch, 7, 16), (batch,))), img_shapes=[[(1, 3, 5)]] * batch)
    return model.eval(), {**inputs, "encoder_hidden_states_mask": (torch.arange(7) < 5).repeat(batch, 1)}


def z_image(batch=2):
    from diffusers import ZImageTransformer2DModel

    model = ZImageTransformer2DModel(
        in_channels=4, dim=32, n_layers=2, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=16,
        axes_dims=[8, 4, 4], axes_lens=[128, 32, 32],
    )  # fmt: skip
    for token in (model.x_pad_token, model.cap_pad_token):
        nn.init.normal_(token)
    captions = _randn(*[(5 + 32 * row, 16) for row in range(batch)])  # unequal, so that a mask is needed
    return model.eval(), {"x": _randn(*[(4, 1, 8, 6)] * batch), "t": torch.rand(batch), "cap_feats": captions}


def unet(batch=1):
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4,
        cross_attention_dim=16, attention_head_dim=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    names = ("sample", "timestep", "encoder_hidden_states")
    return model.eval(), dict(zip(names, _randn((batch, 4, 8, 8), (batch,), (batch, 5, 16))))


def llama(batch=1):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=6, num_attention_heads=4,
        num_key_value_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    return LlamaForCausalLM(config).eval(), {"input_ids": torch.randint(64, (batch, 5))}


TOKEN_FAMILIES = {
    "flux": flux,
    "flux2": flux2,
    "wan": wan,
    "wan 2.2": lambda: wan(per_token_time=True),
    "qwen-image": qwen_image,
    "z-image": z_image,
}
