"""A VAE on a card that is too small for its pictures, or on two cards. The plain VAE on a large card is the oracle."""

import copy
import functools
import itertools

import diffusers
import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.support.rig import A, B, allocated, assert_same, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]

ONE_CARD, TWO_CARDS = hp.Auto({A: "*", "cpu": "*"}), hp.Auto({A: "*", B: "*", "cpu": "*"})
CAUSAL = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4, "num_res_blocks": 1}
# fmt: off
VAES = {  # the class, its config, and the shapes of a latent and of what is encoded
    "image": ("AutoencoderKL", {
        "down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": (16, 16, 16, 16), "norm_num_groups": 4,
    }, (1, 4, 36, 8), (1, 3, 288, 64)),
    "wan": ("AutoencoderKLWan", {**CAUSAL, "base_dim": 8}, (1, 4, 4, 30, 6), (1, 3, 13, 240, 48)),
    "wan 2.2": ("AutoencoderKLWan", {
        **CAUSAL, "base_dim": 12, "decoder_base_dim": 16, "is_residual": True, "in_channels": 12, "out_channels": 12,
        "patch_size": 2, "scale_factor_spatial": 16,
    }, (1, 4, 3, 32, 3), (1, 3, 9, 512, 48)),
    "qwen-image": ("AutoencoderKLQwenImage", {**CAUSAL, "base_dim": 12}, (1, 4, 1, 33, 8), (1, 3, 1, 264, 64)),
    "ltx-2": ("AutoencoderKLLTX2Video", {
        "latent_channels": 4, "block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (32, 64, 128),
        "layers_per_block": (1, 1, 1, 1, 1), "decoder_layers_per_block": (1, 1, 1, 1), "patch_size": 1,
    }, (1, 4, 3, 32, 3), (1, 3, 9, 256, 128)),
    "hunyuan-video": ("AutoencoderKLHunyuanVideo", {
        "latent_channels": 4, "block_out_channels": (12, 12, 12, 12), "layers_per_block": 1, "norm_num_groups": 4,
    }, (1, 4, 2, 30, 3), (1, 3, 5, 240, 24)),
}
# fmt: on


def run(vae, way, given):
    return vae.decode(given).sample if way == "decode" else vae.encode(given).latent_dist.mean


@functools.cache
def plain(name, way):
    """The VAE, an input, its result, and the bytes and the seconds that it takes."""
    cls, config, *shapes = VAES[name]
    vgpu.configure()
    vae, given = getattr(diffusers, cls)(**config).eval(), torch.randn(shapes[way == "encode"])
    on_card, there = copy.deepcopy(vae).to(A), given.to(A)
    floor = allocated(collect=True)[0]
    with vgpu.measure() as reading:
        result = run(on_card, way, there).cpu()
    return vae, given, result, reading.peak[0] - floor + weight_bytes(vae) + given.nbytes, reading.seconds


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
    vae = copy.deepcopy(plain(name, way)[0])
    hp.install(vae, hp.SequenceParallel({A: 2, B: 1}), on_event=events)
    with vgpu.measure() as reading:
        check(vae, name, way)
    assert 0.25 < reading.flops[B] / (reading.flops[A] + reading.flops[B]) < 0.4
    assert not events.warnings


@pytest.mark.parametrize("name", ["image", "wan"])
def test_a_decode_that_fits_keeps_its_bits(name, cards, events):
    vae, given, expected, need, _ = plain(name, "decode")
    cards(2 * need)
    hp.install({"vae": (vae := copy.deepcopy(vae))}, ONE_CARD, on_event=events)
    assert_same(run(vae, "decode", given.to(A)).cpu(), expected, exact=True)
    assert not events.named("picture_banded")


@pytest.mark.parametrize("name", ["image", "wan"])
def test_a_decode_goes_to_the_slower_card_if_only_that_holds_it(name, events):
    vae, given, expected, need, _ = plain(name, "decode")
    first, second = allocated(collect=True)[:2]
    vgpu.configure(vgpu.Card(first + 0.6 * need, flops=1e10), vgpu.Card(second + 3 * need, flops=1e9))
    hp.install({"vae": (vae := copy.deepcopy(vae))}, TWO_CARDS, on_event=events)
    for _ in range(2):
        result = run(vae, "decode", given.to(A))
        assert_same(result, expected.to(A), exact=True)
    assert hp.installation_of(vae).placement.where("decoder")[0] == B and not events.named("picture_banded")


