"""What users do to a pipeline between its jobs, on cards that are too small for it."""

import copy
import itertools
import weakref

import diffusers
import peft
import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.support import pipelines
from tests.support.models import Block, Toy, sample
from tests.support.pipelines import built, models_of, run
from tests.support.rig import A, B, allocated, assert_same, places, reference, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]
ONE_CARD, TWO_CARDS = hp.Auto({A: "*", "cpu": "*"}), hp.Auto({A: "*", B: "*", "cpu": "*"})


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.pieces = nn.Linear(64, 512), nn.Linear(512, 64), 8

    def forward(self, x):
        return x + torch.cat([self.down(self.up(piece).relu()) for piece in x.chunk(self.pieces)])


def add_adapter(model, name="default", targets=("up",), rank=2):
    torch.manual_seed(len(name))
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules=list(targets)), model, name)
    for path, weight in model.named_parameters():
        if f".{name}." in path:
            weight.data.copy_(torch.randn(weight.shape) / 10)


def stop_chunking(model):
    for block in model:
        block.pieces = 1


@pytest.mark.parametrize(
    ("changes", "in_a_job"),
    [*itertools.product([[stop_chunking], [stop_chunking, add_adapter]], [False, True]), ([nn.Module.double], True)],
)
def test_the_same_shapes_may_need_more_room(changes, in_a_job, cards, events):
    models = {name: nn.Sequential(*(Wide() for _ in range(12))).eval() for name in ("encoder", "denoiser")}
    x, plain = torch.randn(200, 64).to(A), copy.deepcopy(models["denoiser"]).to(A)
    for change in changes:
        change(plain)
    expected = plain(x.to(plain[0].down.weight.dtype))
    cards(3.2e6)
    hp.install(models if in_a_job else models["denoiser"], ONE_CARD, on_event=events)
    for _ in range(4):
        in_a_job and models["encoder"](x[:8]), models["denoiser"](x)
    for change in changes:
        change(models["denoiser"])
    for _ in range(2):
        assert_same(models["denoiser"](x.to(expected.dtype)), expected, exact=not events.named("tokens_sliced"))


@pytest.mark.parametrize("in_a_job", [False, True])
def test_a_loader_may_move_the_model_to_its_own_device(in_a_job, cards, events):
    """As ``load_ip_adapter`` does."""
    pipe = built(pipelines.flux)
    model, expected = pipe.transformer, run(built(pipelines.flux).to(A))
    cards(weight_bytes(model) * 0.7)
    hp.install(pipe if in_a_job else model, ONE_CARD, on_event=events)
    if in_a_job:
        run(pipe), run(pipe)
    else:
        hp.install({name: part for name, part in models_of(pipe).items() if part is not model}, ONE_CARD)
    model.to(dtype=model.dtype, device=model.device)
    assert_same(run(pipe), expected)
    assert "cpu" in places(model) and not events.warnings


@pytest.mark.parametrize("parks_at_once", [False, True])
@pytest.mark.parametrize("in_a_job", [False, True])
def test_a_lora_that_is_parked_in_ram_stays_there(in_a_job, parks_at_once, events):
    def use(name, park):
        for layer in [block.up for block in model.blocks] + [block.up for block in plain.blocks]:
            layer.set_adapter(name)
        for block in model.blocks:
            for table in (block.up.lora_A, block.up.lora_B):
                table[name].to(A), park and table[park].to("cpu")
        assert_same([model(x), model(x)], [plain(x)] * 2)
        return sum(installation.report()["devices"][A][kind] for kind in ("weight_bytes", "buffer_bytes"))

    model, x = Toy(), sample()
    plain = copy.deepcopy(model).to(A)
    installation = hp.install({"model": model} if in_a_job else model, ONE_CARD, on_event=events)
    for each in (model, plain):
        add_adapter(each, "small"), add_adapter(each, "a large one", rank=64)
    parked = [weight for name, weight in model.named_parameters() if "large" in name]
    if not parks_at_once:
        use("a large one", park=None)
    assert use("small", park="a large one") < weight_bytes(model) - 0.8 * sum(weight.nbytes for weight in parked)
    assert all(weight.is_cpu for weight in parked)
    assert use("a large one", park="small") > sum(weight.nbytes for weight in parked)
    assert not events.warnings
    hp.uninstall(model)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_a_tiled_video_vae_runs_job_after_job(cards):
    def tiled():
        pipe = built(pipelines.wan)
        pipe.vae.enable_tiling(16, 16, 8, 8)
        return pipe

    expected, pipe = run(tiled().to(A)), tiled()
    cards(weight_bytes(pipe.transformer))
    hp.install(pipe, ONE_CARD)
    assert_same([run(pipe) for _ in range(3)], [expected] * 3)


