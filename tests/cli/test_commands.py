import json
import subprocess
import sys

import pytest
import torch

import hookparallel as hp
from tests.cli.running import run
from tests.support import models
from tests.support.models import Toy, sample
from tests.support.rig import CARDS, A, B, assert_same, reference, vgpu, weight_bytes


def test_the_demo_in_a_process_of_its_own():
    result = subprocess.run([sys.executable, "-m", "hookparallel", "demo"], capture_output=True, text=True, check=True)
    assert "matches the unplaced model" in result.stdout and "blocks run" in result.stdout
    assert "Warning" not in result.stderr


def test_the_demo_uses_every_card_and_writes_a_timeline(tmp_path):
    found = run("demo", "--json", "--timeline", tmp_path / "step.json")
    assert found["matches"] and all(found["report"]["devices"][card]["block_calls"] for card in CARDS[:4])
    assert json.loads((tmp_path / "step.json").read_text())["traceEvents"]


@pytest.fixture
def files(tmp_path):
    model = Toy(count=12)
    card = {"memory": weight_bytes(model) * 3 // 4}
    machine = tmp_path / "machine.json"
    machine.write_text(json.dumps({A: card, "cpu": {"memory": "1GB"}}), encoding="utf-8-sig")
    return model, models.save(model, tmp_path / "modèle.safetensors"), machine


@pytest.mark.parametrize(
    ("kind", "options"), [("vit", []), ("mixtral", ["--dtype", "bfloat16"]), ("t5", ["--class", "T5EncoderModel"])]
)
def test_a_plan_from_a_folder_is_the_real_models(kind, options, tmp_path):
    import transformers

    from tests.checkpoint.architectures import transformers_model

    source, machine = transformers_model(kind, num_hidden_layers=12), tmp_path / "machine.json"
    source.save_pretrained(tmp_path)
    machine.write_text(json.dumps({A: {"memory": weight_bytes(source) // 3}, "cpu": {"memory": "1GB"}}))
    run("plan", tmp_path, "--machine", machine, "--save", tmp_path / "plan.json", *options)
    cls, dtype = (
        transformers.T5EncoderModel if kind == "t5" else type(source),
        "bfloat16" if kind == "mixtral" else None,
    )
    model = hp.from_pretrained(cls, tmp_path, tmp_path / "plan.json", dtype=dtype)
    assert hp.installation_of(model).placement.rows == hp.plan(model, "auto", machine=machine).rows


def test_a_plan_from_the_header_can_be_saved_and_installed(files, tmp_path):
    model, checkpoint, machine = files
    text = run("plan", checkpoint, "--machine", machine, "--save", tmp_path / "plan.json")
    assert "streaming from cpu" in text and "[####" in text and "s a step predicted" in text
    memory = run("plan", checkpoint, "--machine", machine, "--json")["memory"][A]
    assert 0.7 * memory["total"] < memory["used"] < memory["total"]
    x = sample()
    expected = reference(model, x)
    installation = hp.install(model.to("meta"), tmp_path / "plan.json", weights=checkpoint)
    assert_same(model(x), expected, exact=True)
    assert installation.report()["mode"] == "offload"


def test_a_plan_for_this_machine(files):
    assert run("plan", files[1], "--json", "--batch", 2)["prediction"]["seconds"] > 0
    assert f"on {A}" in run("plan", files[1], "--placement", f"{A},50%;cpu,50%")


def test_bad_input_exits_with_2_and_loses_nothing(files, tmp_path):
    _, checkpoint, machine = files
    before = checkpoint.read_bytes()
    assert "overwrite" in run("plan", checkpoint, "--save", checkpoint, code=2)
    assert "Error" in run("plan", machine, code=2)
    assert "no tensors under" in run("plan", checkpoint, "--prefix", "vae", "--json", code=2)["error"]
    assert "holds no events" in run("report", machine, code=2)
    assert "Cannot read" in run("report", tmp_path / "missing", code=2)
    assert checkpoint.read_bytes() == before


@pytest.mark.cards(2)
def test_a_log_becomes_a_diagnosis(tmp_path, monkeypatch):
    log = tmp_path / "events.jsonl"
    hp.install(Toy(), A, log=log)
    assert "No problems" in run("report", log)
    monkeypatch.setenv("HOOKPARALLEL_LOG", str(log))
    hp.install(Toy(), hp.Offload(A, {A: "1GB", B: "*"}))
    text = run("report", log, code=1)
    assert f"{B} was named as donor and holds nothing, because" in text
    lines = log.read_text()
    for encoding in ("utf-16", "utf-16-be", "utf-8-sig"):
        log.write_text(lines, encoding=encoding, newline="\r\n")
        assert run("report", log, code=1) == text
    with log.open("a") as file:
        file.write(json.dumps({"event": "x", "level": "error", "message": "\x1b[2J[red]"}) + '\n{"event": "cut sh')
    text = run("report", log, code=1)
    assert r"\x1b[2J[red]" in text and "1 lines hold no event" in text


def test_a_version_1_log_opens_whole(request):
    log = request.config.rootpath / "tests/fixtures/events-v1.jsonl"
    found = run("report", log, "--json", code=1)
    assert found["events"] == len(log.read_text().splitlines()) and "holds nothing" in found["problems"][0]


@pytest.mark.virtual
def test_a_timeline_shows_copies_beside_computing(tmp_path):
    vgpu.configure(vgpu.Card(flops=1e8, link=1e7))
    model, x = Toy(), sample(64)
    installation = models.place("all streamed", model)
    with torch.no_grad(), installation.timeline(tmp_path / "step.json"):
        model(x)
    spans = [event for event in json.loads((tmp_path / "step.json").read_text())["traceEvents"] if event["ph"] == "X"]
    computing, copying = ([span for span in spans if span["cat"] == name] for name in ("compute", "copies from cpu"))
    assert (
        [span["name"] for span in computing] == [span["name"] for span in copying] == [f"blocks.{n}" for n in range(6)]
    )
    assert all(copy["ts"] + copy["dur"] <= block["ts"] + 1 for copy, block in zip(copying, computing))
    for copy, block in zip(copying[1:], computing):  # each next copy runs wholly inside this block's time
        assert block["ts"] - 1 <= copy["ts"] < copy["ts"] + copy["dur"] <= block["ts"] + block["dur"]


def test_copies_are_labelled_in_the_profiler():
    model = Toy()
    models.place("all streamed", model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(sample())
    assert f"hookparallel: copy blocks.3 to {A}" in {event.name for event in profile.events()}


@pytest.mark.parametrize("value", ["2", 2.0, 0, -2])
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_config_with_a_bad_number_is_a_message_that_names_it(library, value, tmp_path):
    (models.llama if library == "transformers" else models.flux)()[0].save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "num_attention_heads": value}))
    message = run("plan", tmp_path, "--json", code=2)["error"]
    assert "num_attention_heads" in message or "Check the model's configuration" in message
