"""Workflows that were saved with ComfyUI-MultiGPU or ParallelAnything, through the server of a fresh clone."""

import subprocess
import sys

import pytest
import torch

from tests.comfy_host.boot import boot, importable, needs_comfyui
from tests.comfy_host.server import ROOT, clone, serving
from tests.comfy_host.test_gguf import PACK, gguf_flux
from tests.support.rig import A, B

# Real text encoders and checkpoints are too large, so their loaders get small ones.
SMALL_MODELS = """
import comfy.sd
from tests.comfy_host import families, to_scale

comfy.sd.load_clip = lambda **_: families.text_encoder("cpu")
comfy.sd.load_checkpoint_guess_config = lambda *_, **__: (
    families.build("flux", "cpu", **families.LOADABLE), families.text_encoder("cpu"), to_scale.vae("cpu"), None
)
NODE_CLASS_MAPPINGS = {}
"""
D = ["compute_device", "virtual_vram_gb", "donor_device", "expert_mode_allocations", "eject_models"]
PARTS = [f"{part}_{name}" for part in ("unet", "clip") for name in D[:3]]
WIDGETS = {
    "UNETLoaderDisTorch2MultiGPU": ["unet_name", "weight_dtype", *D],
    "VAELoaderMultiGPU": ["vae_name", "device"],
    "CLIPLoaderMultiGPU": ["clip_name", "type", "device"],
    "UNETLoaderMultiGPU": ["unet_name", "weight_dtype", "device"],
    "VAELoaderDisTorch2MultiGPU": ["vae_name", *D],
    "CLIPLoaderDisTorch2MultiGPU": ["clip_name", "type", "device", *D[1:]],
    "DualCLIPLoaderMultiGPU": ["clip_name1", "clip_name2", "type", "device"],
    "TripleCLIPLoaderMultiGPU": ["clip_name1", "clip_name2", "clip_name3", "device"],
    "DualCLIPLoaderGGUFMultiGPU": ["clip_name1", "clip_name2", "type", "device"],
    "UnetLoaderGGUFDisTorch2MultiGPU": ["unet_name", *D],
    "UnetLoaderGGUFMultiGPU": ["unet_name", "device"],
    "CLIPLoaderGGUFMultiGPU": ["clip_name", "type", "device"],
    "UnetLoaderGGUFDisTorchMultiGPU": ["unet_name", "device", D[1], "use_other_vram", D[3]],
    "CheckpointLoaderSimpleMultiGPU": ["ckpt_name", "device"],
    "CheckpointLoaderSimpleDisTorch2MultiGPU": ["ckpt_name", *D],
    "CheckpointLoaderAdvancedMultiGPU": ["ckpt_name", "unet_device", "clip_device", "vae_device"],
    "CheckpointLoaderAdvancedDisTorch2MultiGPU": [
        "ckpt_name", *PARTS, "vae_device", f"unet_{D[3]}", f"clip_{D[3]}", "high_precision_loras", "eject_models",
    ],
    "ParallelAnything": ["model", "device_chain", "workload_split", "auto_vram_balance", "purge_cache", "purge_models"],
    "ParallelDevice": ["device_id", "percentage", "previous_devices"],
}  # fmt: skip
UNET, GGUF = {"unet_name": "flux.safetensors", "weight_dtype": "default"}, {"unet_name": "flux.gguf"}
CHECKPOINT, DONOR = {"ckpt_name": "small.safetensors"}, {"virtual_vram_gb": 0.001, "donor_device": A}
needs_gguf = pytest.mark.skipif(not PACK.is_dir(), reason="COMFYUI_DIR has no custom_nodes/ComfyUI-GGUF")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def prepare(base):
        (base / "custom_nodes/small_models.py").write_text(SMALL_MODELS)
        for folder in ("checkpoints", "text_encoders"):
            (base / "models" / folder / "small.safetensors").touch()
        if PACK.is_dir():
            (base / "custom_nodes" / PACK.name).symlink_to(PACK)
            gguf_flux(boot(), base / "models/diffusion_models/flux.gguf")

    with serving(tmp_path_factory.mktemp("comfyui"), prepare) as running:
        yield running


@needs_gguf
def test_widgets_keep_the_order_in_which_workflows_list_their_values(server):
    known = server.ask("/object_info")
    assert {name: sum(known[name]["input_order"].values(), []) for name in WIDGETS} == WIDGETS  # noqa: RUF017
    assert all(known[name]["deprecated"] for name in WIDGETS)