@pytest.mark.parametrize("plans_again", [False, True])
@pytest.mark.parametrize("in_a_job", [False, True])
def test_state_that_a_model_lets_go_of_is_freed(in_a_job, plans_again):
    def remember(model, x):
        model.cache[0] = x.repeat(1000, 1)
        return model.blocks[0](x)

    model = Toy(count=1, body=remember)
    model.cache = [None]
    hp.install({"model": model} if in_a_job else model, ONE_CARD)
    model(sample())
    if plans_again:
        model.body, model.blocks[0] = None, Block()
        model(sample())
    state, before = weakref.ref(model.cache[0]), allocated()[0]
    nbytes, model.cache = state().nbytes, [None]
    assert state() is None and allocated()[0] <= before - nbytes


def test_a_large_table_of_tokens_leaves_the_card_and_keeps_the_budget():
    def build():
        return built(pipelines.wan, t5=pipelines.t5_sizes(2) | {"vocab_size": 3000})

    expected, pipe, floor = run(build().to(A)), build(), allocated(collect=True)[0]
    table = pipe.text_encoder.shared.weight
    hp.install(pipe, hp.Auto({A: 2 * table.nbytes, "cpu": "*"}))
    assert_same([run(pipe) for _ in range(3)], [expected] * 3)
    assert table.is_cpu and str(pipe._execution_device) == A
    assert allocated(collect=True)[0] - floor <= 2 * table.nbytes + 10_000  # the scheduler's


def small_cards(pipe, cards):
    cards(*[weight_bytes(pipe.transformer) * 0.8] * 2, flops=1e7)
    hp.install(pipe, TWO_CARDS)
    for _ in range(2):
        run(pipe, steps=4)
    assert hp.installation_of(pipe.transformer).placement.pool is None


def test_projections_are_fused_on_two_small_cards(cards):
    plain, pipe = built(pipelines.flux).to(A), built(pipelines.flux)
    plain.transformer.fuse_qkv_projections()
    expected = run(plain)
    small_cards(pipe, cards)
    pipe.transformer.fuse_qkv_projections()
    assert_same(run(pipe), expected, exact=False, tolerance=1e-3)


@pytest.mark.parametrize("first", [0, 1])
def test_a_model_that_two_pipelines_share_stays_until_both_are_uninstalled(first, events):
    pipes = [built(pipelines.flux)]
    pipes.append(diffusers.FluxPipeline(**built(pipelines.flux).components | {"text_encoder": pipes[0].text_encoder}))
    expected = run(built(pipelines.flux).to(A))
    for pipe in pipes:
        hp.install(pipe, ONE_CARD, on_event=events)
    hp.uninstall(pipes.pop(first))
    assert_same(run(pipes[0]), expected)
    assert len(events.named("left_installed")) == 1 and len(hp.installation_of(pipes[0]).report()["models"]) == 4
    hp.uninstall(pipes[0])
    assert not any(map(hp.installation_of, models_of(pipes[0]).values()))


@pytest.mark.parametrize("speed", [1e9, 2e9])
def test_a_full_second_card_is_left_out_with_a_warning(speed, events):
    models, x = {name: Toy(count=12) for name in "abc"}, sample()
    expected, taken = [reference(model, x) for model in models.values()], allocated(collect=True)
    vgpu.configure(vgpu.Card(taken[0] + weight_bytes(models["a"]), 1e9), vgpu.Card(taken[1] + 20_000, speed))
    hp.install(models, TWO_CARDS, on_event=events)
    for _ in range(3):
        assert_same([model(x) for model in models.values()], expected)
    assert [event["device"] for event in events.named("card_idle")] == [B]


@pytest.mark.parametrize("budget", ["*", "1GB"])
def test_a_named_card_that_gets_nothing_is_warned_of(budget, events):
    models, x = {"a": Toy(), "b": Toy(count=12)}, sample(1)
    vgpu.configure(vgpu.Card(flops=1e9), vgpu.Card(flops=1e6))
    installation = hp.install(models, hp.Auto({A: budget, B: budget, "cpu": "*"}), on_event=events)
    models["b"](models["a"](x))
    assert events.warnings == ["card_idle"] and B in installation.report()["warnings"][0]["message"]


def test_a_model_that_is_cast_gets_the_ram_that_it_needs(tmp_path):
    from tests.support.models import save

    models, x = {"large": Toy(count=48), "cast": Toy(count=8)}, sample()
    files = {name: save(model, tmp_path / f"{name}.safetensors") for name, model in models.items()}
    expected = reference(models["cast"].double(), x.double())
    budgets = {A: "*", "cpu": weight_bytes(models["cast"]) * 3 // 2, "disk": "*"}
    hp.install(models, hp.Auto(budgets), weights=files, dtype={"cast": torch.float64})
    assert_same(models["cast"](x.double()), expected)
