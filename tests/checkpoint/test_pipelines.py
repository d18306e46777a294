"""Whole pipelines, from their folders."""

import json
import re

import diffusers
import pytest
import torch

import hookparallel as hp
from tests.checkpoint.architectures import stirred
from tests.cli.test_commands import run as command
from tests.support import pipelines
from tests.support.pipelines import FAMILIES, built, models_of, run
from tests.support.rig import A, assert_same, places, vgpu, weight_bytes


def saved(family, folder, **options):
    """The pipeline's class, the size of its weights, and what it gives on one card."""
    pipe = built(FAMILIES[family])
    pipe.save_pretrained(folder, **options)
    return type(pipe), sum(map(weight_bytes, models_of(pipe).values())), run(pipe.to(A))


def emptied(family):
    pipe = built(FAMILIES[family])
    for model in models_of(pipe).values():
        model.to("meta")
    return pipe


def ram_of(pipe):
    row = hp.installation_of(pipe).report()["devices"].get("cpu", {})
    return row.get("weight_bytes", 0) + row.get("buffer_bytes", 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_from_pretrained(family, tmp_path):
    cls, _, expected = saved(family, tmp_path)
    pipe = hp.from_pretrained(diffusers.DiffusionPipeline, tmp_path, hp.Auto({A: "*", "cpu": "*"}), strict=True)
    assert type(pipe) is cls
    assert_same(run(pipe), expected)


@pytest.mark.virtual
@pytest.mark.parametrize("computing", [A, "cpu"])
@pytest.mark.parametrize("family", ["flux", "wan"])
def test_under_a_budget_of_ram_that_is_a_quarter_of_its_size(family, computing, tmp_path):
    cls, size, expected = saved(family, tmp_path)
    request = hp.Auto({computing: size // 2, "cpu": size // 4, "disk": "*"})
    pipe = hp.from_pretrained(cls, tmp_path, request)
    for _ in range(2):
        assert_same(run(pipe), expected, exact=computing == A)
        assert ram_of(pipe) <= size // 4
    assert all(bool(placement.pool) == (computing == A) for placement in hp.installation_of(pipe).placement.values())


@pytest.mark.virtual
def test_auto_on_a_machine_with_too_little_ram_keeps_the_card_as_a_cache(tmp_path, monkeypatch, cards):
    cls, size, expected = saved("flux", tmp_path)
    query = hp.devices.backend.memory
    monkeypatch.setattr(
        "hookparallel.devices.backend.memory", lambda d: (size // 3,) * 2 if d.type == "cpu" else query(d)
    )
    cards(4 * size)
    pipe = hp.from_pretrained(cls, tmp_path, hp.Auto({A: "*", "cpu": "*", "disk": "*"}))
    for _ in range(3):
        run(pipe)
    with vgpu.measure() as reading:
        assert_same(run(pipe), expected)
    assert ram_of(pipe) <= size // 3 and reading.bytes[f"cpu>{A}"] < size / 20


def test_a_variant_that_only_some_models_have_and_a_dtype_for_each(tmp_path):
    pipe = built(pipelines.flux)
    pipe.save_pretrained(tmp_path)
    pipe.transformer.half().save_pretrained(tmp_path / "transformer", variant="fp16")
    options = {"variant": "fp16", "dtype": {"transformer": torch.float32, "default": torch.bfloat16}}
    expected, found = type(pipe).from_pretrained(tmp_path, **options), emptied("flux")
    hp.install(found, "cpu", weights=tmp_path, **options)
    for each in (found, hp.from_pretrained(type(pipe), tmp_path, "cpu", **options)):
        for name, model in models_of(each).items():
            assert_same(model.state_dict(), expected.components[name].state_dict(), exact=True)


def test_a_component_that_is_passed_in_is_placed_too(tmp_path):
    cls, _, expected = saved("flux", tmp_path)
    vae = diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae")
    pipe = hp.from_pretrained(cls, tmp_path, A, vae=vae)
    assert pipe.vae is vae and hp.installation_of(vae)
    assert_same(run(pipe), expected)


def test_a_job_that_fails_at_its_last_model_leaves_all_on_meta(tmp_path):
    saved("flux", tmp_path)
    pipe = emptied("flux")
    with pytest.raises(hp.DoesNotFit, match="transformer: "):
        hp.install(pipe, {"": A, "transformer": hp.Offload(A, {A: 1})}, weights=tmp_path)
    assert set().union(*map(places, models_of(pipe).values())) == {"meta"}


@pytest.mark.cards(1)
def test_the_commands_plan_for_a_pipeline_can_be_saved_and_installed(tmp_path):
    cls, size, expected = saved("flux", tmp_path / "flux")
    machine, path = tmp_path / "machine.json", tmp_path / "plan.json"
    machine.write_text(json.dumps({A: {"memory": size}, "cpu": {"memory": size // 2}}))
    found = command("plan", tmp_path / "flux", "--machine", machine, "--save", path, "--json")
    assert found["memory"]["cpu"]["used"] < size // 2 and found["placement"]["version"] == 2
    assert "text_encoder_2: " in command("plan", tmp_path / "flux", "--machine", machine)
    pipe = hp.from_pretrained(cls, tmp_path / "flux", path)
    assert_same(run(pipe), expected)
    assert len({placement.pool for placement in hp.installation_of(pipe).placement.values()} - {None}) == 1
    with pytest.raises(hp.HookParallelError, match="for a job"):
        hp.install(models_of(emptied("flux"))["vae"], path)


def save_with_older_names(model, folder):
    """Shards of the variant fp16, as diffusers named them before 0.31."""
    model.save_pretrained(folder, variant="fp16", max_shard_size="50KB")
    newer = folder / "diffusion_pytorch_model.safetensors.index.fp16.json"
    index = json.loads(newer.read_text())
    older = {name: re.sub(r"\.fp16(-\d+-of-\d+)", r"\1.fp16", name) for name in index["weight_map"].values()}
    for name in older:
        (folder / name).rename(folder / older[name])
    index["weight_map"] = {key: older[name] for key, name in index["weight_map"].items()}
    (folder / "diffusion_pytorch_model.safetensors.fp16.index.json").write_text(json.dumps(index))
    newer.unlink()


def test_a_variant_whose_shards_have_the_older_names(tmp_path, events):
    pipe = built(pipelines.flux)
    pipe.save_pretrained(tmp_path, max_shard_size="50KB")
    pipe.vae.save_pretrained(tmp_path / "vae", variant="fp16")
    save_with_older_names(stirred(pipe.transformer), tmp_path / "transformer")
    options, empty = {"variant": "fp16", "on_event": events}, emptied("flux")
    hp.install(empty, "cpu", weights=tmp_path, **options)
    wrapper = torch.nn.ModuleDict(emptied("flux").transformer.named_children())
    hp.install(wrapper, "cpu", weights=tmp_path / "transformer", **options)
    loaded = hp.from_pretrained(type(pipe), tmp_path, "cpu", **options)
    alone = hp.from_pretrained(type(pipe.transformer), tmp_path, "cpu", subfolder="transformer", **options)
    for model in (loaded.transformer, empty.transformer, wrapper, alone):
        assert_same(model.state_dict(), pipe.transformer.state_dict(), exact=True)
    assert not events.named("loaded_by_library")


def test_use_safetensors_reaches_each_model(tmp_path):
    pipe = built(pipelines.flux)
    pipe.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(hp.HookParallelError, match=r"no file named diffusion_pytorch_model\.safetensors"):
        hp.from_pretrained(type(pipe), tmp_path, "cpu", use_safetensors=True)
