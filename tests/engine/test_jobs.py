"""Several models on cards that are too small for all of them, job after job."""

import copy
import functools
import json
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch

import hookparallel as hp
from tests.support import pipelines
from tests.support.models import Block, Toy, sample
from tests.support.pipelines import FAMILIES, built, models_of, run
from tests.support.rig import A, B, C, D, allocated, assert_same, places, reference, snapshot, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]
ONE_CARD = hp.Auto({A: "*", "cpu": "*"})


def tighten(*nbytes, **speeds):
    """Each card gets so many bytes beyond what it holds now."""
    taken = allocated(collect=True)
    vgpu.configure(*(vgpu.Card(before + size, **speeds) for before, size in zip(taken, nbytes)))


def add_lora(pipe):
    import peft

    torch.manual_seed(1)
    denoiser = getattr(pipe, "unet", None) or pipe.transformer
    denoiser.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"]))
    for name, weight in denoiser.named_parameters():
        if "lora_" in name:
            weight.data.copy_(torch.randn(weight.shape))
    return denoiser


def life(pipe):
    """The results of some jobs, with a LoRA that comes and goes, and a larger image."""
    results = [run(pipe), run(pipe, "a green boat at dusk"), run(pipe, side=48)]
    denoiser = add_lora(pipe)
    for edit in (lambda: None, lambda: denoiser.set_adapters("default", 0.5), denoiser.unload_lora):
        edit()
        results.append(run(pipe))
    return results


@functools.cache
def plain_life(family):
    """With the most memory that it took beside the weights."""
    floor, pipe = allocated(collect=True)[0], built(FAMILIES[family]).to(A)
    with vgpu.measure() as reading:
        results = life(pipe)
    nbytes = sum(map(weight_bytes, models_of(pipe).values()))
    return results, nbytes, reading.peak[0] - floor - nbytes


