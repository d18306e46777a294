"""Experts that stream are copied only as they are chosen, and the recently used stay on the card."""

import copy

import pytest
import torch
import transformers

import hookparallel as hp
from hookparallel.model import traits
from tests.support.rig import A, B, assert_same, snapshot, weight_bytes

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 8, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "eos_token_id": None, "pad_token_id": 0}
FAMILIES = {
    "qwen3": lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=16, moe_intermediate_size=64),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_local_experts=8, intermediate_size=128),
    "gpt-oss": lambda: transformers.GptOssConfig(**SIZES, num_local_experts=8, intermediate_size=128),
}
PROMPT = torch.randint(1, 64, (1, 24), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.usefixtures("no_gradients")


def build(family="qwen3", kernel="eager"):
    model = transformers.AutoModelForCausalLM.from_config(FAMILIES[family](), experts_implementation=kernel).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=0.2)  # so that an expert's values, and not only the token's, decide the next
    return model


def experts_of(model):
    return [module for module in model.modules() if traits.count_experts(module)]


def generate(model, new=12, device=A):
    ids = PROMPT.to(device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)
    return found.sequences, found.logits


def plain(model, **options):
    return generate(copy.deepcopy(model).to(A), **options)


def moved_by_each_call(model):
    """A list that grows by the bytes that reach a card in each call."""
    moved = []

    def note(*_):
        links = hp.installation_of(model).report()["moved_last_call"]
        moved.append(sum(nbytes for link, nbytes in links.items() if link.endswith(A)))

    model.register_forward_hook(note)
    return moved


