"""A VAE on a card that is too small for its pictures, or on two cards. The plain VAE on one large card is the oracle."""

import copy
import functools

import diffusers
import pytest
import torch

import hookparallel as hp
from tests.rig import A, B, allocated, assert_same, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]

ONE_CARD, TWO_CARDS = hp.Auto({A: "*", "cpu": "*"}), hp.Auto({A: "*", B: "*", "cpu": "*"})
CAUSAL = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4, "num_res_blocks": 1}
# fmt: off
VAES = {  # the class, its config, and the shapes of a latent and of what is encoded
    "image": ("AutoencoderKL", {
        "down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": (16, 16, 16, 16), "norm_num_groups": 4,
    }, (1, 4, 36, 8), (1, 3, 288, 64)),
    "wan": ("AutoencoderKLWan", {**CAUSAL, "base_dim": 12}, (1, 4, 4, 30, 3), (1, 3, 13, 240, 24)),
    "wan 2.2": ("AutoencoderKLWan", {
        **CAUSAL, "base_dim": 12, "decoder_base_dim": 16, "is_residual": True, "in_channels": 12, "out_channels": 12,
        "patch_size": 2, "scale_factor_spatial": 16,
    }, (1, 4, 3, 32, 3), (1, 3, 9, 512, 48)),
    "qwen-image": ("AutoencoderKLQwenImage", {**CAUSAL, "base_dim": 12}, (1, 4, 1, 33, 8), (1, 3, 1, 264, 64)),
    "ltx-2": ("AutoencoderKLLTX2Video", {
        "latent_channels": 4, "block_out_channels": (64, 64, 64, 64), "decoder_block_out_channels": (32, 64, 128),
        "layers_per_block": (1, 1, 1, 1, 1), "decoder_layers_per_block": (1, 1, 1, 1), "patch_size": 1,
    }, (1, 4, 3, 32, 3), (1, 3, 9, 256, 24)),
    "hunyuan-video": ("AutoencoderKLHunyuanVideo", {
        "latent_channels": 4, "block_out_channels": (12, 12, 12, 12), "layers_per_block": 1, "norm_num_groups": 4,
    }, (1, 4, 2, 30, 3), (1, 3, 5, 240, 24)),
}
# fmt: on


def run(vae, way, given):
    return vae.decode(given).sample if way == "decode" else vae.encode(given).latent_dist.mean


@functools.cache
def plain(name, way="decode"):
    """The VAE, an input, its result, and the bytes and the seconds that it takes."""
    cls, config, *shapes = VAES[name]
    vgpu.configure()
    vae, given = getattr(diffusers, cls)(**config).eval(), torch.randn(shapes[way == "encode"])
    on_card, there = copy.deepcopy(vae).to(A), given.to(A)
    floor = allocated(collect=True)[0]
    with vgpu.measure() as reading:
        result = run(on_card, way, there).cpu()
    return vae, given, result, reading.peak[0] - floor + weight_bytes(vae), reading.seconds


def check(vae, name, way="decode"):
    _, given, expected, *_ = plain(name, way)
    assert_same(run(vae, way, given.to(A)).cpu(), expected, exact=False, tolerance=1e-4)


@pytest.mark.parametrize("way", ["decode", "encode"])
@pytest.mark.parametrize("name", VAES)
def test_on_a_third_of_the_memory_that_it_needs(name, way, cards, events):
    vae, _, _, need, _ = plain(name, way)
    vae = copy.deepcopy(vae)
    cards(need // 3)
    hp.install({"vae": vae}, ONE_CARD, on_event=events)
    for _ in range(2):
        check(vae, name, way)
    assert events.named("picture_banded") and not events.warnings and not vae.use_tiling


@pytest.mark.parametrize("way", ["decode", "encode"])
@pytest.mark.parametrize("name", VAES)
def test_shared_by_two_cards(name, way, events):
    vae, given, *_ = plain(name, way)
    vae = copy.deepcopy(vae)
    hp.install(vae, hp.SequenceParallel({A: 2, B: 1}), on_event=events)
    with vgpu.measure() as reading:
        check(vae, name, way)
    assert 0.25 < reading.flops[B] / (reading.flops[A] + reading.flops[B]) < 0.4
    assert not events.warnings
