import copy
import functools
import itertools

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import hookparallel as hp
from hookparallel.model import formats
from tests.support.layers import IN_FILES, LAYERS, WIDTH, build, frozen, on_the_first_card
from tests.support.models import Toy, placement
from tests.support.rig import LIKE, A, B, assert_same, vgpu

RESTING = {
    "pipeline": {"": A, "blocks.2-3": B},
    "donor": {"": {"compute": A, "store": B}},
    "ram": {"": {"compute": A, "store": "cpu"}},
    "disk": {"": {"compute": A, "store": "disk"}},
    "batch": hp.Replicate({A: 1, B: 1}, per_row="x"),
    "micro-batches": hp.Pipeline({A: 1, B: 1}, micro_batches=2, per_row="x"),
}


def expected_of(name, x):
    with torch.no_grad():
        return on_the_first_card(build(name), name)(x)


def write(model, path):
    tensors = {}
    for key, value in model.state_dict().items():
        layer, _, name = key.rpartition(".")
        if hasattr(value, "state_dict"):
            tensors.update(value.state_dict(key))
        elif hasattr(value, "__tensor_flatten__"):
            tensors.update(
                {f"{layer}._{name}_{inner}": getattr(value, inner) for inner in value.__tensor_flatten__()[0]}
            )
        else:
            tensors[key] = value
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
    return path


@pytest.mark.parametrize(
    ("name", "mode"), [pair for pair in itertools.product(LAYERS, RESTING) if pair[1] != "disk" or pair[0] in IN_FILES]
)
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its fallback kernels, for a minute
def test_each_format_gives_the_same_bits(name, mode, tmp_path):
    model, x = build(name), torch.randn(2, WIDTH).to(A)
    expected, options = expected_of(name, x), {}
    assert expected.isfinite().all()
    assert expected.std() > 0
    if mode == "disk":
        if name == "torchao int8" and torch.__version__ < "2.9":
            pytest.skip("the torchao of that time cannot save this format as safetensors")
        options["weights"] = write(model, tmp_path / "model.safetensors")
        for module in model.blocks:
            for table in (module._parameters, module._buffers):
                table.update({key: formats.moved(value, lambda t: t.to("meta")) for key, value in table.items()})
    if "batch" in mode:
        expected = torch.cat([expected_of(name, row[None]) for row in x])  # some formats scale by the whole batch
    before = [id(parameter) for parameter in model.parameters()]
    for _ in range(2):
        strict = (name, mode) != ("bitsandbytes int8", "micro-batches")  # its outliers go by the whole batch
        with hp.install(model, RESTING[mode], strict=strict, **options) as installation, torch.no_grad():
            for _ in range(3):
                assert_same(model(x), expected, exact=LIKE and mode != "micro-batches")
            held = installation.report()["devices"]
            assert (
                sum(row["weight_bytes"] for row in held.values()) < (4.3 if name == "gptq" else 1.2) * 4 * WIDTH * WIDTH
            )
            if mode in ("donor", "ram", "disk"):
                assert held[A]["weight_bytes"] <= 4 * 4 * WIDTH
    assert [id(parameter) for parameter in model.parameters()] == before
    assert not any(hasattr(block, "moves") for block in model.blocks)
    with torch.no_grad():
        assert_same(model(x.cpu()), build(name)(x.cpu()), exact=True)


@pytest.mark.parametrize("mode", ["batch", "micro-batches"])
@pytest.mark.parametrize("name", ["bitsandbytes int8", "late state"])
@torch.compiler.set_stance("force_eager")
@torch.no_grad()
def test_a_format_that_sets_itself_up_in_its_first_call_is_split_or_warned_of(name, mode, events):
    model, x = build(name), torch.randn(2, WIDTH).to(A)
    installation = hp.install(model, placement(mode, model), on_event=events)
    assert_same([model(x) for _ in range(3)], [expected_of(name, x)] * 3, exact=False, tolerance=1e-3)
    assert bool(installation.report()["split_share"]) != ("batch_not_split" in events.warnings)


@pytest.mark.parametrize("name", ["siblings", "kitchen fp8", "torchao int8"])
@pytest.mark.parametrize(
    "inside", [*itertools.product([False, True], repeat=4)], ids=lambda flags: "".join("ni"[f] for f in flags)
)
def test_each_step_inside_or_outside_inference_mode(name, inside):
    x = torch.randn(2, WIDTH).to(A)
    # torchao itself cannot transpose, inside inference mode, a weight that was made outside it.
    called = functools.partial(torch.inference_mode, inside[2] and (name != "torchao int8" or inside[0]))
    unplaced = build(name).to(A)
    with torch.inference_mode(inside[2] and name == "kitchen fp8"), torch.no_grad():  # it rounds differently there
        expected = unplaced(x)
    with torch.inference_mode(inside[0]):
        model = build(name)
    before = [(id(parameter), parameter.is_inference()) for parameter in model.parameters()]
    with torch.inference_mode(inside[1]):
        hp.install(model, {"": A, "blocks.1": B, "blocks.2-3": {"store": "cpu"}})
    with called(), torch.no_grad():
        assert_same(model(x), expected)
    with torch.inference_mode(inside[3]):
        hp.uninstall(model)
    assert [(id(parameter), parameter.is_inference()) for parameter in model.parameters()] == before


