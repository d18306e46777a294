"""Place VAE on a card that is too small for the decode. ComfyUI would fall back to tiles, which change the picture."""

from unittest import mock

import pytest
import torch

from hookparallel.comfy import nodes, report
from tests.comfy_host import families, to_scale
from tests.comfy_host.boot import boot, importable, needs_comfyui
from tests.support.rig import A, allocated, assert_same, vgpu

pytestmark = [needs_comfyui, pytest.mark.virtual, pytest.mark.usefixtures("comfy")]


def image_vae():
    sizes = {
        "ch": 32,
        "ch_mult": [1] * 4,
        "num_res_blocks": 1,
        "attn_resolutions": [],
        "resolution": 8,
        "z_channels": 4,
    }
    config = {"params": {"embed_dim": 4, "ddconfig": {**sizes, "double_z": True, "in_channels": 3, "out_ch": 3}}}
    with mock.patch("logging.warning"):  # of the weights that it lacks until it is filled
        found = boot().sd.VAE({}, torch.device(A), config, torch.float32)
    families.filled(found.first_stage_model)
    return found, torch.randn(1, 4, 40, 8)


def video_vae():
    with importable():
        from comfy.ldm.wan.vae import WanVAE

    sizes = {"dim": 8, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True]}
    state = families.filled(WanVAE(**sizes)).state_dict()
    return boot().sd.VAE(state, torch.device(A), dtype=torch.float32), torch.randn(1, 16, 4, 30, 6)


@pytest.mark.parametrize("build", [image_vae, video_vae])
@torch.inference_mode()
def test_a_decode_on_a_third_of_its_memory_gives_the_untiled_picture(build, comfy, cards, monkeypatch):
    vae, latent = build()
    floor = allocated(collect=True)[0]
    with vgpu.measure() as reading:
        expected = vae.decode(latent)
    need = reading.peak[0] - floor
    comfy.model_management.unload_all_models()
    vae.memory_used_decode = lambda shape, dtype: need
    vae.decode_tiled_ = vae.decode_tiled_3d = None
    with to_scale.machine(need / 3 / to_scale.GB):
        (placed,) = nodes.PlaceVae().run(A, vae=vae)
        for _ in range(2):
            assert_same(placed.decode(latent), expected, exact=False, tolerance=1e-4)
        assert not report(placed)["warnings"]
