"""The nodes of KJNodes, TeaCache and IPAdapter plus around ours, where the checkout has those in custom_nodes."""

import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional

from hookparallel.comfy import nodes, report
from tests.comfy_host import families
from tests.comfy_host.boot import FOLDER, importable, needs_comfyui
from tests.comfy_host.families import build, sample
from tests.support.rig import A, B, assert_same, vgpu

pytestmark = [needs_comfyui, pytest.mark.virtual]
CHAIN = [{"device": A, "percentage": 60}, {"device": B, "percentage": 40}]
MODES = {"automatic": 1.0, "token split": 1.0, "pipeline": 1.0, "batch split": 2.0, "interleaved": 2.0}  # and the cfg


def module_of(pack, name):
    """Without the pack's ``__init__``, which would import the libraries of all its other nodes."""
    folder = Path(FOLDER, "custom_nodes", pack)
    if not folder.is_dir():
        pytest.skip(f"COMFYUI_DIR has no custom_nodes/{pack}")
    sys.modules.setdefault(pack, types.ModuleType(pack)).__path__ = [str(folder)]
    with importable():
        return importlib.import_module(f"{pack}.{name}")


def kj(name="model_optimization_nodes"):
    with importable():
        server = importlib.import_module("server")
    with mock.patch.object(server.PromptServer, "instance", mock.Mock(), create=True):  # its previews go there
        return module_of("ComfyUI-KJNodes", f"nodes.{name}")


def sageattn(q, k, v, attn_mask=None, is_causal=False, tensor_layout="HND"):
    """Like the real one, it needs its tensors' addresses."""
    with torch._C.DisableTorchFunction():
        assert q.data_ptr()
    flip = (lambda each: each.transpose(1, 2)) if tensor_layout == "NHD" else (lambda each: each)
    return flip(functional.scaled_dot_product_attention(*(flip(each).float() for each in (q, k, v)), attn_mask))


def with_sage(model):
    stand_in = sys.modules["sageattention"] = types.ModuleType("sageattention")
    stand_in.sageattn, sageattn.__module__ = sageattn, "sageattention.core"
    try:
        return kj().PathchSageAttentionKJ().patch(model, "auto")[0]
    finally:
        del sys.modules["sageattention"]


def compiled(model):
    torch._dynamo.reset()
    return kj().TorchCompileModelAdvanced().patch(model, "eager", False, None, "false", 64, True, False)[0]


def with_teacache(model):
    import comfy.ldm.lightricks.model as lightricks

    # TeaCache is older than this ComfyUI: it imports a name that is gone, and its forward lacks an argument.
    vars(lightricks).setdefault("precompute_freqs_cis", None)
    pack = module_of("ComfyUI-TeaCache", "nodes")
    forward = vars(pack).setdefault("its_own_forward", pack.teacache_flux_forward)
    pack.teacache_flux_forward = lambda *args, timestep_zero_index=None, **kwargs: forward(*args, **kwargs)
    return pack.TeaCache().apply_teacache(model, "flux", 2.0, 0.0, 1.0, "cuda")[0]


def with_ipadapter(model):
    plus, model, generator = module_of("ComfyUI_IPAdapter_plus", "IPAdapterPlus"), model.clone(), torch.Generator()
    drawn = [
        torch.randn(size, generator=generator.manual_seed(seed))
        for seed, size in enumerate([(128, 32), (1, 4, 32)] * 2)
    ]
    weights = {
        "image_proj": plus.ImageProjModel(32, 32, 4).state_dict(),
        "ip_adapter": {"1.to_k_ip.weight": drawn[0] / 4, "1.to_v_ip.weight": drawn[2] / 4},
    }
    adapter = plus.IPAdapter(weights, cross_attention_dim=32, output_cross_attention_dim=32, clip_embeddings_dim=32)
    given = {"ipadapter": adapter.to(A), "module_key": "1", "cond": drawn[1].to(A), "uncond": drawn[3].to(A)}
    plus.set_model_patch_replace(model, {**given, "sigma_start": 1e9, "sigma_end": 0.0}, ("middle", 0, 0))
    return model


def negative(name):
    return families.conditioning(name, 7)


PATCHES = {
    "Sage attention": ("wan", with_sage),
    "compiled blocks": ("wan", compiled),
    "Wan NAG": ("wan", lambda model: kj().WanVideoNAG().patch(model, negative("wan"), 11.0, 0.25, 2.5)[0]),
    "Enhance-A-Video": (
        "wan",
        lambda model: kj().WanVideoEnhanceAVideoKJ().enhance(model, 2.0, {"samples": torch.zeros(1, 16, 3, 6, 2)})[0],
    ),
    "Wan in chunks": ("wan", lambda model: kj().WanChunkFeedForward.execute(model, 3, 1).result[0]),
    "H3 in chunks": ("h3", lambda model: kj("minimax_nodes").MiniMaxChunkFeedForward.execute(model, 3, 1).result[0]),
    "H3 by heads": ("h3", lambda model: kj("minimax_nodes").MiniMaxLowVRAMAttention.execute(model, 2).result[0]),
    "LTX-2 in chunks": ("ltx2", lambda model: kj("ltxv_nodes").LTXVChunkFeedForward.execute(model, 3, 1).result[0]),
    "LTX-2 tuner": (
        "ltx2",
        lambda model: kj("ltxv_nodes").LTX2AttentionTunerPatch.execute(model, "", 1.5, 1, 1, 1, False).result[0],
    ),
    "TeaCache": ("flux", with_teacache),
    "IPAdapter": ("sdxl", with_ipadapter),
}


@pytest.mark.parametrize("case", PATCHES)
@torch.inference_mode()
def test_a_real_node_gives_stocks_result_in_each_mode(case, comfy, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: torch.device(A))
    (name, patch), management = PATCHES[case], comfy.model_management
    vgpu.configure(*[vgpu.Card(flops=1e8)] * 2)
    for turn, (mode, cfg) in enumerate(MODES.items()):
        expected = sample(patch(build(name)), name, cfg=cfg, steps=4)
        management.unload_all_models()
        if turn % 2:
            patcher = nodes.Place().run(mode, CHAIN, model=patch(build(name)))[0]
        else:
            patcher = patch(nodes.Place().run(mode, CHAIN, model=build(name))[0])
        with vgpu.measure() as reading:
            assert_same(sample(patcher, name, cfg=cfg, steps=4), expected, exact=False, tolerance=5e-3)
        warnings = [each["message"] for each in report(patcher)["warnings"]]
        assert reading.flops.get(B, 0) > 0.15 * reading.flops[A] or warnings or mode == "automatic", mode
        assert case != "Sage attention" or not report(patcher)["gathered"], mode
        management.unload_all_models()
