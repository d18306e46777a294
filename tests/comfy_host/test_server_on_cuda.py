"""The real server as it starts on NVIDIA cards, with dynamic VRAM and the real allocator. See tests/fakecuda."""

import os
import sys

import pytest
import torch

from tests import fakecuda
from tests.comfy_host.boot import FOLDER, needs_comfyui
from tests.comfy_host.families import FAMILIES
from tests.comfy_host.server import serving

pytestmark = [needs_comfyui, pytest.mark.virtual, pytest.mark.timeout(900)]
MODES = "automatic", "pipeline", "offload", "batch split", "token split", "interleaved"
CONTEXT, RESERVED = 3e8, 1.2 * 2**30  # by the driver, and by ComfyUI
NODES = """
import torch


class Inputs:
    RETURN_TYPES, FUNCTION = ("CONDITIONING", "CONDITIONING", "LATENT"), "run"
    INPUT_TYPES = classmethod(lambda cls: {})

    def run(self):
        drawn = [torch.randn(1, 6, WIDTH, generator=torch.Generator().manual_seed(seed)) for seed in (2, 3)]
        conds = [[[each, {"pooled_output": each[:, 0, :POOLED]}]] for each in drawn]
        return *conds, {"samples": torch.zeros(1, 16, 8, 8)}


class Values:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = classmethod(lambda cls: {"required": {"latent": ("LATENT",)}})

    def run(self, latent):
        return {"ui": {"values": latent["samples"].flatten().tolist()}}


NODE_CLASS_MAPPINGS = {"Inputs": Inputs, "Values": Values}
"""


@pytest.mark.parametrize("is_full", [False, True])
def test_each_mode_gives_the_image_of_dynamic_vram_and_leaves_that_working(is_full, tmp_path):
    def prepare(base):
        sizes = "WIDTH, POOLED = {}, {}\n".format(*FAMILIES["flux"][3:])
        (base / "custom_nodes/test_nodes.py").write_text(sizes + NODES)

    card = CONTEXT + RESERVED + (1.2e7 if is_full else 4e9)
    environment = fakecuda.environment(cards=f"{card},{card + 2e7}", context=CONTEXT, workspace=8.5e6)
    command = [sys.executable, os.path.join(FOLDER, "main.py")]
    with serving(tmp_path, prepare, ["--cache-classic"], command=command, environment=environment) as server:
        expected = server.sample("load")[0]
        assert "DynamicVRAM support detected and enabled" in server.console.read_text()
        for mode in MODES:
            values, text = server.sample("placed", placed=("HookParallelPlace", {"model": ["load", 0], "mode": mode}))
            assert (values - expected).norm() < 0.02 * expected.norm(), mode  # a LoRA rounds otherwise in bf16
            assert "2 calls" in text and "was not placed" not in text, text
            assert "split" not in mode or "cuda:0 and cuda:1 computed at the same time" in text, text
            assert mode != "offload" or ("holds nothing" in text) != is_full, text
        assert torch.equal(server.sample("load")[0], expected)
