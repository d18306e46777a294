"""What the nodes say: the Report node's figures for one run, and advice in the nodes' own words."""

import re

import pytest
import torch

import hookparallel as hp
from hookparallel.comfy import nodes, report
from hookparallel.comfy.remedies import FOR_NODES
from hookparallel.errors import REMEDIES
from hookparallel.events import CATALOGUE
from tests.comfy_host import to_scale
from tests.comfy_host.boot import importable, needs_comfyui
from tests.comfy_host.families import build, flux_file, loaded, sample
from tests.support.rig import A, B, C, D, vgpu

pytestmark = [needs_comfyui, pytest.mark.virtual, pytest.mark.usefixtures("comfy")]
PYTHON = re.compile(r"budget|hp\.|\w=|SequenceParallel|Replicate|\bAuto\b|uninstall|Windows")


def chain(*cards):
    return [{"device": card, "percentage": 50} for card in cards]


def prompt(key):
    with importable():
        from comfy_execution.utils import CurrentNodeContext
    return CurrentNodeContext(key, "1")


def shown(patcher):
    return nodes.ShowReport().run(patcher, None)["ui"]["picture"][0]


@pytest.mark.parametrize("mode", ["batch split", "token split"])
def test_the_figures_are_those_of_this_run_without_its_trials(mode):
    (patcher,) = nodes.Place().run(mode, chain(A, B), model=build("flux"))
    for key in "abc":
        with prompt(key):
            sample(patcher)
            picture = shown(patcher)
        assert [(model["calls"], model["is_current"]) for model in picture["models"][:1]] == [(2, True)]
        assert [device["blocks"] for device in picture["devices"][:2]] == [10, 10]
        assert all(0.5 < device["busy"] <= 1 for device in picture["devices"][:2])
        assert picture["verdict"] == f"{A} and {B} computed at the same time."
    with prompt("d"):
        assert "did not use" in shown(patcher)["verdict"] and not shown(patcher)["devices"][0]["blocks"]


def test_a_warning_holds_for_the_runs_that_earn_it():
    (patcher,) = nodes.Place().run("batch split", chain(A, B), model=build("flux"))
    for cfg in (1.0, 8.0, 1.0):
        sample(patcher, cfg=cfg)
        assert ["Raise cfg" in warning for warning in shown(patcher)["warnings"]] == [True] * (cfg == 1)


def test_cards_that_get_no_row_are_warned_of():
    (patcher,) = nodes.Place().run("batch split", chain(A, B, C, D), model=build("flux"))
    sample(patcher)
    assert ["gets none of the 2 rows" in warning for warning in shown(patcher)["warnings"]] == [True, True]
    assert [event["device"] for event in report(patcher)["warnings"] if event["event"] == "replica_idle"] == [C, D]


def test_every_placed_model_of_the_run_is_shown():
    vgpu.configure(*[vgpu.Card(flops=1e8)] * 3)
    (patcher,) = nodes.Place().run("pipeline", chain(A, B), model=build("flux"))
    (clip,) = nodes.PlaceClip().run("offload", chain(C), clip=to_scale.text_encoder(1))
    (vae,) = nodes.PlaceVae().run(C, vae=to_scale.vae())
    with prompt("all"):
        to_scale.encode(clip)
        to_scale.decode(vae, sample(patcher))
        picture = shown(patcher)
    current = [model["name"] for model in picture["models"] if model["is_current"]]
    assert [name.partition(" (")[0] for name in current] == ["Flux", "Text encoder", "VAE"]
    assert "in turn" in picture["verdict"]
    third = next(device for device in picture["devices"] if device["name"] == C)
    assert sum(map(bool, third["held"])) == 2 and sum(device["busy"] for device in picture["devices"]) <= 1.001


def test_the_report_says_why_automatic_left_a_card_idle():
    vgpu.configure(vgpu.Card(flops=1e12, link=1e6), vgpu.Card(flops=1e12, link=1e6))
    (patcher,) = nodes.Place().run("automatic", chain(A, B), model=build("flux"))
    sample(patcher, cfg=1.0)
    assert re.match(rf"{A} computed alone.* did not choose a token split over .*limited by", shown(patcher)["verdict"])