@pytest.mark.parametrize("cards", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_pipeline_on_tight_cards_gives_the_plain_results(family, cards, events):
    expected, nbytes, activations = plain_life(family)
    assert not torch.equal(expected[0], expected[3]) and not torch.equal(expected[3], expected[4])
    pipe, floor = built(FAMILIES[family]), allocated(collect=True)
    tighten(*[activations + nbytes // 3] * cards)
    budgets = {**dict.fromkeys([A, B][:cards], "*"), "cpu": "*"}
    installation = hp.install(pipe, hp.Auto(budgets), on_event=events)
    assert str(pipe._execution_device) in budgets.keys() - {"cpu"}
    assert_same(life(pipe), expected, exact=cards == 1, tolerance=1e-3)
    assert events.warnings == []
    report = installation.report()
    assert all(report["devices"][card]["block_calls"] for card in [A, B][:cards])
    assert all(each["calls"] for each in report["models"].values()) and json.dumps(report)
    hp.uninstall(pipe)
    models = models_of(pipe)
    del pipe  # its scheduler has tensors on the card
    assert {place for model in models.values() for place in places(model)} == {"cpu"}
    if family != "qwen-image":  # its class keeps rotary tables on the card
        assert allocated(collect=True) == floor


def test_uninstall_restores_every_part_and_the_handles_are_found(events, tmp_path):
    pipe = built(pipelines.flux)
    run(pipe)  # diffusers adds attributes of its own in a first call
    before = [snapshot(model) for model in models_of(pipe).values()]
    with hp.install(pipe, "auto", on_event=events, extras={"a": 1}) as installation:
        with installation.timeline(tmp_path / "job.json"):
            run(pipe)
        assert hp.installation_of(pipe) is installation and hp.installation_of(pipe.vae).extras == {"a": 1}
        assert installation.placement.keys() == models_of(pipe).keys()
        assert all(f"{name}: " in str(installation.report()) for name in models_of(pipe))
    assert [snapshot(model) for model in models_of(pipe).values()] == before and hp.installation_of(pipe) is None
    assert {event["model"] for event in events.named("installed")} == models_of(pipe).keys()
    names = {event["name"] for event in json.loads((tmp_path / "job.json").read_text())["traceEvents"]}
    assert {"transformer_blocks.0", "encoder.block.0"} <= names


@pytest.mark.parametrize("fault", [KeyboardInterrupt, torch.OutOfMemoryError, ValueError])
@pytest.mark.parametrize(
    "where", ["text_encoder_2.encoder.block.3", "transformer.transformer_blocks.2", "vae.decoder.mid_block"]
)
def test_a_fault_in_any_model_costs_one_job(where, fault):
    def fail(*_):
        raise fault

    expected, nbytes, activations = plain_life("flux")
    pipe = built(pipelines.flux)
    tighten(activations + nbytes // 3)
    hp.install(pipe, ONE_CARD)
    run(pipe)
    with torch.nn.ModuleDict(models_of(pipe)).get_submodule(where).register_forward_hook(fail), pytest.raises(fault):
        run(pipe)
    assert_same([run(pipe), run(pipe, side=48)], [expected[0], expected[2]])


class Hungry(Block):
    """Takes room in proportion to its rows."""

    def forward(self, x):
        return super().forward(x) + x.new_zeros(len(x) * 20_000)[0]


def toy_job():
    models = {"encoder": Toy(count=8), "denoiser": Toy(count=24), "decoder": Toy(Hungry, count=2)}

    def job(models, x):
        x = models["encoder"](x)
        for _ in range(4):
            x = models["denoiser"](x) / 4
        return models["decoder"](x)

    return models, job


def plain_copies(models):
    return {name: copy.deepcopy(model).to(A) for name, model in models.items()}


@pytest.mark.parametrize("separately", [False, True])
def test_making_room_downloads_nothing_and_a_larger_job_does_not_fail(separately, events):
    models, job = toy_job()
    plain = plain_copies(models)
    inputs = [sample(rows) for rows in (1, 1, 1, 3, 1)]
    expected = [job(plain, x) for x in inputs]
    tighten(weight_bytes(models["denoiser"]) * 3 // 4)
    for each in models.values() if separately else [models]:
        hp.install(each, hp.Offload(A, {A: "*", "cpu": "*"}), on_event=events)
    with vgpu.measure() as reading:
        results = [job(models, x) for x in inputs]
    assert_same(results, expected)
    assert f"{A}>cpu" not in reading.bytes and events.warnings == []


def test_a_job_that_fits_settles_on_the_card():
    models, job = toy_job()
    hp.install(models, ONE_CARD)
    x = sample()
    for _ in range(2):
        job(models, x)
    with vgpu.measure() as reading:
        job(models, x)
    assert reading.bytes == {}


def test_the_next_model_loads_during_this_ones_last_call():
    models, x = {"first": Toy(count=12), "second": Toy(count=12)}, sample(64)
    tighten(weight_bytes(models["first"]) * 3 // 2, flops=1e6, link=1e6)
    installation = hp.install(models, ONE_CARD)
    for _ in range(4):
        for name in ["first"] * 3 + ["second"] * 3:
            models[name](x)
    for _ in range(3):
        models["first"](x)
    held = {name: report["devices"][A]["buffer_bytes"] for name, report in installation.report()["models"].items()}
    assert held["second"] >= weight_bytes(models["second"]) * 3 / 4 > held["first"]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.blocks[2].up.weight.mul_(2),
        lambda m: m.blocks[2].up.weight.data.mul_(2),
        lambda m: m.state_dict()["blocks.2.up.weight"].mul_(2),
        lambda m: m.state_dict()["blocks.2.up.bias"].data.mul_(2),
        lambda m: m.blocks[2].up.weight[:4].data.mul_(2),
        lambda m: setattr(m.blocks[2].up.weight, "data", m.blocks[2].up.weight.data * 2),
        lambda m: m.load_state_dict({key: value * 2 for key, value in m.state_dict().items()}),
    ],
)
def test_an_edit_between_jobs_reaches_the_copy_on_the_card(edit, inference):
    with torch.inference_mode(inference), torch.no_grad():
        (models, job), x = toy_job(), sample()
        plain = plain_copies(models)
        hp.install(models, ONE_CARD)
        for _ in range(2):
            job(models, x)
        edit(models["denoiser"]), edit(plain["denoiser"])
        assert_same(job(models, x), job(plain, x))


def test_a_budget_in_bytes_is_for_the_sum_of_the_models():
    models, x = {"first": Toy(count=12), "second": Toy(count=12)}, sample()
    budget, floor = weight_bytes(models["first"]) * 3 // 4, allocated(collect=True)[0]
    hp.install(models, hp.Offload(A, {A: budget, "cpu": "*"}))
    with vgpu.measure() as reading:
        for name in [*models] * 4:
            models[name](x)
    assert budget * 0.8 < reading.peak[0] - floor <= budget + 16 * x.nbytes


def test_a_mapping_gives_each_model_its_own_placement():
    (models, job), x = toy_job(), sample()
    expected = job(plain_copies(models), x)
    wanted = {"": ONE_CARD, "denoiser": hp.Pipeline({A: 1, B: 1}), "decoder": C, "decoder.blocks.1": D}
    planned, installation = hp.plan(models, wanted), hp.install(models, wanted)
    assert [planned[name].rows for name in models] == [installation.placement[name].rows for name in models]
    assert (places(models["denoiser"]), places(models["decoder"])) == ({A, B}, {C, D})
    assert_same(job(models, x), expected)
    hp.install(models, planned)
    assert_same(job(models, x), expected)


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"": A, "vae": B}, "names 'vae', but the models are encoder, denoiser, decoder"),
        ({"encoder": A}, "nothing about denoiser"),
        ({"": A, "decoder.nowhere": B}, "^decoder: "),
    ],
)
def test_a_job_that_cannot_be_placed_is_left_as_it_was(placement, message):
    models, _ = toy_job()
    hp.install(models["encoder"], B)
    with pytest.raises(hp.HookParallelError, match=message):
        hp.install(models, placement)
    assert [places(model) for model in models.values()] == [{B}, {"cpu"}, {"cpu"}]
    assert [hp.installation_of(model) is not None for model in models.values()] == [True, False, False]


