import importlib.machinery
import json
import sys
import types

import pytest
import torch
from torch.nn import functional

from hookparallel.cli import self_tests
from tests.cli.running import run
from tests.support.rig import A, B, vgpu

attention = functional.scaled_dot_product_attention


@pytest.fixture
def two_cards(monkeypatch):
    """And no weight format but the doctor's own, to save time."""
    monkeypatch.setattr("hookparallel.devices.backend.accelerators", lambda: [A, B])
    monkeypatch.setattr(self_tests, "_KITCHEN", {})


def pretend_installed(monkeypatch, name, **functions):
    module = types.ModuleType(name)
    vars(module).update(functions, __spec__=importlib.machinery.ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.virtual
def test_it_measures_finds_a_broken_link_and_tries_every_mode():
    vgpu.configure(vgpu.Card(2e8, 1e9, 2e9), vgpu.Card(1e8, 3e9, 1e9), broken_links=((1, 0),))
    found = run("doctor", "--json")
    assert [found["devices"][A][key] for key in ("flops", "link")] == pytest.approx([1e9, 2e9], rel=0.01)
    assert [link["between"] for link in found["links"] if not link["copies_intact"]] == [[A, B]]
    assert set(found["self_tests"].values()) == {"passed"}
    assert {"a job under auto", "comfy-kitchen nvfp4", "token split with vgpu:3"} <= found["self_tests"].keys()


@pytest.mark.virtual
def test_it_fails_when_a_self_test_does(two_cards):
    vgpu.configure(*[vgpu.Card(1e6)] * 4)
    assert "FAILED" in run("doctor", code=1)


@pytest.mark.cards(2)
def test_it_fails_when_a_split_is_refused(two_cards, monkeypatch):
    def whole_forward(block, x):
        """A convolution along all rows and tokens."""
        return torch.conv1d(x.flatten(0, 1).T, block.out.weight[..., None]).T.view_as(x)

    monkeypatch.setattr("hookparallel.cli.self_tests._Block.forward", whole_forward)
    outcomes = run("doctor", "--json", code=1)["self_tests"]
    assert all("not split" in outcomes[f"{kind} split with {B}"] for kind in ("batch", "token"))
    assert outcomes[f"pipeline with {B}"] == "passed"


@pytest.mark.virtual
def test_it_tries_installed_attention_kernels_and_names_no_path(two_cards, monkeypatch):
    def wrong_on_the_second_card(*given):
        return attention(*(each.transpose(1, 2) for each in given)).transpose(1, 2) * (1 + given[0].device.index)

    def broken(*given):
        raise ImportError(r"DLL load failed: C:\Users\Jo Doe\site packages\x.pyd, from '/home/jo doe/venv' (```)")

    pretend_installed(monkeypatch, "sageattention", sageattn=vgpu.on_default_stream(attention))
    pretend_installed(monkeypatch, "flash_attn", flash_attn_func=wrong_on_the_second_card)
    pretend_installed(monkeypatch, "xformers")
    pretend_installed(monkeypatch, "xformers.ops", memory_efficient_attention=broken)
    text = run("doctor", code=1)
    outcomes = dict(line.split(maxsplit=1) for line in text.splitlines() if " " in line.strip())
    assert outcomes["SageAttention"] == "passed" and outcomes["FlashAttention"].startswith("FAILED")
    assert outcomes["xFormers"].startswith("skipped") and "DLL load failed" in text and "doe" not in text.lower()
    assert text.startswith("```\n") and text.count("```") == 2


@pytest.mark.virtual
def test_the_benchmark_compares_predicted_and_measured_steps(two_cards, monkeypatch):
    monkeypatch.setattr("hookparallel.cli.self_tests.run", lambda cards: {})
    vgpu.configure(*[vgpu.Card(1e9, 1e9, 1e7)] * 2)
    rows = run("doctor", "--benchmark", "--json")["benchmark"]
    assert len({row["choice"] for row in rows}) > 3, json.dumps(rows)
    assert [row["predicted_seconds"] / row["measured_seconds"] for row in rows] == pytest.approx([1] * 5, rel=0.15)
