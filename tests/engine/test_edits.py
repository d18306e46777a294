import copy

import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.support.layers import Siblings, build, kitchen
from tests.support.models import MODES, WIDTH, Toy, place, sample
from tests.support.rig import LIKE, A, B, assert_same, weight_bytes


def layers(model):
    return [block.up for block in model.blocks]


def in_place(model):
    for layer in layers(model):
        layer.weight.mul_(1.5)


def through_data(model):
    for layer in layers(model):
        layer.weight.data.mul_(1.5)


def through_the_state_dict(model):
    for value in model.state_dict().values():
        value.mul_(1.1)


def one_value_through_data(model):
    for layer in layers(model):
        layer.weight.data[5, 7] += 3


def through_the_data_of_a_view(model):
    for layer in layers(model):
        layer.weight[:4].data.mul_(1.5)


def new_data(model):
    for layer in layers(model):
        layer.weight.data = layer.weight.data * 1.5


def new_parameter(model):
    for layer in layers(model):
        layer.weight = nn.Parameter(layer.weight.cpu().mul(1.5).to(layer.weight.device))


@pytest.mark.parametrize("mode", ["batch", "streamed batch"])
@pytest.mark.parametrize("edit", [one_value_through_data, through_the_data_of_a_view])
def test_an_edit_through_data_reaches_a_replica(edit, mode):
    model, x = Toy(), sample()
    plain = copy.deepcopy(model).to(A)
    with place(mode, model), torch.no_grad():
        model(x)
        edit(model), edit(plain)
        assert_same(model(x), plain(x), exact=False)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


@pytest.mark.cards(2)
def test_a_quantized_weight_that_is_overwritten_in_inference_mode_reaches_a_replica():
    with torch.inference_mode():
        model, x = build("kitchen fp8").to(A), torch.randn(2, 256).to(A)
        hp.install(model, hp.Replicate({A: 1, B: 1}, per_row=["x"]))
        before = model(x)
        model.blocks[1].weight.copy_(model.blocks[0].weight)
        after = model(x[:1].repeat(2, 1))
    assert_same(after[1], after[0], exact=False)
    assert not torch.equal(after[0], before[0])


def wrapped_layer(model):
    for block in model.blocks:
        block.up = nn.Sequential(block.up, nn.Tanh())


def loaded(model, assign=False):
    model.load_state_dict({key: value * 1.1 for key, value in model.state_dict().items()}, assign=assign)


def assigned(model):
    loaded(model, assign=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "edit", [in_place, through_data, through_the_state_dict, new_data, new_parameter, wrapped_layer, loaded, assigned]
)
def test_an_edit_takes_effect_at_the_next_call(edit, mode, tmp_path):
    model, x = Toy(), sample()
    plain = copy.deepcopy(model).to(A)
    with place(mode, model, tmp_path) as installation, torch.no_grad():
        files = {path: path.read_bytes() for path in tmp_path.iterdir()}
        model(x)
        for _ in range(2):
            edit(model), edit(plain)
            assert_same(model(x), plain(x), exact=LIKE and "batch" not in mode)
        assert "batch" not in mode or installation.report()["devices"][B]["share"] == 1 + ("micro" in mode)
    assert_same(model.state_dict(), plain.cpu().state_dict())
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("mode", MODES)
def test_a_peft_lora_is_loaded_scaled_fused_and_unloaded(mode, tmp_path):
    import peft

    def load(each):
        torch.manual_seed(5)
        tuners[each] = peft.LoraModel(
            each, peft.LoraConfig(r=2, target_modules=["up", "down"], init_lora_weights=False), "a"
        )

    def scale(each):
        for layer in layers(each):
            layer.set_scale("a", 0.3)

    model, x, tuners, outputs = Toy(count=12), sample(), {}, []
    plain, budget = copy.deepcopy(model).to(A), weight_bytes(model) * 2 // 3
    installation = place(mode, model, tmp_path)
    steps = [
        load,
        scale,
        lambda m: tuners[m].merge_adapter(),
        lambda m: tuners[m].unmerge_adapter(),
        lambda m: tuners[m].unload(),
    ]
    with torch.no_grad():
        for step in steps:
            step(model), step(plain)
            outputs.append(model(x))
            assert_same(outputs[-1], plain(x), exact=False)
            held = installation.report()["devices"][A]
            assert mode not in ("ram", "donor") or held["weight_bytes"] + held["buffer_bytes"] <= budget
    assert not torch.allclose(outputs[0], outputs[1])
    assert not torch.allclose(outputs[1], outputs[4])


def test_a_weight_tied_across_cards_follows_edits():
    model, x = Toy(), sample()
    model.blocks[5].up.weight = model.blocks[0].up.weight
    plain = copy.deepcopy(model).to(A)
    installation = place("pipeline", model)
    with torch.no_grad():
        for edit in (in_place, through_data):
            model(x)
            edit(model), edit(plain)
            assert_same(model(x), plain(x))
    assert installation.report()["devices"][B]["copy_bytes"] == 2 * WIDTH * WIDTH * 4


@pytest.mark.parametrize("store", [A, B, "cpu"])
def test_a_quantized_weight_is_patched_and_unpatched_five_times(store):
    model, plain, x = build("kitchen fp8"), build("kitchen fp8").to(A), torch.randn(2, 256).to(A)
    hp.install(model, {"": {"compute": A, "store": store}})
    base, original, patched = plain(x), model.blocks[1].weight, kitchen("TensorCoreFP8Layout").weight
    plain.blocks[1].weight = nn.Parameter(patched.to(A), requires_grad=False)
    for _ in range(5):
        model.blocks[1].weight = patched
        assert_same(model(x), plain(x))
        model.blocks[1].weight = original
        assert_same(model(x), base)


def test_a_replaced_scale_rejoins_its_weight():
    model, x = Toy(Siblings, count=3), torch.randn(2, 256).to(A)
    plain = copy.deepcopy(model)
    hp.install(model, {"": {"compute": A, "store": B}})
    for each in (model, plain):
        each.blocks[1].weight_scale = nn.Parameter(torch.tensor(0.01), requires_grad=False)
    assert_same(model(x), plain.to(A)(x))
    assert str(model.blocks[1].weight_scale.device) == B