def test_a_pipeline_with_other_offload_hooks_is_refused():
    pipe = built(pipelines.flux)
    pipe.enable_model_cpu_offload(device=A)
    with pytest.raises(hp.HookParallelError, match=r"pipe\.remove_all_hooks\(\)"):
        hp.install(pipe, "auto")
    pipe.remove_all_hooks()
    hp.install(pipe, "auto")
    assert_same(run(pipe), plain_life("flux")[0][0])


@pytest.mark.parametrize("start", [A, "cpu"])
@pytest.mark.parametrize(
    "request_for", [lambda n: {"": {"compute": A, "store": "cpu"}}, lambda n: hp.Offload(A, {A: n // 2, "cpu": "*"})]
)
def test_decode_works_and_prefetches_when_the_vae_rests_in_ram(request_for, start, events):
    vae, latents = pipelines.video_vae().eval(), torch.randn(1, 4, 3, 2, 2)
    expected = plain_copies({"": vae})[""].decode(latents.to(A)).sample.to(start)
    installation = hp.install(vae, request_for(weight_bytes(vae) * 2 - 2), on_event=events)
    for _ in range(2):
        assert_same(vae.decode(latents.to(start)).sample, expected)
    assert events.warnings == [] and installation.report()["calls"]


def test_a_models_device_is_the_card_that_takes_its_inputs():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=6, num_attention_heads=4
    )
    model, tokens = LlamaForCausalLM(config).eval(), torch.randint(64, (1, 5)).to(A)
    expected = reference(model, tokens).logits
    hp.install(model, hp.Offload(A, {"cpu": "*", A: weight_bytes(model) // 2}))
    assert str(model.device) == A and "cpu" in places(model)
    assert_same(model(tokens).logits, expected)


def test_a_denoiser_with_a_split_of_its_own_runs_beside_the_others(events):
    pipe = built(pipelines.flux)
    installation = hp.install(pipe, {"": ONE_CARD, "transformer": hp.SequenceParallel({A: 1, B: 1})}, on_event=events)
    for _ in range(2):
        assert_same(run(pipe), plain_life("flux")[0][0], exact=False, tolerance=1e-3)
    assert installation.report()["models"]["transformer"]["devices"][B]["share"] and events.warnings == []


def test_the_example_runs_a_saved_checkpoint(tmp_path, monkeypatch, capsys):
    built(pipelines.flux, t5=pipelines.t5_sizes(1)).save_pretrained(tmp_path / "flux")
    options = ["--steps", "1", "--size", "16", "--dtype", "float32", "--output", str(tmp_path / "fox.png")]
    monkeypatch.setattr(sys, "argv", ["text_to_image.py", str(tmp_path / "flux"), "a fox", *options])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "text_to_image.py"), run_name="__main__")
    assert (tmp_path / "fox.png").stat().st_size and "transformer: offload, 1 calls" in capsys.readouterr().out


def test_an_unused_list_of_blocks_and_idle_experts_raise_no_alarm(events):
    model = Toy(body=lambda m, x: m.experts[0](m.blocks[1](m.blocks[0](x))), count=2)
    model.vision, model.experts = (torch.nn.ModuleList(Block() for _ in range(3)) for _ in range(2))
    hp.install(model, hp.Pipeline({A: 1, B: 1}), on_event=events)
    model(sample())
    assert events.warnings == []


def warm_job():
    """One that has filled a card too small for it."""
    (models, job), x = toy_job(), sample(1)
    expected = job(plain_copies(models), x)
    tighten(weight_bytes(models["denoiser"]) * 3 // 4)
    hp.install(models, ONE_CARD)
    for _ in range(3):
        job(models, x)
    models["denoiser"](x)
    return models, lambda: assert_same(job(models, x), expected)


@pytest.mark.parametrize("placement", [A, ONE_CARD, hp.Offload(A, {A: 60_000, "cpu": "*"})])
def test_a_full_cache_gives_way_to_another_models_weights_and_activations(placement):
    other, x = Toy(Hungry, count=2), sample(2)
    expected = reference(other, x)
    _, check = warm_job()
    hp.plan(other, placement)
    hp.install(other, placement)
    for _ in range(3):
        check()
        assert_same(other(x), expected)
    hp.uninstall(other, to=A)


def test_a_call_that_is_as_large_but_shaped_otherwise_gets_room():
    def attend(m, x):
        return m.blocks[0](x) + (x @ x.mT).mean()

    models = {"filler": Toy(count=24), "model": Toy(count=1, body=attend)}
    short, long = torch.randn(16, 16, 32).to(A), torch.randn(1, 256, 32).to(A)
    expected = reference(models["model"], long)
    tighten(weight_bytes(models["filler"]) * 9 // 8)
    hp.install(models, hp.Offload(A, {A: "*", "cpu": "*"}))  # which never slices a call instead
    for _ in range(3):
        models["model"](short), models["filler"](short[0])
    assert_same(models["model"](long), expected)


def test_a_model_that_calls_another_keeps_its_own_room():
    inner, x = Toy(count=12), sample(1)
    outer = Toy(count=12, body=lambda m, x: inner(m.blocks[0](x + x.new_zeros(30_000)[0])))
    expected = copy.deepcopy(inner).to(A)(reference(outer.blocks[0], x))
    tighten(weight_bytes(inner))
    hp.install({"outer": outer, "inner": inner}, ONE_CARD)
    for _ in range(5):
        assert_same(outer(x), expected)


def test_an_earlier_model_yields_to_a_job_unless_that_fails():
    earlier, (models, job), x = Toy(count=12), toy_job(), sample(1)
    tighten(weight_bytes(earlier) * 3 // 2)
    hp.install(earlier, ONE_CARD)
    models["decoder"].blocks[1].to("meta")
    with pytest.raises(hp.HookParallelError, match=r"^decoder: .*on meta"):
        hp.install(models, ONE_CARD)
    assert A in places(earlier) and hp.installation_of(earlier).placement.pool is None
    models["decoder"] = Toy(Hungry, count=2)
    hp.install(models, ONE_CARD)
    assert job(models, earlier(x)).shape == x.shape and places(earlier) == {"cpu"}


def test_what_cannot_stream_counts_against_the_jobs_budget():
    models = {name: Toy() for name in "abc"}
    for model in models.values():
        model.table = torch.nn.Parameter(torch.ones(10_000))
    with pytest.raises(hp.DoesNotFit, match="The models need at least"):
        hp.install(models, hp.Offload(A, {A: 100_000, "cpu": "*"}))
    assert all(places(model) == {"cpu"} for model in models.values())


def test_a_model_that_is_dropped_from_a_job_is_freed():
    models, _ = warm_job()
    dropped, before = weakref.ref(models.pop("denoiser")), allocated()[0]
    assert allocated(collect=True)[0] < before and dropped() is None
    assert list(hp.installation_of(models).report()["models"]) == list(models)


def test_models_that_share_a_weight_are_refused_by_name():
    first, second = Toy(), Toy()
    second.blocks[1] = first.blocks[0]
    with pytest.raises(hp.HookParallelError, match=r"second shares 'blocks\.1\.norm\.weight' with first"):
        hp.install({"first": first, "second": second}, "auto")


@pytest.mark.parametrize("separately", [False, True])
@pytest.mark.parametrize(("flops", "spreads"), [(1e6, True), (1e12, False)])
def test_the_denoiser_gets_both_cards_if_that_saves_more_than_the_others_lose(
    flops, spreads, separately, cards, events
):
    (models, job), x = toy_job(), sample(2)
    models["encoder"] = Toy(count=24)
    expected = job(plain_copies(models), x)
    cards(*[weight_bytes(models["denoiser"]) * 5 // 4] * 2, flops=flops, link=1e6)
    for each in models.values() if separately else [models]:
        hp.install(each, hp.Auto({A: "*", B: "*", "cpu": "*"}), on_event=events)
    for _ in range(4):
        events[:] = [event for event in events if event["level"] != "info"]
        assert_same(job(models, x), expected, exact=not spreads)
    assert not events
    assert bool(hp.installation_of(models["denoiser"]).placement.split) == spreads


@pytest.mark.parametrize(("family", "scale"), [("wan", "guidance_scale"), ("qwen-image", "true_cfg_scale")])
def test_guidance_in_two_calls_gets_the_token_split(family, scale, events):
    job = functools.partial(run, steps=4, negative_prompt="a green boat", **{scale: 4.0})
    expected, pipe = job(built(FAMILIES[family]).to(A)), built(FAMILIES[family])
    vgpu.configure(*[vgpu.Card(flops=1e8, link=1e8)] * 2, broken_links=((0, 1), (1, 0)))
    hp.install(pipe, hp.Auto({A: "*", B: "*", "cpu": "*"}), on_event=events)
    assert_same([job(pipe), job(pipe)], [expected] * 2, exact=False, tolerance=1e-3)
    for name in models_of(pipe).keys() & {"transformer", "transformer_2"}:
        installation = hp.installation_of(getattr(pipe, name))
        assert installation.placement.split.kind == "tokens"
        assert all(installation.report()["devices"][card]["block_calls"] for card in (A, B))
    assert set(events.warnings) == {"link_staged"}


def test_a_transformers_pipeline_leaves_a_placed_model_where_it_is(cards, events):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 12, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).eval()

    def generate(model):
        generator = transformers.pipeline("text-generation", model=model, tokenizer=pipelines.tokenizer(), device=A)
        return generator("a red fox", max_new_tokens=4, do_sample=False, return_tensors=True)

    expected = generate(copy.deepcopy(model).to(A))
    cards(weight_bytes(model) * 2 // 3)
    hp.install(model, ONE_CARD, on_event=events)
    assert generate(model) == expected and not events.warnings


def test_models_that_are_called_on_different_streams_do_not_overwrite_each_others_weights():
    models, x = {name: Toy(count=12) for name in "ab"}, sample()
    expected, streams = [reference(model, x) for model in models.values()], [torch.Stream(A), torch.Stream(A)]
    tighten(weight_bytes(models["a"]), flops=1e6)
    hp.install(models, ONE_CARD)
    results = []
    for model, stream in list(zip(models.values(), streams)) * 4:
        with stream:
            results.append(model(x))
    torch.accelerator.synchronize(A)
    assert_same(results, expected * 4)