@pytest.mark.virtual
def test_weights_stay_quantized_in_flight():
    model = build("kitchen nvfp4")
    hp.install(model, RESTING["ram"])
    with vgpu.measure() as reading:
        model(torch.randn(2, WIDTH).to(A))
    assert 0.5 < reading.bytes[f"cpu>{A}"] / (4 * WIDTH * WIDTH) < 0.65


def test_a_rule_cannot_part_a_weight_from_its_scales(events):
    model, rules = build("siblings"), {"": A, "blocks.*.weight_scale": B}
    with pytest.raises(hp.HookParallelError, match="would part"):
        hp.install(model, rules, strict=True)
    hp.install(model, rules, on_event=events)
    assert set(events.warnings) == {"unit_kept_together"}
    assert {str(parameter.device) for parameter in model.parameters()} == {A}


@pytest.mark.parametrize("during_the_call", [False, True])
def test_a_split_unit_is_a_named_error(during_the_call):
    def part(*_):
        model.blocks[1].weight_scale.data = model.blocks[1].weight_scale.data.to(B)

    model, x = build("siblings"), torch.randn(2, WIDTH).to(A)
    installation = hp.install(model, {"": A})
    handle = model.blocks[0].register_forward_hook(part) if during_the_call else part()
    with pytest.raises(hp.HookParallelError, match=r"blocks\.1 was parted from its scales"):
        model(x)
    if handle:
        handle.remove()
    installation.refresh()
    assert_same(model(x), expected_of("siblings", x))


class PlainFp8(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.weight = frozen(self.weight.to(torch.float8_e4m3fn))

    def forward(self, x):
        self.seen = self.weight.dtype
        return functional.linear(x, self.weight.to(x.dtype))


class Attention(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).view(1, 2, -1, 8)
        return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).view_as(x)


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("layer", "capability", "feature"),
    [
        (PlainFp8, (8, 6), "fp8 matrix units"),
        (LAYERS["kitchen fp8"], (8, 6), "fp8 matrix units"),
        (LAYERS["kitchen nvfp4"], (8, 9), "fp4 matrix units"),
        (lambda: nn.Linear(8, 8).bfloat16(), (7, 5), "bf16"),
        (lambda: Attention(8, 8), (7, 5), "flash attention"),
    ],
)
def test_a_card_that_lacks_a_feature_is_named_at_plan_time(layer, capability, feature, events):
    vgpu.configure(vgpu.Card(capability=(12, 0)), vgpu.Card(capability=capability))
    hp.plan(Toy(layer, count=4), RESTING["pipeline"], on_event=events)
    assert [(e["device"], e["feature"], e["block"]) for e in events.named("card_lacks_feature")] == [
        (B, feature, "blocks.2")
    ]


@pytest.mark.virtual
@pytest.mark.parametrize("widen", [False, True])
def test_fp8_is_widened_only_on_request_and_only_for_the_older_card(widen, events):
    vgpu.configure(vgpu.Card(capability=(8, 9)), vgpu.Card(capability=(8, 6)))
    model, x = Toy(PlainFp8, count=4), torch.randn(2, WIDTH).to(A)
    expected = copy.deepcopy(model).to(A)(x)
    hp.install(model, RESTING["pipeline"], widen_fp8=widen, on_event=events)
    assert_same(model(x), expected)
    assert [block.seen == torch.float32 for block in model.blocks] == [False, False, widen, widen]
    assert {block.weight.dtype for block in model.blocks} == {torch.float8_e4m3fn}
    assert bool(events.warnings) != widen
    assert [event["device"] for event in events.named("fp8_widened")] == [B] * widen


@pytest.mark.virtual
def test_safe_attention_serves_only_the_older_card(monkeypatch, events):
    from hookparallel.hooks.blocks import old_cards

    seen, original = [], old_cards.math_attention
    monkeypatch.setattr(old_cards, "_SCORES_AT_ONCE", 16)
    monkeypatch.setattr(
        old_cards, "math_attention", lambda q, *a, **k: seen.append(str(q.device)) or original(q, *a, **k)
    )
    vgpu.configure(vgpu.Card(capability=(8, 9)), vgpu.Card(capability=(7, 5)))
    model, x = Toy(lambda: Attention(16, 16), count=4), torch.randn(6, 16).to(A)
    expected = copy.deepcopy(model).to(A)(x)
    hp.install(model, RESTING["pipeline"], safe_attention=True, on_event=events)
    assert_same(model(x), expected, exact=False)
    assert (seen, events.warnings) == ([B, B], [])
    assert [event["device"] for event in events.named("safe_attention")] == [B]


@pytest.mark.parametrize("masked", [False, True])
def test_safe_attention_is_causal_in_every_chunk_and_keeps_a_mask(masked, monkeypatch):
    from hookparallel.hooks.blocks import old_cards

    monkeypatch.setattr(old_cards, "_SCORES_AT_ONCE", 16)
    query, key, value = torch.randn(3, 1, 2, 7, 4)
    mask = (torch.arange(7) != 3).expand(7, 7) if masked else None
    allowed = torch.ones(7, 7, dtype=torch.bool).tril() & (True if mask is None else mask)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed)
    torch.testing.assert_close(old_cards.math_attention(query, key, value, mask, is_causal=True), expected)
