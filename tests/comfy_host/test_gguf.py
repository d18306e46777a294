"""GGUF models, through ComfyUI-GGUF where the checkout has it in custom_nodes."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import hookparallel as hp
from hookparallel.comfy import place, report
from tests.comfy_host import families
from tests.comfy_host.boot import FOLDER, importable
from tests.comfy_host.families import sample, with_lora
from tests.comfy_host.placements import MODES, assert_really_placed, placed
from tests.support.rig import LIKE, A, B, assert_same, vgpu

PACK = Path(FOLDER or "", "custom_nodes", "ComfyUI-GGUF")
pytestmark = pytest.mark.skipif(not PACK.is_dir(), reason="COMFYUI_DIR has no custom_nodes/ComfyUI-GGUF")


@torch.inference_mode()
def gguf_flux(comfy, path):
    import gguf

    writer = gguf.GGUFWriter(path, "flux")
    for key, weight in families.build("flux", **families.LOADABLE).model.diffusion_model.state_dict().items():
        kind = gguf.GGMLQuantizationType["Q4_0" if "blocks" in key and weight.dim() == 2 else "F32"]
        writer.add_tensor(key, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    with importable():
        sys.path.append(str(PACK.parent))
        pack = importlib.import_module(f"{PACK.name}.nodes")
    options = {"custom_operations": pack.GGMLOps(), "dtype": torch.float32}
    patcher = comfy.sd.load_diffusion_model_state_dict(pack.gguf_sd_loader(str(path)), model_options=options)
    patcher.load_device = torch.device(A)
    return pack.GGUFModelPatcher.clone(patcher)


def test_a_gguf_model_with_a_lora(comfy, tmp_path):
    stock = gguf_flux(comfy, tmp_path / "flux.gguf")
    plain, expected = sample(stock), sample(with_lora(stock))
    assert (plain - expected).abs().max() > 1e-2
    for mode in MODES:
        without = placed(stock, mode)
        for patcher, wanted in [(with_lora(without), expected), (without, plain)]:
            assert_same(sample(patcher), wanted, exact=LIKE and mode != "batch", tolerance=1e-3)
            assert_really_placed(patcher, mode)
            assert stock.model.diffusion_model.single_blocks[0].linear1.weight.tensor_type.name == "Q4_0"
    assert_same(sample(stock), plain, exact=True)


@pytest.mark.virtual
@pytest.mark.parametrize("mode", MODES)
def test_a_lora_moves_no_packed_weight_and_unloading_returns_to_the_mapping(comfy, mode, tmp_path, events):
    def addresses():
        return [weight.data_ptr() for weight in stock.model.parameters() if weight.dtype == torch.uint8]

    strengths = 1.0, 0.5, 0.25
    reference, stock = (gguf_flux(comfy, tmp_path / f"{name}.gguf") for name in "ab")
    expected, mapped = [sample(with_lora(reference, strength=strength)) for strength in strengths], addresses()
    without = placed(stock, mode, on_event=events)
    sample(without)
    resting = addresses()
    for strength, wanted in zip(strengths, expected):
        patcher = with_lora(without, strength=strength)
        with torch.inference_mode(), vgpu.measure() as reading:
            comfy.model_management.load_models_gpu([patcher])
        assert_same(sample(patcher), wanted, exact=False, tolerance=1e-3)
        assert not reading.bytes and addresses() == resting
    assert len(events.named("installed")) == 1 and not events.named("weights_changed")
    comfy.model_management.unload_all_models()
    assert addresses() == mapped != resting


@pytest.mark.cards(2)
def test_each_card_of_a_token_split_unpacks_the_weights_and_merges_the_lora(comfy, tmp_path):
    stock = with_lora(gguf_flux(comfy, tmp_path / "flux.gguf"))
    expected, patcher = sample(stock), place(stock, hp.SequenceParallel({A: 1, B: 1}), strict=True)
    assert_same(sample(patcher), expected, exact=False, tolerance=1e-3)
    found = report(patcher)
    assert found["split_share"] > 0.7 and found["moved_last_call"][f"{A}>{B}"] < stock.model_size() / 2