@pytest.mark.parametrize("part", [4, 0.35])
@pytest.mark.parametrize("name", ["image", "wan"])
def test_auto_shares_a_decode_that_is_long_enough(name, part, cards, events):
    vae, *_, need, _ = plain(name, "decode")
    cards(*[part * need] * 2, flops=1e9)
    hp.install({"vae": (vae := copy.deepcopy(vae))}, TWO_CARDS, on_event=events)
    check(vae, name)
    with vgpu.measure() as reading:
        check(vae, name)
    assert reading.seconds < 0.65 * (reading.flops[A] + reading.flops[B]) / 1e9
    assert not events.warnings and bool(events.named("picture_banded")) == (part < 1)


def test_auto_leaves_a_short_decode_on_one_card():
    vgpu.configure(*[vgpu.Card(launch=1e-5)] * 2)
    installation = hp.install({"vae": (vae := copy.deepcopy(plain("image", "decode")[0]))}, TWO_CARDS)
    check(vae, "image")
    assert installation.placement["vae"].split is None


def test_a_vae_whose_tiling_is_on_is_left_alone(cards, events):
    vae, given, _, need, _ = plain("wan", "decode")
    vae = copy.deepcopy(vae)
    vae.enable_tiling(64, 64, 48, 48)
    expected = run(copy.deepcopy(vae).to(A), "decode", given.to(A))
    cards(need // 2, need // 2, flops=1e9)
    hp.install({"vae": vae}, TWO_CARDS, on_event=events)
    assert_same(run(vae, "decode", given.to(A)), expected, exact=True)
    assert not events.named("picture_banded")


@pytest.mark.parametrize("context", [torch.inference_mode, torch.enable_grad])
def test_the_frames_caches_rest_in_ram_and_go_with_the_decode(context, cards, events):
    vae, *_, need, _ = plain("wan", "decode")
    cards(need // 3)
    hp.install({"vae": (vae := copy.deepcopy(vae).requires_grad_(False))}, ONE_CARD, on_event=events)
    held = []
    for _ in range(3):
        with context():
            check(vae, "wan")
        held.append(allocated()[0])
    assert events.named("activations_in_ram") and held[2] <= held[1] < held[0] + need // 16
    hp.uninstall(vae)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_fault_between_two_frames_costs_only_that_decode(error, cards):
    def fail(*_):
        if next(calls) == 2:
            raise error

    vae, *_, need, _ = plain("wan", "decode")
    cards(need // 3)
    hp.install({"vae": (vae := copy.deepcopy(vae))}, ONE_CARD)
    calls = itertools.count()
    vae.decoder.up_blocks[-1].register_forward_pre_hook(fail)
    with pytest.raises(error):
        check(vae, "wan")
    check(vae, "wan")


def test_a_cache_that_is_left_in_bands_has_its_true_values():
    vae, given, *_ = plain("wan", "decode")
    found = []
    for placement in (A, hp.SequenceParallel({A: 1, B: 1}, slices=3)):
        hp.install(own := copy.deepcopy(vae), placement)
        found.append(cache := [None] * 40)
        for frame in given.to(A).split(1, 2)[:2]:
            own.decoder(frame, feat_cache=cache, feat_idx=[0])
    pairs = [(banded.cpu(), whole.cpu()) for whole, banded in zip(*found) if isinstance(whole, torch.Tensor)]
    assert_same(*map(list, zip(*pairs)), exact=False, tolerance=1e-4)


class Upscaler(nn.Module):
    """Nobody's code, so its shapes are not traced."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 32, 5, padding=2), nn.Conv2d(8, 3, 3, padding=1, padding_mode="reflect")
        self.body = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=2, dilation=2) for _ in range(3)))

    def forward(self, x):
        return self.last(nn.functional.pixel_shuffle(self.body(self.first(x)).relu(), 2))


def test_any_convolutional_net_is_banded(cards, events):
    model, x = Upscaler(), torch.randn(1, 3, 200, 40)
    expected = model(x)
    cards(2 * 32 * x[0, 0].nbytes)
    hp.install(model, ONE_CARD, on_event=events)
    assert_same([model(x), model(x)], [expected] * 2, exact=False)
    assert events.named("picture_banded")
