"""What the benchmarks share: a Flux-shaped model, the peers' set-up, and tables."""

import itertools
import logging

import torch
from torch import nn

FULL_SIZE = {
    "in_channels": 64,
    "attention_head_dim": 128,
    "num_attention_heads": 24,
    "joint_attention_dim": 4096,
    "pooled_projection_dim": 768,
    "axes_dims_rope": (16, 56, 56),
}
# With 85 + 11 tokens, its activations and weights are in the proportion that they have at full size.
SMALL = {
    "in_channels": 16,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "joint_attention_dim": 64,
    "pooled_projection_dim": 32,
    "axes_dims_rope": (8, 12, 12),
}
logging.getLogger("accelerate").setLevel(logging.ERROR)


def flux(sizes=SMALL, double=19, single=38):
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    return FluxTransformer2DModel(num_layers=double, num_single_layers=single, **sizes).eval().requires_grad_(False)


def flux_inputs(device, batch=1, sizes=SMALL, tokens=(85, 11), dtype=torch.float32):
    image, text = tokens
    shapes = {
        "hidden_states": (batch, image, sizes["in_channels"]),
        "encoder_hidden_states": (batch, text, sizes["joint_attention_dim"]),
        "pooled_projections": (batch, sizes["pooled_projection_dim"]),
        "timestep": (batch,),
        "img_ids": (image, 3),
        "txt_ids": (text, 3),
    }
    generator = torch.Generator().manual_seed(1)
    return {name: torch.rand(shape, generator=generator).to(device, dtype) for name, shape in shapes.items()}


def weight_bytes(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def blocks_of(model):
    return {path: block for path, block in model.named_modules() if "blocks" in path and path.count(".") == 1}


def device_map(model, card, budget, overflow):
    """Whole blocks on the card until its budget is full."""
    blocks = blocks_of(model)
    places = {name: card for name, _ in model.named_children() if "blocks" not in name}
    used = weight_bytes(model) - sum(map(weight_bytes, blocks.values()))
    for path, block in blocks.items():
        used += weight_bytes(block)
        places[path] = card if used <= budget else overflow
    return places


def with_accelerate(model, card, budget, overflow):
    from accelerate import dispatch_model

    dispatch_model(model, device_map(model, card, budget, overflow), main_device=card)


def with_diffusers(model, card, resident=0.0, stream=True):
    """Group offloading. With ``resident``, as an expert would use it: only the overflow, spread evenly."""
    from diffusers.hooks import apply_group_offloading

    options = {"offload_type": "block_level", "num_blocks_per_group": 1, "use_stream": stream, "record_stream": stream}
    if not resident:
        apply_group_offloading(model, torch.device(card), **options)
        return
    chosen, owed = nn.Module(), 0.0
    # diffusers prefetches only when the root has something besides blocks.
    chosen.blocks, chosen.rest, chosen.forward = nn.ModuleList(), nn.Identity(), model.forward
    for block in blocks_of(model).values():
        owed += (1 - resident) * weight_bytes(block)
        if owed > 0:
            owed -= weight_bytes(block)
            chosen.blocks.append(block)
        else:
            block.to(card)
    for name, child in model.named_children():
        if "blocks" not in name:
            child.to(card)
    apply_group_offloading(chosen, torch.device(card), **options)
    model.forward = chosen.forward


def print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