@needs_gguf
@pytest.mark.parametrize(
    ("stock", "kind", "inputs", "said"),
    [
        ("UNETLoader", "MultiGPU", {**UNET, "device": B}, f"{B} computed alone, and held"),
        (
            "UNETLoader",
            "DisTorch2MultiGPU",
            {**UNET, "compute_device": B, **DONOR},
            f"{B} computed alone, and {A} only",
        ),
        ("UNETLoader", "DisTorch2MultiGPU", {**UNET, "compute_device": B, "virtual_vram_gb": 0}, "held the whole"),
        ("UNETLoader", "DisTorch2MultiGPU", {**UNET, "compute_device": B, D[3]: f"{B},50%;cpu,50%"}, "and RAM only"),
        ("UnetLoaderGGUF", "MultiGPU", {**GGUF, "device": B}, f"{B} computed alone"),
        ("UnetLoaderGGUF", "DisTorch2MultiGPU", {**GGUF, "compute_device": B, **DONOR}, f"and {A} only"),
        (
            "UnetLoaderGGUF",
            "DisTorchMultiGPU",
            {**GGUF, "device": B, D[1]: 0.001, "use_other_vram": True},
            f"and {A} only",
        ),
        ("CheckpointLoaderSimple", "MultiGPU", {**CHECKPOINT, "device": B}, f"{B} computed alone"),
        ("CheckpointLoaderSimple", "DisTorch2MultiGPU", {**CHECKPOINT, "compute_device": B, **DONOR}, f"and {A} only"),
    ],
)
def test_a_loader_gives_stocks_result_on_the_devices_that_it_names(server, stock, kind, inputs, said):
    files = {name: value for name, value in inputs.items() if name in {**UNET, **CHECKPOINT}}
    expected, _ = server.sample("old", old=(stock, files))
    values, text = server.sample("old", old=(stock + kind, inputs))
    torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-3)
    assert said in text


@needs_comfyui
@pytest.mark.parametrize(
    ("kind", "inputs", "clip", "vae"),
    [
        ("CLIPLoaderMultiGPU", {"clip_name": "small.safetensors", "type": "wan", "device": B}, 0, None),
        (
            "CLIPLoaderDisTorch2MultiGPU",
            {"clip_name": "small.safetensors", "type": "wan", "device": B, **DONOR},
            0,
            None,
        ),
        ("TripleCLIPLoaderMultiGPU", {**{f"clip_name{n}": "small.safetensors" for n in "123"}, "device": B}, 0, None),
        ("VAELoaderMultiGPU", {"vae_name": "pixel_space", "device": B}, None, 0),
        ("VAELoaderDisTorch2MultiGPU", {"vae_name": "pixel_space", "compute_device": B, D[1]: 0}, None, 0),
        ("CheckpointLoaderAdvancedMultiGPU", {**CHECKPOINT, "unet_device": A, "clip_device": B, "vae_device": B}, 1, 2),
        ("CheckpointLoaderAdvancedDisTorch2MultiGPU", {**CHECKPOINT, "clip_compute_device": B, "vae_device": B}, 1, 2),
    ],
)
def test_encoders_and_vaes_compute_on_their_devices(server, kind, inputs, clip, vae):
    def used(**wires):
        return server.run(old=(kind, inputs), source=("Inputs", {}), use=("Parts", wires))["use"]

    if clip is not None:
        found, expected = used(clip=["old", clip]), used(clip=["source", 3])
        assert found["device"] == [B] and found["values"] == pytest.approx(expected["values"], abs=1e-3)
    if vae is not None:
        assert used(vae=["old", vae])["device"] == [B]


@needs_comfyui
def test_parallel_anything(server):
    expected, _ = server.sample("load")
    chains = {
        "first": ("ParallelDevice", {"device_id": A, "percentage": 50}),
        "chain": ("ParallelDevice", {"device_id": B, "percentage": 50, "previous_devices": ["first", 0]}),
        "list": (
            "ParallelDeviceList",
            {"device_1": A, "pct_1": 50, "device_2": B, "pct_2": 50, "device_3": "cuda:7", "pct_3": 0},
        ),
    }
    for chain in ("chain", "list"):
        values, text = server.sample(
            "old", old=("ParallelAnything", {"model": ["load", 0], "device_chain": [chain, 0]}), **chains
        )
        torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-3)
        assert f"{A} and {B} computed at the same time" in text


@needs_comfyui
def test_the_names_of_a_pack_that_is_there_are_left_alone(comfy, monkeypatch):
    from hookparallel.comfy.pack import mappings

    with importable():
        import nodes
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "UNETLoaderMultiGPU", object)
    assert "UNETLoaderMultiGPU" not in mappings()[0] and "VAELoaderMultiGPU" in mappings()[0]


def test_the_suite_runs_in_a_checkout_that_has_the_packages_name(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    clone(tmp_path / "hookparallel")
    command = [sys.executable, "-m", "pytest", "-q", "tests/memory/test_profile.py"]
    done = subprocess.run(command, cwd=tmp_path / "hookparallel", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]