@pytest.mark.parametrize("cards", [(A,), (A, A)])
@pytest.mark.parametrize("mode", ["batch split", "token split", "pipeline"])
def test_a_split_over_one_card_is_warned_of(mode, cards):
    (patcher,) = nodes.Place().run(mode, chain(*cards), model=build("flux"))
    sample(patcher)
    assert [f"Only {A} was named" in warning for warning in shown(patcher)["warnings"]] == [True]
    assert [event["event"] for event in report(patcher)["warnings"]] == ["one_device"]


def test_models_have_their_files_names_also_in_a_report_that_is_linked_to_the_loader(tmp_path):
    paths = [flux_file(tmp_path / f"{name}.safetensors") for name in ("high noise", "low noise")]
    stock = [loaded(path) for path in (*paths, paths[1])]
    patchers = [nodes.Place().run("pipeline", chain(A, B), model=model)[0] for model in stock]
    with prompt("names"):
        for patcher in patchers:
            sample(patcher)
        picture = shown(stock[0])
    names = [model["name"] for model in picture["models"] if model["is_current"]]
    assert sorted(names) == ["high noise", "low noise", "low noise (2)"] and "in turn" in picture["verdict"]


def test_fp8_that_comfyui_widens_gets_no_alarm_on_an_older_card(comfy, tmp_path):
    vgpu.configure(*[vgpu.Card(capability=(8, 6))] * 2)
    stock = comfy.sd.load_diffusion_model(str(flux_file(tmp_path / "flux.safetensors")), {"dtype": torch.float8_e4m3fn})
    stock.load_device = torch.device(A)
    (patcher,) = nodes.Place().run("pipeline", chain(A, B), model=stock)
    sample(patcher)
    assert torch.float8_e4m3fn in {weight.dtype for weight in patcher.model.parameters()}
    assert not shown(patcher)["warnings"]


def test_the_part_of_an_expert_string_after_the_hash_is_honoured():
    (patcher,) = nodes.Donor().run(A, 4.0, "cpu", f"#{B};0.0005;{C}", model=build("flux"))
    sample(patcher)
    assert shown(patcher)["verdict"] == f"{B} computed alone, and {C} only held weights."


@pytest.mark.parametrize(
    ("act", "said"),
    [
        (
            lambda model: nodes.DeviceList().run(device_1=A, pct_1=0, device_2=B, pct_2=0),
            "Every share in the Device List is 0",
        ),
        (
            lambda model: nodes.Donor().run(A, 4.0, "cpu", "cuda0;2,5GB", model=model),
            "'cuda0;2,5GB'.*Correct expert_mode_allocations",
        ),
        (lambda model: nodes.Donor().run(A, 4.0, "cpu", "vgpu:11,1gb", model=model), "does not see 'vgpu:11'"),
        (lambda model: nodes.Donor().run(A, 4.0, "disk", model=model), "Use 'cpu' instead"),
    ],
)
def test_an_error_quotes_what_was_typed_and_names_no_python(act, said):
    with pytest.raises(hp.HookParallelError, match=said) as raised:
        act(build("flux"))
    assert not PYTHON.search(str(raised.value))


@pytest.mark.parametrize("mode", ["automatic", "pipeline", "offload", "batch split"])
def test_advice_on_memory_names_no_python(mode):
    stock = build("flux")
    with to_scale.machine(0.06, 0.06), pytest.raises(hp.HookParallelError) as raised:
        sample(nodes.Place().run(mode, chain(A, B), model=stock)[0])
    assert not PYTHON.search(str(raised.value))
    (patcher,) = nodes.Place().run(mode, chain(A, B), model=stock)
    with torch.inference_mode():
        sample(patcher, cfg=1.0)
    assert not PYTHON.search(nodes.ShowReport().run(patcher, None)["result"][0])


def test_no_warning_in_the_catalogue_names_python():
    names = CATALOGUE.keys() - {"read_by_name", "dequantized", "nothing_quantized"}  # only weights= raises these
    messages = [CATALOGUE[name].message for name in names if CATALOGUE[name].level == "warning"]
    messages += FOR_NODES.values()
    assert FOR_NODES.keys() == REMEDIES.keys()
    assert [message for message in messages if PYTHON.search(message)] == []
