"""The real server, on loopback, with the pack installed."""

import json
import urllib.error

import pytest
import torch

from hookparallel.comfy.nodes import NODE_CLASS_MAPPINGS
from tests.comfy_host.boot import needs_comfyui
from tests.comfy_host.server import serving
from tests.support.rig import A, B

pytestmark = [needs_comfyui, pytest.mark.virtual]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("comfyui")) as running:
        yield running


def test_a_prompt_through_each_node(server):
    expected, text = server.sample("load")
    assert "no placement" in text
    chains = {
        "first": ("HookParallelDevice", {"device_id": A, "percentage": 60}),
        "chain": ("HookParallelDevice", {"device_id": B, "percentage": 40, "previous_devices": ["first", 0]}),
        "list": ("HookParallelDeviceList", {"device_1": A, "pct_1": 50, "device_2": B, "pct_2": 50}),
    }
    donor = {"compute_device": A, "virtual_vram_gb": 0.001, "donor_device": B}
    cases = [
        ("HookParallelPlace", {"mode": "automatic"}, "split"),
        ("HookParallelPlace", {"mode": "pipeline", "device_chain": ["chain", 0]}, "pipeline"),
        ("HookParallelPlace", {"mode": "batch split", "device_chain": ["list", 0]}, "batch split"),
        ("HookParallelPlace", {"mode": "token split", "device_chain": ["list", 0]}, "token split"),
        ("HookParallelPlace", {"mode": "offload", "device_chain": ["list", 0]}, "holds nothing"),
        ("HookParallelChain", {"device_chain": ["list", 0]}, "batch split"),
        ("HookParallelChain", {"device_chain": ["chain", 0], "workload_split": False}, "pipeline"),
        ("HookParallelDonor", donor, f"{B}>{A}"),
    ]
    for kind, inputs, said in cases:
        values, text = server.sample("placed", placed=(kind, {"model": ["load", 0], **inputs}), **chains)
        torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-3)
        assert said in text and A in text and "2 calls" in text
    assert "was named as donor and holds nothing" in server.console.read_text()

    def encoded(clip, **nodes):
        text = ("CLIPTextEncode", {"clip": clip, "text": "a lighthouse"})
        outputs = server.run(**nodes, source=("Inputs", {}), text=text, values=("Values", {"text": ["text", 0]}))
        return torch.tensor(outputs["values"]["values"])

    encoders = [
        ("HookParallelPlaceCLIP", {"mode": "automatic"}),
        ("HookParallelPlaceCLIP", {"mode": "pipeline", "device_chain": ["list", 0]}),
        ("HookParallelDonorCLIP", donor),
    ]
    expected = encoded(["source", 3])
    for kind, inputs in encoders:
        values = encoded(["placed", 0], placed=(kind, {"clip": ["source", 3], **inputs}), **chains)
        torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-3)
    others = {
        "vae": ("HookParallelPlaceVAE", {"vae": ["source", 0], "device": B}),
        "control": ("HookParallelPlaceControlNet", {"control_net": ["source", 1], "device": B, "reserve_gb": 0.5}),
    }
    plain = server.run(source=("Others", {}), use=("Use", {"vae": ["source", 0], "control": ["source", 1]}))["use"]
    found = server.run(**others, source=("Others", {}), use=("Use", {"vae": ["vae", 0], "control": ["control", 0]}))[
        "use"
    ]
    assert found["values"] == pytest.approx(plain["values"], abs=1e-3) and found["devices"] == [B, B]
    used = {kind for kind, *_ in [*cases, *encoders, *chains.values(), *others.values()]}
    assert used | {"HookParallelReport"} == set(NODE_CLASS_MAPPINGS)


@pytest.mark.parametrize("name", ["compute_device", "donor_device"])
def test_an_absent_card_is_refused_with_advice(server, name):
    inputs = {"model": ["load", 0], "compute_device": A, "virtual_vram_gb": 0.001, "donor_device": B, name: "cuda:7"}
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.sample("placed", placed=("HookParallelDonor", inputs))
    with refusal.value as reply:
        errors = json.load(reply)["node_errors"]
    assert refusal.value.code == 400 and list(errors) == ["placed"]
    advice = errors["placed"]["errors"][0]["details"]
    assert "cuda:7" in advice and "--cuda-device" in advice