def used_by_a_token(model):
    return sum(weight_bytes(each) * 2 // each.num_experts for each in experts_of(model))


def forty_percent(model, store="cpu"):
    return hp.Offload(A, {A: weight_bytes(model) * 2 // 5, store: "*"})


@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_moves_no_more_than_it_uses_and_keeps_its_bits(family, kernel, events):
    model = build(family, kernel)
    expected, before = plain(model), snapshot(model)
    hp.install(model, forty_percent(model), on_event=events)
    moved = moved_by_each_call(model)
    assert_same(generate(model), expected, exact=True)
    assert moved[0] > weight_bytes(model) * 0.6 and 0 < max(moved[1:]) <= used_by_a_token(model)
    assert events.named("experts_on_demand") and not events.warnings
    hp.uninstall(model)
    model._forward_hooks.clear()
    assert snapshot(model)[1] == before[1]


@pytest.mark.virtual
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_auto_keeps_the_recently_used_experts(family, cards, events):
    model = build(family)
    expected = plain(model, new=24)
    cards(weight_bytes(model) * 7 // 10)
    hp.install(model, hp.Auto({A: "*", "cpu": "*"}), on_event=events)
    moved = moved_by_each_call(model)
    for _ in range(2):
        assert_same(generate(model, 24), expected, exact=True)
    assert max(moved[-23:]) <= used_by_a_token(model) and sum(moved[-12:]) < 0.85 * 12 * used_by_a_token(model)
    assert not events.warnings


@pytest.mark.virtual
@pytest.mark.parametrize("size", [0.4, 0.7])
@pytest.mark.parametrize("in_a_job", [False, True])
def test_kept_experts_follow_edits_and_give_way(size, in_a_job, cards):
    model = build()
    twin = copy.deepcopy(model).to(A)
    cards(int(weight_bytes(model) * size))
    other = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    hp.install({"writer": model, "other": other} if in_a_job else model, hp.Auto({A: "*", "cpu": "*"}))
    moved = moved_by_each_call(model)
    first = generate(model)
    assert max(moved[2:]) <= used_by_a_token(model) + in_a_job * weight_bytes(model) // 16
    for each in [*experts_of(model), *experts_of(twin)]:
        each.down_proj.data.mul_(2)
    second = generate(model)
    long = PROMPT.repeat(1, 3).to(A)
    logits = model(long, use_cache=False).logits.cpu()
    third = generate(model)
    hp.uninstall({"writer": model, "other": other} if in_a_job else model)
    cards(weight_bytes(model))
    assert not torch.equal(first[1][-1], second[1][-1])
    assert_same((second, third, logits), (*[generate(twin)] * 2, twin(long).logits.cpu()), exact=True)


@pytest.mark.cards(2)
@pytest.mark.parametrize("place", ["donor", "pipeline", "rules", "unpinned"])
def test_in_every_placement_that_streams(place):
    model = build()
    expected, part = plain(model), weight_bytes(model) * 2 // 5
    placement = {
        "donor": forty_percent(model, B),
        "pipeline": hp.Pipeline({A: 1, B: 1}, budgets={A: part, B: part}),
        "rules": {"": A, "model.layers.*.mlp.experts": {"compute": A, "store": "cpu"}},
        "unpinned": forty_percent(model),
    }[place]
    hp.install(model, placement, pin=place != "unpinned")
    moved = moved_by_each_call(model)
    assert_same(generate(model), expected)
    assert max(moved[1:]) <= used_by_a_token(model)


@pytest.mark.parametrize("change", ["hook", "forward"])
def test_code_that_may_read_any_expert_gets_them_all(change, events):
    def change_one(model):
        experts = experts_of(model)[-1]
        if change == "hook":
            experts.register_forward_hook(lambda module, _, output: output + module.down_proj.mean())
        else:
            experts.forward = lambda *args: type(experts).forward(experts, *args) + experts.down_proj.mean()
        return model

    model = build()
    expected = generate(change_one(copy.deepcopy(model).to(A)))
    hp.install(change_one(model), {"": A, "model.layers": {"compute": A, "store": "cpu"}}, on_event=events)
    assert_same(generate(model), expected, exact=True)
    assert len(events.named("experts_copied_whole")) == 1


def test_an_interrupt_among_some_experts_leaves_the_others_as_they_were():
    model = build()
    expected, before = plain(model), copy.deepcopy(model.state_dict())
    hp.install(model, forty_percent(model))
    calls = []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt

    first = PROMPT[:, :1].to(A)
    handle = next(each for each in experts_of(model) if each.down_proj.is_cpu).act_fn.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(first), model(first)
    handle.remove()
    assert_same(generate(model), expected, exact=True)
    assert all(torch.equal(value.cpu(), before[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("compute", [A, "cpu"])
@pytest.mark.parametrize("family", ["qwen3", "mixtral", "gpt-oss"])
def test_a_published_checkpoint_rests_on_disk(family, compute, kernel, tmp_path, events):
    """Qwen's and Mixtral's have a tensor for each expert."""
    original = build(family, kernel)
    original.save_pretrained(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    expected, part = generate(copy.deepcopy(original).to(compute), device=compute), weight_bytes(original) * 2 // 5
    placement = hp.Offload(compute, {"cpu": weight_bytes(original) // 3, compute: part, "disk": "*"})
    options = {"dtype": torch.float32, "experts_implementation": kernel, "on_event": events}
    model = hp.from_pretrained(type(original), tmp_path, placement, **options)
    assert_same(generate(model, device=compute), expected, exact=True)
    report = hp.installation_of(model).report()
    assert report["devices"]["disk"]["weight_bytes"] > weight_bytes(original) / 2
    assert 0 < report["moved_last_call"]["disk>cpu"] <= used_by_a_token(model)
    assert bool(events.named("experts_left_apart")) == (family != "gpt-oss") and not events.warnings
    hp.install(model, compute)
    assert_same(generate(model, device=compute), expected, exact=True)
    hp.install(model, placement)
    assert_same(generate(model, device=compute), expected, exact=True)
    hp.uninstall(model)
    assert all(torch.equal(value, original.state_dict()[key]) for key, value in model.state_dict().items())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_experts_are_left_apart_only_if_ram_is_short_and_then_refuse_edits(tmp_path):
    original = build()
    original.save_pretrained(tmp_path)
    model = hp.from_pretrained(type(original), tmp_path, hp.Auto({A: "*", "cpu": "*", "disk": "*"}))
    assert isinstance(experts_of(model)[0].gate_up_proj.detach().mul_(2), torch.Tensor)
    weight = experts_of(hp.from_pretrained(type(original), tmp_path, forty_percent(original, "disk")))[-1].gate_up_proj
    for edit in (lambda: weight.mul_(2), lambda: weight.data[0].zero_(), lambda: weight[:, :3].zero_()):
        with pytest.raises(hp.HookParallelError, match="without a budget for 'disk'"):
            edit()
    assert torch.equal(weight.double().cpu(), experts_of(original)[-1].gate_up_proj.double())
